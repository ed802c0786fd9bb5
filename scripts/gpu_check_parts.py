"""The parts of gpu_check.py. Each fills in a report as it goes, and returns whether all went as asked."""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import bench

from noeira_cli.errors import first_line
from noeira_cli.system.files import write_text

ROOT = Path(__file__).parents[1]
CLOSING_SECONDS = 40
"""What the job needs beyond its own clock: to start, and for its last evaluation and save."""
WAYS = {
    "eager": "trainer.compile=false trainer.cuda_graph=false",
    "graph": "trainer.compile=false",
    "graph with tf32": "trainer.compile=false trainer.precision=tf32",
    "Inductor": "trainer.compile=true trainer.kernels=inductor",
    "generated": "trainer.compile=true trainer.kernels=triton",
}
PEERS = {"sb3": "stable_baselines3", "sbx": "sbx"}


class Report:
    """One part's findings, which are whole on disk at every moment."""

    def __init__(self, path: Path, found: dict[str, Any] | None = None) -> None:
        self.path, self.found = path, found or {}

    def update(self, **findings: Any) -> None:
        """Add or replace entries."""
        self.found |= findings
        write_text(self.path, json.dumps(self.found, indent=2) + "\n")

    def add(self, key: str, name: str, value: Any) -> None:
        """Add to the table `key`."""
        self.update(**{key: self.found.get(key, {}) | {name: value}})


def job(report: Report, settings: list[str], options: argparse.Namespace, deadline: float) -> bool:
    """`noeira train` with no cache, which stops itself in time if it cannot finish."""
    from noeira_cli.runs.folder import read_summary
    from noeira_cli.runs.rows import read_rows

    began = time.monotonic()
    limit = f"trainer.max_minutes={max(deadline - began - CLOSING_SECONDS, 1) / 60}"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "noeira_cli", "train", f"run_dir={folder}", "logger=none", limit, *settings]
        no_cache = os.environ | {"NOEIRA_CACHE_DIR": cache}
        with subprocess.Popen(command, env=no_cache, stdout=subprocess.PIPE, text=True) as run:
            assert run.stdout is not None
            for line in run.stdout:
                print(line, end="", flush=True)
                if line.startswith("kernels: "):
                    report.update(
                        kernels=line.removeprefix("kernels: ").strip(), ready_seconds=time.monotonic() - began
                    )
                elif line.startswith("step "):
                    report.update(last_row=list(read_rows(Path(folder, "metrics.jsonl")))[-1])
        summary = read_summary(Path(folder))
    report.update(wall_seconds=time.monotonic() - began, summary=summary)
    if run.returncode:
        return False
    as_asked = summary["devices"]["learner"].startswith("cuda") and not summary["fallbacks"]
    report.update(steps_per_second=summary["steps_per_second"], as_asked=as_asked, kernels=summary["kernels"])
    print(
        f"{report.found['gpu']}: {summary['steps_per_second'] or 0:,.0f} steps/s while learning; {summary['steps']:,} "
        f"steps in {report.found['wall_seconds']:.0f} s, of which {summary['compile_seconds']:.0f} s compiling. "
        f"{'Every' if as_asked else 'NOT every'} kernel ran as asked."
    )
    return as_asked


def graphs(report: Report, settings: list[str], options: argparse.Namespace, deadline: float) -> bool:
    """The job's speed in each way of running, and then the tests."""
    as_asked = True
    for way, chosen in WAYS.items():
        speed = _speed([*settings, *chosen.split()], options.seconds, learn=True)
        report.add("speeds", way, speed)
        print(f"{way}: {speed['steps_per_second']:,.0f} steps/s", flush=True)
        as_asked &= not speed["fallbacks"]
    if not settings:  # the peers are set up for the default job alone
        report.update(peers=_peers())
        print(f"peers, in steps/s: {report.found['peers']}", flush=True)
    return _tests(report, "test_gpu.py") and as_asked


def _peers() -> dict[str, float | str]:
    """Steps a second in the default job, as `make bench` sets it up for each, or why there is no figure."""
    found: dict[str, float | str] = {}
    for peer, package in PEERS.items():
        found[title := bench.TITLES[peer]] = "not installed"
        if importlib.util.find_spec(package):
            with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
                try:
                    worker = bench.Worker(
                        ["sac", peer, "cuda", str(bench.JOBS["sac"].first_timed)], Path(folder), stack
                    )
                    found[title] = statistics.median(worker.turn() for _ in range(3))
                except SystemExit as failure:
                    found[title] = str(failure)
    return found


def tiles(report: Report, settings: list[str], options: argparse.Namespace, deadline: float) -> bool:
    """One update's microseconds with each of `TILINGS`, as a graph, and then the tests."""
    from noeira_cli.config.load import resolve
    from noeira_cli.config.sources import SearchPath
    from noeira_cli.job.build import built
    from noeira_cli.kernels.gpu.kernel import TritonKernel
    from noeira_cli.kernels.gpu.verdict import trial
    from noeira_cli.kernels.plan.tiles import TILINGS
    from noeira_cli.kernels.runner import capture, traced_for_plan
    from noeira_cli.kernels.trace import trace
    from noeira_cli.report.display import Display

    right = True
    with Display() as display, built(resolve([*settings, "device=cuda"], SearchPath()), display) as (_, engine, _):
        owner, update = engine.collector, engine.kernels["update"]
        program, eager = traced_for_plan(owner, update), trace(owner, update)
        for name, tiling in TILINGS.items():
            try:
                kernel = TritonKernel(program, tiling)
            except Exception as error:  # such as overlapped launches, before Hopper
                found: Any = f"it cannot be built: {first_line(error)}"
            else:
                found = trial(owner, kernel, eager, capture)._asdict() | {"launches": kernel.source.launches}
                right &= found["fault"] is None
            report.add("tilings", name, found)
            print(f"{name}: {found}", flush=True)
    return _tests(report, "test_generated.py") and right


