"""Turns signals into a request to stop at the next step boundary."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_SHOW_CURSOR = b"\x1b[?25h\n"
REQUEUE = (signal.SIGUSR1, signal.SIGUSR2)
"""The signals with which a cluster's scheduler warns a job that it is about to be stopped."""


def stop_signals() -> list[int]:
    """List the signals to treat as a request to stop. Only the main thread can handle any."""
    if threading.current_thread() is not threading.main_thread():
        return []
    signals: list[int] = [signal.SIGINT, signal.SIGTERM, *REQUEUE]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it on purpose
        signals.append(signal.SIGHUP)
    return signals


class Interrupted(BaseException):
    """A signal arrived during work that is safe to abandon."""


class Signals:
    """While it is entered, `number` is the first stop signal received. A second Ctrl-C exits at once."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._raising, self._received_at = False, 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        self._previous = {number: signal.signal(number, self._receive) for number in stop_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A signal raises `Interrupted` in this block, which must hold nothing worth saving."""
        self._raising = True
        try:
            if self.number is not None:
                raise Interrupted
            yield
        finally:
            self._raising = False

    def check(self, grace: float) -> None:
        """Raise `Interrupted` if a signal came more than `grace` seconds ago."""
        if self.number is not None and time.monotonic() - self._received_at > grace:
            raise Interrupted

    def _receive(self, number: int, _: FrameType | None) -> None:
        if self.number is not None:
            if number == signal.SIGINT:
                if os.isatty(1):
                    os.write(1, _SHOW_CURSOR)
                os._exit(128 + number)
            if number in REQUEUE:  # a scheduler may send it just after SIGTERM
                self.number = number
            return
        self.number, self._received_at = number, time.monotonic()
        if self._raising:
            raise Interrupted


OUT_OF_TIME = "reached trainer.max_minutes"
