"""A line chart in Braille characters, each of which is two dots wide and four high."""

from collections.abc import Sequence

import numpy as np
from rich.text import Text

from noeira_cli.report.display import number

Points = Sequence[tuple[float, float]]
_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_MARGIN = 9


def chart(series: Sequence[tuple[Points, str]], width: int, height: int) -> Text:
    """Draw each (points, style) on shared axes from step 0. Later series lie on top."""
    columns = max(width - _MARGIN - 1, 1)
    lines = [(np.array(points, dtype=float), style) for points, style in series if points]
    if not lines:
        return Text("\n" * (height - 1))
    everything = np.concatenate([points for points, _ in lines])
    end, low, high = max(everything[:, 0].max(), 1), everything[:, 1].min(), everything[:, 1].max()
    cells, styles = np.zeros((height, columns), int), np.full((height, columns), "", object)
    for points, style in lines:
        x = points[:, 0] / end * (2 * columns - 1)
        y = (high - points[:, 1]) / (high - low or 1) * (4 * height - 1)
        # Four samples per dot leave no gaps where the line is steep.
        across = np.linspace(x[0], x[-1], int(4 * (x[-1] - x[0])) + 1)
        dot_x, dot_y = across.round().astype(int), np.interp(across, x, y).round().astype(int)
        np.bitwise_or.at(cells, (dot_y // 4, dot_x // 2), _BITS[dot_y % 4, dot_x % 2])
        styles[dot_y // 4, dot_x // 2] = style

    text = Text(no_wrap=True, overflow="crop")
    for row in range(height):
        label = {0: number(high), height - 1: number(low)}.get(row, "")
        text.append(("\n" if row else "") + f"{label:>{_MARGIN}}│", "dim")
        for cell, style in zip(cells[row], styles[row], strict=True):
            text.append(chr(0x2800 + cell) if cell else " ", style or None)
    return text
