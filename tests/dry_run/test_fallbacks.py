"""A run that cannot compile or capture goes on more slowly and says so at its end, or stops with advice."""

import pytest
import torch
from support import assert_same_run, custom, make_engine, rows, summary, tiny
from torch.torch_version import TorchVersion

from noeira_cli.kernels import compiler, runner
from noeira_cli.kernels.runner import CaptureError, capture
from noeira_cli.kernels.trace import Program

JOB = tiny("device=cuda", "total_steps=56", "run_dir=run")


def fallbacks():
    return [(entry["kernel"], entry["asked"], entry["ran"]) for entry in summary("run")["fallbacks"]]


@pytest.fixture
def waits_in_every_kernel(monkeypatch):
    call = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda program: (call(program), torch.cuda.synchronize()))


def test_a_kernel_that_does_not_compile_is_still_a_graph(cli, monkeypatch):
    def refuse(program, mode):
        raise AssertionError("in Inductor's scheduler")

    monkeypatch.setattr(runner, "with_inductor", refuse)
    status, out, err = cli("train", *JOB, "trainer.compile=true", "trainer.kernels=inductor")
    assert status == 0
    assert "The update kernel cannot run as 'compiled + CUDA graph'" in err
    assert fallbacks() == [(name, "compiled + CUDA graph", "CUDA graph") for name in ("update", "collect")]
    assert summary("run")["fallbacks"][0]["cause"] == "AssertionError: in Inductor's scheduler"
    assert "update ran as 'CUDA graph', not 'compiled + CUDA graph'" in out.splitlines()[-1]


def test_without_python_h_it_names_the_package(cli, monkeypatch):
    monkeypatch.setattr(compiler, "find_python_header", lambda: None)
    status, _, err = cli("train", *JOB, "trainer.compile=true")
    assert status == 0
    assert err.count("Python.h was not found") == 1
    assert "-dev" in err
    assert fallbacks() == [(name, "compiled + CUDA graph", "CUDA graph") for name in ("update", "collect")]


def test_after_a_failed_capture_the_run_is_the_eager_one(cli, monkeypatch, waits_in_every_kernel):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0"))
    status, out, _ = cli("train", *JOB)
    assert status == 0
    assert fallbacks() == [(name, "CUDA graph", "eager") for name in ("update", "collect")]
    assert "not permitted when stream is capturing" in summary("run")["fallbacks"][0]["cause"]
    assert "update ran as 'eager', not 'CUDA graph'" in out.splitlines()[-1]
    status, out, _ = cli("train", *JOB, "trainer.cuda_graph=false", "run_dir=eager")
    assert "fell back" not in out
    assert_same_run("run", "eager")


def test_an_older_torch_stops_after_a_failed_capture(cli, monkeypatch, waits_in_every_kernel):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0"))
    status, _, err = cli("train", *JOB)
    assert status == 1
    assert err.splitlines()[-1].endswith("cannot go on after a failed capture. Use trainer.cuda_graph=false.")
    assert summary("run")["status"] == "failed"
    assert cli("train", "resume=run", "trainer.cuda_graph=false")[0] == 0


def test_a_failed_capture_of_a_step_leaves_the_tasks_buffers_as_they_were():
    engine = make_engine(tiny(*custom("Match")), torch.device("cuda", 0))
    task = engine.collector.env.task
    buffer, step = task.x, task.step

    def rebinds_and_waits(action):
        task.x = task.x + 1
        torch.cuda.synchronize()
        return step(action)

    task.step = rebinds_and_waits
    with pytest.raises(CaptureError):
        capture(engine.collector, engine.collector.step_envs)
    assert task.x is buffer


def test_a_mujoco_tasks_python_state_is_never_frozen_into_a_graph(cli):
    job = tiny(*custom("SavesItsClock"), "env.physics=mjx", "device=cuda", "trainer.log_every=4", "run_dir=run")
    status, out, err = cli("train", *job, "total_steps=24", "trainer.learning_starts=8")
    assert status == 0
    assert "self.steps is Python state" in err
    assert fallbacks() == [("step", "CUDA graph", "eager")]
    assert "step ran as 'eager'" in out.splitlines()[-1]
    rewards = [row["mean_reward"] for row in rows("run")]
    assert rewards == [rewards[0] + step for step in range(6)]
