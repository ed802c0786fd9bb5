"""Measures what `experiment=fast` is compared with, and keeps it in docs/sbx.json. Run nothing else meanwhile.

SBX's SAC first trains for 100,000 steps on HalfCheetah, on every core. The time that it takes is the limit for all
other runs: its own on the other tasks, which get one core each, and those of results.py's table `fast`.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import cycle

from result_cases import FAST
from results import ROOT, Curve, processor

BASELINE = ROOT / "docs" / "sbx.json"
TIMED = "HalfCheetah-v5"


def curve(env_id: str, cores: list[int], limit: str) -> Curve:
    """Run sbx_curve.py on those cores."""
    command = ["taskset", "--cpu-list", ",".join(map(str, cores)), sys.executable, str(ROOT / "scripts/sbx_curve.py")]
    points = json.loads(subprocess.check_output([*command, env_id, limit]))
    return [(round(seconds, 1), step, round(score, 1)) for seconds, step, score in points]


def main() -> None:
    """Measure the limit, and then the other tasks' curves, as many at a time as there are cores."""
    cores = sorted(os.sched_getaffinity(0))
    curves = {TIMED: curve(TIMED, cores, "--steps=100000")}
    seconds = curves[TIMED][-1][0]
    others = [case.env_id for case in FAST.values() if case.env_id not in (None, TIMED)]
    with ThreadPoolExecutor(len(cores)) as pool:
        measured = pool.map(lambda env_id, core: curve(env_id, [core], f"--seconds={seconds}"), others, cycle(cores))
        curves |= dict(zip(others, measured, strict=True))
    about = {"version": version("sbx-rl"), "processor": processor("cpu"), "seconds": seconds}
    BASELINE.write_text(json.dumps(about | {"curves": curves}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
