"""The live display for terminals."""

import contextlib
import itertools
import sys
import textwrap
import time
from collections import deque
from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from noeira_cli.report.curve import chart
from noeira_cli.report.display import Display, Plan, agent_metrics, duration, number, score_text
from noeira_cli.report.logger import Row, is_evaluation, score_of

_CURVES = ("mean_reward", "episode_return", "eval_return")
_POLICY_RETURN = "/episode_return"
_POLICY_STYLES = ("red", "cyan", "yellow", "green", "magenta", "blue")
_RATE_SECONDS = 10
_FIXED_LINES = 13


def choose_display() -> Display:
    """Return the dashboard on a terminal that can redraw, and the plain display anywhere else."""
    console = Console()
    live = sys.stdout.isatty() and not console.is_dumb_terminal and console.encoding.startswith("utf")
    return Dashboard(console) if live else Display()


class Dashboard(Display):
    """The live display. Rich redraws it from its own thread, which only reads the plain values kept here."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._live = Live(self, console=console, refresh_per_second=2, vertical_overflow="crop")
        self._spinner = Spinner("dots")
        self._activity: tuple[str, float] | None = None
        self._marks: deque[tuple[float, int, int]] = deque()
        self._rates: tuple[float, float] | None = None
        self._latest: Row = {}
        self._curves: dict[str, list[tuple[float, float]]] = {name: [] for name in _CURVES}
        self._chart: tuple[object, Text] = (None, Text())
        self._phases: dict[str, float] = {}
        self._kernels = "preparing"
        self._evaluation = "-"
        self._side_job: str | None = None
        self._steps = 0

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            self._live.stop()

    def note(self, text: str) -> None:
        self._print(Text(text))

    def warn(self, text: str) -> None:
        self._print(Text.assemble(("warning: ", "yellow"), text))

    def _print(self, text: Text) -> None:
        with contextlib.suppress(OSError):
            self.console.print(text, soft_wrap=True)

    def begin(self, plan: Plan) -> None:
        self.plan, self._steps = plan, plan.first_step
        for row in plan.earlier_rows:
            self.log(row, {})
        self._began = time.monotonic() - self._latest.get("time", 0)
        self._live.start(refresh=True)

    @contextlib.contextmanager
    def busy(self, activity: str) -> Iterator[None]:
        self._activity = activity, time.monotonic()
        try:
            yield
        finally:
            self._activity = None

    def progress(self, text: str) -> None:
        self._side_job = text

    def prepared(self, execution_modes: dict[str, str]) -> None:
        self._kernels = ", ".join(f"{name} {mode}" for name, mode in execution_modes.items())

    def advance(self, steps: int, updates: int) -> None:
        self._steps, self._side_job, now, marks = steps, None, time.monotonic(), self._marks
        if marks and updates and not marks[-1][2]:
            marks.clear()  # the warm-up's speed says nothing about the time left
        if marks and now - marks[-1][0] < 0.25:
            return
        marks.append((now, steps, updates))
        while len(marks) > 2 and now - marks[0][0] > _RATE_SECONDS:
            marks.popleft()
        then, steps_then, updates_then = marks[0]
        elapsed = now - then
        self._rates = ((steps - steps_then) / elapsed, (updates - updates_then) / elapsed) if elapsed > 0 else None

    def log(self, row: Row, phases: dict[str, float]) -> None:
        self._latest, self._phases, self._side_job = self._latest | row, phases, None
        if is_evaluation(row):
            self._evaluation = score_text(*score_of(row))
        for name in row:
            if name in _CURVES or name.endswith(_POLICY_RETURN):
                self._curves.setdefault(name, []).append((row["step"], row[name]))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        plan, total = self.plan, sum(self._phases.values()) or 1
        facts = Table.grid(padding=(0, 1), expand=True)
        facts.add_column(style="dim", width=7)
        facts.add_column(ratio=1)
        metrics = self._metric_lines(options.max_width - 12)
        for label, text in (
            *metrics,
            ("success", self._success()),
            ("time", "  ".join(f"{name} {seconds / total:.0%}" for name, seconds in self._phases.items())),
            ("where", plan.placement),
            ("ratio", plan.ratio),
            ("kernels", self._kernels),
            *((label, gauge()) for label, gauge in plan.gauges.items()),
        ):
            if text is not None:
                facts.add_row(_line(label), _line(text))
        height = max(2, min(12, console.height - _FIXED_LINES - len(metrics) - bool(self._success())))
        body = Group(self._progress(), self._speed(), *self._returns(options.max_width - 4, height), facts)
        yield Panel(body, title=Text(f"noeira · {plan.title}"), subtitle=Text(plan.folder), border_style="blue")

    def _success(self) -> str | None:
        names = {"success_rate": "in training", "eval_success_rate": "in evaluation"}
        rates = [f"{self._latest[name]:.0%} {where}" for name, where in names.items() if name in self._latest]
        return "  ".join(rates) or None

    def _metric_lines(self, width: int) -> list[tuple[str, str]]:
        """Return (label, line) pairs that show the agent's metrics, or each policy's."""
        words: dict[str, list[str]] = {}
        for key, value in agent_metrics(self._latest).items():
            tag, _, name = key.rpartition("/")
            if not key.endswith(_POLICY_RETURN):
                words.setdefault(tag or "learner", []).append(f"{name}\xa0{number(value)}")
        lines = [
            ("" if index else label, line)
            for label, own in words.items()
            for index, line in enumerate(textwrap.wrap("  ".join(own), max(width, 20)))
        ]
        return lines or [("learner", f"the first update comes at step {self.plan.first_update:,}")]

    def _progress(self) -> Table:
        total = self.plan.total_steps
        row = Table.grid(padding=(0, 1), expand=True)
        row.add_column(ratio=1)
        row.add_column(no_wrap=True)
        row.add_row(ProgressBar(total, self._steps), f"{min(self._steps / total, 1):.0%}  {self._steps:,}/{total:,}")
        return row

    def _speed(self) -> Spinner | Text:
        now = time.monotonic()
        if activity := self._activity:
            note = " (cached for next time)" if activity[0].startswith("compiling") else ""
            self._spinner.update(text=_line(f"{activity[0]}: {now - activity[1]:.0f} s{note}"))
            return self._spinner
        if side_job := self._side_job:
            return _line(side_job)
        text = f"{duration(now - self._began)} elapsed"
        if rates := self._rates:
            if rates[1]:
                text += f"  {duration(max(self.plan.total_steps - self._steps, 0) / rates[0])} left"
            text += f"  {rates[0]:,.0f} steps/s  {rates[1]:,.0f} updates/s"
        return _line(text)

    def _returns(self, width: int, height: int) -> tuple[Text, Text]:
        """Build the legend and the chart: episode returns, or the reward per step until an episode has ended."""
        styles = {"episode_return": "cyan", "eval_return": "green"}
        drawn = styles if self._curves["episode_return"] else {"mean_reward": "magenta"}
        labels = dict(zip(_CURVES, ("reward per step", "episode return", "evaluation"), strict=True))
        if policies := [name for name in list(self._curves) if name.endswith(_POLICY_RETURN)]:
            drawn = dict(zip(policies, itertools.cycle(_POLICY_STYLES), strict=False))
            labels = {name: name.replace(_POLICY_RETURN, " return") for name in policies}
        legend = _line("")
        for name, label in labels.items():
            value = number(self._latest[name]) if name in self._latest else "-"
            value = self._evaluation if name == "eval_return" else value
            legend.append(f"{'━ ' if name in drawn else ''}{label} {value}   ", drawn.get(name))
        key = (width, height, self._latest.get("step"))
        if self._chart[0] != key:
            self._chart = key, chart([(list(self._curves[n]), style) for n, style in drawn.items()], width, height)
        return legend, self._chart[1]


def _line(text: str) -> Text:
    return Text(text, no_wrap=True, overflow="ellipsis")
