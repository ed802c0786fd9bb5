"""The remote server: where its URL and key are found, the wire format, and the record of what it has acknowledged."""

import contextlib
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from dotenv import find_dotenv
from dotenv.parser import parse_stream
from urllib3.exceptions import InvalidHeader, MaxRetryError
from urllib3.util import Retry

from noeira_cli.errors import UsageError
from noeira_cli.report.retry import Unavailable
from noeira_cli.runs.folder import Identity
from noeira_cli.runs.rows import Row, Score, measurements
from noeira_cli.system.files import read_text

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


MAX_POINTS = 200
TIMEOUT = (5, 15)
MAX_TRIES = 10
"""How often a request may fail by its own fault before it is given up, so that it cannot block the later ones."""


class Refused(Exception):
    """A failure that a retry would repeat."""

    def __init__(self, cause: str, status: int) -> None:
        super().__init__(cause)
        self.status = status
        self.lasting = status < 400 or status in (401, 403)
        """Whether other requests would be refused too."""


def outcome_of(score: Score) -> str:
    """A run's last evaluation as the protocol's `outcome`, such as `eval_return=812.4`. Empty if it has none."""
    value, diverged = score
    parts = [] if value is None else [f"eval_return={float(f'{value:.7g}')}"]
    return " ".join([*parts, f"eval_diverged={diverged}"] if diverged else parts)


def batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Split rows into batches of at most `MAX_POINTS` points. A row is never split between batches."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        count = len(measurements(row))
        if batch and size + count > MAX_POINTS:
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += count
    if batch:
        yield batch


class Client:
    """Sends one run's requests to one server. Each acknowledgement is appended to the run's remote.jsonl."""

    def __init__(self, server: Server, folder: Path, identity: Identity) -> None:
        self.server, self.identity = server, identity
        self._ledger, self._session = folder / "remote.jsonl", requests.Session()
        self._tag = hashlib.sha256(f"{server.url} {identity.id}".encode()).hexdigest()[:12]
        self.registered = False
        self.finished: list[Any] | None = None
        """The status and step of the last `finish`."""
        self.acknowledged: set[int] = set()
        """The steps whose rows the server had before this client was made."""
        for line in self._ledger.read_bytes().splitlines() if self._ledger.is_file() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a line torn by a crash
                if (entry := json.loads(line))["server"] == self._tag:
                    self.registered, self.finished = True, entry.get("finished", self.finished)
                    self.acknowledged.update(entry.get("steps", ()))

    def register(self, config: dict[str, Any]) -> None:
        """Announce the run, unless the server knows it. `config` is flat."""
        if self.registered:
            return
        text = {key: value if isinstance(value, str) else json.dumps(value) for key, value in config.items()}
        try:
            self._post("/runs", {"run_name": self.identity.name, "config": text})
        except Refused as error:
            if error.status != 409:  # it has the run already: an earlier answer was lost
                raise
        self.registered = True
        self._record()

    def ingest(self, rows: Sequence[Row]) -> None:
        """Send one batch of rows, as made by `batches`."""
        points = []
        for row in rows:
            when = {"step": row["step"], "wall_time_ms": round(1000 * row.get("time", 0))}
            points += [when | {"name": name, "value": value} for name, value in measurements(row).items()]
        for first in range(0, len(points), MAX_POINTS):
            self._post("/ingest", {"metrics": points[first : first + MAX_POINTS]})
        self._record(steps=[row["step"] for row in rows])

    def ping(self) -> None:
        """Tell the server that the run is alive."""
        self._post(f"/runs/{self.identity.id}/ping", {})

    def finish(self, status: str, outcome: str, step: int) -> None:
        """Tell the server that the run has ended. `status` is the one in the run's summary."""
        if self.finished != [status, step]:
            body = {"status": "done" if status == "done" else "killed", "outcome": outcome}
            self._post(f"/runs/{self.identity.id}/finish", body)
            self._record(finished=[status, step])

    def _record(self, **entry: Any) -> None:
        # If this is lost, `sync` only sends those rows twice. The newline comes first, to end a torn line.
        with contextlib.suppress(OSError), self._ledger.open("a") as file:
            file.write(("\n" if file.tell() else "") + json.dumps({"server": self._tag} | entry))

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        # The key is passed through `auth=`, because ~/.netrc would override a plain header.
        if self.server.key:
            request.headers["Authorization"] = f"Bearer {self.server.key}"
        return request

    def _post(self, path: str, body: dict[str, Any]) -> None:
        """Send one request. Errors quote neither the library nor the server, since either might repeat the key."""
        url, body = self.server.url + path, {"run_id": self.identity.id} | body
        for _ in range(4):
            try:
                response = self._session.post(
                    url, json=body, auth=self._authorise, timeout=TIMEOUT, allow_redirects=False
                )
                target = urljoin(url, response.headers.get("Location", ""))
                followed = response.status_code in (307, 308) and _same_server(url, target)
            except (OSError, ValueError) as error:
                reached = not any(isinstance(cause, MaxRetryError) for cause in error.args)  # else it never connected
                cause = f"{self.server.url} did not answer ({type(error).__name__})"
                raise Unavailable(cause, counts=reached) from None
            if not followed:
                break
            url = target
        status = response.status_code
        if status in (408, 425, 429) or status >= 500:
            raise Unavailable(f"{self.server.url} answered {status}", _retry_after(response), status != 429, status)
        if status in (401, 403):
            raise Refused(f"{self.server.url} refused the key ({status}). Check {KEY}", status)
        if 300 <= status < 400:
            raise Refused(f"{self.server.url} redirects elsewhere ({status}). Set {URL} to the final address", status)
        if status >= 400:
            raise Refused(f"{self.server.url} refused {path} ({status}). Check {URL}", status)


def _same_server(url: str, target: str) -> bool:
    old, new = urlsplit(url), urlsplit(target)
    upgrade = (old.scheme, new.scheme) == ("http", "https") and old.port is None
    return (old.hostname, old.port) == (new.hostname, new.port) and (old.scheme == new.scheme or upgrade)


def _retry_after(response: requests.Response) -> float:
    """The seconds that the server asks to wait, or 0 if it gives no valid header."""
    try:
        return Retry().get_retry_after(response.raw) or 0.0
    except InvalidHeader:
        return 0.0
