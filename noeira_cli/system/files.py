"""Reading text in any common encoding, and writing files atomically so that a crash never leaves a partial one."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from noeira_cli.errors import UsageError

_remembered: ContextVar[dict[Path, str]] = ContextVar("remembered")


@contextmanager
def atomic(path: Path, keep_as: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, then rename. With `keep_as`, the old file moves there first."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_as is not None and path.exists():
            path.replace(keep_as)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_text(path: Path, text: str) -> None:
    """Replace a text file atomically."""
    with atomic(path) as file:
        file.write(text.encode("utf-8", "surrogateescape"))


def copy_file(source: Path, target: Path) -> None:
    """Copy a file atomically."""
    with source.open("rb") as original, atomic(target) as copy:
        shutil.copyfileobj(original, copy)


@contextmanager
def remembering(texts: dict[Path, str]) -> Iterator[None]:
    """Within the block, `read_text` answers from `texts` and adds to it, so later edits to a file are not seen."""
    token = _remembered.set(texts)
    try:
        yield
    finally:
        _remembered.reset(token)


def read_text(path: Path, errors: str = "strict") -> str:
    """Read a UTF-8 or UTF-16 file, with or without a byte-order mark, and with any line ends."""
    texts = _remembered.get({})
    try:
        if path not in texts:
            data = path.read_bytes()
            texts[path] = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors))
        return texts[path]
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
