"""What only a GPU can show. `make gpu-check` runs these."""

import pytest
import torch
from support import VARIANTS, custom, last, make_collector, make_engine, play, run, tiny

from noeira_cli import evaluate, make_env
from noeira_cli.report.display import Silent
from noeira_cli.training.kernels.runner import capture, prepare

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_graph_equals_eager(name, compiled=False):
    graphed, eager = (make_engine([*VARIANTS[name], f"trainer.compile={compiled}"], CUDA) for _ in range(2))
    graphed.prepare(240, Silent())
    graphed.reset()
    assert all("graph" in way for way in graphed.ways.values())
    assert bool(graphed.joined) == bool(graphed.learner.plans())
    torch.testing.assert_close(play(graphed, 25), play(eager, 25), atol=2e-3, rtol=2e-3, check_dtype=False)


def test_replays_draw_fresh_noise():
    collector = make_collector(tiny("trainer.learning_starts=0"), CUDA)
    act, actions = capture(collector, prepare(collector, collector.act)), []
    for _ in range(3):
        act()
        actions += collector.command.flatten().tolist()
    assert len(set(actions)) == len(actions)


JOBS = {name: job for name, job in VARIANTS.items() if "agent.cpu_offload=true" not in job}
JOBS["mjx"] = tiny("env=half_cheetah", "env.num_envs=32")


@pytest.mark.parametrize("name", JOBS)
def test_the_loop_never_waits_for_the_device(name):
    engine = make_engine(JOBS[name], CUDA)
    play(engine, 12)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for iteration in range(12, 24):
            engine.iterate(iteration, iteration, 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert engine.collector.env.device == CUDA and engine.learner.take_means()


@pytest.mark.parametrize("physics", ["mujoco", "mjx"])
def test_two_streams_give_what_one_does(physics):
    job = tiny("env=half_cheetah", "env.num_envs=32", f"env.physics={physics}", "trainer.updates_per_step=32")
    two, one = make_engine(job, CUDA), make_engine(job, CUDA)
    one._physics_stream = None
    for engine in (two, one):
        engine.prepare(240, Silent())
        engine.reset()
    assert two.overlaps
    torch.testing.assert_close(play(two, 6), play(one, 6), atol=1e-3, rtol=1e-3)


def test_mjx_agrees_with_native():
    native, mjx = make_env("half_cheetah", 32, "mujoco"), make_env("half_cheetah", 32, "mjx", "cuda")
    native.reset(seed=0)
    torch.manual_seed(0)
    errors = []
    for _ in range(30):
        action = 2 * torch.rand(32, 6) - 1
        mjx.set_state(native.task.physics.qpos, native.task.physics.qvel)
        errors.append((mjx.step(action).obs.cpu() - native.step(action).obs).abs().amax(1))
    assert torch.cat(errors).median() < 1e-3


def test_learning_starts():
    job = "total_steps=1600 trainer.learning_starts=320 trainer.updates_per_step=16 network.hidden=[32,32]"
    job += " agent.batch_size=64 agent.actor_lr=3e-3 agent.critic_lr=3e-3 agent.initial_alpha=0.02 device=cuda"
    result = run([*custom("Match"), *job.split()])
    assert result["kernels"] == {"update": "CUDA graph", "collect": "CUDA graph"}
    assert result["eval_return"] > -0.2


def test_native_physics_feeds_a_gpu_learner_and_the_run_moves_between_devices():
    result = run(tiny("env=hopper", "env.physics=mujoco", "device=cuda", "run_dir=run"))
    assert result["devices"] == {"physics": "mujoco on cpu", "replay": "cuda:0", "learner": "cuda:0"}
    assert evaluate("run", episodes=2)["mean_return"] == pytest.approx(result["eval_return"], rel=1e-2)
    for device, steps in (("cpu", 280), ("cuda", 320)):
        assert run(["resume=run", f"device={device}", f"total_steps={steps}"])["steps"] == steps
    assert last("run")["state"]["learner.replay.added"] == 320


def test_a_compiled_graph_equals_eager():
    """Last, because it is the slowest."""
    test_a_graph_equals_eager("sac", compiled=True)
