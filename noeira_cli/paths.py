"""Where the package keeps things."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

from noeira_cli.errors import UsageError

CONF = Path(__file__).parent / "conf"


def user_path(text: str | Path) -> Path:
    """A path as a user gave it. A `~` that names nobody's home stays text."""
    return Path(os.path.expanduser(text))


def writable(key: str, path: Path) -> Path:
    """Make the folder of the file that the setting `key` names, and refuse one that could not be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{key}={path} cannot be written ({error.strerror}). Choose another folder.") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"{key}={path} cannot be written. Choose another name or folder.")
    return path


def cache_dir(name: str) -> Path:
    """A folder for compiled code. Where home is read-only, it lasts only as long as the process."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = user_path(os.environ.get("NOEIRA_CACHE_DIR") or f"{base}/noeira").absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return _scratch(name)
    return folder if os.access(folder, os.W_OK) else _scratch(name)


@functools.cache
def _scratch(name: str) -> Path:
    folder = tempfile.mkdtemp(prefix=f"noeira-{name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
