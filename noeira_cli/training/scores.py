"""A run's evaluations: plays them in this process, and keeps the latest score and the best."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from noeira_cli.envs.env import Env
from noeira_cli.errors import log
from noeira_cli.evaluation.episodes import describe_divergence, run_episodes
from noeira_cli.evaluation.policies import GpuPlanner, Policy, moved_to_cpu
from noeira_cli.report.display import Display
from noeira_cli.runs.rows import Row, merit
from noeira_cli.system.signals import Signals
from noeira_cli.training.checkpointer import Checkpointer, Progress, Snapshot, State
from noeira_cli.training.engine import Engine

# After a signal, an evaluation gets this long. A planner's can take minutes, which a pre-empted job does not have.
EVALUATION_GRACE_SECONDS = 5


@dataclass
class Scores:
    """Writes the scores into `progress`, which is the loop's. Only the leading rank evaluates."""

    engine: Engine
    env: Env
    progress: Progress
    checkpoints: Checkpointer
    signals: Signals
    display: Display

    def __post_init__(self) -> None:
        engine, leads = self.engine, self.checkpoints.ranks.leads
        self.policy, self.planner = engine.learner.policy(), None
        if engine.device.type == "cuda" and engine.learner.plans_actions and leads:
            assert isinstance(self.policy, Policy)
            self.planner = GpuPlanner(self.policy, self.env)
        self.seconds = 0.0
        """How long training has stood still for evaluations and films."""

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Count the block's time as evaluation's, and not as learning's."""
        began = time.monotonic()
        try:
            with self.engine.timer.phase("evaluate", host_clock=True):
                yield
        finally:
            self.seconds += time.monotonic() - began

    def play(self, episodes: int, watch: Callable[[], None] | None = None, task: State | None = None) -> dict[str, Any]:
        """Run episodes, with the shared state of `task` or of the task in training. A signal raises `Interrupted`."""
        planner, check = self.planner, functools.partial(self.signals.check, EVALUATION_GRACE_SECONDS)
        with self.timed(), contextlib.nullcontext() if planner else moved_to_cpu(self.policy):
            self.env.adopt(self.engine.collector.env.task.state_dict() if task is None else task)
            policy, report = planner or self.policy, self.display.progress
            return run_episodes(policy, self.env, episodes, self.engine.seed, watch, check, report)

    def record(self, result: dict[str, Any], steps: int) -> Row:
        """Take the episodes of step `steps` as the latest evaluation, and return its entries for a row."""
        progress = self.progress
        score, diverged, success = result["mean_return"], result["diverged"], result.get("success_rate")
        progress.eval_return, progress.eval_diverged, progress.eval_success_rate = score, diverged, success
        if diverged:
            log.warning(f"At step {steps:,}, {describe_divergence(diverged, len(result['lengths']))}")
        row: Row = {"eval_diverged": diverged} if diverged else {}
        if score is not None:
            row |= {} if success is None else {"eval_success_rate": success}
            each = {f"{tag}/eval_return": own["mean_return"] for tag, own in result.get("policies", {}).items()}
            each |= {f"eval_task/{name}": mean for name, mean in result["metrics"].items()}
            row = {"eval_return": score, "eval_std": result["std_return"]} | each | row
        return row

    def save_if_best(self, row: Row, then: Progress, snapshot: Snapshot | None = None) -> None:
        """Rank an evaluation by `trainer.best_by`, and then by its return. One without that metric ranks lowest.

        `then` has the counters of the evaluated step, and `snapshot` its tensors if training has gone on since.
        """
        if "eval_return" not in row:
            return
        best_by = self.engine.settings.best_by
        progress, score, value = self.progress, row["eval_return"], merit(best_by, row)
        if value is None and progress.best_return is None:
            name = best_by.replace("eval_success_rate", "is_success").replace("success_rate", "is_success")
            log.warning(f"No evaluation episode gave {name}. Until one does, the return picks best.pt.")
        ours, best = (-math.inf if one is None or math.isnan(one) else one for one in (value, progress.best_merit))
        if progress.best_return is None or (ours, score) > (best, progress.best_return):
            success, diverged = row.get("eval_success_rate"), int(row.get("eval_diverged", 0))
            scored: dict[str, Any] = {"eval_return": score, "eval_diverged": diverged, "eval_success_rate": success}
            scored |= {name.replace("eval", "best"): one for name, one in scored.items()} | {"best_merit": value}
            if self.checkpoints.save_best(replace(then, **scored), snapshot):
                vars(progress).update(scored)
