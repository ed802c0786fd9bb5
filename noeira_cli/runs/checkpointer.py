"""Saves and restores a training run for the loop, on every rank."""

from dataclasses import asdict

from noeira_cli.distributed import snapshots
from noeira_cli.distributed.ranks import Ranks
from noeira_cli.errors import RunError
from noeira_cli.report.display import Display
from noeira_cli.report.logger import is_evaluation, score_of
from noeira_cli.runs.checkpoint import Checkpoint
from noeira_cli.runs.run import Run
from noeira_cli.training import choices
from noeira_cli.training.engine import Engine
from noeira_cli.training.interfaces import Checkpoints, HeldRow, Progress, Snapshot, snapshot_of


class Checkpointer(Checkpoints):
    """Only the leader, rank 0, has a `run`. The other ranks send it their state through `ranks`."""

    def __init__(self, run: Run | None, engine: Engine, ranks: Ranks, display: Display) -> None:
        self.run, self.engine, self.ranks, self.display = run, engine, ranks, display
        self.resumed = run.resumed if run else None

    def saved_progress(self) -> Progress | None:
        run, checkpoint = self.run, self.resumed.checkpoint if self.resumed else None
        earlier = choices.recorded(checkpoint, run.earlier_summary) if run and checkpoint else None
        self.engine.earlier, saved = self.ranks.share((earlier, checkpoint["progress"] if checkpoint else None))
        return Progress(**saved) if saved else None

    def restore(self, progress: Progress) -> None:
        collector, learner = self.engine.collector, self.engine.learner
        checkpoint, path, replay = None, None, None
        if self.run and self.resumed:  # only the leader reads the files
            checkpoint, path = self.resumed.checkpoint, self.resumed.path
            replay = (self.resumed.replay, checkpoint["replay"]["bytes"]) if self.resumed.replay else None
            best = self.run.store.best_score(self.run.config)
            progress.best_return, progress.best_diverged, progress.best_success_rate, progress.best_merit = best
            evaluations = list(filter(is_evaluation, self.run.metrics.rows))
            if checkpoint.get("held") and evaluations:  # some may have ended after it was saved
                progress.eval_return, progress.eval_diverged = score_of(evaluations[-1])
                progress.eval_success_rate = evaluations[-1].get("eval_success_rate")
        snapshots.restore_states(collector, checkpoint, self.ranks)
        self.engine.restore(self.ranks.share({"optimisers": (checkpoint or {}).get("optimisers", {})}))
        self.display.note(f"Resumed from {path} at step {progress.steps}.")
        if self.ranks.share(replay is not None):
            snapshots.restore_replays(learner.replay_tensors(), replay, self.ranks)
        else:
            learner.clear()
            refill = min(learner.learning_starts, progress.steps)
            progress.updates_from = max(progress.updates_from, progress.steps + refill)
            self.display.warn(
                f"{path} has no replay beside it, so this is not an exact continuation. "
                f"The policy refills the replay, and updates go on from step {progress.updates_from}."
            )
        if cause := collector.env.task.inexact_because:
            self.display.warn(f"{cause}, so this is not an exact continuation.")
        elif not collector.env.task.restored:
            self.display.warn("The environment does not repeat itself from a seed, so its episodes start afresh.")
        if not collector.env.task.restored:
            self.engine.reset()
            learner.end_episodes()

    def held_rows(self) -> tuple[list[HeldRow], bool]:
        if not (self.run and self.resumed):
            return [], False
        logged = max((row["step"] for row in self.run.metrics.rows), default=0)
        held = [one for one in self.resumed.checkpoint.get("held", ()) if one["row"]["step"] > logged]
        return held, self.run.in_place  # a branch's best.pt is from its own steps

    def save(self, progress: Progress, held: list[HeldRow], final: bool) -> bool:
        followers = snapshots.gather_states(self.engine.collector, self.ranks)
        replay, error = snapshots.gather_replays(self.engine.learner.replay_tensors(), self.ranks), None
        try:
            if self.run is not None:
                whole = self._snapshot(self.run, progress) | {"ranks": followers} | ({"held": held} if held else {})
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
            self.display.warn(f"{message} Training goes on, and earlier checkpoints are intact. Free some space.")
        return saved

    def save_best(self, progress: Progress, snapshot: Snapshot | None) -> bool:
        assert self.run is not None
        try:
            self.run.store.save_best(self._snapshot(self.run, progress, snapshot))
        except OSError as error:
            self.display.warn(f"best.pt could not be saved ({error.strerror}).")
            return False
        return True

    def keep(self, progress: Progress) -> None:
        try:
            if self.run is not None:
                self.run.store.keep(self._snapshot(self.run, progress))
        except OSError as error:
            self.display.warn(f"The checkpoint of step {progress.steps:,} could not be kept ({error.strerror}).")

    def _snapshot(self, run: Run, progress: Progress, taken: Snapshot | None = None) -> Checkpoint:
        about = {"config": run.config, "spaces": self.engine.collector.env.describe(), "progress": asdict(progress)}
        return about | (taken or snapshot_of(self.engine))
