import functools
import os
import subprocess

import pytest
import torch
from support import (
    AGENTS,
    NOEIRA,
    ROOT,
    VARIANTS,
    assert_same,
    cases,
    custom,
    make_collector,
    make_engine,
    play,
    resumed_equals_whole,
    summary,
    tiny,
    warm_up_from_zero,
)
from torch import nn

from noeira_cli.kernels.compiler import cached_library, find_compiler
from noeira_cli.kernels.runner import prepare, warm_up, with_inductor
from noeira_cli.kernels.trace import trace
from noeira_cli.system.transfers import Upload

needs_compiler = pytest.mark.skipif(find_compiler() is None, reason="no C++ compiler: install g++")
REDUCED = ("sac", "ppo", "crossq", "dqn")  # an ensemble, a rollout, batch statistics and discrete actions
JOBS = VARIANTS | {f"{agent} bfloat16": tiny("trainer.precision=bfloat16", agent=agent) for agent in REDUCED}
JOBS["knapsack"] = tiny(*custom("Knapsack", ROOT / "examples/knapsack.py"), agent="dqn")
JOBS["hopper"] = tiny("env=hopper")


@pytest.mark.parametrize("name", cases(JOBS))
def test_traced_equals_eager_over_many_calls(name):
    traced, eager = play(make_engine(JOBS[name], way=trace)), play(make_engine(JOBS[name]))
    assert_same(traced, eager)
    assert min(eager[key][1] for key in eager if key.startswith("learner.") and ".metric_sums." in key) > 0


@pytest.mark.parametrize("agent", AGENTS)
def test_bfloat16_changes_the_updates_a_little(agent):
    def losses(*more):
        engine = make_engine(tiny(*more, agent=agent))
        play(engine, 13)
        return engine.learner.take_means()["critic_loss"]

    full, reduced = losses(), losses("trainer.precision=bfloat16")
    assert reduced != full and reduced == pytest.approx(full, rel=0.05)


@pytest.mark.parametrize(("agent", "reduced"), [("tdmpc2", True), ("sac", False)])
def test_bfloat16_reaches_a_planners_search(agent, reduced):
    collector = make_collector(tiny("trainer.precision=bfloat16", agent=agent))
    products = trace(collector, collector.act).graph.graph.find_nodes(
        op="call_function", target=torch.ops.aten.mm.default
    )
    assert products
    assert any(node.meta["val"].dtype == torch.bfloat16 for node in products) == reduced


def test_tf32_on_a_cpu_says_that_it_uses_float32(cli):
    status, _, err = cli("train", *tiny("trainer.precision=tf32", "total_steps=80"))
    assert status == 0
    assert "tf32 needs a GPU, so this run uses float32" in err


@pytest.mark.parametrize("agent", AGENTS)
def test_a_traced_schedule_warms_up_from_zero(agent):
    key = warm_up_from_zero(agent).partition("=")[0]
    engine = make_engine(tiny(f"{key}=[[60,0],[100,1e-2]]", agent=agent), way=trace)
    learned = [
        p for name, p in engine.learner.agent.named_parameters() if "critics" in name or name.startswith("policy")
    ]
    before = [parameter.clone() for parameter in learned]
    rounding = 1e-6 if agent == "flashsac" else 0  # it projects its weights again after every update
    play(engine, 15)
    torch.testing.assert_close(learned, before, atol=rounding, rtol=0)
    play(engine, 12)
    assert max((new - old).abs().max() for new, old in zip(learned, before, strict=True)) > 1e-4


@needs_compiler
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_compiled_follows_eager_and_resumes_exactly(name):
    job = VARIANTS[name]
    compiled = play(make_engine(job, way=functools.partial(prepare, compiled=True)), 25)
    torch.testing.assert_close(compiled, play(make_engine(job), 25), atol=2e-3, rtol=2e-3, check_dtype=False)
    if name in ("td3", "tdmpc2", "pixels", "chunks", "tag"):  # between them: every learner, and every kind of kernel
        assert set(resumed_equals_whole([*job, "trainer.compile=true"])["kernels"].values()) == {"compiled"}


MUJOCO_JOBS = {name: [f"env={name}"] for name in ("half_cheetah", "hopper", "ant", "humanoid", "swimmer", "reacher")}
MUJOCO_JOBS |= {name: [f"env={name}"] for name in ("inverted_pendulum", "inverted_double_pendulum")}
MUJOCO_JOBS["a user's model"] = [f"env.model={ROOT / 'examples/quadruped/scene.xml'}", "env=locomotion"]
MUJOCO_JOBS["joystick"] = ["env=joystick", "env.rough_height=0.03", "env.push_seconds=0.1", "env.command_seconds=0.1"]
MUJOCO_JOBS["rough"] = ["env=rough", "env.terrain=[stairs,slopes]", "env.terrain_rows=2", "env.hold=[roll]"]
MUJOCO_JOBS["lift"] = ["env=lift", "env.easy_starts=0"]


