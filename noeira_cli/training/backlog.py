"""Lets training go on while workers evaluate, and logs each row as if it had waited for them."""

import concurrent.futures
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from noeira_cli.errors import RunError, log
from noeira_cli.evaluation.policies import moved_to_cpu
from noeira_cli.evaluation.workers import EvaluationWorkers, Unavailable
from noeira_cli.runs.rows import Row
from noeira_cli.system.progress import Countdown
from noeira_cli.system.signals import Interrupted
from noeira_cli.training.checkpointer import HeldRow, Progress, State, snapshot_of
from noeira_cli.training.scores import EVALUATION_GRACE_SECONDS, Scores

QUEUED = 4
"""How many evaluations may queue for a worker. Each holds a copy of the state, so beyond this training waits."""
_TASK = "env.task."


@dataclass
class _Entry:
    held: HeldRow
    phases: dict[str, float]
    future: "concurrent.futures.Future[dict[str, Any]] | None" = None
    """A worker's result. An evaluation that has none is played in this process."""
    may_be_best: bool = True


class Backlog:
    """The rows that wait for their own evaluation, or for an earlier one. They leave in order, through `log`.

    A row that is to be evaluated has a copy of its step's state, which becomes best.pt if it wins. A checkpoint stores
    the backlog, and a resume plays what it still lacks, so neither saving nor stopping has to wait.
    """

    def __init__(
        self, scores: Scores, workers: EvaluationWorkers | None, log: Callable[[Row, dict[str, float]], None]
    ) -> None:
        self.scores, self.workers, self.log, self.engine = scores, workers, log, scores.engine
        self._entries: deque[_Entry] = deque()

    @property
    def takes_rows(self) -> bool:
        """Whether rows must pass through it. If not, the loop evaluates and logs them at once."""
        return self.workers is not None or bool(self._entries)

    def held(self) -> list[HeldRow]:
        """What a checkpoint must store of it."""
        return [entry.held for entry in self._entries]

    def add(self, row: Row, evaluated: Progress | None) -> None:
        """Take a row and, if it is to be `evaluated`, the counters of its step. The policy is copied now."""
        entry = _Entry({"row": row, "progress": None, "snapshot": None}, self.engine.timer.seconds())
        if evaluated is not None:
            with self.scores.timed():
                entry.held["progress"] = asdict(evaluated)
                entry.held["snapshot"] = snapshot = _copied(snapshot_of(self.engine))
            self._submit(entry, snapshot["state"])
        self._entries.append(entry)
        self.release(leaving=self.workers.count + QUEUED if self.workers else 0)

    def restore(self, rows: list[HeldRow], may_be_best: bool) -> None:
        """Take over a checkpoint's backlog, and log it."""
        self._entries.extend(_Entry(held, {}, None, may_be_best) for held in rows)
        self.release(leaving=0)

    def release(self, leaving: int | None = None) -> None:
        """Log the rows that are ready. With `leaving`, wait until only that many evaluations are unfinished.

        Soon after a signal it stops waiting, and the rest stay held.
        """
        with contextlib.suppress(Interrupted):
            while self._entries:
                first = self._entries[0]
                if first.future and not first.future.done() and (leaving is None or self._unscored() <= leaving):
                    return
                try:
                    row = self._completed(first)
                except Exception:
                    self._entries.clear()  # a run that had waited would have ended here
                    raise
                self._entries.popleft()
                self.log(row, first.phases)

    def _unscored(self) -> int:
        return sum(entry.held["snapshot"] is not None for entry in self._entries)

    def _submit(self, entry: _Entry, state: State) -> None:
        if self.workers is None:
            return
        policy, episodes = self.scores.policy, self.engine.settings.eval_episodes
        try:
            with self.scores.timed(), moved_to_cpu(policy):
                entry.future = self.workers.submit(policy, _of_task(state), episodes, self.engine.seed)
        except Unavailable as cause:
            self.release(leaving=0)
            self._do_without_workers(cause)

    def _completed(self, entry: _Entry) -> Row:
        row, counters, snapshot = entry.held["row"], entry.held["progress"], entry.held["snapshot"]
        if counters is None or snapshot is None:
            return row
        then, state = Progress(**counters), snapshot["state"]
        result = self._awaited(entry.future, then.steps) if entry.future else None
        if result is None:
            with self._weights_of(state):
                result = self.scores.play(self.engine.settings.eval_episodes, task=_of_task(state))
        row = row | self.scores.record(result, then.steps)
        if entry.may_be_best:
            self.scores.save_if_best(row, then, snapshot)
        return row

    def _awaited(self, future: "concurrent.futures.Future[dict[str, Any]]", steps: int) -> dict[str, Any] | None:
        """Wait for a worker's result. None if this process must play the evaluation after all."""
        signals, display = self.scores.signals, self.scores.display
        countdown = Countdown("", 1, "", lambda _: display.progress(f"waiting for the evaluation of step {steps:,}"))
        with self.scores.timed():
            while not concurrent.futures.wait([future], timeout=0.1).done:
                signals.check(EVALUATION_GRACE_SECONDS)
                countdown.update(0)
        try:
            return future.result()
        except Unavailable as cause:
            self._do_without_workers(cause)
            return None
        except RunError as error:
            if signals.number is not None:  # it may have ended the worker too, so a resume tries again
                raise Interrupted from None
            raise RunError(f"The evaluation of step {steps:,} failed. {error}") from None

    def _do_without_workers(self, cause: Unavailable) -> None:
        if self.workers is not None:
            log.warning(f"Training waits for each evaluation from now on, because {cause}")
            self.workers.close()
        self.workers = None
        for entry in self._entries:
            entry.future = None

    @contextlib.contextmanager
    def _weights_of(self, state: State) -> Iterator[None]:
        """Within the block, the agents are as they were in `state`."""
        live = {name: one for name, one in self.engine.collector.agent_state().items() if isinstance(one, Tensor)}
        present = _copied(live)
        try:
            for name, tensor in live.items():
                tensor.copy_(state[name])
            yield
        finally:
            for name, tensor in live.items():
                tensor.copy_(present[name])


def _copied(value: Any) -> Any:
    """Copy the tensors in nested dicts and lists to the CPU, where training cannot change them."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)


def _of_task(state: State) -> State:
    """The task's buffers and parameters, from which an evaluation takes its shared state."""
    return {k.removeprefix(_TASK): v for k, v in state.items() if k.startswith(_TASK) and isinstance(v, Tensor)}
