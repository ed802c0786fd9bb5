"""usage: noeira sync run=RUN

Sends a run's metrics to NOEIRA_CLOUD_URL: those the server has not acknowledged, so all
of them for a run made offline. A sweep's folder stands for every run below it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noeira_cli.cli.flags import read_options
from noeira_cli.errors import RunError, UsageError, log
from noeira_cli.report.remote.client import (
    KEY,
    MAX_TRIES,
    URL,
    Client,
    Refused,
    Server,
    batches,
    find_server,
    outcome_of,
)
from noeira_cli.report.retry import Deadline, Unavailable, retry
from noeira_cli.runs.folder import METRICS, Identity, find_runs, locked, read_config, read_summary
from noeira_cli.runs.rows import last_score, measurements, read_rows, score_of
from noeira_cli.system.files import user_path
from noeira_cli.system.yaml_files import flatten

ATTEMPTS = 7
LONGEST_WAIT = 300
PATIENT_BATCHES = 3
"""After this many batches in a row are given up, each further one gets one try, until one succeeds."""


@dataclass(frozen=True)
class Options:
    """The command's own keys."""

    run: str


def main(argv: list[str]) -> int:
    """Send what is missing. It can be interrupted and run again."""
    options = Options(**read_options(argv, Options))
    if not options.run:
        raise UsageError("run= needs a run's folder.")

    folders, server = find_runs(user_path(options.run)), find_server()
    if server is None:
        raise UsageError(f"There is no server to sync to. Set {URL} and {KEY}, in the environment or in .env.")
    failures: list[UsageError | RunError] = []
    for folder in folders:
        try:
            with locked(folder):  # a live run sends its own rows, so syncing it too would duplicate some
                _sync(folder, server)
        except (UsageError, RunError) as error:
            failures.append(error)
    if failures:
        raise type(failures[0])("\n".join(map(str, failures)))
    return 0


def _sync(folder: Path, server: Server) -> None:
    deadline = Deadline()

    def on_failure(error: Unavailable, failures: int) -> None:
        if (failures >= ATTEMPTS and not error.counts) or error.retry_after > LONGEST_WAIT:
            raise error

    def send(request: Callable[..., None], *arguments: Any, tries: int = ATTEMPTS) -> None:
        retry(lambda: request(*arguments), deadline, on_failure, tries)

    identity, rows = Identity.of(folder), list(read_rows(folder / METRICS))
    identity.save(folder)
    client, summary = Client(server, folder, identity), read_summary(folder)
    outcome = outcome_of(score_of(summary) if summary else last_score(rows))
    sent = given_up = failures_in_a_row = 0
    rejected = None
    try:
        send(client.register, flatten(read_config(folder)))
        for batch in batches(row for row in rows if row["step"] not in client.acknowledged):
            points = sum(len(measurements(row)) for row in batch)
            try:
                send(client.ingest, batch, tries=MAX_TRIES if failures_in_a_row < PATIENT_BATCHES else 1)
                sent, failures_in_a_row = sent + points, 0
            except (Refused, Unavailable) as error:
                if (
                    error.lasting
                    if isinstance(error, Refused)
                    else not error.counts or error.retry_after > LONGEST_WAIT
                ):
                    raise
                log.warning(f"Steps {batch[0]['step']:,} to {batch[-1]['step']:,} are given up: {error}.")
                rejected, given_up, failures_in_a_row = error, given_up + points, failures_in_a_row + 1
        send(client.finish, summary.get("status", "stopped"), outcome, int(rows[-1]["step"]) if rows else 0)
        if rejected is not None:
            raise rejected
    except (Refused, Unavailable) as error:
        tally = f"{sent:,} points of {folder} were sent" + (f", and {given_up:,} given up" if given_up else "")
        raise RunError(f"{error}. {tally}: run the same command again for the rest.") from None
    print(f"{folder}: {sent:,} points sent to {server.url}, which now has all of run {identity.id}.")
