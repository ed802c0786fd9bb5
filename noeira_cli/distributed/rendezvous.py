"""Starts a run's ranks, or finds those that torchrun started, and joins them in a process group."""

import contextlib
import datetime
import os
import socket
import subprocess
from collections.abc import Iterator

import psutil
import torch.distributed as dist

from noeira_cli import processes
from noeira_cli.distributed.ranks import Ranks, under_torchrun
from noeira_cli.distributed.watchdog import START_TIMEOUT, Watchdog, attempt_prefix
from noeira_cli.errors import UsageError
from noeira_cli.hardware.threads import environment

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
