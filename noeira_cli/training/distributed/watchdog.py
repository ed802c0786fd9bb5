"""Notices a rank that has failed or vanished, and stops the others."""

import contextlib
import datetime
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from noeira_cli.errors import RunError, describe_error
from noeira_cli.kernels.cpu.kernel import CpuKernel

BEAT_SECONDS, SILENT_SECONDS, GRACE_SECONDS = 0.5, 30, 10
KERNEL_SECONDS = 300
"""A compiled kernel is one update or one step. If a call lasts this long, the rank is taken to be stuck."""
FROZEN_SECONDS = SILENT_SECONDS + 2 * GRACE_SECONDS
START_TIMEOUT = datetime.timedelta(minutes=5)


def attempt_prefix() -> str:
    """This attempt's part of the ranks' store. torchrun keeps that across restarts, with dead ranks' keys in it."""
    return f"noeira/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"


class Watchdog:
    """Sends a heartbeat through the ranks' key-value store, and listens for the others' heartbeats and errors.

    When a rank dies, gloo's calls fail but NCCL's hang, and when a machine vanishes both hang. So if this rank
    has not ended by itself soon after a loss, the watchdog calls `on_failure` with the cause, and ends it.

    Its threads need the GIL. If a native call keeps that for `FROZEN_SECONDS`, by when the other ranks have given this
    one up, faulthandler's C thread prints where it is stuck and ends it with status 1.
    """

    def __init__(self, rank: int, size: int, address: str, port: int, children: Sequence[subprocess.Popen]) -> None:
        self.rank, self.children = rank, children
        self.cause: str | None = None
        self.on_failure: Callable[[str], object] = lambda cause: None
        self._explained: BaseException = RunError()
        client = dist.TCPStore(address, port, timeout=datetime.timedelta(seconds=SILENT_SECONDS))
        self._store = dist.PrefixStore(attempt_prefix(), client)
        self._ended, self._found = threading.Event(), threading.Event()
        # A call to the store blocks while its host is silent, so the deadline is kept by another thread.
        self._heartbeats = dict.fromkeys(range(size), (0, time.monotonic()))
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._listen, self._watch)]
        for thread in self._threads:
            thread.start()

    def explain(self, error: BaseException) -> BaseException:
        """Return the error to raise: another rank's if that caused this one. Otherwise publish this one to the rest."""
        if error is not self._explained:
            self._explained = self._explain(error)
        return self._explained

    def _explain(self, error: BaseException) -> BaseException:
        maybe_secondary = isinstance(error, RuntimeError) and not isinstance(error, RunError)
        if maybe_secondary and self._found.wait(6 * BEAT_SECONDS) and self.cause:
            return RunError(self.cause)
        lost = maybe_secondary and ("gloo" in str(error).lower() or isinstance(error, dist.DistError))
        if lost:
            return RunError(f"Rank {self.rank} lost contact with another rank, which may have been killed.")
        with contextlib.suppress(RuntimeError):
            self._store.compare_set("error", "", f"Rank {self.rank} failed: {describe_error(error)}")
            time.sleep(2 * BEAT_SECONDS if self.rank == 0 else 0)  # the store ends with the leader
        return error

    def close(self) -> None:
        """Stop listening."""
        self._ended.set()
        for thread in self._threads:
            thread.join(2 * BEAT_SECONDS)

    def _listen(self) -> None:
        try:
            while not self._ended.wait(BEAT_SECONDS) and not self._store.check(["error"]):
                for rank, (count, _) in self._heartbeats.items():
                    if (now := self._store.add(f"beats/{rank}", int(rank == self.rank))) != count:
                        self._heartbeats[rank] = now, time.monotonic()
            if not self._ended.is_set():
                self.cause = self._store.get("error").decode()
        except RuntimeError:
            self.cause = self.cause or f"Rank {self.rank} lost contact with rank 0, which may have been killed."

    def _lost_rank(self) -> str | None:
        """Describe a rank that has exited with an error or stopped sending heartbeats, or is stuck, if there is one."""
        if (since := CpuKernel.running_since) and time.monotonic() - since > KERNEL_SECONDS:
            return f"Rank {self.rank} is stuck in a compiled kernel, for {KERNEL_SECONDS} s. Try trainer.compile=false."
        for rank, child in enumerate(self.children, 1):
            if (status := child.poll()) and not self._ended.wait(2 * BEAT_SECONDS):  # lets it report its own error
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
                return f"Rank {rank} {how}."
        for rank, (count, when) in list(self._heartbeats.items()):
            limit = SILENT_SECONDS if count else START_TIMEOUT.seconds
            if rank != self.rank and time.monotonic() - when > limit:
                return f"Rank {rank} has been silent for {limit} s, so it is taken to be lost."
        return None

    def _watch(self) -> None:
        while self.cause is None and not self._ended.wait(BEAT_SECONDS):
            faulthandler.dump_traceback_later(FROZEN_SECONDS, exit=True, file=2)
            if loss := self._lost_rank():
                self.cause = self.cause or loss
        self._found.set()
        if self.cause is not None and not self._ended.wait(GRACE_SECONDS):
            with contextlib.suppress(Exception):
                self.on_failure(self.cause)
            print(f"error: {self.cause}", file=sys.stderr, flush=True)
            for child in self.children:
                child.kill()
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
