"""What a person sees during a run. This is the plain form, for logs and pipes."""

import contextlib
import json
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TextIO

from noeira_cli import imports
from noeira_cli.report.logger import Row

HEARTBEAT_SECONDS, FIRST_REPORT_SECONDS = 10, 3
_SHOWN = ("mean_reward", "episode_return", "success_rate", "eval_return", "eval_success_rate", "eval_diverged")
_NOT_AGENT_METRICS = {"step", "time", "updates", "steps_per_second", "episode_length", "eval_std", *_SHOWN}


@dataclass(frozen=True)
class Plan:
    """What is about to run, and where."""

    title: str
    folder: str
    total_steps: int
    ratio: str
    """The update-to-data ratio, in words."""
    first_update: int
    devices: dict[str, str]
    first_step: int
    earlier_rows: list[Row]
    gauges: dict[str, Callable[[], str | None]]
    """Further lines for the dashboard, by label."""

    @property
    def placement(self) -> str:
        """The device of each part, as one line of text."""
        return ", ".join(f"{part} {place}" for part, place in self.devices.items())


def number(value: float) -> str:
    """Format a number briefly, with no exponent in the usual range of returns."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def score_text(score: float | None, diverged: int) -> str:
    """Format an evaluation's return, with the count of its episodes that diverged if any did."""
    return ("none" if score is None else number(score)) + (f" ({diverged:,} diverged)" if diverged else "")


def success_text(rate: float | None) -> str:
    """Format a success rate to follow a return, or nothing if there is none."""
    return "" if rate is None else f" ({rate:.0%} success)"


def env_label(config: Mapping[str, Any]) -> str:
    """What to call a run's environment. Where the `env` group's name does not say, it is the id or the entry point."""
    env = config["env"]
    if env["name"] not in ("gymnasium", "pettingzoo", "dmc"):
        return env["name"]
    where, name = imports.split(env.get("entry_point") or "")
    if name in ("env", "parallel_env", "make_env", "make"):  # then its file or module says more
        name = re.split(r"[./]", where.removesuffix(".py"))[-1]
    return name or str(env.get("id") or env["name"]).rpartition(":")[2]


def duration(seconds: float) -> str:
    """Format seconds as H:MM:SS."""
    whole = int(seconds)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


def typed(value: Any) -> str:
    """A setting's value as it is written on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def command_line(settings: Mapping[str, Any]) -> str:
    """Format settings as `key=value` arguments, separated by spaces."""
    return " ".join(f"{key}={typed(value)}" for key, value in settings.items())


def agent_metrics(row: Row) -> Row:
    """Return the agent's own metrics in a row, such as its losses, and the task's in training."""
    return {k: v for k, v in row.items() if k not in _NOT_AGENT_METRICS and not k.startswith("eval_task/")}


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


class Display:
    """Prints a run's progress as flushed lines with no escape codes."""

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def note(self, text: str) -> None:
        """Print a message."""
        write_line(sys.stdout, text)

    def warn(self, text: str) -> None:
        """Print a warning."""
        write_line(sys.stderr, f"warning: {text}")

    def begin(self, plan: Plan) -> None:
        """Show the plan. Called once the run is built, before its first step."""
        self.plan = plan
        self.note(f"{plan.title}: {plan.total_steps:,} steps, {plan.ratio}\n{plan.placement}\nfolder: {plan.folder}")

    @contextlib.contextmanager
    def busy(self, activity: str) -> Iterator[None]:
        """Show that a long job, which reports no progress of its own, is alive."""
        began, finished = time.monotonic(), threading.Event()

        def beat() -> None:
            while not finished.wait(HEARTBEAT_SECONDS):
                self.note(f"{activity}: {time.monotonic() - began:.0f} s")

        self.note(f"{activity} ...")
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def progress(self, text: str) -> None:
        """Show how far a long job within the run has got, until the run's next step."""
        self.note(text)

    def prepared(self, execution_modes: dict[str, str]) -> None:
        """Show each kernel's execution mode, once they are all prepared."""
        self.note("kernels: " + ", ".join(f"{name} {mode}" for name, mode in execution_modes.items()))

    def advance(self, steps: int, updates: int) -> None:
        """Receive the step and update counts. Called at every step."""

    def log(self, row: Row, phases: dict[str, float]) -> None:
        """Show a new row of metrics. `phases` has the seconds spent in each phase so far."""
        shown = {name: row[name] for name in _SHOWN if name in row} | agent_metrics(row)
        parts = [f"step {row['step']:,}/{self.plan.total_steps:,}", duration(row["time"])]
        parts += [f"{row['steps_per_second']:,.0f} steps/s", *(f"{k} {number(v)}" for k, v in shown.items())]
        self.note("  ".join(parts))


class Quiet(Display):
    """A display that prints only warnings."""

    def note(self, text: str) -> None:
        pass


class Silent(Display):
    """A display that prints nothing, for a process whose progress another one reports."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def log(self, row: Row, phases: dict[str, float]) -> None:
        pass


def write_line(stream: TextIO, text: str) -> None:
    """Write a line in one call, so that threads do not interleave. A closed pipe or a full disk must not end a run."""
    with contextlib.suppress(OSError, ValueError):
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding) + "\n", end="", file=stream, flush=True)
