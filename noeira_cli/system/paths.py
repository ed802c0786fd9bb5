"""Paths: the built-in config folder, paths that users give, and the cache folder."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

from noeira_cli.errors import UsageError, log

CONF = Path(__file__).parents[1] / "conf"
MENAGERIE = "menagerie:"
"""In place of a path, this precedes the name of a robot in MuJoCo Menagerie."""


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
