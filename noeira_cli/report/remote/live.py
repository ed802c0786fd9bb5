"""The remote logger: the loop only queues, and a thread sends."""

import shlex
import threading
import time
from collections import deque
from collections.abc import Callable

from noeira_cli.errors import first_line, log
from noeira_cli.report.logger import Logger, RunInfo
from noeira_cli.report.remote.client import MAX_TRIES, Client, Refused, batches, find_server, outcome_of
from noeira_cli.report.retry import Deadline, OutOfTime, Unavailable, retry
from noeira_cli.runs.rows import Row, measurements

QUEUE_ROWS = 1_000
PING_SECONDS = 60.0
LINGER_SECONDS = 1.0
"""How long rows wait to be batched with later ones, so that a fast run sends few requests."""
CLOSE_SECONDS, FINISH_SECONDS = 4.5, 1.0


class RemoteLogger(Logger):
    """Streams to NOEIRA_CLOUD_URL, or does nothing without one. What it drops, `noeira sync` sends."""

    def __init__(self) -> None:
        self.server = find_server()
        self.offered = self.sent = 0
        """Counts of points. Only the training loop adds to `offered`, and only the sending thread to `sent`."""
        self._queue: deque[Row] = deque(maxlen=QUEUE_ROWS)  # when full, it drops its oldest row
        self._sending: list[Row] = []
        self._deadline = Deadline()
        self._finished = False

    def start(self, run: RunInfo) -> None:
        if self.server is not None:
            self.run, self._step = run, run.step
            self._client = Client(self.server, run.folder, run.identity)
            self._thread = threading.Thread(target=self._work, name="noeira-remote", daemon=True)
            self._thread.start()
            log.info(f"remote metrics: {self.server.url}, run {run.identity.id}")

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
        self._deadline.set(CLOSE_SECONDS)
        self._thread.join(CLOSE_SECONDS)
        tally = f"remote metrics: {self.sent:,} points sent, {self.offered - self.sent:,} dropped."
        if self.sent < self.offered or not self._finished:
            tally += f" To send the rest: noeira sync run={shlex.quote(str(self.run.folder))}"
        log.info(tally)

    def _work(self) -> None:
        try:
            retry(lambda: self._client.register(self.run.config), self._deadline, self._on_failure)
            try:
                self._stream()
            except OutOfTime:
                self._sending = []
            retry(lambda: self._client.finish(*self._ending), self._deadline, self._on_failure)
            self._finished = True
        except OutOfTime:
            pass
        except Exception as error:
            cause = str(error) if isinstance(error, Refused) else first_line(error)
            log.warning(f"Remote metrics are off: {cause}. Training goes on, and noeira sync can send them later.")
        self._sending = []
        self._queue.clear()

    def _stream(self) -> None:
        """Send queued rows, and pings while there are none, until the logger is closing and the queue is empty."""
        last_contact = time.monotonic()
        while True:
            closing = self._deadline.announced.wait(min(LINGER_SECONDS, PING_SECONDS))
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
            retry(request, self._deadline, self._on_failure, tries, FINISH_SECONDS)
        except Refused as error:
            if error.lasting:
                raise
            log.warning(f"Remote metrics: {error}.")
            return False
        except Unavailable as error:
            if self._sending:
                log.warning(f"Remote metrics: a batch is given up after {tries} tries ({error}).")
            return False
        return True

    def _on_failure(self, error: Unavailable, failures: int) -> None:
        if failures > 2:
            log.warning(f"Remote metrics: {error}. Training goes on while it is retried.")