@needs_compiler
@pytest.mark.parametrize("name", MUJOCO_JOBS)
@pytest.mark.slow
def test_the_compiled_step_around_the_physics_follows_eager_through_resets(name):
    job = tiny(*MUJOCO_JOBS[name], "trainer.learning_starts=1000")
    compiled, eager = make_engine(job), make_engine(job)
    compiled.kernels["step"] = prepare(compiled.collector, compiled.kernels["step"], compiled=True)
    for engine in (compiled, eager):
        engine.collector.env.task.physics.qvel[1, 0] = torch.nan
    ours, theirs = play(compiled, 30), play(eager, 30)
    assert theirs["env.totals"][1] >= 7 and theirs["env.totals"][-1] == 1
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-6)


@needs_compiler
@pytest.mark.slow
def test_a_run_with_a_compiled_step_resumes_exactly():
    assert resumed_equals_whole(tiny("env=hopper", "trainer.compile=true"))["kernels"]["step"] == "compiled"


def test_the_step_of_a_users_mujoco_task_stays_eager():
    assert "step" not in make_engine(tiny(*custom("Slider"))).work


@needs_compiler
@pytest.mark.slow
def test_compiled_code_reads_tensors_that_were_uploaded_in_one_piece():
    values = {"flags": torch.tensor([True, False, True]), "rows": torch.randn(3, 5), "reward": torch.randn(3)}
    upload, owner = Upload(values, torch.device("cpu")), nn.Module()
    for name, tensor in (upload.on_device | {"out": torch.zeros(3, 5)}).items():
        owner.register_buffer(name, tensor)
    kernel = with_inductor(
        trace(owner, lambda: owner.out.copy_(owner.rows * owner.flags[:, None] + owner.reward[:, None]))
    )
    upload.send(values)
    kernel()
    torch.testing.assert_close(owner.out, values["rows"] * values["flags"][:, None] + values["reward"][:, None])


@needs_compiler
@pytest.mark.slow
def test_the_gpus_way_of_compiling_follows_eager_and_still_sees_divergence():
    job = tiny(*custom("Explodes"))
    compiled, eager = play(make_engine(job, way=lambda *kernel: with_inductor(trace(*kernel)))), play(make_engine(job))
    assert eager["env.totals"][-1] == 15
    torch.testing.assert_close(compiled, eager, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    "fault",
    [lambda x: x.add_(x.sum().item()), lambda x: x.add_(1 if x.sum() > 0 else 2), lambda x: x.add_(x[x > 0].sum())],
)
def test_tracing_refuses_what_would_break_a_cuda_graph(fault):
    owner = nn.Module()
    owner.register_buffer("x", torch.ones(3))
    with pytest.raises(Exception, match=r"(?i)depend|guard|_local_scalar_dense|nonzero|aten.index"):
        trace(owner, lambda: fault(owner.x))


@pytest.mark.parametrize("name", ["sac", "prioritised", "tdmpc2", "pufferlib", "chunks", "market"])
def test_warming_up_for_a_capture_leaves_no_trace(name):
    def warmed(owner, kernel):
        warm_up(owner, kernel)
        return kernel

    generator = torch.get_rng_state()
    engine = make_engine(VARIANTS[name], way=warmed)
    assert torch.equal(generator, torch.get_rng_state())
    assert_same(play(engine, 20), play(make_engine(VARIANTS[name]), 20))
    engine.learner.check_finite()


def test_tracing_puts_back_the_tensors_of_a_module_with_two_parents():
    shared = nn.Linear(2, 2)
    weight = shared.weight
    trace(nn.ModuleList([nn.Sequential(shared), nn.Sequential(shared)]), lambda: shared.weight.detach().add_(1))
    assert shared.weight is weight


def test_the_cache_builds_once_and_replaces_a_damaged_library(monkeypatch, tmp_path):
    monkeypatch.setenv("NOEIRA_CACHE_DIR", str(tmp_path))
    builds = []

    def build(folder):
        builds.append(folder / "library")
        builds[-1].write_bytes(b"whole")
        return builds[-1]

    path = cached_library("source", build)
    assert (cached_library("source", build), len(builds)) == (path, 1)
    path.write_bytes(b"who")
    assert (cached_library("source", build).read_bytes(), len(builds)) == (b"whole", 2)
    assert cached_library("other source", build) != path


@pytest.mark.slow
def test_with_no_compiler_it_says_so_once_and_runs_eagerly():
    command = [*NOEIRA, "train", *tiny("trainer.compile=true", "run_dir=run")]
    result = subprocess.run(command, env=os.environ | {"CXX": "no-such-compiler"}, capture_output=True, text=True)
    assert result.returncode == 0
    assert (result.stdout + result.stderr).count("No C++ compiler") == 1
    assert set(summary("run")["kernels"].values()) == {"eager"}
    fallbacks = [(entry["kernel"], entry["asked"], entry["ran"]) for entry in summary("run")["fallbacks"]]
    assert fallbacks == [("update", "compiled", "eager"), ("collect", "compiled", "eager")]
    assert "update ran as 'eager', not 'compiled'" in result.stdout.splitlines()[-1]
