"""The processes (ranks) of a data-parallel run: how they start, join a group, and communicate outside the kernels."""

import contextlib
import datetime
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from noeira_cli.errors import UsageError, describe_error
from noeira_cli.system import processes
from noeira_cli.system.threads import environment
from noeira_cli.training.distributed.watchdog import START_TIMEOUT, Watchdog, attempt_prefix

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


# Followers wait this long for the leader to evaluate or save. The watchdog, not this limit, finds a lost rank.
PATIENCE = datetime.timedelta(days=1)
_INTERFACE_VARIABLES = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}


def loopback_interface() -> str:
    """The name of the interface that has 127.0.0.1: lo on Linux, and lo0 on macOS."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(one.address == "127.0.0.1" for one in own)), "lo")


@contextlib.contextmanager
def joined(size: int, follower_module: str = "", threads: int = 1, physics_threads: int = 1) -> Iterator[Ranks]:
    """Join the ranks that torchrun started, or else lead `size − 1` local ones, which each run `follower_module`."""
    if dist.is_initialized():
        raise UsageError("This program has a process group of its own. Let noeira make one, or train in one process.")
    with contextlib.ExitStack() as stack:
        children: list[subprocess.Popen] = []
        if under_torchrun():
            store, rank, size = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        else:
            listener = socket.create_server(("127.0.0.1", 0))
            rank, (address, port) = 0, listener.getsockname()
            store = dist.TCPStore(address, port, size, True, START_TIMEOUT, False, master_listen_fd=listener.detach())
            for name in _INTERFACE_VARIABLES - os.environ.keys():
                os.environ[name] = loopback_interface()
                stack.callback(os.environ.pop, name)
            shared = {"MASTER_ADDR": address, "MASTER_PORT": port, "WORLD_SIZE": size}
            shared |= environment(threads, physics_threads)
            for other in range(1, size):
                own = {"RANK": other, "LOCAL_RANK": other, "TORCH_CPP_LOG_LEVEL": "ERROR"}
                children.append(processes.start(follower_module, None, shared | own))
                stack.callback(processes.end, children[-1], grace_seconds=5)
        watchdog = Watchdog(rank, size, address, port, children)
        stack.callback(watchdog.close)
        group_store = dist.PrefixStore(f"{attempt_prefix()}/group", store)
        dist.init_process_group("gloo", store=group_store, rank=rank, world_size=size, timeout=PATIENCE)
        stack.callback(dist.destroy_process_group)
        ranks = Ranks(rank, size, watchdog)
        with ranks.on_failure(lambda cause: None):
            yield ranks
