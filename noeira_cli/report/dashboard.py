"""The live display for terminals, with its charts and its gauge of how busy the machine is."""

import contextlib
import itertools
import math
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import psutil
import pynvml
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from noeira_cli.report.display import Banner, Display, agent_metrics, number, score_text
from noeira_cli.runs.rows import Row, is_evaluation, score_of
from noeira_cli.system.progress import duration

_CURVES = ("mean_reward", "episode_return", "eval_return")
_POLICY_RETURN = "/episode_return"
# Mid-tones of the fixed 256 colours, which are legible on light and dark alike. A theme's own 16 may not be.
_BLUE, _GREEN, _PURPLE, _ORANGE = "deep_sky_blue3", "chartreuse4", "medium_orchid3", "dark_orange3"
_POLICY_STYLES = (_ORANGE, _BLUE, _GREEN, _PURPLE)
_POLICY_MARKS = ("", "●", "+", "×", "◆", "○", "#")
_RATE_SECONDS = 10
_FIXED_LINES = 8
"""The borders, progress, speed, legend and step axis, and two lines to spare."""
_LEAST_CHART, _LEAST_NAME, _TREND_WIDTH = 5, 12, 8


def choose_display() -> Display:
    """Return the dashboard on a terminal that can redraw, and the plain display anywhere else."""
    console = Console()
    live = sys.stdout.isatty() and not console.is_dumb_terminal and console.encoding.startswith("utf")
    return Dashboard(console) if live else Display()


