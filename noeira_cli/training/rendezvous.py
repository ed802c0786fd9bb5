"""Brings a run's ranks together, and stops them all when one is lost."""

import contextlib
import datetime
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist

from noeira_cli.errors import RunError, UsageError, first_line
from noeira_cli.paths import child_environment
from noeira_cli.training.ranks import Ranks, under_torchrun

BEAT_SECONDS, SILENT_SECONDS, GRACE_SECONDS = 0.5, 30, 10
# Followers wait this long for the leader to evaluate or save. The watchdog, not this limit, finds a lost rank.
PATIENCE = datetime.timedelta(days=1)
_START = datetime.timedelta(minutes=5)
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class Watchdog:
    """Beats through the ranks' store, and listens for the others' beats and errors.

    A dead rank makes gloo's calls fail, but leaves NCCL's hanging, as a machine that vanishes does any.
    So if this rank has not ended by itself soon after a loss, the watchdog ends it.
    """

    def __init__(self, ranks: Ranks, address: str, port: int, children: Sequence[subprocess.Popen]) -> None:
        self.ranks, self.children = ranks, children
        self.cause: str | None = None
        self.last_words: Callable[[str], object] = lambda cause: None
        self._explained: BaseException = RunError()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        client = dist.TCPStore(address, port, timeout=datetime.timedelta(seconds=SILENT_SECONDS))
        self._store = dist.PrefixStore(f"noeira/{attempt}", client)
        self._ended, self._found = threading.Event(), threading.Event()
        # A call to the store blocks while its host is silent, so the deadline is kept by another thread.
        self._heard = dict.fromkeys(range(ranks.size), (0, time.monotonic()))
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._listen, self._watch)]
        for thread in self._threads:
            thread.start()

    def explain(self, error: BaseException) -> BaseException:
        """The error to raise. If it began here the others are told, and if it only echoes theirs, theirs is used."""
        if error is not self._explained:
            self._explained = self._explain(error)
        return self._explained

    def _explain(self, error: BaseException) -> BaseException:
        echo = isinstance(error, RuntimeError) and not isinstance(error, RunError)
        if echo and self._found.wait(6 * BEAT_SECONDS) and self.cause:
            return RunError(self.cause)
        lost = echo and ("gloo" in str(error).lower() or isinstance(error, dist.DistError))
        text = str(error) if isinstance(error, RunError | UsageError) else first_line(error)
        if lost:
            return RunError(f"Rank {self.ranks.rank} lost contact with another rank, which may have been killed.")
        with contextlib.suppress(RuntimeError):
            self._store.compare_set("error", "", f"Rank {self.ranks.rank} failed: {text}")
            time.sleep(2 * BEAT_SECONDS * self.ranks.leads)  # the store may end with the leader
        return error

    def close(self) -> None:
        """Stop listening."""
        self._ended.set()
        for thread in self._threads:
            thread.join(2 * BEAT_SECONDS)

    def _listen(self) -> None:
        try:
            while not self._ended.wait(BEAT_SECONDS) and not self._store.check(["error"]):
                for rank, (count, _) in self._heard.items():
                    if (now := self._store.add(f"beats/{rank}", int(rank == self.ranks.rank))) != count:
                        self._heard[rank] = now, time.monotonic()
            if not self._ended.is_set():
                self.cause = self._store.get("error").decode()
        except RuntimeError:
            self.cause = self.cause or f"Rank {self.ranks.rank} lost contact with rank 0, which may have been killed."

    def _loss(self) -> str | None:
        for rank, child in enumerate(self.children, 1):
            if (status := child.poll()) and not self._ended.wait(2 * BEAT_SECONDS):  # for its own error to be heard
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
                return f"Rank {rank} {how}."
        for rank, (count, when) in list(self._heard.items()):
            limit = SILENT_SECONDS if count else _START.seconds
            if rank != self.ranks.rank and time.monotonic() - when > limit:
                return f"Rank {rank} has been silent for {limit} s, so it is taken to be lost."
        return None

    def _watch(self) -> None:
        while self.cause is None and not self._ended.wait(BEAT_SECONDS):
            if loss := self._loss():
                self.cause = self.cause or loss
        self._found.set()
        if self.cause is not None and not self._ended.wait(GRACE_SECONDS):
            with contextlib.suppress(Exception):
                self.last_words(self.cause)
            print(f"error: {self.cause}", file=sys.stderr, flush=True)
            for child in self.children:
                child.kill()
            os._exit(1)


@contextlib.contextmanager
def joined(size: int, follower: Sequence[str] = (), threads: int = 1) -> Iterator[tuple[Ranks, Watchdog]]:
    """Join the ranks that a launcher started, or else lead `size − 1` local ones that run the command `follower`."""
    if dist.is_initialized():
        raise UsageError("This program has a process group of its own. Let noeira make one, or train in one process.")
    with contextlib.ExitStack() as stack:
        children: list[subprocess.Popen] = []
        if under_torchrun():
            store, rank, size = next(dist.rendezvous("env://", timeout=_START))
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        else:
            listener = socket.create_server(("127.0.0.1", 0))
            rank, (address, port) = 0, listener.getsockname()
            store = dist.TCPStore(address, port, size, True, _START, False, master_listen_fd=listener.detach())
            for name in _LOOPBACK.keys() - os.environ.keys():
                os.environ[name] = _LOOPBACK[name]
                stack.callback(os.environ.pop, name)
            place = {"MASTER_ADDR": address, "MASTER_PORT": port, "WORLD_SIZE": size, "OMP_NUM_THREADS": threads}
            place["TORCH_CPP_LOG_LEVEL"] = "ERROR"
            for other in range(1, size):
                own = {name: str(value) for name, value in (place | {"RANK": other, "LOCAL_RANK": other}).items()}
                # In a session of its own, so that Ctrl-C reaches the leader alone, which then stops them all.
                options = {"env": child_environment() | own, "stdin": subprocess.DEVNULL, "start_new_session": True}
                children.append(subprocess.Popen(follower, **options))  # type: ignore[call-overload]
                stack.callback(_end, children[-1])
        ranks = Ranks(rank, size)
        watchdog = Watchdog(ranks, address, port, children)
        stack.callback(watchdog.close)
        dist.init_process_group(
            "gloo", store=dist.PrefixStore("group", store), rank=rank, world_size=size, timeout=PATIENCE
        )
        stack.callback(dist.destroy_process_group)
        try:
            yield ranks, watchdog
        except Exception as error:
            explained = watchdog.explain(error)
            raise explained from (error.__cause__ if explained is error else None)


def _end(child: subprocess.Popen) -> None:
    try:
        child.wait(5)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
