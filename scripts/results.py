"""Runs the learning benchmarks and prints the docs' results table, with every seed.

Finished runs are reused and stopped ones resumed, so the script can be interrupted and run again.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
CASES = {
    "half_cheetah": "env=half_cheetah agent=sac total_steps=100_000",
    "hopper": "env=hopper agent=sac total_steps=150_000",
    "pendulum": "env=pendulum agent=sac total_steps=15_000",
    "cartpole": "env=cartpole agent=dqn total_steps=50_000",
    "knapsack": "env=custom env.task=examples/knapsack.py:Knapsack agent=dqn total_steps=40_000",
    "quadruped": "env=locomotion env.model=examples/quadruped/scene.xml total_steps=40_000",
}


def summary(arguments: list[str], folder: Path) -> dict:
    """The summary of a finished run, training it first if need be."""
    file = folder / "summary.json"
    if not file.exists() or json.loads(file.read_text())["status"] != "done":
        started = (folder / "config.yaml").exists()
        rest = [f"resume={folder}", "trust=true"] if started else [*arguments, f"run_dir={folder}", "logger=none"]
        subprocess.run([sys.executable, "-m", "noeira_cli", "train", *rest], check=True, cwd=ROOT, stdout=sys.stderr)
    return json.loads(file.read_text())


def row(case: str, seeds: list[int], out: Path) -> str:
    """One line of the table."""
    runs = [summary([*CASES[case].split(), f"seed={seed}"], out / f"{case}-{seed}") for seed in seeds]
    cells = [f"`{CASES[case]}`", ", ".join(map(str, seeds))]
    for key in ("eval_return", "best_eval_return"):
        scores = [run[key] for run in runs]
        shown = [f"{score:,.{0 if abs(score) >= 100 else 2}f}" for score in (statistics.median(scores), *scores)]
        cells.append(f"**{shown[0]}**" + (f" ({'; '.join(shown[1:])})" if len(scores) > 1 else ""))
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=ROOT / "outputs" / "results")
    flags = parser.parse_args()
    if unknown := set(flags.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    rows = [row(case, flags.seeds, flags.out.absolute()) for case in flags.cases or CASES]
    print("| `noeira train ...` | seeds | final evaluation | best evaluation |\n|---|---|---|---|", *rows, sep="\n")
