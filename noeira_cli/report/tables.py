"""Plain tables."""

import re
import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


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
