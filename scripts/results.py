"""Runs the learning benchmarks, and writes the results table in docs/performance.md with every seed.

Finished runs are reused and stopped ones resumed, so the script can be interrupted and run again.
Given cases, it rewrites only their rows. Given seeds, it prints the rows and leaves the docs alone.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
OUT = ROOT / "outputs" / "results"
ONE, THREE = (0,), (0, 1, 2)
RECALL = "env.task=examples/cue_recall.py:CueRecall agent=ppo total_steps=100_000 trainer.eval_episodes=200"
FAST = "experiment=half_cheetah_fast"
CASES = {
    "sac_full": ("env=half_cheetah agent=sac", ONE),
    "fast_cheetah": (FAST, THREE),
    "fast_hopper": (f"{FAST} env=hopper", THREE),
    "fast_walker": (f"{FAST} env=walker2d", THREE),
    "sac_cheetah": ("env=half_cheetah agent=sac total_steps=100_000", ONE),
    "td3_cheetah": ("env=half_cheetah agent=td3 total_steps=100_000", ONE),
    "ddpg_cheetah": ("env=half_cheetah agent=ddpg total_steps=100_000", ONE),
    "crossq_cheetah": ("env=half_cheetah agent=crossq total_steps=100_000 network.hidden=[256,256]", ONE),
    "ppo_cheetah": ("env=half_cheetah agent=ppo total_steps=2_000_000", THREE),
    "sac_hopper": ("env=hopper agent=sac total_steps=150_000 trainer.stop_at_return=1000", ONE),
    "sac_pendulum": ("env=pendulum agent=sac total_steps=15_000", THREE),
    "td3_pendulum": ("env=pendulum agent=td3 total_steps=20_000", THREE),
    "ddpg_pendulum": ("env=pendulum agent=ddpg total_steps=20_000", THREE),
    "crossq_pendulum": ("env=pendulum agent=crossq total_steps=10_000", THREE),
    "redq_pendulum": ("env=pendulum agent=redq total_steps=5_000", THREE),
    "tdmpc2_pendulum": ("env=pendulum agent=tdmpc2 total_steps=10_000 agent.num_samples=256 agent.iterations=4", ONE),
    "dqn_cartpole": ("env=cartpole agent=dqn total_steps=50_000", THREE),
    "ppo_cartpole": ("env=cartpole agent=ppo total_steps=300_000", THREE),
    "lstm_recall": (f"{RECALL} agent.use_rnn=true agent.bptt_horizon=16", THREE),
    "mlp_recall": (f"{RECALL} agent.bptt_horizon=16", THREE),
    "dqn_knapsack": ("env.task=examples/knapsack.py:Knapsack agent=dqn total_steps=40_000", THREE),
    "sac_quadruped": ("env.model=examples/quadruped/scene.xml agent=sac total_steps=120_000", ONE),
}


def summary(arguments: list[str], folder: Path) -> dict:
    """The summary of a finished run, training it first if need be."""
    file = folder / "summary.json"
    if not file.exists() or json.loads(file.read_text())["status"] != "done":
        started = (folder / "config.yaml").exists()
        rest = [f"resume={folder}", "trust=true"] if started else [*arguments, f"run_dir={folder}", "logger=none"]
        subprocess.run([sys.executable, "-m", "noeira_cli", "train", *rest], check=True, cwd=ROOT, stdout=sys.stderr)
    return json.loads(file.read_text())


def median_and_each(scores: list[float]) -> str:
    """A cell of the table."""
    shown = [f"{score:,.{0 if abs(score) >= 100 else 2}f}" for score in (statistics.median(scores), *scores)]
    return f"**{shown[0]}**" + (f" ({'; '.join(shown[1:])})" if len(scores) > 1 else "")


def row(case: str, seeds: list[int] | None, out: Path) -> str:
    """One line of the table."""
    command, own_seeds = CASES[case]
    runs = {seed: summary([*command.split(), f"seed={seed}"], out / f"{case}-{seed}") for seed in seeds or own_seeds}
    scores = [median_and_each([run[key] for run in runs.values()]) for key in ("eval_return", "best_eval_return")]
    return f"| `{command}` | {', '.join(map(str, runs))} | {' | '.join(scores)} |"


def record(rows: list[str], page: Path) -> None:
    """Put the rows in the page's table, in place of those for the same commands."""
    head, table, tail = re.split(r"(?<=<!-- results -->)\n|\n(?=<!-- end -->)", page.read_text())
    lines = table.splitlines()
    known = {line.split("`")[1]: line for line in lines[2:] + rows}
    ordered = [known[command] for command, _ in CASES.values() if command in known]
    page.write_text("\n".join([head, *lines[:2], *ordered, tail]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--out", type=Path, default=OUT)
    flags = parser.parse_args()
    if unknown := set(flags.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    rows = [row(case, flags.seeds, flags.out.absolute()) for case in flags.cases or CASES]
    print(*rows, sep="\n")
    if not flags.seeds:
        record(rows, ROOT / "docs" / "performance.md")
