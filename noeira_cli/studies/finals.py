"""A sweep's last stage: its best few trials run again on fresh seeds, which pick the winner and give its score."""

import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from noeira_cli.errors import write_line
from noeira_cli.report.display import number, print_table
from noeira_cli.runs.folder import read_summary, safe_name
from noeira_cli.runs.rows import score_of
from noeira_cli.studies.pool import Child, Pool
from noeira_cli.studies.sweep_plan import SweepPlan


def merits(returns: list[list[float]]) -> list[float]:
    """One number for each trial, from its return on each task. With one task, it is that return.

    With several, it is the mean of its places between each task's worst trial, at 0, and its best, at 1.
    """
    table = np.array(returns, ndmin=2)
    if table.shape[1] < 2:
        return table.ravel().tolist()
    spread = np.ptp(table, axis=0)
    return ((table - table.min(0)) / np.where(spread > 0, spread, 1)).mean(1).tolist()


class Finals:
    """Its runs are ordinary ones in `folder`, so one that is done is never repeated."""

    def __init__(self, plan: SweepPlan, folder: Path) -> None:
        self.plan, self.folder = plan, folder
        self._labels: list[int] = []

    def _folder(self, label: int, task: str, seed: int) -> Path:
        index = f"{list(self.plan.tasks).index(task)}-" * bool(task)
        return self.folder / f"trial-{label:03}" / safe_name(f"seed-{seed}-{index}{task}")

    def run(self, pool: Pool, finalists: dict[int, dict[str, Any]]) -> None:
        """Run these trials' settings, which are given by their labels, until all are done or a signal comes."""
        self._labels, seeds = list(finalists), self.plan.fresh_seeds
        waiting = [
            (label, self.plan.config(settings, cases[0]) | {"seed": seed, "run_dir": str(folder)})
            for label, settings in finalists.items()
            for task, cases in self.plan.tasks.items()
            for seed in seeds
            if read_summary(folder := self._folder(label, task, seed)).get("status") != "done"
        ]
        if waiting and pool.has_room:
            trials = ", ".join(map(str, finalists))
            write_line(sys.stdout, f"finals: {len(waiting)} runs of trials {trials}, on fresh seeds")
        started: dict[Child, str] = {}
        while pool.running or (waiting and pool.has_room):
            if waiting and pool.has_room:
                label, config = waiting.pop(0)
                name = f"trial {label}, seed {config['seed']}"
                started[pool.start(config, name, quiet=True)] = name
            elif (child := pool.wait()).failure and not pool.signal:
                write_line(sys.stdout, f"{started[child]} failed: {child.failure}")

    def returns(self) -> dict[int, list[list[float]]]:
        """By task and seed, for each finalist whose runs all ended with a score. The best comes first."""

        def score(folder: Path) -> float | None:
            summary = read_summary(folder)
            return score_of(summary)[0] if summary.get("status") == "done" else None

        found: dict[int, Any] = {
            label: [
                [score(self._folder(label, task, seed)) for seed in self.plan.fresh_seeds] for task in self.plan.tasks
            ]
            for label in self._labels
        }
        whole = {label: tasks for label, tasks in found.items() if all(None not in seeds for seeds in tasks)}
        means = [list(map(statistics.fmean, tasks)) for tasks in whole.values()]
        merit = dict(zip(whole, merits(means), strict=True))
        return {label: whole[label] for label in sorted(whole, key=lambda label: -merit[label])}

    def winner(self) -> int | None:
        """The label of the best finalist, if any has finished."""
        return next(iter(self.returns()), None)

    def report(self) -> None:
        """Print every final return, and the winner's mean."""
        if not (returns := self.returns()):
            return
        seeds, tasks = self.plan.fresh_seeds, [task or "return" for task in self.plan.tasks]
        print(f"\nOn the fresh seeds {', '.join(map(str, seeds))}:")
        cells = {
            label: [f"{_mean(one)} ({', '.join(map(number, one))})" for one in own] for label, own in returns.items()
        }
        print_table(["trial", *tasks], [[str(label), *row] for label, row in cells.items()])
        label, best = next(iter(returns.items()))
        print(f"The winner is trial {label}, with a return of {' / '.join(map(_mean, best))}.")


def _mean(returns: list[float]) -> str:
    return number(statistics.fmean(returns)) + (f" ± {number(statistics.stdev(returns))}" if returns[1:] else "")
