"""What the loop needs from the packages above it: checkpoints from `runs`, and communication from `distributed`."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")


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


class Checkpoints(Protocol):
    """Saves and restores the engine's state. Every rank calls each method, but only the leader `save_best`."""

    def saved_progress(self) -> Progress | None:
        """Return the counters of the checkpoint that the run resumes from, or None for a new run."""

    def restore(self, progress: Progress) -> None:
        """Load that checkpoint into the engine, and adjust `progress` to what could be loaded."""

    def save(self, progress: Progress, final: bool) -> bool:
        """Save a checkpoint, and return whether that worked. A failure of the `final` one raises RunError."""

    def save_best(self, progress: Progress) -> bool:
        """Save the best policy so far, and return whether that worked."""

    def keep(self, progress: Progress) -> None:
        """Save the policy in a file of this step's own."""


class RankGroup(Protocol):
    """The processes of a data-parallel run, which all run the loop. `distributed.ranks.Ranks` implements it."""

    size: int
    leads: bool

    def share(self, value: T) -> T: ...

    def gather(self, value: T) -> list[T]: ...

    def highest(self, number: int) -> int: ...
