"""Whole jobs from the command line.

The pretend GPU computes and draws as the CPU does. So a run on it, with its graphs, copies and
streams, must give the very numbers of a plain eager run on the CPU.
"""

import json
import socket
import subprocess

import jax
import onnxruntime
import pytest
import torch
from pretend_cuda import timeline
from pretend_cuda.memory import suspended
from support import (
    AGENTS,
    NOEIRA,
    PAYLOAD,
    TASKS,
    assert_same_run,
    custom,
    hosted,
    interrupt_at,
    last,
    prepared_engine,
    run,
    summary,
    tiny,
)

from noeira_cli import load_policy, make_env
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.envs.physics import mjx
from noeira_cli.errors import SILENT
from noeira_cli.job.build import built
from noeira_cli.report.display import Display
from noeira_cli.system import threads
from noeira_cli.training.engine import Engine

ON_GPU = {"physics": "mujoco on cpu", "replay": "cuda:0", "learner": "cuda:0"}
SHORT = "trainer.learning_starts=64 trainer.log_every=32 trainer.eval_every=64 trainer.checkpoint_every=64"
MAIN_JOB = ["env=half_cheetah", "agent=sac", "env.max_episode_steps=20", *SHORT.split()]


@pytest.fixture
def without_gpu(cli):
    """Runs a command as on a machine that has no GPU, and returns its output."""

    def command(*arguments):
        with suspended():
            status, out, err = cli(*arguments)
        assert status == 0, err
        return out

    return command


def modes_on_gpu(folder):
    """The execution modes of a run whose environments step on the host, but for that of their step."""
    modes = summary(folder)["kernels"]
    assert modes.pop("step", "eager") == "eager"
    return set(modes.values())


def test_the_main_job_trains_evaluates_saves_resumes_anywhere_and_exports(cli, with_gpu, without_gpu, monkeypatch):
    compiled = "trainer.compile=true", "trainer.kernels=inductor"
    command = [*NOEIRA, "train", *MAIN_JOB, *compiled, "total_steps=128", "run_dir=gpu"]
    out = subprocess.check_output(command, env=with_gpu, stderr=subprocess.STDOUT, text=True)
    assert "warning" not in out.lower()
    assert "device: cuda:0 (chosen by device=auto: found a pretend GPU)" in out
    assert "physics: mujoco (chosen by env.physics=auto: with " in out
    assert summary("gpu")["devices"] == ON_GPU
    on_gpu = dict.fromkeys(["update", "act", "store"], "compiled + CUDA graph")
    assert summary("gpu")["kernels"] == on_gpu | {"step": "compiled"}
    assert summary("gpu")["fallbacks"] == []
    assert cli("train", "resume=gpu", "total_steps=192")[::2] == (0, "")

    with monkeypatch.context() as patch:  # the host's step is the one kernel that is really compiled here
        patch.setattr(Engine, "worth_compiling", lambda *_: {"step"})
        without_gpu("train", *MAIN_JOB, "trainer.overlap=true", "total_steps=192", "run_dir=cpu")
    assert_same_run("gpu", "cpu")
    scored = json.loads(cli("eval", "checkpoint=gpu", "json=true", "seed=0", "device=cuda")[1])
    assert scored["mean_return"] == summary("gpu")["eval_return"]

    assert "device: cpu" in without_gpu("train", "resume=gpu", "total_steps=224", "trainer.compile=false")
    assert last("gpu")["progress"]["updates"] == 192
    without_gpu("export", "checkpoint=gpu", "format=onnx", "out=policy.onnx")
    obs, session = torch.randn(5, 17), onnxruntime.InferenceSession("policy.onnx")
    (actions,) = session.run(None, {session.get_inputs()[0].name: obs.numpy()})
    torch.testing.assert_close(torch.from_numpy(actions), load_policy("gpu")(obs), atol=1e-5, rtol=1e-5)


