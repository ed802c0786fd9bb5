"""Files: where they are, reading text in any common encoding, and writing atomically so that a crash leaves no part."""

import atexit
import functools
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from noeira_cli.errors import UsageError, log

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


CONF = Path(__file__).parents[1] / "conf"
MENAGERIE = "menagerie:"
"""In place of a path, this precedes the name of a robot in MuJoCo Menagerie."""
MINARI = "minari:"
"""Begins the id of a Minari data set, where a path could stand."""


def user_path(text: str | Path) -> Path:
    """Expand `~` in a user's path. A `~name` that matches no home folder is left as it is."""
    return Path(os.path.expanduser(text))


def is_users(file: Path) -> bool:
    """Whether a file is the user's own, rather than part of Python, of an installed package or of noeira."""
    file = file.resolve()
    libraries = (CONF.parent, Path(os.__file__).parent, Path(sys.executable).parent)
    installed = {"site-packages", "dist-packages"}.intersection(file.parts)
    if installed or any(file.is_relative_to(folder.resolve()) for folder in libraries):
        return False
    return not any(file.relative_to(folder).as_posix() in _installed_in(folder) for folder in file.parents)


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The files that `pip install --target` has put in a folder."""
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(line.partition(",")[0] for record in records for line in record.splitlines())


def writable(key: str, path: Path) -> Path:
    """Create the parent folder of `path`, which the setting `key` names. Raises if the file cannot be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{key}={path} cannot be written ({error.strerror}). Choose another folder.") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"{key}={path} cannot be written. Choose another name or folder.")
    return path


def cache_dir(name: str) -> Path:
    """Return a cache folder for compiled code. If that is read-only, return a temporary one that is removed at exit."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = user_path(os.environ.get("NOEIRA_CACHE_DIR") or f"{base}/noeira").absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return _scratch(folder)
    return folder if os.access(folder, os.W_OK) else _scratch(folder)


@functools.cache
def _scratch(wanted: Path) -> Path:
    log.warning(
        f"The cache folder {wanted} cannot be written, so nothing in it outlasts this run. Set NOEIRA_CACHE_DIR."
    )
    folder = tempfile.mkdtemp(prefix=f"noeira-{wanted.name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
