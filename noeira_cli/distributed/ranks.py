"""The processes (ranks) of a data-parallel run, and their communication outside the kernels."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from noeira_cli.distributed.watchdog import Watchdog
from noeira_cli.errors import UsageError, describe_error

T = TypeVar("T")


def under_torchrun() -> int:
    """The number of ranks, if a launcher such as torchrun started this process as one of several. Else 0."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdigit() and int(size) > 1 and {"RANK", "MASTER_PORT"} <= os.environ.keys() else 0


def is_follower() -> bool:
    """Whether this process is a rank other than the leader."""
    return under_torchrun() > 0 and os.environ["RANK"] != "0"


def count_ranks(asked: int, given_objects: bool) -> int:
    """Return the number of ranks: `trainer.processes`, or torchrun's. New processes cannot get Python objects."""
    launched = under_torchrun()
    if launched and asked not in (1, launched):
        raise UsageError(f"torchrun started {launched} ranks, but trainer.processes is {asked}. Make them agree.")
    if not launched and asked > 1 and given_objects:
        raise UsageError(
            "trainer.processes cannot hand an env or a network from Python to its other processes. "
            "Name it with env.task= or network._target_=, or start this program with torchrun."
        )
    return launched or asked


class Ranks:
    """This process's place among the ranks. Rank 0 leads: it alone evaluates, reports and touches the run's folder.

    Every rank must make the same calls in the same order. With a single rank, they exchange nothing.
    """

    def __init__(self, rank: int = 0, size: int = 1, watchdog: Watchdog | None = None) -> None:
        self.rank, self.size, self.leads, self._watchdog = rank, size, rank == 0, watchdog

    @contextlib.contextmanager
    def on_failure(self, report: Callable[[str], object]) -> Iterator[None]:
        """Call `report` with the cause if the block raises, or if it is left waiting for a rank that is lost."""
        if self._watchdog is not None:
            self._watchdog.on_failure = report
        try:
            yield
        except BaseException as error:
            cause = self._watchdog.explain(error) if self._watchdog else error
            report(describe_error(cause))
            raise cause from (error.__cause__ if cause is error else None)

    def share(self, value: T) -> T:
        """Broadcast the leader's `value`, and return it on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]

    def scatter(self, values: list[T] | None) -> T:
        """Send each rank its entry of the leader's `values`, and return this rank's."""
        box: list[Any] = [values[0] if values else None]
        if self.size > 1:
            dist.scatter_object_list(box, values if self.leads else None, 0)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value` on the leader. Any other rank gets a list of only its own."""
        values = [value] * (self.size if self.leads else 1)
        if self.size > 1:
            dist.gather_object(value, values if self.leads else None, 0)
        return values

    def highest(self, number: int) -> int:
        """Return the maximum of `number` over all ranks."""
        if self.size == 1:
            return number
        dist.all_reduce(box := torch.tensor(number), dist.ReduceOp.MAX)
        return int(box)
