"""The processes of a data-parallel run, and what they tell each other outside the kernels."""

import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def under_torchrun() -> int:
    """The number of ranks, if a launcher such as torchrun started this process as one of several. Else 0."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdigit() and int(size) > 1 and {"RANK", "MASTER_PORT"} <= os.environ.keys() else 0


def is_follower() -> bool:
    """Whether this process is a rank other than the leader."""
    return under_torchrun() > 0 and os.environ["RANK"] != "0"


class Ranks:
    """Rank 0 leads: it alone evaluates, reports and touches the run's folder. Alone, it exchanges nothing."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leads = rank, size, rank == 0

    def share(self, value: T) -> T:
        """The leader's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]

    def deal(self, values: list[T] | None) -> T:
        """This rank's entry in the leader's list."""
        box: list[Any] = [values[0] if values else None]
        if self.size > 1:
            dist.scatter_object_list(box, values if self.leads else None, 0)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, for the leader. The others get their own."""
        values = [value] * (self.size if self.leads else 1)
        if self.size > 1:
            dist.gather_object(value, values if self.leads else None, 0)
        return values

    def highest(self, number: int) -> int:
        """The largest of the ranks' numbers."""
        if self.size == 1:
            return number
        dist.all_reduce(box := torch.tensor(number), dist.ReduceOp.MAX)
        return int(box)

    def send(self, data: Tensor, rank: int) -> None:
        """Bytes, to a rank that is calling `receive`."""
        dist.send(data, rank)

    def receive(self, size: int, rank: int) -> Tensor:
        """That many bytes."""
        dist.recv(data := torch.empty(size, dtype=torch.uint8), rank)
        return data
