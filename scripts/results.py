"""Runs the learning benchmarks, and keeps each run's curve in docs/results.jsonl. result_tables.py shows them.

A run that the file already has with today's settings is skipped, and a stopped one is resumed. So several copies of
the script can share the cases between them, and each can be interrupted.
"""

import argparse
import json
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from result_cases import CASES, TABLES

from noeira_cli.config.compose import compose
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import to_plain
from noeira_cli.runs.folder import read_summary
from noeira_cli.runs.rows import read_rows
from noeira_cli.system.yaml_files import flatten

ROOT = Path(__file__).parents[1]
DATA = ROOT / "docs" / "results.jsonl"
_LEARNING = re.compile(r"(env|agent|network|replay|trainer)\.|total_steps")

Curve = list[tuple[float, int, float]]
"""Each evaluation's seconds since the command, step and return."""


class Result(NamedTuple):
    """One run, and one line of the data."""

    case: str
    seed: int
    commit: str
    device: str
    processor: str
    final: float
    best: float
    curve: Curve
    settings: dict[str, Any]

    def is_stale(self) -> bool:
        """Whether its case would now give one of its settings another value."""
        today = settings_of(self.case, self.device)
        return any(today.get(key, value) != value for key, value in self.settings.items())


def settings_of(case: str, device: str) -> dict[str, Any]:
    """Those of the case's settings that can change what it learns."""
    config = flatten(to_plain(compose([*CASES[case].command.split(), f"device={device}"], SearchPath())))
    return {key: value for key, value in config.items() if _LEARNING.match(key)}


def read(file: Path) -> dict[tuple[str, int], Result]:
    """The last result of each case and seed."""
    results = (Result(**json.loads(line)) for line in file.read_text().splitlines())
    return {(result.case, result.seed): result for result in results}


def processor(device: str) -> str:
    """The name of the card, or of the CPU with the numbers that tell its generation."""
    if device == "cuda":
        import torch

        return torch.cuda.get_device_name()
    about = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" not in about:
        return platform.machine()
    return f"{about['model name']} (family {about['cpu family']}, model {about['model']})"


def present_commit() -> str:
    """The checkout's commit, which must hold all of the code that runs."""
    if subprocess.check_output(["git", "status", "--porcelain", "noeira_cli", "examples"], cwd=ROOT):
        sys.exit("A result records its commit, so commit your changes to noeira_cli and examples first.")
    return subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=ROOT, text=True).strip()


def measure(case: str, seed: int, device: str, commit: str) -> Result:
    """Train on one thread, which also evaluates."""
    folder = ROOT / "outputs" / "results" / commit / f"{case}-{seed}-{device}"
    command = [sys.executable, "-m", "noeira_cli", "train", *CASES[case].command.split(), f"seed={seed}"]
    command += [f"device={device}", f"run_dir={folder}", "resume=auto", "logger=none"]
    command += ["trainer.threads=1", "trainer.eval_workers=0"] if device == "cpu" else []
    began = time.monotonic()
    subprocess.run(command, check=True, cwd=ROOT, stdout=sys.stderr)
    starting = max(time.monotonic() - began - read_summary(folder)["seconds"], 0)
    rows = (row for row in read_rows(folder / "metrics.jsonl") if "eval_return" in row)
    curve = [(round(starting + row["time"], 1), int(row["step"]), round(row["eval_return"], 3)) for row in rows]
    scores = [score for _, _, score in curve]
    return Result(
        case, seed, commit, device, processor(device), scores[-1], max(scores), curve, settings_of(case, device)
    )


def main() -> None:
    """Run what is asked for, and add each result to the data as it ends."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"tables or cases, of {', '.join(TABLES | CASES)}; all by default")
    parser.add_argument("--seeds", type=int, nargs="+", help="by default, those that the table shows")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--again", action="store_true", help="also run those that an earlier commit measured")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--commit", help="that of this copy of the code, if it is not a git checkout")
    flags = parser.parse_args()
    if unknown := set(flags.names) - {*TABLES, *CASES}:
        parser.error(f"there is no table or case {min(unknown)!r}")
    commit = flags.commit or present_commit()
    flags.data.touch()
    for case in (case for name in flags.names or TABLES for case in TABLES.get(name, [name])):
        for seed in flags.seeds or CASES[case].seeds:
            known = read(flags.data).get((case, seed))
            if not known or known.is_stale() or (flags.again and known.commit != commit):
                result = measure(case, seed, flags.device, commit)
                with flags.data.open("a") as data:
                    data.write(json.dumps(result._asdict(), separators=(",", ":")) + "\n")
                print(case, f"seed {seed}", "ends at {:.0f} s, step {:,}, return {:,.2f}".format(*result.curve[-1]))


if __name__ == "__main__":
    main()