class Dashboard(Display):
    """The live display. Rich redraws it from its own thread, which only reads the plain values kept here."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console
        self._live = Live(self, console=console, refresh_per_second=2, vertical_overflow="crop")
        self._spinner = Spinner("dots")
        self._activity: tuple[str, float] | None = None
        self._marks: deque[tuple[float, int, int]] = deque()
        self._rates: tuple[float, float] | None = None
        self._latest: Row = {}
        self._curves: dict[str, list[tuple[float, float]]] = {name: [] for name in _CURVES}
        self._histories: dict[str, list[float]] = {}
        self._chart: tuple[object, Text] = (None, Text())
        self._phases: dict[str, float] = {}
        self._kernels = "preparing"
        self._evaluation = "-"
        self._side_job: str | None = None
        self._steps = 0

    def end(self) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            self._live.stop()

    def show(self, text: str, is_warning: bool = False) -> None:
        with contextlib.suppress(OSError):
            self.console.print(Text.assemble(("warning: " * is_warning, _ORANGE), text), soft_wrap=True)

    def begin(self, banner: Banner) -> None:
        self.banner, self._steps = banner, banner.first_step
        for row in banner.earlier_rows:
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
        modes = dict.fromkeys(execution_modes.values())
        named = (f"{'/'.join(name for name, own in execution_modes.items() if own == mode)} {mode}" for mode in modes)
        self._kernels = ", ".join(named if len(modes) > 1 else modes)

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
        for name, value in agent_metrics(row).items():
            if not name.endswith(_POLICY_RETURN):
                self._histories.setdefault(name, []).append(value)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        banner, width = self.banner, options.max_width - 4
        facts = [_line("").append(f"{label} ", "dim").append(text) for label, text in self._facts() if text]
        spare = console.height - _FIXED_LINES - len(facts)
        metrics = self._metric_lines(width, max(1, spare - _LEAST_CHART))
        returns = self._returns(width, max(2, spare - len(metrics)))
        body = Group(self._progress(), self._speed(), *returns, *metrics, *facts)
        # The title and the folder are in the terminal's own colour, which suits any background.
        title, folder = Text(f"noeira · {banner.title}", "bold default not dim"), Text(banner.folder, "default not dim")
        yield Panel(body, title=title, subtitle=folder, border_style="dim")

    def _facts(self) -> list[tuple[str, str | None]]:
        """The lines under the metrics. What never changes in a run shares one."""
        banner, total = self.banner, sum(self._phases.values()) or 1
        places = set(banner.devices.values())
        where = banner.placement if len({place.rpartition(" ")[2] for place in places}) > 1 else max(places, key=len)
        return [
            ("success", self._success()),
            ("time   ", "  ".join(f"{name} {seconds / total:.0%}" for name, seconds in self._phases.items())),
            *((f"{label:<7}", gauge()) for label, gauge in banner.gauges.items()),
            ("setup  ", " · ".join([where, self._kernels, banner.ratio])),
        ]

    def _success(self) -> str | None:
        names = {"success_rate": "in training", "eval_success_rate": "in evaluation"}
        rates = [f"{self._latest[name]:.0%} {where}" for name, where in names.items() if name in self._latest]
        return "  ".join(rates) or None

    def _metric_lines(self, width: int, most: int) -> list[Text]:
        """Lay out each metric's value and trend in columns, on at most `most` lines."""
        histories = dict(self._histories)
        if not histories:
            return [_line(f"the first update comes at step {self.banner.first_update:,}")]
        names = [name.removeprefix("task/") for name in histories]
        latest = [number(values[-1]) for values in histories.values()]
        value_width = max(map(len, latest))
        rest = value_width + _TREND_WIDTH + 4  # with the spaces inside a cell and after it
        name_width = min(max(map(len, names)), max(_LEAST_NAME, (width + 2) // 2 - rest))
        across = max(1, (width + 2) // (name_width + rest))
        cells, room = [], across * most
        for name, value, values in zip(names, latest, histories.values(), strict=True):
            fitted = name if len(name) <= name_width else f"…{name[1 - name_width :]}"
            drawn = f"{trend(values, _TREND_WIDTH):<{_TREND_WIDTH}}"
            cells.append(Text.assemble(f"{fitted:<{name_width}} {value:>{value_width}} ", (drawn, _BLUE)))
        if len(cells) > room:
            cells[room - 1 :] = [Text(f"+{len(cells) - room + 1} more in a larger window", "dim")]
        lines = math.ceil(len(cells) / across)
        return [_line("  ").join(cells[line::lines]) for line in range(lines)]

    def _progress(self) -> Table:
        total = self.banner.total_steps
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
                text += f"  {duration(max(self.banner.total_steps - self._steps, 0) / rates[0])} left"
            text += f"  {rates[0]:,.0f} steps/s  {rates[1]:,.0f} updates/s"
        return _line(text)

    def _returns(self, width: int, height: int) -> tuple[Text, Text, Text]:
        """Build the legend, chart and axis: episode returns, or the reward per step until an episode has ended."""
        styles = {"episode_return": _BLUE, "eval_return": _GREEN}
        drawn = styles if self._curves["episode_return"] else {"mean_reward": _PURPLE}
        labels = dict(zip(_CURVES, ("reward per step", "episode return", "evaluation"), strict=True))
        if policies := [name for name in list(self._curves) if name.endswith(_POLICY_RETURN)]:
            drawn = dict(zip(policies, itertools.cycle(_POLICY_STYLES), strict=False))
            labels = {name: name.replace(_POLICY_RETURN, " return") for name in policies}
        marks = dict(zip(drawn, itertools.cycle(_POLICY_MARKS), strict=False))
        legend = _line("")
        for name, label in labels.items():
            value = number(self._latest[name]) if name in self._latest else "-"
            value = self._evaluation if name == "eval_return" else value
            legend.append(f"{(marks[name] or '━') + ' ' if name in drawn else ''}{label} {value}   ", drawn.get(name))
        series = [(list(self._curves[name]), style) for name, style in drawn.items()]
        key = (width, height, self._latest.get("step"))
        if self._chart[0] != key:
            self._chart = key, chart(series, width, height, list(marks.values()))
        end = max((points[-1][0] for points, _ in series if points), default=0)
        return legend, self._chart[1], step_axis(end, width) if end else Text()


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")


class SystemGauge:
    """Reports this process's CPU and memory use, and its GPU's through NVML, which makes no CUDA call."""

    def __init__(self, gpu_uuid: str | None = None) -> None:
        self._then, self._text = (time.monotonic(), time.process_time()), ""
        self._gpu: Any = None
        if gpu_uuid is not None:
            with contextlib.suppress(pynvml.NVMLError):  # no driver, or one that lacks the call
                pynvml.nvmlInit()
                self._gpu = pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid)

    def __call__(self) -> str:
        now = time.monotonic(), time.process_time()
        if now[0] - self._then[0] >= 1 or not self._text:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            busy = (now[1] - self._then[1]) / max(now[0] - self._then[0], 1e-3) / cores
            self._then = now
            ram = f"RAM {psutil.Process().memory_info().rss / 1e9:.1f}/{psutil.virtual_memory().total / 1e9:.0f} GB"
            self._text = f"{self._gpu_use()}  CPU {min(busy, 1):.0%} of {cores} cores  {ram}".strip()
        return self._text

    def _gpu_use(self) -> str:
        if self._gpu is None:
            return ""
        parts = ["GPU"]
        with contextlib.suppress(pynvml.NVMLError):
            parts.append(f"{pynvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu}%")
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(self._gpu)
            parts.append(f"{memory.used / 1e9:.1f}/{memory.total / 1e9:.0f} GB")
        return " ".join(parts)


Points = Sequence[tuple[float, float]]
_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_MARGIN = 9
_BLOCKS = "▁▂▃▄▅▆▇"
_TICK_SPACING = 14


def chart(series: Sequence[tuple[Points, str]], width: int, height: int, marks: Sequence[str] = ()) -> Text:
    """Draw each (points, style) on shared axes from step 0. Later series lie on top.

    A series that has an entry in `marks` is drawn as that character at its points, so it is known without colour.
    """
    columns = max(width - _MARGIN - 1, 1)
    marked = zip(series, [*marks, *[""] * len(series)], strict=False)
    lines = [(np.array(points, dtype=float), style, mark) for (points, style), mark in marked if points]
    if not lines:
        return Text("\n" * (height - 1))
    everything = np.concatenate([points for points, *_ in lines])
    end, low, high = max(everything[:, 0].max(), 1), everything[:, 1].min(), everything[:, 1].max()
    cells, styles = np.zeros((height, columns), int), np.full((height, columns), "", object)
    for points, style, mark in lines:
        x = points[:, 0] / end * (2 * columns - 1)
        y = (high - points[:, 1]) / (high - low or 1) * (4 * height - 1)
        # Four samples per dot leave no gaps where the line is steep.
        across = x if mark else np.linspace(x[0], x[-1], int(4 * (x[-1] - x[0])) + 1)
        dot_x, dot_y = across.round().astype(int), np.interp(across, x, y).round().astype(int)
        if mark:
            cells[dot_y // 4, dot_x // 2] = ord(mark)
        else:
            np.bitwise_or.at(cells, (dot_y // 4, dot_x // 2), 0x2800 | _BITS[dot_y % 4, dot_x % 2])
        styles[dot_y // 4, dot_x // 2] = style

    text = Text(no_wrap=True, overflow="crop")
    labels = {height // 2: number(high - (high - low) * (height // 2 + 0.5) / height)} if height > 8 else {}
    for row in range(height):
        label = (labels | {0: number(high), height - 1: number(low)}).get(row, "")
        text.append(("\n" if row else "") + f"{label:>{_MARGIN}}│", "dim")
        for cell, style in zip(cells[row], styles[row], strict=True):
            text.append(chr(cell) if cell else " ", style or None)
    return text


def step_axis(end: float, width: int) -> Text:
    """The line that goes under a `chart` whose last step is `end`. Each round number follows the tick at its place."""
    columns = max(width - _MARGIN - 1, 1)
    rough = max(end * _TICK_SPACING / columns, 1)
    power = 10 ** int(np.log10(rough))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    line = "─" * columns
    for step in range(spacing, int(end) + 1, spacing):
        size, unit = next(
            (size, unit) for size, unit in ((10**9, "G"), (10**6, "M"), (10**3, "k"), (1, "")) if step >= size
        )
        column, label = round(step / end * (2 * columns - 1)) // 2, f"{step / size:g}{unit}"
        start, label = (column, f"┴{label}") if column + len(label) < columns else (column - len(label), f"{label}┴")
        line = line[:start] + label + line[start + len(label) :]
    return Text(f"{'step':>{_MARGIN}}└{line}", "dim", no_wrap=True, overflow="crop")


def trend(values: Sequence[float], width: int) -> str:
    """A metric's whole history in up to `width` characters, from its lowest mean to its highest."""
    finite = np.array(values, dtype=float)
    if len(finite := finite[np.isfinite(finite)]) < 2:
        return ""
    means = np.array([part.mean() for part in np.array_split(finite, min(width, len(finite)))])
    span = np.ptp(means) if np.ptp(means) > 1e-9 * np.abs(means).max() else np.inf
    return "".join(_BLOCKS[round(level)] for level in (means - means.min()) / span * (len(_BLOCKS) - 1))
