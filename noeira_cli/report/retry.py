"""Tries a request to a server again, with longer and longer waits, until a deadline."""

import itertools
import math
import threading
import time
from collections.abc import Callable

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_WAIT_AFTER_500 = 0.25, 30.0, 2.0
_HURRIED_WAIT = 0.1
"""Once a logger is closing, the wait between a batch's tries: short enough to give it up and send the later ones."""


class Unavailable(Exception):
    """A failure that is worth a retry. `retry_after` is the least wait that the server asked for.

    `counts` is whether it counts towards `tries`. It does not if the server is unreachable or asks for a slower
    pace, since the request cannot be the cause.
    """

    def __init__(self, cause: str, retry_after: float = 0.0, counts: bool = False, status: int | None = None) -> None:
        super().__init__(cause)
        self.retry_after, self.counts, self.status = retry_after, counts, status

    def wait(self, attempt: int) -> float:
        """Seconds until the next try, after `attempt` earlier failures."""
        longest = _LONGEST_WAIT_AFTER_500 if self.status == 500 else _LONGEST_WAIT
        return max(self.retry_after, min(_FIRST_WAIT * 2 ** min(attempt, 10), longest))


class OutOfTime(Exception):
    """The deadline leaves no time for another attempt."""


class Deadline:
    """There is none until `set`, which another thread may call. That also cuts short the wait in progress."""

    def __init__(self) -> None:
        self.moment, self.announced = math.inf, threading.Event()
        self.not_before = 0.0
        """The earliest moment for any request, by the server's Retry-After. Nothing cuts that short."""

    def set(self, seconds: float) -> None:
        """Allow this long from now."""
        self.moment = time.monotonic() + seconds
        self.announced.set()

    def sleep(self, seconds: float, reserve: float) -> None:
        """Wait this long at least. Raises OutOfTime instead if less than `reserve` seconds would then be left."""
        moment = max(time.monotonic() + seconds, self.not_before)
        if moment > self.moment - reserve:
            raise OutOfTime
        time.sleep(max(moment - time.monotonic(), 0))


def retry(
    request: Callable[[], object],
    deadline: Deadline,
    on_failure: Callable[[Unavailable, int], None],
    tries: float = math.inf,
    reserve: float = 0.0,
) -> None:
    """Repeat `request` until it succeeds, or has failed `tries` times by its own fault, or the time is up.

    `on_failure` gets each error with the number of failures so far, and may raise it to give up.
    """
    wait = 0.0
    for attempt in itertools.count():
        deadline.sleep(wait, reserve)
        try:
            request()
            return
        except Unavailable as error:
            on_failure(error, attempt + 1)
            deadline.not_before, tries = time.monotonic() + error.retry_after, tries - error.counts
            if tries <= 0:
                raise
            if deadline.announced.is_set():
                wait = _HURRIED_WAIT if error.counts and tries < math.inf else error.wait(min(attempt, 2))
            else:
                deadline.announced.wait(error.wait(attempt))
