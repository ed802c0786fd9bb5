"""The training loop: collect, update, then log, evaluate and save when they are due."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from noeira_cli.datasets.dataset import Dataset
from noeira_cli.envs.env import Env, Totals
from noeira_cli.envs.hosted.pool import Abandoned, giving_up_when
from noeira_cli.errors import RunError, log
from noeira_cli.evaluation.policies import TeamPolicy
from noeira_cli.evaluation.video import Filming
from noeira_cli.evaluation.workers import EvaluationWorkers
from noeira_cli.report.display import Display
from noeira_cli.report.logger import Logger
from noeira_cli.runs.rows import Row, is_evaluation
from noeira_cli.runs.run import Run
from noeira_cli.settings import AUTO_SAVE_SHARE
from noeira_cli.system.signals import OUT_OF_TIME, Interrupted, Signals
from noeira_cli.training.backlog import Backlog
from noeira_cli.training.checkpointer import Checkpointer, Progress
from noeira_cli.training.distributed.ranks import Ranks
from noeira_cli.training.engine import Engine
from noeira_cli.training.episodes import fail_if_diverging, metrics_row, totals_row
from noeira_cli.training.learners.filling import fill
from noeira_cli.training.learners.off_policy import OffPolicyLearner
from noeira_cli.training.scores import Scores

_DONE = "done", "reached total_steps"
Callback = Callable[[Any, Row], Mapping[str, Any] | None]
"""Takes the agent and a row that is about to be logged, and may return more entries for it."""


@dataclass
class Loop:
    """Trains until a limit or a signal. It is the same for every agent.

    In a data-parallel run every rank runs it, and the ranks agree on each decision that depends on a
    clock, a signal or an evaluation.
    """

    engine: Engine
    eval_env: Env
    total_steps: int
    ranks: Ranks
    signals: Signals
    display: Display
    demonstrations: Dataset | None
    """They fill the replay of a run that starts from step 0."""
    folder: Run | None = None
    """This and the rest are the leader's alone."""
    logger: Logger = field(default_factory=Logger)
    should_stop: Callable[[Row], bool] | None = None
    callbacks: Sequence[Callback] = ()
    filming: Filming | None = None
    workers: EvaluationWorkers | None = None
    """They evaluate beside training. A run whose callbacks or stopping need each score at once has none."""

    def __post_init__(self) -> None:
        self.settings, self.env, self.learner = self.engine.settings, self.engine.collector.env, self.engine.learner
        self.progress = Progress(updates_from=self.learner.learning_starts)
        self.checkpoints = Checkpointer(self.folder, self.engine, self.ranks)
        self.scores = Scores(self.engine, self.eval_env, self.progress, self.checkpoints, self.signals, self.display)
        self.policy, self.backlog = self.scores.policy, Backlog(self.scores, self.workers, self._log)
        self.saved_at: int | None = None
        self._saved_updates, self._eval_abandoned = 0, False
        self._started_at = self._time_origin = self._no_save_before = time.monotonic()

    def run(self) -> tuple[str, str]:
        """Returns the status, `done` or `stopped`, and the reason. Raises RunError if the run fails."""
        if saved := self.checkpoints.saved_progress():
            vars(self.progress).update(vars(saved))
            self._time_origin -= self.progress.seconds
            self.saved_at, self._saved_updates = self.progress.steps, self.progress.updates
        started = False
        try:
            with giving_up_when(self._reason_to_stop):
                # Only a lone rank may be interrupted here: the others would be left waiting for it.
                with self.signals.interruptible() if self.ranks.size == 1 else contextlib.nullcontext():
                    self._start()
                started = True
                outcome, caught_up = self._train()
        except Abandoned as hang:
            if self.ranks.size > 1:  # the other ranks are waiting elsewhere, so they cannot save together
                raise RunError(str(hang)) from None
            log.warning(str(hang))
            if not started:
                return "stopped", hang.reason
            outcome, caught_up = ("stopped", hang.reason), False
        except Interrupted:
            return "stopped", f"signal {self.signals.number}"
        finally:
            self._timed_progress()
        if caught_up or (self.saved_at, self._saved_updates) != (self.progress.steps, self.progress.updates):
            self._save(final=True)
        if self.filming is not None:
            self.filming.finish(wait=self.signals.number is None)
        return outcome or _DONE

    def _train(self) -> tuple[tuple[str, str] | None, bool]:
        """Returns why it ended, and whether it began with rows that its checkpoint held back."""
        outcome, (held, may_be_best) = None, self.checkpoints.held_rows()
        self.backlog.restore(held, may_be_best)
        self._interval_start = time.monotonic(), self.progress.steps
        try:
            if self.progress.steps >= self.total_steps:  # it may have been stopped here with no evaluation
                if not any(one["snapshot"] and one["row"]["step"] == self.progress.steps for one in held):
                    self._evaluate_unlogged()
                self._finish_evaluations()
                outcome = self._unless_signalled(_DONE)
            while outcome is None and self.progress.steps < self.total_steps:
                outcome = self._pretrain() or self._iterate()
        except Exception:
            self._finish_evaluations()  # a run that fails keeps the rows and best.pt that it would have had by then
            raise
        self._finish_evaluations()
        return outcome, self.ranks.share(bool(held))

    def _start(self) -> None:
        if self.progress.steps < self.total_steps:
            began = time.monotonic()
            self._prepare()
            self.progress.compile_seconds += time.monotonic() - began
        self.engine.reset()
        if self.saved_at is not None:
            self.checkpoints.restore(self.progress)
        elif self.demonstrations is not None:
            assert isinstance(self.learner, OffPolicyLearner)
            fill(self.learner.own, self.demonstrations, self.learner)
        self.display.prepared(self.engine.described_modes())

    def _prepare(self) -> None:
        engine, planner = self.engine, self.scores.planner
        engine.prepare(self.total_steps, self.display)
        if planner is not None:
            planner.kernel = engine.prepare_other("evaluate", planner, planner.plan, self.display)
        fallbacks = engine.preparer.fallbacks
        for rank, theirs in enumerate(self.ranks.gather(fallbacks)[1:], 1):
            fallbacks += [one | {"kernel": f"rank {rank}'s {one['kernel']}"} for one in theirs if one not in fallbacks]

    def _pretrain(self) -> tuple[str, str] | None:
        """Run the updates that a planning agent needs before it first acts. They can be stopped and resumed."""
        progress, learner = self.progress, self.learner
        if progress.steps < progress.updates_from or progress.updates >= learner.pretraining:
            return None
        with self.display.busy(f"training the model for {learner.pretraining:,} updates"):
            while progress.updates < learner.pretraining:
                progress.updates += self.engine.learn(0, progress.updates)
                self.backlog.release()
                if outcome := self._limit_reached():
                    self._evaluate_unlogged()
                if outcome := self._unless_signalled(outcome):
                    return outcome
        self._interval_start = time.monotonic(), progress.steps
        return None

    def _iterate(self) -> tuple[str, str] | None:
        """Run one iteration, and log, evaluate and save if due. Returns the status and reason if the run ends."""
        progress, count = self.progress, self.engine.stride
        began, iteration = time.monotonic() - self.scores.seconds, progress.steps // count
        progress.updates += self.engine.iterate(iteration, progress.updates, progress.updates_from)
        progress.steps += count
        self.display.advance(progress.steps, progress.updates)

        self.backlog.release()
        outcome = self._limit_reached()
        if outcome or self._due(self.settings.log_every) or self._due(self.settings.eval_every):
            outcome = self.ranks.share(self._report(outcome))
        if self._due(self.settings.keep_every):
            self._check()
            self.ranks.highest(0)  # which every rank reaches only if its own check passed
            self.checkpoints.keep(self._timed_progress())
        if self.filming is not None and self._due(self.settings.video_every):
            self._film(self.filming)
        outcome = self._unless_signalled(outcome)
        due = outcome is None and self._due(self.settings.save_interval)
        if due and self.ranks.share(time.monotonic() >= self._no_save_before):
            self._save()
        if progress.steps >= progress.updates_from:
            progress.learning_steps += count
            progress.learning_seconds += time.monotonic() - self.scores.seconds - began
        return outcome

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.progress.steps % interval < self.engine.stride

    def _limit_reached(self) -> tuple[str, str] | None:
        if self.progress.steps >= self.total_steps:
            return _DONE
        if self.settings.max_minutes is not None and self.ranks.highest(int(self._out_of_time())):
            return "stopped", OUT_OF_TIME
        return None

    def _out_of_time(self) -> bool:
        minutes = self.settings.max_minutes
        return minutes is not None and time.monotonic() - self._started_at >= 60 * minutes

    def _reason_to_stop(self) -> str | None:
        """Why this rank may wait no longer for an environment. Another thread calls it too."""
        if self.signals.number is not None:
            return f"signal {self.signals.number}"
        return OUT_OF_TIME if self._out_of_time() else None

    def _unless_signalled(self, outcome: tuple[str, str] | None) -> tuple[str, str] | None:
        """Return `outcome`, or `stopped` after a signal. A run whose last evaluation was cut short is not done."""
        if number := self.ranks.highest(self.signals.number or 0):
            self.signals.number = self.signals.number or number
            if outcome is None or self._eval_abandoned:
                return "stopped", f"signal {self.signals.number}"
        return outcome

    def _report(self, outcome: tuple[str, str] | None) -> tuple[str, str] | None:
        """Log one row, with an evaluation if one is due or the run ends here."""
        row, evaluates = self._measure(), outcome is not None or self._due(self.settings.eval_every)
        if self.backlog.takes_rows:
            self.backlog.add(row, self._timed_progress() if evaluates else None)
            if outcome:
                self._finish_evaluations()
        else:
            outcome = self._decide_on(row | self._evaluate() if evaluates else row, outcome)
        self.engine.review()
        self._interval_start = time.monotonic(), self.progress.steps
        return outcome

    def _decide_on(self, row: Row, outcome: tuple[str, str] | None) -> tuple[str, str] | None:
        """Show a finished row to the callbacks and the rules for stopping, and log it."""
        if self.callbacks:
            with self.engine.on_one_rank():
                self._call_back(row)
        self.scores.save_if_best(row, self._timed_progress())
        target = self.settings.stop_at_return
        if outcome is None and target is not None and row.get("eval_return", -float("inf")) >= target:
            outcome = "done", "reached trainer.stop_at_return"
        if self.should_stop is not None and self.should_stop(dict(row)) and outcome is None:
            outcome = "stopped", "should_stop returned true"
            if not is_evaluation(row):
                row |= self._evaluate()
                self.scores.save_if_best(row, self._timed_progress())
        self._log(row, self.engine.timer.seconds())
        return outcome

    def _log(self, row: Row, phases: dict[str, float]) -> None:
        self.logger.log(row)
        self.display.log(row, phases)

    def _call_back(self, row: Row) -> None:
        """Let each callback add to the row. If one raises, the run is saved before it fails."""
        agents = self.learner.agents()
        agent = (
            dict(zip(self.policy.lineup.tags, agents, strict=True))
            if isinstance(self.policy, TeamPolicy)
            else agents[0]
        )
        try:
            for callback in self.callbacks:
                edited = dict(row)
                returned = callback(agent, edited)
                added = edited | (dict(returned) if isinstance(returned, Mapping) else {})
                row |= {str(name): float(value) for name, value in added.items() if name not in row}
        except Exception:
            if self.ranks.size == 1:
                self._save()
            raise

    def _film(self, filming: Filming) -> None:
        with contextlib.suppress(Interrupted):
            if self.folder and not filming.failed:
                self.scores.play(1, filming.capture)
                filming.save(self.folder.path, self.progress.steps, self.logger.video)

    def _check(self) -> None:
        """Raise if anything so far went wrong unseen. It comes before each row and each checkpoint."""
        self.env.simulator.check()
        self.learner.check_finite()

    def _measure(self) -> Row:
        progress = self.progress
        self._check()
        totals, steps = Totals.joined(self.ranks.gather(self.env.take_totals())), progress.steps - progress.logged_at
        progress.logged_at = progress.steps
        now, (since, steps_then) = time.monotonic(), self._interval_start
        row: Row = {"step": progress.steps, "time": round(now - self._time_origin, 3), "updates": progress.updates}
        row["steps_per_second"] = (progress.steps - steps_then) / (now - since)
        if not self.learner.collects:
            return row | self.learner.take_means()
        row |= totals_row(totals, steps, self.policy.lineup if isinstance(self.policy, TeamPolicy) else None)
        progress.diverged += int(totals.diverged)
        if self.ranks.leads:
            fail_if_diverging(totals, steps, progress.steps)
        metrics = metrics_row(self.ranks.gather(self.env.metric_sums.take()), totals.episodes)
        return row | self.learner.take_means() | metrics

    def _evaluate(self) -> Row:
        """Score the present policy while training waits."""
        if not (self.ranks.leads and self.eval_env.task.playable):
            return {}
        try:
            return self.scores.record(self.scores.play(self.settings.eval_episodes), self.progress.steps)
        except Interrupted:
            self._eval_abandoned = True
            return {}

    def _evaluate_unlogged(self) -> None:
        """Score a run that ends where no row is due."""
        self._check()
        self._finish_evaluations()
        self.scores.save_if_best(self._evaluate(), self._timed_progress())

    def _finish_evaluations(self) -> None:
        self.backlog.release(leaving=0)
        self._eval_abandoned |= bool(self.backlog.held())

    def _timed_progress(self) -> Progress:
        self.progress.seconds = time.monotonic() - self._time_origin
        return self.progress

    def _save(self, final: bool = False) -> None:
        self._check()
        began = time.monotonic()
        with self.engine.timer.phase("save"):
            self.logger.flush()
            saved = self.checkpoints.save(self._timed_progress(), self.backlog.held(), final)
        if saved:
            self.saved_at, self._saved_updates = self.progress.steps, self.progress.updates
            if self.settings.checkpoint_every == "auto":
                self._no_save_before = began + (time.monotonic() - began) / AUTO_SAVE_SHARE
