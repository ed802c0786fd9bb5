"""Charts in text: lines in Braille characters, each two dots wide and four high, and trends in block characters."""

from collections.abc import Sequence

import numpy as np
from rich.text import Text

from noeira_cli.report.display import number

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
