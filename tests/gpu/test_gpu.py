"""What only a GPU can show. `make gpu-check` runs these."""

import pytest
import torch
from support import AGENTS, custom, last, make_collector, run, tiny

from noeira_cli import evaluate, make_env
from noeira_cli.randomness import stream
from noeira_cli.training.kernels.runner import prepare

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
CUDA = torch.device("cuda", 0)


def prepared(arguments, **way):
    collector = make_collector(arguments, CUDA)
    kernels = [prepare(collector, function, **way) for function in (collector.collect, collector.learner.update)]
    collector.synchronise()
    return collector, kernels


def play(kernels, iterations=45):
    for iteration in range(iterations):
        with stream(0, "test", iteration, CUDA):
            for kernel in kernels:
                kernel()


@pytest.mark.parametrize("agent", AGENTS)
def test_a_graph_equals_eager(agent, compiled=False):
    job = tiny("agent.critic_lr=[[0,0],[100,1e-3]]", agent=agent)
    (eager, plain), (graphed, graphs) = prepared(job), prepared(job, compiled=compiled, captured=True)
    play(plain)
    play(graphs)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), atol=1e-3, rtol=1e-3)


def test_replays_draw_fresh_noise():
    collector = make_collector(tiny("trainer.learning_starts=0"), CUDA)
    act, actions = prepare(collector, collector.act, captured=True), []
    for _ in range(3):
        act()
        actions += collector.action.flatten().tolist()
    assert len(set(actions)) == len(actions)


@pytest.mark.parametrize("physics", ["torch", "mjx"])
def test_the_loop_never_waits_for_the_device(physics):
    collector = make_collector(tiny() if physics == "torch" else tiny("env=half_cheetah", "env.num_envs=32"), CUDA)
    kernels = [collector.collect, collector.learner.update, prepare(collector, collector.learner.update, captured=True)]
    play(kernels, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        play(kernels, 20)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert collector.env.device == CUDA and collector.learner.step == 22 * collector.env.num_envs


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
