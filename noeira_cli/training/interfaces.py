"""What the loop needs from the packages above it: checkpoints from `runs`, and communication from `distributed`."""

from dataclasses import dataclass
from typing import Any, Protocol, TypedDict, TypeVar

from noeira_cli.report.logger import Row
from noeira_cli.training.engine import Engine

OUT_OF_TIME = "reached trainer.max_minutes"
T = TypeVar("T")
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


class Checkpoints(Protocol):
    """Saves and restores the engine's state. Every rank calls each method, but only the leader `save_best`."""

    def saved_progress(self) -> Progress | None:
        """Return the counters of the checkpoint that the run resumes from, or None for a new run."""

    def restore(self, progress: Progress) -> None:
        """Load that checkpoint into the engine, and adjust `progress` to what could be loaded."""

    def held_rows(self) -> tuple[list[HeldRow], bool]:
        """Return that checkpoint's rows that were never logged, and whether they may still become this best.pt."""

    def save(self, progress: Progress, held: list[HeldRow], final: bool) -> bool:
        """Save a checkpoint, and return whether that worked. A failure of the `final` one raises RunError."""

    def save_best(self, progress: Progress, snapshot: Snapshot | None) -> bool:
        """Save `snapshot`, or else the engine as it is, as the best so far. Returns whether that worked."""

    def keep(self, progress: Progress) -> None:
        """Save the policy in a file of this step's own."""


class RankGroup(Protocol):
    """The processes of a data-parallel run, which all run the loop. `distributed.ranks.Ranks` implements it."""

    size: int
    leads: bool

    def share(self, value: T) -> T: ...

    def gather(self, value: T) -> list[T]: ...

    def highest(self, number: int) -> int: ...
