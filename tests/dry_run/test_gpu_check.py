"""`make gpu-check`, so that a real card's few minutes are not spent on a fault in the script."""

import argparse
import importlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, custom, tiny

from noeira_cli.kernels.plan.tiles import Tiling

SCRIPT = [sys.executable, ROOT / "scripts/gpu_check.py", "--out=found", "--seconds=0.01", "--sizes=4"]
JOB = [word for word in tiny(*custom("Slider"), "total_steps=80", "network.hidden=[8]") if word != "device=cpu"]


def found(part):
    return json.loads(Path(f"found/{part}.json").read_text())


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("gpu_check_parts")


def run_here(parts, name, *settings):
    """A part without the process that the script would start for it."""
    Path("found").mkdir(exist_ok=True)
    options = argparse.Namespace(out=Path("found"), seconds=0.01, sizes="4")
    report = parts.Report(Path(f"found/{name}.json"), {"gpu": "pretend"})
    return parts.PARTS[name](report, [*JOB, *settings], options, deadline=10**9)


def test_the_job_comes_first(with_gpu, parts):
    assert list(parts.PARTS) == ["job", "graphs", "tiles", "sweep", "profile", "nccl"]
    result = subprocess.run([*SCRIPT, "job", *JOB], env=with_gpu, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "Every kernel ran as asked" in result.stdout
    report = found("job")
    assert (report["status"], report["gpu"], report["last_row"]["step"]) == ("passed", "a pretend GPU", 80)
    assert report["steps_per_second"] > 0


def test_the_job_fails_if_a_kernel_fell_back(with_gpu, parts, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", with_gpu["PYTHONPATH"])
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not run_here(parts, "job", "trainer.compile=true", "trainer.cuda_graph=false")
    assert found("job")["summary"]["status"] == "done"
    assert found("job")["as_asked"] is False


def test_a_part_that_runs_out_of_time_is_ended(parts, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "sweep", "--out=found", "--minutes=0.002"])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert importlib.import_module("gpu_check").main() == 1
    assert found("sweep") == {"status": "out of time"}


def test_without_a_gpu_it_says_so():
    result = subprocess.run(SCRIPT, capture_output=True, text=True)
    assert result.returncode == 2
    assert "make gpu-dry-run" in result.stderr


def test_the_speeds_are_of_the_ways_that_they_name(parts, monkeypatch):
    monkeypatch.setattr(parts, "_tests", lambda report, file: (ROOT / "tests/gpu" / file).exists())
    assert run_here(parts, "graphs", "agent=ddpg", "trainer.updates_per_step=1")
    ways = {name: speed["kernels"]["update"] for name, speed in found("graphs")["speeds"].items()}
    assert (ways["eager"], ways["graph"]) == ("eager", "CUDA graph")
    assert (ways["Inductor"], ways["generated"]) == tuple(
        f"compiled + CUDA graph ({by})" for by in ("inductor", "triton")
    )


def test_a_peer_that_is_installed_is_timed_on_the_default_job(parts, monkeypatch):
    commands = []
    monkeypatch.setattr(parts.importlib.util, "find_spec", lambda name: name == "sbx" or None)
    monkeypatch.setattr(parts.bench.Worker, "__init__", lambda worker, command, *_: commands.append(command))
    monkeypatch.setattr(parts.bench.Worker, "turn", lambda worker: 7.0)
    assert parts._peers() == {"Stable-Baselines3": "not installed", "SBX": 7.0}
    assert commands == [["sac", "sbx", "cuda", "11000"]]


def test_each_tiling_is_tried(parts, monkeypatch):
    monkeypatch.setattr(parts, "_tests", lambda report, file: (ROOT / "tests/gpu" / file).exists())
    tilings = {"small": Tiling(rows=16), "impossible": Tiling(rows=17, columns=0)}
    monkeypatch.setattr("noeira_cli.kernels.plan.tiles.TILINGS", tilings)
    assert run_here(parts, "tiles", "agent=ddpg")
    tried = found("tiles")["tilings"]
    assert tried["small"]["fault"] is None and 0 < tried["small"]["launches"] < 16 < tried["small"]["generated"]
    assert "cannot be built" in tried["impossible"]


def test_the_sweep_finds_where_gpu_physics_begins_to_win(parts):
    assert run_here(parts, "sweep")
    speeds = found("sweep")["sizes"]["4"]
    assert [speeds[name]["kernels"].get("step") for name in ("mujoco", "mjx", "warp")] == [None, *["CUDA graph"] * 2]
    assert parts.crossover({32: False, 512: True, 1024: False, 4096: True, 2048: True}) == 2048
    assert parts.crossover({32: True, 2048: False}) is None


def test_the_profile_has_every_phase(parts):
    assert run_here(parts, "profile")
    assert set(found("profile")["phase_seconds"]) == {"act", "physics", "store", "update"}


def test_the_nccl_part_lists_its_tests_and_skipped_ones_do_not_pass(parts):
    assert not run_here(parts, "nccl")  # its pytest has no GPU
    assert list(found("nccl")["tests"].values()) == ["skipped"] * 3