def sweep(report: Report, settings: list[str], options: argparse.Namespace, deadline: float) -> bool:
    """Acting, stepping and storing. Updates are left out, since they cost the same on every back end."""
    from noeira_cli.envs.physics import backends
    from noeira_cli.system.threads import physics_cores

    cores, rivals = physics_cores(), [backend for backend in backends.installed() if backend.on_device]
    absent = [name for name, backend in backends.BACKENDS.items() if not backend.installed]
    report.update(cores=cores, auto_takes_from={one.name: one.auto_from_envs(cores) for one in rivals}, absent=absent)
    as_asked, slowest = True, 0.0
    wins: dict[str, dict[int, bool]] = {backend.name: {} for backend in rivals}
    for count in map(int, options.sizes.split(",")):
        began, speeds = time.monotonic(), {}
        if began + 1.5 * slowest > deadline:
            report.add("sizes", str(count), "skipped for lack of time")
            continue
        for physics in (backends.NATIVE.name, *wins):
            chosen = [*settings, f"env.physics={physics}", f"env.num_envs={count}", "trainer.updates_per_step=1"]
            speeds[physics] = _speed([*chosen, "trainer.compile=false"], options.seconds, learn=False)
            report.add("sizes", str(count), speeds)
            print(f"{count:,} environments, {physics}: {speeds[physics]['steps_per_second']:,.0f} steps/s", flush=True)
            as_asked &= not speeds[physics]["fallbacks"]
        for name, own in wins.items():
            own[count] = speeds[name]["steps_per_second"] > speeds[backends.NATIVE.name]["steps_per_second"]
        report.update(wins_from={name: crossover(own) for name, own in wins.items()})
        slowest = max(slowest, time.monotonic() - began)
    for backend in rivals:
        start, threshold = report.found["wins_from"][backend.name], backend.auto_from_envs(cores)
        verdict = f"faster from {start:,} environments" if start else "slower even at the largest size"
        rule = f"may take it from {threshold:,}" if threshold else "never takes it"
        print(f"{backend.title} is {verdict}. On these {cores} cores, env.physics=auto {rule}.")
    for name in absent:
        print(f"{name} is not installed, so it was not timed.")
    return as_asked


def crossover(wins: dict[int, bool]) -> int | None:
    """The smallest size above all those at which native physics won."""
    last_loss = max((count for count, won in wins.items() if not won), default=0)
    return min((count for count in wins if count > last_loss), default=None)


def profile(report: Report, settings: list[str], options: argparse.Namespace, deadline: float) -> bool:
    """What `noeira profile` measures. The trace goes beside the report."""
    from noeira_cli.config.load import resolve
    from noeira_cli.config.sources import SearchPath
    from noeira_cli.report.display import Display
    from noeira_cli.studies.profile import profile

    found = profile(resolve([*settings, "device=cuda"], SearchPath()), 10, options.out / "trace.json", Display())
    kernels = [{"name": name, "calls": calls, "seconds": seconds} for name, calls, seconds in found.operators[:40]]
    report.update(steps=found.steps, seconds=found.seconds, phase_seconds=found.phases, gpu_kernels=kernels)
    for phase, seconds in found.phases.items():
        print(f"{phase}: {1e3 * seconds:,.1f} ms of {1e3 * found.seconds:,.1f}")
    report.update(fallbacks=found.fallbacks)
    return not found.fallbacks


def nccl(report: Report, settings: list[str], options: argparse.Namespace, deadline: float) -> bool:
    """Its own part, since a fault in NCCL can hang the process."""
    return _tests(report, "test_nccl.py")


def _speed(settings: list[str], seconds: float, learn: bool) -> dict[str, Any]:
    """Steps a second in a run's steady state, with no logging, evaluation or saving."""
    import torch

    from noeira_cli.config.load import resolve
    from noeira_cli.config.sources import SearchPath
    from noeira_cli.job.build import built
    from noeira_cli.report.display import Display

    config = resolve([*settings, "device=cuda", "trainer.learning_starts=0"], SearchPath())
    with Display() as display, built(config, display) as (_, engine, _):
        engine.prepare(config["total_steps"], display)
        engine.reset()
        iteration = updates = 0
        for limit in (seconds / 5, seconds):  # the first pass warms up
            first, began = iteration, time.perf_counter()
            while iteration < first + 2 or time.perf_counter() - began < limit:
                updates += engine.iterate(iteration, updates, 0 if learn else sys.maxsize)
                iteration += 1
            torch.cuda.synchronize()
        rate = (iteration - first) * engine.stride / (time.perf_counter() - began)
        engine.release()
    return {"steps_per_second": rate, "kernels": engine.described_modes(), "fallbacks": engine.preparer.fallbacks}


def _tests(report: Report, file: str) -> bool:
    command = [sys.executable, "-u", "-m", "pytest", "--verbosity=1", "--color=no", f"tests/gpu/{file}"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as tests:
        assert tests.stdout is not None
        for line in tests.stdout:
            print(line, end="", flush=True)
            if result := re.match(r"\S+::(.+) (PASSED|FAILED|ERROR|SKIPPED)", line):
                report.add("tests", result[1], result[2].lower())
    return tests.returncode == 0 and set(report.found.get("tests", {}).values()) == {"passed"}


PARTS = {"job": job, "graphs": graphs, "tiles": tiles, "sweep": sweep, "profile": profile, "nccl": nccl}
