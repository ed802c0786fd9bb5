"""Saves and restores a run on every rank: the engine's tensors, the loop's counters and the rows still unlogged."""

from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from noeira_cli.errors import RunError, log
from noeira_cli.runs import upgrade
from noeira_cli.runs.checkpoints import Checkpoint
from noeira_cli.runs.rows import Row, is_evaluation, score_of
from noeira_cli.runs.run import Run
from noeira_cli.training.distributed import snapshots
from noeira_cli.training.distributed.ranks import Ranks
from noeira_cli.training.engine import Engine
from noeira_cli.training.preparation import Choices

State = dict[str, Any]
"""A module's `state_dict`."""
Snapshot = dict[str, Any]
"""The entries of a checkpoint that come from the engine. `state` is the collector's."""


def snapshot_of(engine: Engine) -> Snapshot:
    """The engine as it is now. The tensors are its own, and change as it trains."""
    return {"state": dict(engine.collector.state_dict())} | engine.saved()


@dataclass
class Progress:
    """The loop's counters. With the collector's tensors, they are all that a resume needs."""

    steps: int = 0
    updates: int = 0
    updates_from: int = 0
    logged_at: int = 0
    diverged: int = 0
    eval_return: float | None = None
    best_return: float | None = None
    eval_diverged: int = 0
    """How many episodes diverged in the latest evaluation. `best_diverged` is that count for the best one."""
    best_diverged: int = 0
    eval_success_rate: float | None = None
    best_success_rate: float | None = None
    """That of the best evaluation, which `trainer.best_by` picks."""
    best_merit: float | None = None
    """Its value of that metric, signed so that higher is better."""
    seconds: float = 0.0
    learning_steps: int = 0
    learning_seconds: float = 0.0
    compile_seconds: float = 0.0


class HeldRow(TypedDict):
    """A row that is not logged yet. If it lacks an evaluation, it has the counters and a snapshot of its step."""

    row: Row
    progress: dict[str, Any] | None
    snapshot: Snapshot | None


class Checkpointer:
    """Every rank calls each method but `save_best`. Only the leader has a `run`, and the others send it their state."""

    def __init__(self, run: Run | None, engine: Engine, ranks: Ranks) -> None:
        self.run, self.engine, self.ranks = run, engine, ranks
        self.resumed = run.resumed if run else None

    def saved_progress(self) -> Progress | None:
        """Return the counters of the checkpoint that the run resumes from, or None for a new run."""
        engine, progress, kernels = self.engine, None, None
        if self.run and self.resumed:
            checkpoint, summary = self.resumed.checkpoint, self.run.earlier_summary
            progress = Progress(**checkpoint["progress"])
            kernels = Choices(**upgrade.kernels(checkpoint, summary, engine.device.type, engine.worth_compiling))
        engine.earlier, progress = self.ranks.share((kernels, progress))
        return progress

    def restore(self, progress: Progress) -> None:
        """Load that checkpoint into the engine, and adjust `progress` to what could be loaded."""
        collector, learner = self.engine.collector, self.engine.learner
        checkpoint, path, replay = None, None, None
        if self.run and self.resumed:  # only the leader reads the files
            checkpoint, path = self.resumed.checkpoint, self.resumed.path
            replay = (self.resumed.replay, checkpoint["replay"]["bytes"]) if self.resumed.replay else None
            best = self.run.store.best_score(self.run.config)
            progress.best_return, progress.best_diverged, progress.best_success_rate, progress.best_merit = best
            evaluations = list(filter(is_evaluation, self.run.metrics.rows))
            if checkpoint["held"] and evaluations:  # some may have ended after it was saved
                progress.eval_return, progress.eval_diverged = score_of(evaluations[-1])
                progress.eval_success_rate = evaluations[-1].get("eval_success_rate")
        snapshots.restore_states(collector, checkpoint, self.ranks)
        self.engine.restore(self.ranks.share({"optimisers": checkpoint and checkpoint["optimisers"]}))
        log.info(f"Resumed from {path} at step {progress.steps}.")
        if self.ranks.share(replay is not None):
            snapshots.restore_replays(learner.replay_tensors(), replay, self.ranks)
        elif not learner.collects:
            if learner.replay_tensors():
                log.warning(f"{path} has no priorities beside it, so this is not an exact continuation.")
        else:
            learner.clear()
            refill = min(learner.learning_starts, progress.steps)
            progress.updates_from = max(progress.updates_from, progress.steps + refill)
            log.warning(
                f"{path} has no replay beside it, so this is not an exact continuation. "
                f"The policy refills the replay, and updates go on from step {progress.updates_from}."
            )
        if not learner.collects:
            return
        if cause := collector.env.simulator.inexact_because:
            log.warning(f"{cause}, so this is not an exact continuation.")
        elif not collector.env.simulator.restored:
            log.warning("The environment does not repeat itself from a seed, so its episodes start afresh.")
        if not collector.env.simulator.restored:
            self.engine.reset()
            learner.end_episodes()

    def held_rows(self) -> tuple[list[HeldRow], bool]:
        """Return that checkpoint's rows that were never logged, and whether they may still become this best.pt."""
        if not (self.run and self.resumed):
            return [], False
        logged = max((row["step"] for row in self.run.metrics.rows), default=0)
        held = [one for one in self.resumed.checkpoint["held"] if one["row"]["step"] > logged]
        return held, self.run.in_place  # a branch's best.pt is from its own steps

    def save(self, progress: Progress, held: list[HeldRow], final: bool) -> bool:
        """Save a checkpoint, and return whether that worked. A failure of the `final` one raises RunError."""
        followers = snapshots.gather_states(self.engine.collector, self.ranks)
        replay, error = snapshots.gather_replays(self.engine.learner.replay_tensors(), self.ranks), None
        try:
            if self.run is not None:
                whole = self._snapshot(self.run, progress) | {"ranks": followers, "held": held}
                self.run.store.save(whole, replay)
        except OSError as failure:
            error = failure
        for _ in replay.pieces:  # this sends a follower's pieces; on the leader it drains those of a failed save
            pass
        saved = self.ranks.share(error is None)
        if error is not None and self.run is not None:
            message = f"The checkpoint at step {progress.steps} could not be saved ({error.strerror})."
            if final:
                raise RunError(f"{message} Free some space in {self.run.store.folder}.") from None
            log.warning(f"{message} Training goes on, and earlier checkpoints are intact. Free some space.")
        return saved

    def save_best(self, progress: Progress, snapshot: Snapshot | None) -> bool:
        """Save `snapshot`, or else the engine as it is, as the best so far. Returns whether that worked."""
        assert self.run is not None
        try:
            self.run.store.save_best(self._snapshot(self.run, progress, snapshot))
        except OSError as error:
            log.warning(f"best.pt could not be saved ({error.strerror}).")
            return False
        return True

    def keep(self, progress: Progress) -> None:
        """Save the policy in a file of this step's own."""
        try:
            if self.run is not None:
                self.run.store.keep(self._snapshot(self.run, progress))
        except OSError as error:
            log.warning(f"The checkpoint of step {progress.steps:,} could not be kept ({error.strerror}).")

    def _snapshot(self, run: Run, progress: Progress, taken: Snapshot | None = None) -> Checkpoint:
        about = {"config": run.config, "spaces": self.engine.collector.env.describe(), "progress": asdict(progress)}
        return about | (taken or snapshot_of(self.engine))
