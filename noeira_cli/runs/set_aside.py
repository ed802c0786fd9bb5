"""When a resume must go back to an older step, keeps the checkpoints and rows that came after it."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from noeira_cli.files import copy_file
from noeira_cli.report.logger import Row
from noeira_cli.runs import checkpoint, trust
from noeira_cli.runs.folder import BEST, CHECKPOINTS, LAST, METRICS, PREVIOUS, SET_ASIDE, kept_checkpoints
from noeira_cli.runs.store import Opened


def keep_newer_work(
    run: Path, resumed: Opened | None, rows: list[Row], config: dict[str, Any], warn: Callable[[str], None]
) -> None:
    """Move the checkpoints that the resume passed over to set-aside/step-N, beside a copy of all the rows."""
    step, names = resumed.steps if resumed else 0, (LAST, PREVIOUS, BEST)
    newer = names[: names.index(resumed.path.name)] if resumed else names
    files = [file for name in newer if (file := run / CHECKPOINTS / name).is_file()]
    files += [file for file in kept_checkpoints(run) if int(file.stem[5:]) > step][::-1]
    last_row = max((int(row["step"]) for row in rows), default=0)
    if not files and last_row <= step:
        return
    whole = _newest_whole(files)
    reached = whole[1] if whole else max(last_row, step)
    stem = run / SET_ASIDE / f"step-{reached}"
    folder = next(path for n in itertools.count(1) if not (path := Path(f"{stem}-{n}") if n > 1 else stem).exists())
    folder.mkdir(parents=True)
    if (run / METRICS).is_file():
        copy_file(run / METRICS, folder / METRICS)
    for file in files:
        file.rename(folder / file.name)

    kept = " and ".join([*(file.name for file in files), f"the metrics to step {last_row:,}"])
    message = f"The run goes on from step {step:,}. Its newer work is kept in {folder}: {kept}."
    if whole and reached > step:
        command = trust.command("noeira train", "resume", folder / whole[0].name, config)
        message += f" To go on from step {reached:,} instead, in a new folder and with an empty replay: {command}"
    warn(message)


def _newest_whole(files: list[Path]) -> tuple[Path, int] | None:
    """The first of these checkpoints that is undamaged, and its step."""
    for file in files:
        try:
            return file, checkpoint.read(file)["progress"]["steps"]
        except checkpoint.DamagedError:
            continue
    return None
