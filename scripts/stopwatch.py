"""Wall-clock times from typing a command, so start-up, compiling and evaluation all count.

start: to the first update of the default job and of the fast recipe, with an empty cache and then with a warm one.
fast:  to an evaluation of 5,000 with experiment=half_cheetah_fast.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from noeira_cli.runs.rows import read_rows

ROOT = Path(__file__).parents[1]
GOAL, RECIPE = 5_000, "experiment=half_cheetah_fast"


def wait_for(
    arguments: list[str], wanted: Callable[[dict], bool], cache: Path, checkout: Path = ROOT
) -> tuple[float, dict | None]:
    """The seconds until a run logs a wanted row, and that row. They are infinite if it ends without one."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "noeira_cli", "train", *arguments, f"run_dir={folder}"]
        environment = os.environ | {"NOEIRA_CACHE_DIR": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache / "torch")}
        began, run = (
            time.monotonic(),
            subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.DEVNULL),
        )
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


def start(caches: Path, rounds: int, before: Path | None) -> None:
    """Time both jobs' starts, in this checkout and in `before`."""
    checkouts = {"now": ROOT} | ({"before": before} if before else {})
    for arguments, _, (name, checkout) in itertools.product([[], [RECIPE]], range(rounds), checkouts.items()):
        cache = Path(tempfile.mkdtemp(dir=caches))
        cold, warm = (wait_for(arguments, updated, cache, checkout)[0] for _ in range(2))
        print(f"{' '.join(arguments) or 'the default job'}, {name}: {cold:.1f} s cold, {warm:.1f} s warm", flush=True)


def fast(cache: Path, seeds: list[int]) -> None:
    """Time the recipe on each seed."""
    times = []
    wait_for([RECIPE], updated, cache)  # fills the cache
    for seed in seeds:
        seconds, row = wait_for([RECIPE, f"seed={seed}"], lambda row: row.get("eval_return", 0) >= GOAL, cache)
        times.append(seconds)
        outcome = f"{row['eval_return']:,.0f} at step {row['step']:,} after {seconds:.1f} s" if row else "never"
        print(f"seed {seed}: {outcome}", flush=True)
    print(f"median {statistics.median(times):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["start", "fast"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--before", type=Path, metavar="CHECKOUT", help="another checkout, to start in turns with")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if flags.what == "start":
            start(Path(scratch), flags.rounds, flags.before)
        else:
            fast(Path(scratch), flags.seeds)
