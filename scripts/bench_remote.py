"""What the remote logger costs the default job when its server misbehaves, and whether sync repairs the record.

One job for each fault, and one with no logger, take turns of one row each. Rows come eight times as often
as by default. A second job with no logger shows the noise. The server is the tests' own, on loopback.
"""

import argparse
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from server import Server, points_of

FAULTS = {"no logger": None, "no logger again": None, "healthy": 200, "hangs": "hang", "500": 500}
FAULTS |= {"429": (429, {"Retry-After": "1"}), "401": 401, "drops connections": "drop", "goes away and returns": 200}


def work(folder: str) -> None:
    """Train, and after each row report the turn's seconds and wait. The logger's thread runs on meanwhile."""
    from noeira_cli import load_config, train

    pipe, began = os.fdopen(os.dup(1), "w"), 0.0
    os.dup2(2, 1)

    def turn(_: dict) -> bool:
        nonlocal began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(time.perf_counter() - began, logger_seconds(), peak, file=pipe, flush=True)
        stop = not sys.stdin.readline()
        began = time.perf_counter()
        return stop

    job = "trainer.learning_starts=128 trainer.log_every=128 trainer.eval_every=0 trainer.eval_episodes=1"
    train(load_config([*job.split(), f"run_dir={folder}"]), turn)


def logger_seconds() -> float:
    """The CPU time of the logger's thread."""
    threads = [thread for thread in threading.enumerate() if thread.name == "noeira-remote"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def main(rounds: int, root: Path) -> bool:
    """Whether every server ended with every point."""
    servers = {name: Server(lambda path, fault=fault: fault) for name, fault in FAULTS.items() if fault}
    settings = {name: {"NOEIRA_CLOUD_URL": servers[name].url if fault else ""} for name, fault in FAULTS.items()}
    settings = {name: os.environ | values | {"NOEIRA_CLOUD_API_KEY": "key"} for name, values in settings.items()}
    workers, turns = {}, {name: [] for name in FAULTS}
    for name in FAULTS:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, __file__, "--worker", str(root / name)]
        workers[name] = subprocess.Popen(command, env=settings[name], text=True, **pipes)
        workers[name].stdout.readline()
    for index in range(rounds):
        if index in (rounds // 3, 2 * rounds // 3):
            (
                servers["goes away and returns"].stop
                if index == rounds // 3
                else servers["goes away and returns"].start
            )()
        for name in random.Random(index).sample(list(FAULTS), len(FAULTS)):
            time.sleep(0.03)
            print(file=workers[name].stdin, flush=True)
            turns[name].append([float(value) for value in workers[name].stdout.readline().split()])
    whole = True

    print("| server | time, to no logger | logger's CPU | peak MB: start, end | after `sync` |\n|---|--:|--:|--:|---|")
    for name, worker in workers.items():
        worker.stdin.close()
        worker.wait()
        verdict = ""
        if name in servers:
            servers[name].answer = lambda path: 200
            command = [sys.executable, "-m", "noeira_cli", "sync", f"run={root / name}"]
            subprocess.run(command, env=settings[name], check=True, capture_output=True)
            complete = servers[name].points() == points_of(root / name)
            verdict, whole = "every point, once" if complete else "INCOMPLETE", whole and complete
        ratio = statistics.median(a[0] / b[0] for a, b in zip(turns[name], turns["no logger"], strict=True))
        (_, cpu_before, first), (_, cpu_after, last) = turns[name][0], turns[name][-1]
        share = max(cpu_after - cpu_before, 0) / sum(turn[0] for turn in turns[name])
        print(f"| {name} | {ratio - 1:+.1%} | {share:.2%} | {first / 1024:.0f}, {last / 1024:.0f} | {verdict} |")
    return whole


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.worker:
        work(flags.worker)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(0 if main(flags.rounds, Path(scratch)) else 1)
