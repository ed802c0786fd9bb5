"""Words the progress of a long job."""

import time
from collections.abc import Callable

HEARTBEAT_SECONDS, FIRST_REPORT_SECONDS = 10, 3


def duration(seconds: float) -> str:
    """Format seconds as H:MM:SS."""
    whole = int(seconds)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


class Countdown:
    """Gives `report` a line about a job's progress every few seconds. A quick job prints nothing."""

    def __init__(self, activity: str, total: int, unit: str, report: Callable[[str], None] | None) -> None:
        self.activity, self.total, self.unit, self.report = activity, total, unit, report
        self._began = time.monotonic()
        self._due = self._began + FIRST_REPORT_SECONDS

    def update(self, done: int) -> None:
        """Take the count that is done so far."""
        if self.report is not None and (now := time.monotonic()) >= self._due:
            self._due = now + HEARTBEAT_SECONDS
            left = f", {duration((now - self._began) * (self.total - done) / done)} left" if done else ""
            self.report(f"{self.activity}: {done:,} of {self.total:,} {self.unit}{left}")
