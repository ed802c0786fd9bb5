"""What the host launches, transfers and waits for."""

import itertools

import pytest
import torch
from pretend_cuda import counting
from support import ON_MJX, ROOT, make_engine, play, prepared_engine, run, tiny

from noeira_cli.config.sources import SearchPath
from noeira_cli.envs import mujoco_task
from noeira_cli.envs.physics.mjx import MjxPhysics
from noeira_cli.envs.tasks.dmc import task as dmc
from noeira_cli.errors import SILENT
from noeira_cli.kernels.cpu.kernel import CpuKernel
from noeira_cli.kernels.runner import prepare
from noeira_cli.report.display import Display
from noeira_cli.spaces.batches import each
from noeira_cli.training import scores
from noeira_cli.training.loop import Loop

CUDA = torch.device("cuda", 0)
TRANSFERS = {"downloads": 1, "uploads": 1, "waits": 1}


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        # The graphs are `act`, all the updates, and `store`.
        (tiny("env=half_cheetah", "trainer.updates_per_step=32"), {"graphs": 3} | TRANSFERS),
        (tiny("env=half_cheetah", "trainer.overlap=false", agent="td3"), {"graphs": 3} | TRANSFERS),
        (tiny("env=half_cheetah", agent="ppo"), {"graphs": 2} | TRANSFERS),
        # One graph on each side of the call to JAX, and the updates. The kernel copies JAX's result.
        (tiny(*ON_MJX), {"graphs": 3, "jax": 1, "kernels": 1}),
        # A task with derived fields calls JAX again after its resets.
        (tiny(*ON_MJX, "env.derived=true"), {"graphs": 4, "jax": 2, "kernels": 2}),
        (tiny("env=pendulum"), {"graphs": 2}),
    ],
    ids=["native", "native, no overlap", "native, ppo", "mjx", "mjx, derived fields", "torch task"],
)
def test_each_iteration(job, expected):
    engine = prepared_engine([*job, "trainer.learning_starts=0", "env.max_episode_steps=3"], CUDA)
    for iteration in range(4):  # one of them ends every episode
        with counting() as counts:
            engine.iterate(iteration, 2 * iteration, 0)
        assert counts == expected


def test_the_updates_are_queued_before_the_host_waits_and_it_does_not_wait_for_them():
    engine = prepared_engine(tiny("env=half_cheetah", "trainer.learning_starts=4"), CUDA)
    play(engine, 2)
    advance, seen = engine.collector.env.advance, []
    weights = next(engine.learner.agent.actor.parameters())

    def physics(action):
        # A new stream comes after only what the host has waited for.
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="may overtake a graph"):
            weights.sum()
        seen.append(dict(counts))
        return advance(action)

    engine.collector.env.advance = physics
    with counting() as counts:
        engine.iterate(2, 4, 4)
    assert seen == [{"graphs": 2, "downloads": 1, "waits": 1}]


def test_between_log_rows_the_loop_adds_nothing(monkeypatch):
    iterate, seen = Loop._iterate, []

    def counted(self):
        with counting() as counts:
            outcome = iterate(self)
        seen.append(dict(counts))
        return outcome

    monkeypatch.setattr(Loop, "_iterate", counted)
    run(tiny("env=half_cheetah", "device=cuda", "total_steps=80"))
    assert seen[10:19] == [{"graphs": 3} | TRANSFERS] * 9


@pytest.mark.parametrize(("agent", "each_step"), [("sac", {}), ("ppo", {}), ("tdmpc2", {"graphs": 1} | TRANSFERS)])
def test_each_step_of_an_evaluation(monkeypatch, agent, each_step):
    episodes, totals = scores.run_episodes, []

    def counted(policy, env, *arguments, **options):
        with counting() as counts:
            result = episodes(policy, env, *arguments, **options)
        totals.append(counts)
        return result

    monkeypatch.setattr(scores, "run_episodes", counted)
    graphs = f"trainer.cuda_graph={bool(each_step)}"
    run(tiny("env=half_cheetah", "device=cuda", "total_steps=4", "env.max_episode_steps=5", graphs, agent=agent))
    assert totals == [{name: 5 * count for name, count in each_step.items()}]


MUJOCO = set(SearchPath().files("env")) - {
    "cartpole",
    "pendulum",
    "tag",
    "custom",
    "none",
    "gymnasium",
    "pettingzoo",
    "humanoid_v4",
}
ON_DMC = [f"dmc env.id={id}" for id in {domain: id for id, domain in dmc.IDS.items()}.values() if "dog" not in id]


@pytest.mark.parametrize("name", sorted(MUJOCO - {"dmc"}) + ON_DMC)
def test_every_built_in_task_is_captured_around_mjx(name, monkeypatch):
    """Compiling each model would take minutes, so noise stands in for the simulator."""
    calls = itertools.count()
    monkeypatch.setattr(MjxPhysics, "_exchange", lambda physics, *_: physics._rows.add_(1e-3 * (next(calls) % 5)))
    monkeypatch.setattr(mujoco_task, "compare", lambda *_: [])
    monkeypatch.setattr(dmc, "POOL_SIZE", 8)
    model = [f"env.model={ROOT / 'examples/quadruped/scene.xml'}"] * (name == "locomotion")
    job = tiny(*f"env={name} env.physics=mjx env.max_episode_steps=2 trainer.learning_starts=0".split(), *model)
    states = []
    for graphs in (True, False):
        engine = make_engine(job, CUDA)
        step = engine.collector.step_envs
        kernel = engine.preparer.join("step", engine.collector, [step], Display(SILENT)) if graphs else step
        calls = itertools.count()
        engine.reset()
        torch.manual_seed(0)
        for _ in range(3):
            kernel()
        states.append(engine.collector.env.state_dict() | {"reward": engine.collector.reward})
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["hopper", "joystick"])
def test_a_task_on_the_host_is_compiled_for_the_cpu_and_still_uploads_once(name):
    job = tiny(f"env={name}", "env.max_episode_steps=3")
    eager, compiled = make_engine(job, CUDA), make_engine(job, CUDA)
    compiled.kernels["step"] = prepare(compiled.collector.step_owner, compiled.kernels["step"], compiled=True)
    assert isinstance(compiled.kernels["step"], CpuKernel)
    for iteration in range(7):
        eager.collect(iteration)
        with counting() as counts:
            compiled.collect(iteration)
        assert {kind: counts[kind] for kind in TRANSFERS} == TRANSFERS
        for result in ("next_obs", "final_obs", "reward", "terminated", "done", "valid"):
            expected = getattr(eager.collector, result)
            each(torch.testing.assert_close, getattr(compiled.collector, result), expected)
        assert compiled.collector.done.tolist() == [iteration % 3 == 2] * 4
