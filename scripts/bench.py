"""A job beside Stable-Baselines3, and the default one beside SBX and RLtools too, on the same settings.

Each runs in a process of its own, and they take turns of equal steps while the others wait, so a
noisy machine slows all alike. Compiling, warm-up and evaluation are not timed. The floor is measured
in the same rounds, and so are the turns on shared cores: two runs at once, and one beside a busy process.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import bench_jobs
from bench_jobs import JOBS

TITLES = {"sb3": "Stable-Baselines3", "sbx": "SBX", "rltools": "RLtools"}
EARLY = 20_000  # where the turns start, beside a late run
REST = 0.3  # idle threads spin for a moment before they sleep
ENVIRONMENT = dict(os.environ)  # from before noeira is imported, so that its thread settings do not reach its peers


class Worker:
    """A process that trains the job with one library. Making it waits for its warm-up, and `stack` ends it."""

    def __init__(self, command: list[str], folder: Path, stack: ExitStack, checkout: Path | None = None) -> None:
        self.log, self.peak = stack.enter_context(tempfile.TemporaryFile("w+")), 0.0  # noqa: SIM115
        environment = ENVIRONMENT | ({"PYTHONPATH": str(checkout.absolute())} if checkout else {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        command = [sys.executable, bench_jobs.__file__, *command]
        self.process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes))
        stack.callback(self.process.kill)
        self._rate()

    def turn(self) -> float:
        """Train for one turn, and return the steps a second."""
        print(file=self.process.stdin, flush=True)
        return self._rate()

    def _rate(self) -> float:
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            sys.exit(f"{' '.join(self.process.args[2:])} failed:\n{self.log.read()[-2000:]}")
        rate, self.peak = map(float, line.split())
        return rate


def slower_of_pair(pair: tuple[Worker, Worker]) -> float:
    """The rate of the slower of two turns at once. The faster worker goes on training until the slower one is done."""
    first_done, both_done = threading.Lock(), threading.Event()

    def run(worker: Worker) -> float:
        try:
            rate = worker.turn()
        finally:
            if not first_done.acquire(blocking=False):
                both_done.set()
        while not both_done.is_set():
            worker.turn()
        return rate

    with ThreadPoolExecutor(2) as threads:
        return min(threads.map(run, pair))


def beside_busy(worker: Worker) -> float:
    """The rate of a turn while another process keeps one core busy."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return worker.turn()
        finally:
            busy.kill()


def help_seconds() -> float:
    """The median time of `noeira --help`."""
    times = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "noeira_cli", "--help"], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def spread(values: list[float], form: str) -> str:
    """The median and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_floor(flops: float, speeds: list[float], products: list[list[float]]) -> None:
    """Each round's speed as a share of the floor, at the faster of that round's two rates."""
    blas, own = (statistics.median(rates) / 1e9 for rates in zip(*products, strict=True))
    print(f"products: {flops / 1e9:.3g} GFLOP a step; {blas:.0f} GFLOP/s in BLAS, {own:.0f} in noeira's own")
    shares = [speed * flops / max(rates) for speed, rates in zip(speeds, products, strict=True)]
    print(f"share of the floor: {spread(shares, '.0%')}")


def ratios(rates: list[float], others: list[float]) -> list[float]:
    """Round by round."""
    return [rate / other for rate, other in zip(rates, others, strict=True)]


def start_workers(flags: argparse.Namespace, folder: Path, stack: ExitStack) -> dict[str, list[Worker]]:
    """Start the workers one by one. Those that are also measured on shared cores come in pairs."""
    job = JOBS[flags.job]
    own = [*job.arguments.split(), *flags.overrides]
    plans = {"noeira": ("noeira", own, None)}
    if flags.late:
        plans["noeira, late"] = "noeira", [f"resume={flags.late.absolute()}"], None
    if flags.before:
        plans["noeira, before"] = "noeira", own, flags.before
    for peer in job.peers if flags.peers is None and not flags.late else flags.peers or ():
        if peer == "rltools" and not importlib.util.find_spec(peer):
            print("RLtools is left out: the bench extra installs it only for Linux on x86-64.")
        else:
            plans[TITLES[peer]] = peer, [], None
    workers = {}
    for name, (library, arguments, checkout) in plans.items():
        print(f"warming up {name} ...", flush=True)
        command = [flags.job, library, flags.device, str(EARLY if flags.late else job.first_timed), *arguments]
        paired = library in ("noeira", "sbx") and not (flags.alone or flags.late)
        workers[name] = [Worker(command, folder, stack, checkout) for _ in range(1 + paired)]
    return workers


def compare(flags: argparse.Namespace, folder: Path) -> None:
    """Let the workers take turns, and print the tables."""
    from floor import Floor

    floor, products = Floor([*JOBS[flags.job].arguments.split(), *flags.overrides, f"device={flags.device}"]), []
    alone, pair, busy = defaultdict(list), defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        workers = start_workers(flags, folder, stack)
        for index in range(flags.rounds):
            time.sleep(REST)
            products.append(floor.rates())
            for name, (worker, *twin) in workers.items():
                time.sleep(REST)
                alone[name].append(worker.turn())
                if twin:
                    pair[name].append(slower_of_pair((worker, *twin)))
                    busy[name].append(beside_busy(worker))
            print(
                f"round {index + 1}:", "; ".join(f"{name} {rates[-1]:.0f}" for name, rates in alone.items()), flush=True
            )

    print(f"\n{'alone':18} {'steps/s':>9} {'peak GB':>8}  noeira's ratio: median (range)")
    for name, rates in alone.items():
        ratio = spread(ratios(alone["noeira"], rates), ".2f") if name != "noeira" else ""
        print(f"{name:18} {statistics.median(rates):9.0f} {workers[name][0].peak / 1e9:8.2f}  {ratio}")
    for title, shared in {"slower of a pair": pair, "beside a busy one": busy}.items():
        if shared:
            print(f"\n{title:18} {'steps/s':>9}  share of its speed alone")
        for name, rates in shared.items():
            print(f"{name:18} {statistics.median(rates):9.0f}  {spread(ratios(rates, alone[name]), '.0%')}")
    print()
    print_floor(floor.flops_per_step, alone["noeira"], products)
    print(f"noeira --help: {help_seconds():.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for noeira alone, such as trainer.compile=false")
    parser.add_argument("--job", choices=JOBS, default="sac")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--peers", nargs="*", choices=TITLES, help="in place of the job's own")
    parser.add_argument("--alone", action="store_true", help="leave out the turns on shared cores")
    parser.add_argument("--before", type=Path, metavar="CHECKOUT", help="also run another checkout of noeira")
    parser.add_argument("--late", type=Path, metavar="RUN", help="compare with a long run, resumed in a scratch folder")
    with tempfile.TemporaryDirectory() as scratch:
        compare(parser.parse_args(), Path(scratch))
