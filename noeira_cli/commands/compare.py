"""usage: noeira compare RUN_OR_SWEEP... [out=curves.png]

Compares runs, finished or live. A folder stands for every run below it. Runs that differ
only in their seed form one row, with the mean and a 95% bootstrap interval over seeds.

  out=FILE   plot return against steps and against time: .png, .svg or .pdf
"""

import importlib.util
from pathlib import Path

from noeira_cli.errors import UsageError
from noeira_cli.paths import user_path


def main(argv: list[str]) -> int:
    """Print the table, and draw the plot."""
    compare(*_read(argv))
    return 0


def compare(paths: list[Path], out: Path | None = None) -> None:
    """Print a table that compares the runs in and below `paths`, and plot their curves to `out` if it is given."""
    from noeira_cli.report.comparison import Run, cells, group, plot, success_cell
    from noeira_cli.report.metrics_file import read_rows
    from noeira_cli.report.tables import print_table
    from noeira_cli.runs.folder import METRICS, find_runs, read_config, read_summary
    from noeira_cli.yaml_files import flatten

    folders = {folder.resolve(): folder for path in paths for folder in find_runs(path)}
    runs = []
    for folder in folders.values():
        status = read_summary(folder).get("status", "unfinished")
        runs.append(Run(folder, flatten(read_config(folder)), list(read_rows(folder / METRICS)), status))
    groups = group(runs)

    heads = ["settings", "seeds", "final return", "best return", "steps", "time", "status"]
    table = [heads, *([label, *cells(members)] for label, members in groups.items())]
    if set(rates := [success_cell(members) for members in groups.values()]) != {"-"}:
        table = [[*row[:4], rate, *row[4:]] for row, rate in zip(table, ["final success", *rates], strict=True)]
    print_table(table[0], table[1:])
    print("Returns are evaluations: the mean over seeds [95% bootstrap interval]. Steps and time are means.")
    if any(not run.evaluated and len(run.curve()) for run in runs):
        print("* includes training episodes, from a run with no evaluation yet.")
    if out is not None:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            plot(groups, out)
        except OSError as error:
            raise UsageError(f"out={out} cannot be written ({error.strerror}). Choose another folder.") from None
        print(f"plot: {out}")


def _read(argv: list[str]) -> tuple[list[Path], Path | None]:
    paths, out = [], None
    for argument in argv:
        key, equals, value = argument.partition("=")
        if key == "out" and not Path(argument).is_dir():
            out = user_path(value)
        elif equals and key.isidentifier() and not Path(argument).exists():
            raise UsageError(
                f"There is no folder or setting {argument}. Give folders by their path, and a plot as out=FILE."
            )
        else:
            paths.append(user_path(argument))
    if not paths:
        raise UsageError("Name the runs to compare, as in: noeira compare outputs/")
    if out is not None and out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"out={out} must end in .png, .svg or .pdf.")
    if out is not None and importlib.util.find_spec("matplotlib") is None:
        raise UsageError("out= needs the `plot` extra. Run: pip install matplotlib")
    return paths, out