def test_the_main_job_trains_through_generated_kernels(cli, without_gpu):
    """With its own networks. The interpreter's speed allows only three updates, of a small batch."""
    job = [*MAIN_JOB, "agent.batch_size=16", "trainer.updates_per_step=1", "total_steps=128"]
    status, out, err = cli("train", *job, "trainer.compile=true", "run_dir=gpu")
    assert (status, err) == (0, "")
    assert "update compiled + CUDA graph (triton)" in out
    assert summary("gpu")["kernel_backends"] == dict.fromkeys(["update", "act", "store"], "triton")
    without_gpu("train", *job, "trainer.overlap=true", "run_dir=cpu")
    assert last("gpu")["progress"]["updates"] == 3
    torch.testing.assert_close(last("gpu")["state"], last("cpu")["state"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("agent", "precision"), [*((agent, "float32") for agent in AGENTS), ("sac", "bfloat16")])
def test_every_agent_with_physics_on_the_host_gives_the_cpus_run(cli, without_gpu, agent, precision):
    env = ["env=gymnasium", "env.id=CartPole-v1"] if agent == "dqn" else ["env=hopper"]
    job = tiny(*env, f"trainer.precision={precision}", "trainer.learning_starts=16", "total_steps=48", agent=agent)
    assert cli("train", *job, "device=cuda", "run_dir=gpu")[0] == 0
    assert modes_on_gpu("gpu") == {"CUDA graph"}
    assert ("evaluate" in summary("gpu")["kernels"]) == (agent == "tdmpc2")
    without_gpu("train", *job, "trainer.overlap=true", "run_dir=cpu")
    assert_same_run("gpu", "cpu")
    further = "trainer.overlap=true", "trainer.cuda_graph=false", "total_steps=72"
    without_gpu("train", "resume=gpu", "device=cpu", *further)
    assert cli("train", "resume=cpu", "device=cuda", *further)[0] == 0
    assert_same_run("gpu", "cpu")


def test_a_run_on_mjx_resumes_exactly_and_goes_on_in_native_physics(cli):
    job = tiny("env=half_cheetah", "env.physics=mjx", "device=cuda", "trainer.learning_starts=16", "total_steps=80")
    assert cli("train", *job, "run_dir=whole")[::2] == (0, "")
    assert summary("whole")["devices"] == ON_GPU | {"physics": "mjx on cuda:0"}
    assert summary("whole")["kernels"] == dict.fromkeys(["update", "act", "store", "step"], "CUDA graph")
    assert min(summary("whole")["phase_seconds"][name] for name in ("collect", "physics", "update")) > 0
    assert run([*job, "run_dir=parts"], should_stop=interrupt_at(40))["steps"] == 40
    assert cli("train", "resume=parts")[0] == 0
    assert_same_run("whole", "parts")
    assert cli("train", "resume=parts", "device=cpu", "env.physics=auto", "total_steps=100")[0] == 0
    assert summary("parts")["devices"]["physics"] == "mujoco on cpu"


ROUGH = ["env=rough", "env.terrain=stairs", "env.terrain_rows=2", "env.history=2", "env.push_speed=[curriculum,0,1]"]


@pytest.mark.parametrize(
    ("env", "agent"),
    [
        (PAYLOAD, "sac"),
        (PAYLOAD, "ppo"),
        (PAYLOAD, "tdmpc2"),
        (ROUGH, "ppo"),
        (ROUGH, "flashsac"),
        (["env=lift"], "td3"),
    ],
)
def test_observation_groups_reach_the_gpu_from_physics_on_the_host(cli, without_gpu, env, agent):
    job = tiny(*env, "trainer.learning_starts=16", "total_steps=64", agent=agent)
    assert cli("train", *job, "device=cuda", "run_dir=gpu")[0] == 0
    assert modes_on_gpu("gpu") == {"CUDA graph"}
    without_gpu("train", *job, "trainer.overlap=true", "run_dir=cpu")
    assert_same_run("gpu", "cpu")


@pytest.mark.parametrize("env", [PAYLOAD, ["env=joystick"]], ids=["payload", "joystick"])
def test_masses_that_are_drawn_inside_the_graphs_are_those_of_an_eager_run(cli, env):
    job = tiny(*env, "env.physics=mjx", "device=cuda", "trainer.learning_starts=16", "total_steps=120")
    assert cli("train", *job, "run_dir=graphs")[::2] == (0, "")
    assert summary("graphs")["kernels"]["step"] == "CUDA graph"
    assert cli("train", *job, "trainer.cuda_graph=false", "run_dir=eager")[0] == 0
    assert_same_run("graphs", "eager")


def test_on_warp_a_step_with_its_randomisation_is_one_launch_and_resumes_exactly(cli):
    job = tiny(*PAYLOAD, "env.physics=warp", "device=cuda", "trainer.learning_starts=16", "total_steps=80")
    assert cli("train", *job, "run_dir=whole")[::2] == (0, "")
    assert cli("train", *job, "trainer.cuda_graph=false", "run_dir=eager")[0] == 0
    assert run([*job, "run_dir=parts"], should_stop=interrupt_at(40))["steps"] == 40
    assert cli("train", "resume=parts", "trust=true")[0] == 0
    assert_same_run("whole", "parts")
    assert_same_run("whole", "eager")
    engine = prepared_engine(job, "cuda")
    before = timeline.state.counts.copy()
    engine.collect(10)
    assert timeline.state.counts - before == {"graphs": 1}


@pytest.mark.parametrize(
    ("count", "cores", "physics"), [(1023, 2, "mujoco"), (1024, 2, "warp"), (1024, 16, "mujoco"), (2048, 32, "mujoco")]
)
def test_auto_weighs_environments_against_cores_and_says_why(count, cores, physics, capsys):
    config = resolve(
        [*custom("Slider"), f"env.num_envs={count}", "replay.capacity=4096", f"trainer.threads={cores}"], SearchPath()
    )
    with Display() as display, built(config, display) as (_, engine, _):
        notes = capsys.readouterr().out.splitlines()
        made = make_env("custom", count, device="cuda", task=f"{TASKS}:Slider")
    assert made.simulator.backend.name == physics
    assert ("tensors are on the CPU" in capsys.readouterr().err) == (physics == "mujoco")
    assert engine.collector.env.simulator.backend.name == physics
    assert notes[-1].startswith(f"physics: {physics} (chosen by env.physics=auto: ")
    assert f"with {cores} cores" in notes[-1]


@pytest.mark.parametrize(("first", "later", "physics"), [(1, 32, "warp on cuda:0"), (32, 1, "mujoco on cpu")])
def test_a_resume_on_other_cores_keeps_its_physics(cli, monkeypatch, first, later, physics):
    job = tiny(*custom("Slider"), "device=cuda", "env.num_envs=1024", "replay.capacity=4096", "total_steps=1024")
    monkeypatch.setattr(threads, "physics_share", lambda processes: first)
    assert cli("train", *job, "run_dir=run")[0] == 0
    monkeypatch.setattr(threads, "physics_share", lambda processes: later)
    assert "as before this resume" in cli("train", "resume=run", "trust=true", "total_steps=2048")[1]
    assert summary("run")["devices"]["physics"] == physics


def test_a_task_that_native_physics_runs_on_the_host_need_not_suit_a_gpu(cli):
    status, out, err = cli("train", *tiny(*custom("SavesItsClock"), "device=cuda", "total_steps=48", "run_dir=run"))
    assert (status, err) == (0, "")
    assert "fell back" not in out


@pytest.mark.parametrize(("processes", "visible"), [(1, "all"), (2, "0")])
def test_a_ranks_jax_opens_only_its_own_gpu(monkeypatch, processes, visible):
    monkeypatch.setenv("LOCAL_RANK", "0")
    find, seen = mjx._jax_device, []
    monkeypatch.setattr(
        mjx, "_jax_device", lambda gpu: seen.append(jax.config.read("jax_cuda_visible_devices")) or find(gpu)
    )
    job = tiny(*custom("Slider"), "env.physics=mjx", "device=cuda", f"trainer.processes={processes}")
    try:
        with built(resolve(job, SearchPath()), Display(SILENT)):
            pass
    finally:
        jax.config.update("jax_cuda_visible_devices", "all")
    assert seen == [visible]


def test_two_ranks_with_graphs_stop_cleanly_when_one_fails(with_gpu):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*NOEIRA, "train", *tiny(*custom("Unplugged"), "device=cuda", "run_dir=run")]
    ranks = [  # as on two machines, with one GPU each
        subprocess.Popen(
            command, env=with_gpu | place | {"RANK": rank, "LOCAL_RANK": "0"}, stderr=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]
    errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    assert "error: Rank 1 failed: OSError: the robot is unplugged" in errors[0]
    assert "NCCL would hang" not in "".join(errors)
    assert set(summary("run")["kernels"].values()) == {"CUDA graph"}
    assert last("run")["progress"]["steps"] == 160


@pytest.mark.parametrize(
    ("name", "agent", "more"),
    [
        ("Locks", "dqn", "env.workers=0"),
        ("Screen", "dqn", "network.frame_stack=2"),
        ("Flips", "dqn", "replay=her"),
        ("Relay", "ppo", "env=pettingzoo"),
    ],
)
def test_masks_pictures_goals_and_many_agents_reach_the_gpu_from_the_host(cli, without_gpu, name, agent, more):
    group, entry_point = hosted(name)
    env = [more, entry_point] if more.startswith("env=") else [group, entry_point, more]
    job = tiny(*env, "trainer.learning_starts=16", "total_steps=48", agent=agent)
    assert cli("train", *job, "device=cuda", "run_dir=gpu")[0] == 0
    assert modes_on_gpu("gpu") == {"CUDA graph"}
    without_gpu("train", *job, "trainer.overlap=true", "run_dir=cpu")
    assert_same_run("gpu", "cpu")
