"""The GPU path. `make gpu-check` runs these on a real GPU, and `make gpu-dry-run` on the pretend one."""

import contextlib

import pytest
import torch
from support import (
    LSTM,
    ON_MJX,
    PAYLOAD,
    SECRET,
    VARIANTS,
    custom,
    last,
    make_collector,
    make_engine,
    play,
    prepared_engine,
    run,
    tiny,
)

from noeira_cli import evaluate, make_env
from noeira_cli.envs.physics.backends import BACKENDS
from noeira_cli.evaluation.episodes import run_episodes
from noeira_cli.evaluation.policies import GpuPlanner
from noeira_cli.kernels.runner import capture, prepare

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
CUDA = torch.device("cuda", 0)
JOBS = VARIANTS | {
    f"{agent} bfloat16": tiny("trainer.precision=bfloat16", agent=agent) for agent in ("sac", "ppo", "tdmpc2")
}
JOBS["groups with an LSTM"] = tiny(*SECRET, *LSTM.split(), agent="ppo")
JOBS["mjx"] = tiny(*ON_MJX)
JOBS["mjx with derived fields"] = tiny(*ON_MJX, "env.derived=true", agent="ppo")
if BACKENDS["warp"].installed:
    JOBS["warp"] = tiny(*PAYLOAD, "env.physics=warp", agent="ppo")
REFRESHED_ON_THE_HOST = [f"env.randomize.{key}=null" for key in ("mass", "trunk_mass", "com", "armature")]
JOBS["joystick on mjx"] = tiny("env=joystick", "env.physics=mjx", *REFRESHED_ON_THE_HOST, agent="ppo")


@contextlib.contextmanager
def forbidding_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def play_without_waiting(engine, job, iterations):
    """Once it is past the random steps, torch must not block the host, unless the rollout is kept there."""
    updates, starts = 0, engine.learner.learning_starts
    for iteration in range(iterations):
        steady = iteration > starts // engine.stride and "agent.cpu_offload=true" not in job
        with forbidding_waits() if steady else contextlib.nullcontext():
            updates += engine.iterate(iteration, updates, starts)
    assert updates > 0
    return play(engine, 0)


@pytest.mark.parametrize(
    ("name", "compiled"), [("sac", "inductor"), ("dqn", "triton"), *((name, None) for name in JOBS)]
)
def test_graphs_equal_eager_and_neither_waits_for_the_device(name, compiled):
    job = [*JOBS[name], "trainer.learning_starts=16", "env.max_episode_steps=7"]
    job += ["trainer.compile=true", f"trainer.kernels={compiled}"] if compiled else []
    graphed, eager = prepared_engine(job, CUDA), make_engine(job, CUDA)
    assert graphed.preparer.fallbacks == []
    assert set(graphed.execution_modes.values()) == {"compiled + CUDA graph" if compiled else "CUDA graph"}
    several_updates = any(run[1:] for run in graphed.learner.usual_work())
    assert bool(graphed.joined) == (several_updates or "mjx" in name or "warp" in name)
    assert graphed.collector.env.device == CUDA
    states = [play_without_waiting(engine, job, 12) for engine in (graphed, eager)]
    torch.testing.assert_close(*states, atol=2e-3, rtol=2e-3, check_dtype=False)


def test_replays_draw_fresh_noise():
    collector = make_collector(tiny("trainer.learning_starts=0"), CUDA)
    act, actions = capture(collector, prepare(collector, collector.act)), []
    for _ in range(3):
        act()
        actions += collector.command.flatten().tolist()
    assert len(set(actions)) == len(actions)


@pytest.mark.parametrize("physics", ["mujoco", "mjx"])
def test_overlapped_work_gives_what_it_does_when_each_part_is_waited_for(physics):
    job = tiny(*ON_MJX, f"env.physics={physics}", "trainer.learning_starts=8", "trainer.updates_per_step=4")
    overlapped, in_turn = prepared_engine(job, CUDA), prepared_engine(job, CUDA)
    learn = in_turn.learn
    in_turn.learn = lambda *counts: (torch.cuda.synchronize(), learn(*counts), torch.cuda.synchronize())[1]
    assert overlapped.overlaps
    torch.testing.assert_close(play(overlapped, 8), play(in_turn, 8), atol=1e-3, rtol=1e-3)


def test_a_captured_planner_scores_as_the_policy_does():
    policy = make_engine(tiny(agent="tdmpc2"), CUDA).learner.policy()
    env = make_env("pendulum", 2, max_episode_steps=3)
    planner = GpuPlanner(policy, env)
    planner.kernel = capture(planner, prepare(planner, planner.plan))
    for _ in range(2):  # two episodes in each environment, and no memory of the evaluation before
        captured, eager = (run_episodes(acting, env, 4, seed=0)["returns"] for acting in (planner, policy))
        assert captured == pytest.approx(eager, rel=1e-6)


def test_mjx_agrees_with_native():
    native, mjx = make_env("half_cheetah", 4, "mujoco"), make_env("half_cheetah", 4, "mjx", "cuda")
    assert mjx.device == CUDA
    native.reset(seed=0)
    torch.manual_seed(0)
    errors = []
    for _ in range(60):
        action = 2 * torch.rand(4, 6) - 1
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
    result = run(tiny("env=hopper", "device=cuda", "run_dir=run", "total_steps=80"))
    assert result["devices"] == {"physics": "mujoco on cpu", "replay": "cuda:0", "learner": "cuda:0"}
    assert evaluate("run", episodes=2, seed=0)["mean_return"] == result["eval_return"]
    for device, steps in (("cpu", 100), ("cuda", 120)):
        assert run(["resume=run", f"device={device}", f"total_steps={steps}"])["steps"] == steps
    assert last("run")["state"]["learner.replay.added"] == 120


def test_tf32_is_on_for_the_run_that_asks_and_no_other():
    def seen(precision):
        job, flags = (
            tiny("device=cuda", "total_steps=4", "trainer.cuda_graph=false", f"trainer.precision={precision}"),
            [],
        )
        run(job, should_stop=lambda row: flags.append(torch.backends.cuda.matmul.allow_tf32))
        return flags

    assert seen("tf32") == [True]
    assert seen("float32") == [False]
