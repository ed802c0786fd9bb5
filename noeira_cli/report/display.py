"""What a person sees, in the plain form for logs and pipes: a run's progress, numbers and tables."""

import contextlib
import logging
import re
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from noeira_cli.errors import Printer
from noeira_cli.runs.rows import Row
from noeira_cli.system.progress import HEARTBEAT_SECONDS, duration

_SHOWN = ("mean_reward", "episode_return", "success_rate", "eval_return", "eval_success_rate", "eval_diverged")
_NOT_AGENT_METRICS = {"step", "time", "updates", "steps_per_second", "episode_length", "eval_std", *_SHOWN}


@dataclass(frozen=True)
class Banner:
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


def agent_metrics(row: Row) -> Row:
    """Return the agent's own metrics in a row, such as its losses, and the task's in training."""
    return {k: v for k, v in row.items() if k not in _NOT_AGENT_METRICS and not k.startswith("eval_task/")}


class Display(Printer):
    """Prints a run's progress, and the log, as flushed lines with no escape codes."""

    def begin(self, banner: Banner) -> None:
        """Show the banner. Called once the run is built, before its first step."""
        self.banner = banner
        self.show(
            f"{banner.title}: {banner.total_steps:,} steps, {banner.ratio}\n{banner.placement}\nfolder: {banner.folder}"
        )

    def end(self) -> None:
        """Called when the loop has ended, before the last notes."""

    @contextlib.contextmanager
    def busy(self, activity: str) -> Iterator[None]:
        """Show that a long job, which reports no progress of its own, is alive."""
        began, finished = time.monotonic(), threading.Event()

        def beat() -> None:
            while not finished.wait(HEARTBEAT_SECONDS):
                self.show(f"{activity}: {time.monotonic() - began:.0f} s")

        self.show(f"{activity} ...")
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def progress(self, text: str) -> None:
        """Show how far a long job within the run has got, until the run's next step."""
        self.show(text)

    def prepared(self, execution_modes: dict[str, str]) -> None:
        """Show each kernel's execution mode, once they are all prepared."""
        self.show("kernels: " + ", ".join(f"{name} {mode}" for name, mode in execution_modes.items()))

    def advance(self, steps: int, updates: int) -> None:
        """Receive the step and update counts. Called at every step."""

    def log(self, row: Row, phases: dict[str, float]) -> None:
        """Show a new row of metrics. `phases` has the seconds spent in each phase so far."""
        if self.level > logging.INFO:  # a follower has no banner
            return
        shown = {name: row[name] for name in _SHOWN if name in row} | agent_metrics(row)
        parts = [f"step {row['step']:,}/{self.banner.total_steps:,}", duration(row["time"])]
        parts += [f"{row['steps_per_second']:,.0f} steps/s", *(f"{k} {number(v)}" for k, v in shown.items())]
        self.show("  ".join(parts))


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table of literal text, never Rich markup. Cells wrap on a terminal, and stay on one line in a pipe."""
    table = Table(*(Column(Text(head), overflow="fold") for head in heads), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def print_fitted(heads: Sequence[str], rows: Sequence[Sequence[str]], long: int, droppable: Sequence[str] = ()) -> None:
    """Print a table whose figures must not wrap. The column `long` holds text of any length.

    Where the terminal is too narrow, that text gets a line of its own above its row, and then `droppable` columns go.
    """
    table = [[printable(cell) for cell in row] for row in (heads, *rows)]
    width, columns = Console().width, list(range(len(heads)))
    widths = [max(cell_len(row[column]) for row in table) + 2 for column in columns]
    if not sys.stdout.isatty() or sum(widths) - 2 <= width:
        print_table(heads, rows)
        return
    columns.remove(long)
    for name in droppable:
        if name in heads and sum(widths[column] for column in columns) > width:
            columns.remove(heads.index(name))
    for index, row in enumerate(table):
        if index:
            Console().print(Text(row[long], "bold"), overflow="fold")
        cells = [row[column] + " " * (widths[column] - cell_len(row[column])) for column in columns]
        print(*textwrap.wrap("".join(cells), width, initial_indent="  ", subsequent_indent="    "), sep="\n")


def printable(text: str) -> str:
    """`text` on one line, with nothing that a terminal would take as a command."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
