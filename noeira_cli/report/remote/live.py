"""The remote logger: the loop only queues, and a thread sends."""

import itertools
import math
import shlex
import threading
import time
from collections import deque
from collections.abc import Callable

from noeira_cli.errors import first_line
from noeira_cli.report.logger import Logger, Row, RunInfo, measurements
from noeira_cli.report.remote.client import MAX_TRIES, Client, Refused, Unavailable, batches, outcome_of
from noeira_cli.report.remote.settings import find_server

QUEUE_ROWS = 1_000
PING_SECONDS = 60.0
LINGER_SECONDS = 1.0
"""How long rows wait to be batched with later ones, so that a fast run sends few requests."""
CLOSE_SECONDS, FINISH_SECONDS = 4.5, 1.0
HURRIED_WAIT = 0.1
"""While closing, the wait between a batch's tries: short enough to give it up and still send the later ones."""


class _OutOfTime(Exception):
    """The logger is closing, and its deadline leaves no time for another attempt."""


class RemoteLogger(Logger):
    """Streams to NOEIRA_CLOUD_URL, or does nothing without one. What it drops, `noeira sync` sends."""

    def __init__(self) -> None:
        self.server = find_server()
        self.offered = self.sent = 0
        """Counts of points. Only the training loop adds to `offered`, and only the sending thread to `sent`."""
        self._queue: deque[Row] = deque(maxlen=QUEUE_ROWS)  # when full, it drops its oldest row
        self._sending: list[Row] = []
        self._closing = threading.Event()
        self._not_before, self._deadline = 0.0, float("inf")
        self._warned: set[object] = set()
        self._finished = False

    def start(self, run: RunInfo) -> None:
        if self.server is not None:
            self.run, self._step = run, run.step
            self._client = Client(self.server, run.folder, run.identity)
            self._thread = threading.Thread(target=self._work, name="noeira-remote", daemon=True)
            self._thread.start()
            run.note(f"remote metrics: {self.server.url}, run {run.identity.id}")

    def log(self, row: Row) -> None:
        if self.server is not None:
            self._step = int(row["step"])
            if row["step"] not in self._client.acknowledged:  # a resumed run may pass those steps again
                self.offered += len(measurements(row))
                if self._thread.is_alive():
                    self._queue.append(row)

    def status(self) -> str | None:
        if self.server is None:
            return None
        waiting = sum(len(measurements(row)) for row in (*self._queue.copy(), *self._sending))
        return f"{self.sent:,} sent, {waiting:,} waiting, {max(self.offered - self.sent - waiting, 0):,} dropped"

    def close(self, status: str, outcome: str) -> None:
        if self.server is None:
            return
        self._ending = status, outcome_of(self.run.score()), self._step
        self._deadline = time.monotonic() + CLOSE_SECONDS
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)
        tally = f"remote metrics: {self.sent:,} points sent, {self.offered - self.sent:,} dropped."
        if self.sent < self.offered or not self._finished:
            tally += f" To send the rest: noeira sync run={shlex.quote(str(self.run.folder))}"
        self.run.note(tally)

    def _work(self) -> None:
        try:
            self._retry(lambda: self._client.register(self.run.config))
            try:
                self._stream()
            except _OutOfTime:
                self._sending = []
            self._retry(lambda: self._client.finish(*self._ending))
            self._finished = True
        except _OutOfTime:
            pass
        except Exception as error:
            cause = str(error) if isinstance(error, Refused) else first_line(error)
            self.run.warn(f"Remote metrics are off: {cause}. Training goes on, and noeira sync can send them later.")
        self._sending = []
        self._queue.clear()

    def _stream(self) -> None:
        """Send queued rows, and pings while there are none, until the logger is closing and the queue is empty."""
        last_contact = time.monotonic()
        while True:
            closing = self._closing.wait(min(LINGER_SECONDS, PING_SECONDS))
            if not self._queue and not closing and time.monotonic() - last_contact >= PING_SECONDS:
                self._try(self._client.ping, tries=1)
                last_contact = time.monotonic()
            while self._queue:
                # The loop appends while this runs, and only whole deque operations are safe from that.
                count = len(next(batches(self._queue.copy())))
                self._sending = [self._queue.popleft() for _ in range(count)]
                if self._try(lambda: self._client.ingest(self._sending), MAX_TRIES):
                    self.sent += sum(len(measurements(row)) for row in self._sending)
                self._sending, last_contact = [], time.monotonic()
            if closing:
                return

    def _try(self, request: Callable[[], None], tries: int) -> bool:
        """Send a request with retries. Returns False if only this one failed for good, so later ones may succeed."""
        try:
            self._retry(request, FINISH_SECONDS, tries)
        except Refused as error:
            if error.lasting:
                raise
            self._warn_once(error.status, f"Remote metrics: {error}.")
            return False
        except Unavailable as error:
            if self._sending:
                self._warn_once("given up", f"Remote metrics: a batch is given up after {tries} tries ({error}).")
            return False
        return True

    def _retry(self, request: Callable[[], None], reserve: float = 0.0, tries: float = math.inf) -> None:
        """Retry until it succeeds, has failed `tries` times, or `reserve` seconds are left for closing."""
        for attempt in itertools.count():
            self._sleep_until(time.monotonic(), reserve)
            try:
                return request()
            except Unavailable as error:
                if attempt >= 2:
                    self._warn_once(Unavailable, f"Remote metrics: {error}. Training goes on while it is retried.")
                self._not_before, tries = time.monotonic() + error.retry_after, tries - error.counts
                if tries <= 0:
                    raise
                # Closing shortens the back-off to allow a last attempt, but never the server's Retry-After.
                if self._closing.is_set():
                    wait = HURRIED_WAIT if error.counts and tries < math.inf else error.wait(min(attempt, 2))
                    self._sleep_until(time.monotonic() + wait, reserve)
                else:
                    self._closing.wait(error.wait(attempt))

    def _sleep_until(self, moment: float, reserve: float) -> None:
        moment = max(moment, self._not_before)
        if moment > self._deadline - reserve:
            raise _OutOfTime
        time.sleep(max(moment - time.monotonic(), 0))

    def _warn_once(self, kind: object, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self.run.warn(text)
