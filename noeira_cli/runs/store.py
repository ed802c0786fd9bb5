"""A run's checkpoints: which are kept, and which one to open."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from noeira_cli.errors import UsageError, log, suggest
from noeira_cli.runs import checkpoint as fmt
from noeira_cli.runs.checkpoint import Checkpoint, DamagedError, ReplayBytes
from noeira_cli.runs.folder import BEST, CHECKPOINTS, LAST, PREVIOUS, run_of
from noeira_cli.runs.rows import merit
from noeira_cli.system.files import copy_file


@dataclass
class Opened:
    """A checkpoint that has been read and checked."""

    path: Path
    checkpoint: Checkpoint
    replay: Path | None = None
    notes: list[str] = field(default_factory=list)
    """Why newer files were passed over."""

    @property
    def steps(self) -> int:
        """The run's step count when it was saved."""
        return self.checkpoint["progress"]["steps"]

    def report_fallback(self) -> None:
        """Say why this file was opened, if it is not the newest."""
        for note in self.notes:
            log.warning(f"{note} Falling back to {self.path}, from step {self.steps:,}.")


def candidates(path: Path) -> list[Path]:
    """List the checkpoint files that `path` may refer to, newest first. Empty for a run that has not saved yet."""
    if path.is_dir():
        folder = path / CHECKPOINTS if (path / CHECKPOINTS).is_dir() else path
        files = [folder / name for name in (LAST, PREVIOUS, BEST)]
    else:
        files = [path, path.with_name(PREVIOUS)] if path.name == LAST else [path]
    found = [file for file in files if file.is_file()]
    if found or (run_of(path) and files[0].parent.absolute().name == CHECKPOINTS and files[0].parent.is_dir()):
        return found
    if path.is_dir():
        runs = sorted(str(run.parent) for run in path.glob("*/checkpoints"))
        hint = f"It holds {len(runs)} run(s): name one, such as {runs[-1]}." if runs else ""
        raise UsageError(f"There is no checkpoint in {path}. {hint or 'Give a run folder or a .pt file.'}")
    nearby = [str(other) for other in path.parent.glob("*") if other.suffix == ".pt" or run_of(other)]
    hint = suggest(str(path), nearby) if nearby else "Give a run folder, such as one under outputs/, or a .pt file."
    raise UsageError(f"There is no checkpoint at {path}: it does not exist. {hint}")


def open_checkpoint(path: Path, *, with_replay: bool = False) -> Opened:
    """Open the newest undamaged checkpoint. With `with_replay`, prefer one whose replay file is intact."""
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
        opened.replay = fmt.replay_path(file, opened.checkpoint) if with_replay else None
        if opened.replay or not with_replay:
            return opened
        incomplete = incomplete or opened
        notes.append(f"{file} has the weights of step {opened.steps:,}, but its replay is missing or damaged.")
    if incomplete is None:
        raise UsageError(" ".join([*notes, "Use another checkpoint, or restore this one from a copy."]))
    return incomplete


class Store:
    """Writes the checkpoints folder. After the first save, it holds a complete checkpoint at all times."""

    def __init__(self, folder: Path, resumed: Opened | None = None) -> None:
        self.folder = folder
        self._good_replay = resumed.replay.name if resumed and resumed.replay else None
        self._last_is_good = resumed is not None and resumed.path.name == LAST
        self.weights_only_at: int | None = None
        """The step of last.pt, while a failed save has left it without its replay."""
        if resumed is not None and resumed.path.parent.resolve() != folder.resolve():
            # Copy the source checkpoint, so that a run that branches from another can at once be resumed alone.
            for source, name in ((resumed.replay, self._good_replay), (resumed.path, LAST)):
                if source and name:
                    copy_file(source, folder / name)
            self._last_is_good = True

    def save(self, checkpoint: Checkpoint, replay: ReplayBytes) -> None:
        """Write last.pt and its replay, keeping the good checkpoint before it as previous.pt."""
        name = fmt.replay_name(checkpoint["progress"]["steps"])
        entry = {"file": name, "bytes": replay.size, "shapes": replay.shapes}
        # The small file goes first: if time runs out, the newest policy is what survives.
        keep_as = self.folder / PREVIOUS if self._last_is_good else None
        fmt.write(self.folder / LAST, checkpoint | {"replay": entry}, keep_as)
        self._last_is_good, self.weights_only_at = False, checkpoint["progress"]["steps"]
        for stale in [*self.folder.glob("replay-*.bin"), *self.folder.glob(".*.partial")]:
            if stale.name != self._good_replay:
                stale.unlink()
        fmt.write_replay(self.folder / name, replay.pieces)
        self._last_is_good, self._good_replay, self.weights_only_at = True, name, None

    def save_best(self, checkpoint: Checkpoint) -> None:
        """Write best.pt, which has no replay."""
        fmt.write(self.folder / BEST, checkpoint | {"replay": None})

    def keep(self, checkpoint: Checkpoint) -> None:
        """Write step-STEP.pt, which has no replay and is never replaced by a later one."""
        fmt.write(self.folder / f"step-{checkpoint['progress']['steps']}.pt", checkpoint | {"replay": None})

    def best_score(self, config: dict[str, Any]) -> tuple[float | None, int, float | None, float | None]:
        """Return best.pt's return, diverged episodes, success rate and merit. It may be newer than last.pt.

        A score covers the policies that learn, so there is none if the set of frozen policies has changed.
        """
        try:
            best = fmt.read(self.folder / BEST)
        except UsageError:
            return None, 0, None, None
        if _frozen_tags(best["config"]) != _frozen_tags(config):
            return None, 0, None, None
        progress, best_by = best["progress"], config["trainer"]["best_by"]
        score, success = progress["best_return"], progress["best_success_rate"]
        known = {"eval_return": score} | ({} if success is None else {"eval_success_rate": success})
        same_rule = best["config"]["trainer"]["best_by"] == best_by
        return score, progress["best_diverged"], success, progress["best_merit"] if same_rule else merit(best_by, known)


def _frozen_tags(config: dict[str, Any]) -> set[str]:
    return {tag for tag, entry in (config.get("policies") or {}).items() if entry.get("frozen")}
