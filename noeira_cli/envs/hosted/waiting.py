"""Notices an environment that does not answer: names it and, once the run has been asked to stop, gives it up."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from noeira_cli.errors import log

TICK_SECONDS = 0.25
GRACE_SECONDS, WARNING_SECONDS, OPENING_SECONDS = 4, 10, 60
"""How long a silence lasts before it may be given up, before it is reported, and before a slow start is reported."""
_SLOWER, _LONGEST_GRACE_SECONDS = 3, 25
"""A slow simulator is not a hung one, so it gets this many times its slowest answer, up to a limit."""


class Abandoned(BaseException):
    """The run had to stop while an environment was not answering. It passes through the environment's own `except`."""

    def __init__(self, reason: str, what: str) -> None:
        super().__init__(f"{what}, and was given up ({reason}).")
        self.reason = reason


@dataclass
class _Run:
    """A thread's training run: why it must stop, if it must, and the call into an environment that it is making."""

    reason_to_stop: Callable[[], str | None] = lambda: None
    inside: "Wait | None" = None
    ended: threading.Event = field(default_factory=threading.Event)


class _Current(threading.local):
    run: _Run | None = None


class Wait:
    """Times the calls to one batch of environments. Enter it for each call."""

    current: ClassVar[_Current] = _Current()

    def __init__(self, name: str, in_process: bool) -> None:
        self.name, self._in_process = name, in_process
        self.abandoned: Abandoned | None = None
        self._began, self._warned, self._run = 0.0, False, _Run()
        self._slowest: float | None = None
        """The longest call so far, apart from the first, which opens the environments. None until that has ended."""

    def __enter__(self) -> None:
        if self.abandoned is not None:
            raise self.abandoned
        self._began, self._warned, self._run = time.monotonic(), False, self.current.run or self._run
        self._run.inside = self if self._in_process else None

    def __exit__(self, *_: object) -> None:
        self._run.inside = None
        self._slowest = 0 if self._slowest is None else max(self._slowest, time.monotonic() - self._began)

    def overdue(self, who: str) -> Abandoned | None:
        """Report `who` if it is late. Returns what to raise if it is time to give it up."""
        silence, usual = time.monotonic() - self._began, _SLOWER * (self._slowest or 0)
        reason = None if self._run.ended.is_set() else self._run.reason_to_stop()
        if reason and silence > max(GRACE_SECONDS, min(usual, _LONGEST_GRACE_SECONDS)):
            return Abandoned(reason, f"{self.name}: {who} did not answer for {silence:.0f} s")
        limit = OPENING_SECONDS if self._slowest is None else max(WARNING_SECONDS, usual)
        if silence > limit and not self._warned:
            self._warned = True
            log.warning(f"{self.name}: {who} has not answered for {limit:.0f} s. It may be hung. Ctrl-C stops the run.")
        return None


@contextmanager
def giving_up_when(reason_to_stop: Callable[[], str | None]) -> Iterator[None]:
    """In this block, a call to a silent environment raises `Abandoned` once `reason_to_stop` gives a reason.

    A pool watches its own workers. An environment in this process is watched by a thread, and interrupted by a signal.
    """
    run, outer = _Run(reason_to_stop), Wait.current.run
    handles_signals = threading.current_thread() is threading.main_thread()

    def overdue() -> Abandoned | None:
        return wait.overdue("an environment in the main process") if (wait := run.inside) else None

    def interrupt(*_: object) -> None:
        if run.inside and (abandoned := overdue()):  # unless it has answered meanwhile
            run.inside.abandoned = abandoned
            raise abandoned

    def watch(main: int) -> None:
        while not run.ended.wait(TICK_SECONDS):
            if overdue() and handles_signals:
                signal.pthread_kill(main, signal.SIGURG)

    previous = signal.signal(signal.SIGURG, interrupt) if handles_signals else None
    watcher = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
    Wait.current.run = run
    watcher.start()
    try:
        yield
    finally:
        Wait.current.run = outer
        run.ended.set()
        watcher.join()
        if handles_signals:
            signal.signal(signal.SIGURG, previous or signal.SIG_DFL)
