"""Wall-clock times from typing a command, so start-up, compiling and evaluation all count.

start: to the default job's first update, with an empty cache and then with a warm one.
fast:  to an evaluation of 5,000 with experiment=half_cheetah_fast.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from noeira_cli.report.metrics_file import read_rows

GOAL = 5_000


def wait_for(arguments: list[str], wanted: Callable[[dict], bool], cache: Path) -> tuple[float, dict | None]:
    """The seconds until a run logs a wanted row, and that row. They are infinite if it ends without one."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "noeira_cli", "train", *arguments, f"run_dir={folder}"]
        environment = os.environ | {"NOEIRA_CACHE_DIR": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache / "torch")}
        began, run = time.monotonic(), subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        try:
            while True:
                status = run.poll()
                if row := next(filter(wanted, read_rows(Path(folder) / "metrics.jsonl")), None):
                    return time.monotonic() - began, row
                if status is not None:
                    return (float("inf"), None) if status == 0 else sys.exit(f"The run failed with status {status}.")
                time.sleep(0.2)
        finally:
            run.kill()
            run.wait()


def updated(row: dict) -> bool:
    """The first such row also holds an evaluation, so the update itself came a little sooner."""
    return row["updates"] > 0


def start(cache: Path) -> None:
    """Time the default job's start."""
    for state in ("cold", "warm", "warm", "warm"):
        print(f"{state} cache: first update within {wait_for([], updated, cache)[0]:.1f} s", flush=True)


def fast(cache: Path, seeds: list[int]) -> None:
    """Time the recipe on each seed."""
    recipe, times = "experiment=half_cheetah_fast", []
    print(f"cold cache: first update within {wait_for([recipe], updated, cache)[0]:.1f} s", flush=True)
    for seed in seeds:
        seconds, row = wait_for([recipe, f"seed={seed}"], lambda row: row.get("eval_return", 0) >= GOAL, cache)
        times.append(seconds)
        outcome = f"{row['eval_return']:,.0f} at step {row['step']:,} after {seconds:.1f} s" if row else "never"
        print(f"seed {seed}: {outcome}", flush=True)
    print(f"median {statistics.median(times):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["start", "fast"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        start(Path(scratch)) if flags.what == "start" else fast(Path(scratch), flags.seeds)
