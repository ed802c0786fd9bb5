"""A run's checkpoints: which are kept, and which one to open."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from noeira_cli.errors import UsageError, suggest
from noeira_cli.files import atomic
from noeira_cli.training import checkpoint as fmt
from noeira_cli.training.checkpoint import Checkpoint, DamagedError

LAST, PREVIOUS, BEST = "last.pt", "previous.pt", "best.pt"


@dataclass
class Opened:
    """A checkpoint that has been read and checked."""

    path: Path
    checkpoint: Checkpoint
    rows: Path | None = None
    notes: list[str] = field(default_factory=list)
    """Why newer files were passed over."""


def run_of(path: Path) -> Path | None:
    """The run folder that `path` stands for: itself, its checkpoints folder or its last.pt."""
    if path.name == LAST:
        path = path.parent
    if path.absolute().name == "checkpoints" and (path / ".." / "config.yaml").is_file():
        return path.absolute().parent
    return path if (path / "config.yaml").is_file() and (path / "checkpoints").is_dir() else None


def candidates(path: Path) -> list[Path]:
    """The files that `path` may mean, newest first. Empty for a run that has not saved yet."""
    if path.is_dir():
        folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
        files = [folder / name for name in (LAST, PREVIOUS, BEST)]
    else:
        files = [path, path.with_name(PREVIOUS)] if path.name == LAST else [path]
    found = [file for file in files if file.is_file()]
    if found or run_of(path):
        return found
    if path.is_dir():
        runs = sorted(str(run.parent) for run in path.glob("*/checkpoints"))
        hint = f"It holds {len(runs)} run(s): name one, such as {runs[-1]}." if runs else ""
        raise UsageError(f"There is no checkpoint in {path}. {hint or 'Give a run folder or a .pt file.'}")
    nearby = [str(other) for other in path.parent.glob("*") if other.suffix == ".pt" or run_of(other)]
    hint = suggest(str(path), nearby) if nearby else "Give a run folder, such as one under outputs/, or a .pt file."
    raise UsageError(f"There is no checkpoint at {path}: it does not exist. {hint}")


def open_checkpoint(path: Path, *, with_replay: bool = False) -> Opened:
    """The newest undamaged checkpoint. With `with_replay`, one whose replay is whole comes first."""
    files = candidates(path)
    if not files:
        raise UsageError(f"The run in {path} has no checkpoint yet. Let it train until its first save.")
    notes: list[str] = []
    incomplete = None
    for file in files:
        try:
            opened = Opened(file, fmt.read(file), notes=list(notes))
        except DamagedError as error:
            notes.append(str(error))
            continue
        opened.rows = fmt.rows_path(file, opened.checkpoint) if with_replay else None
        if opened.rows or not with_replay:
            return opened
        incomplete = incomplete or opened
        notes.append(f"The replay of {file} is missing or damaged.")
    if incomplete is None:
        raise UsageError(" ".join([*notes, "Use another checkpoint, or restore this one from a copy."]))
    return incomplete


class Store:
    """Writes the checkpoints folder. A whole checkpoint is on disk at every instant after the first."""

    def __init__(self, folder: Path, resumed: Opened | None = None) -> None:
        self.folder = folder
        self._good_rows = resumed.rows.name if resumed and resumed.rows else None
        self._last_is_good = resumed is not None and resumed.path.name == LAST
        if resumed is not None and resumed.path.parent.resolve() != folder.resolve():
            # A run that branches from another can be resumed by itself from its first instant.
            for source, name in ((resumed.rows, self._good_rows), (resumed.path, LAST)):
                if source and name:
                    with source.open("rb") as original, atomic(folder / name) as copy:
                        shutil.copyfileobj(original, copy)
            self._last_is_good = True

    def save(self, checkpoint: Checkpoint, bulk: fmt.Bulk) -> None:
        """Write last.pt and its replay, keeping the good checkpoint before it as previous.pt."""
        name = fmt.rows_name(checkpoint["progress"]["steps"])
        entry = {"file": name, "bytes": bulk.size, "shapes": bulk.shapes}
        # The small file goes first: if time runs out, the newest policy is what survives.
        keep_as = self.folder / PREVIOUS if self._last_is_good else None
        fmt.write(self.folder / LAST, checkpoint | {"replay": entry}, keep_as)
        self._last_is_good = False
        for stale in [*self.folder.glob("replay-*.bin"), *self.folder.glob(".*.partial")]:
            if stale.name != self._good_rows:
                stale.unlink()
        fmt.write_rows(self.folder / name, bulk.pieces)
        self._last_is_good, self._good_rows = True, name

    def save_best(self, checkpoint: Checkpoint) -> None:
        """Write best.pt, which has no replay."""
        fmt.write(self.folder / BEST, checkpoint | {"replay": None})

    def best_return(self, config: dict[str, Any]) -> float | None:
        """The score of best.pt, which may be newer than the checkpoint that a run resumes from.

        A score is over the policies that learn, so it is void once others are frozen.
        """
        try:
            best = fmt.read(self.folder / BEST)
        except UsageError:
            return None
        then, now = (
            {tag for tag, own in (c.get("policies") or {}).items() if own.get("frozen")}
            for c in (best["config"], config)
        )
        return best["progress"]["best_return"] if then == now else None
