"""The checkpoint format: a small file of tensors and plain values, and the replay in a file beside it."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from noeira_cli.errors import UsageError, first_line
from noeira_cli.runs import upgrade
from noeira_cli.system.files import atomic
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
