"""A run's checkpoints: their format, which are kept, and which one to open.

A checkpoint is a small file of tensors and plain values, with the replay in a file beside it.
"""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from noeira_cli.errors import UsageError, first_line, log, suggest
from noeira_cli.runs import upgrade
from noeira_cli.runs.folder import BEST, CHECKPOINTS, LAST, PREVIOUS, run_of
from noeira_cli.runs.rows import merit
from noeira_cli.system.files import atomic, copy_file
from noeira_cli.system.yaml_files import refuse_oversized

FORMAT_VERSION = 2
_KEYS = {"config", "spaces", "progress", "state", "replay"}
CHECKSUM_BYTES = 4

Checkpoint = dict[str, Any]


class DamagedError(UsageError):
    """A file that is not, or is no longer, a checkpoint."""


def write(path: Path, checkpoint: Checkpoint, keep_as: Path | None = None) -> None:
    """Save atomically. Raises OSError, and changes nothing, if the disk is full."""
    content = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION} | on_cpu(checkpoint), content)
    with atomic(path, keep_as) as file:
        file.write(content.getbuffer())


def read(path: Path) -> Checkpoint:
    """Load onto the CPU, running none of the file's code."""
    try:
        content = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise DamagedError(f"{path} cannot be read ({error.strerror}).") from None
    try:
        # Torch writes checksums but does not verify them.
        if zipfile.ZipFile(content).testzip() is not None:
            raise zipfile.BadZipFile("a checksum is wrong")
        content.seek(0)
        checkpoint = torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:  # damage can surface as nearly any error
        cause = "it holds pickled objects" if "Weights only load" in str(error) else first_line(error)
        raise DamagedError(f"{path} is damaged, or is not a noeira checkpoint ({cause}).") from None
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}, and this noeira reads up to {FORMAT_VERSION}. Upgrade noeira.")
    if not isinstance(version, int) or not checkpoint.keys() >= _KEYS or not isinstance(checkpoint["config"], dict):
        raise DamagedError(f"{path} is not a noeira checkpoint.")
    refuse_oversized([checkpoint[key] for key in ("config", "spaces", "progress")], str(path))
    return upgrade.checkpoint(checkpoint)


def replay_name(steps: int) -> str:
    """The name of the replay file for a step."""
    return f"replay-{steps}.bin"


def write_replay(path: Path, pieces: Iterable[Tensor]) -> None:
    """Save raw bytes and then their CRC-32, a piece at a time so that memory never doubles."""
    checksum = 0
    with atomic(path) as file:
        for piece in pieces:
            checksum = zlib.crc32(piece.numpy().data, checksum)
            file.write(piece.numpy().data)
        file.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))


def replay_path(path: Path, checkpoint: Checkpoint) -> Path | None:
    """Return the replay file of the checkpoint at `path`, or None if it is missing or fails its checksum."""
    entry = checkpoint["replay"]
    if not entry or not re.fullmatch(r"replay-\d+\.bin", str(entry["file"])):
        return None
    replay, left, checksum = path.with_name(entry["file"]), entry["bytes"], 0
    try:
        if replay.stat().st_size != left + CHECKSUM_BYTES:
            return None
        with replay.open("rb") as file:
            while data := file.read(min(left, PIECE_BYTES)):
                checksum, left = zlib.crc32(data, checksum), left - len(data)
            return replay if file.read() == checksum.to_bytes(CHECKSUM_BYTES, "little") else None
    except OSError:
        return None


PIECE_BYTES = 8 << 20


class ReplayBytes(NamedTuple):
    """Every rank's replay tensors, as they go to the replay file."""

    shapes: list[list[int]]
    size: int
    pieces: Iterator[Tensor]
    """Yields the `size` bytes in pieces, on the CPU."""


def on_cpu(value: Any) -> Any:
    """Move the tensors in nested dicts to the CPU, so that they load on a machine with no GPU."""
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, Tensor) else value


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
            opened = Opened(file, read(file), notes=list(notes))
        except DamagedError as error:
            notes.append(str(error))
            continue
        opened.replay = replay_path(file, opened.checkpoint) if with_replay else None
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
        name = replay_name(checkpoint["progress"]["steps"])
        entry = {"file": name, "bytes": replay.size, "shapes": replay.shapes}
        # The small file goes first: if time runs out, the newest policy is what survives.
        keep_as = self.folder / PREVIOUS if self._last_is_good else None
        write(self.folder / LAST, checkpoint | {"replay": entry}, keep_as)
        self._last_is_good, self.weights_only_at = False, checkpoint["progress"]["steps"]
        for stale in [*self.folder.glob("replay-*.bin"), *self.folder.glob(".*.partial")]:
            if stale.name != self._good_replay:
                stale.unlink()
        write_replay(self.folder / name, replay.pieces)
        self._last_is_good, self._good_replay, self.weights_only_at = True, name, None

    def save_best(self, checkpoint: Checkpoint) -> None:
        """Write best.pt, which has no replay."""
        write(self.folder / BEST, checkpoint | {"replay": None})

    def keep(self, checkpoint: Checkpoint) -> None:
        """Write step-STEP.pt, which has no replay and is never replaced by a later one."""
        write(self.folder / f"step-{checkpoint['progress']['steps']}.pt", checkpoint | {"replay": None})

    def best_score(self, config: dict[str, Any]) -> tuple[float | None, int, float | None, float | None]:
        """Return best.pt's return, diverged episodes, success rate and merit. It may be newer than last.pt.

        A score covers the policies that learn, so there is none if the set of frozen policies has changed.
        """
        try:
            best = read(self.folder / BEST)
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
