"""Finds the remote server's URL and API key. Neither is ever stored in a config."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from dotenv import find_dotenv
from dotenv.parser import parse_stream

from noeira_cli.errors import UsageError
from noeira_cli.files import read_text

URL, KEY = "NOEIRA_CLOUD_URL", "NOEIRA_CLOUD_API_KEY"


@dataclass(frozen=True)
class Server:
    """The remote server's URL and key. `source` says where the URL was found."""

    url: str
    key: str = field(repr=False)
    source: str


def find_server() -> Server | None:
    """Read the URL and key from the environment, else the nearest .env. None without a URL. Errors quote no values."""
    values = {name: os.environ[name] for name in (URL, KEY) if name in os.environ}
    source = "the environment"
    if values.get(URL) != "" and len(values) < 2 and (file := find_dotenv(usecwd=True)):
        source = source if URL in values else file
        values = _read_dotenv(Path(file)) | values
    url, key = values.get(URL, "").strip().rstrip("/"), values.get(KEY, "").strip()
    if not url:
        return None
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and len(url.split()) == 1
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"{URL}, in {source}, must look like https://host/path.")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise UsageError(f"{URL}, in {source}, must hold no password or query. Put the key in {KEY}.")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(
            f"{KEY} holds a line break, a curly quote or another character that no key has. Paste it again."
        )
    return Server(url, key, source)


def _read_dotenv(path: Path) -> dict[str, str]:
    """Read noeira's two variables literally, so a `$` in a key is not expanded. Other lines are ignored."""
    values = {}
    for binding in parse_stream(io.StringIO(read_text(path, errors="replace"))):
        if binding.error and "NOEIRA_CLOUD" in binding.original.string:
            raise UsageError(f"{path}, line {binding.original.line}: write it as NAME=value, and close any quotes.")
        if binding.key in (URL, KEY) and binding.value is not None:
            values[binding.key] = binding.value
    return values
