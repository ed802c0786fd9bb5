"""One job, in a child process. Its config is the first line of its input, as JSON."""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from noeira_cli.config import records, yaml_files
from noeira_cli.errors import RunError, UsageError

COMMAND = [sys.executable, "-P", "-m", "noeira_cli.jobs.worker"]


def start_or_continue(config: dict[str, Any]) -> dict[str, Any]:
    """Train. If the job's folder holds a run, that is this job's own, from before it was interrupted."""
    from noeira_cli import train

    if config["run_dir"] and records.is_run(Path(config["run_dir"])):
        config = config | {"resume": config["run_dir"]}
    return train(yaml_files.literal(config))


def stop_with_the_parent() -> None:
    """Send this process SIGTERM when its input closes, which it does however the parent ends."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def main() -> int:
    """The exit status, as `noeira train` would give it."""
    config = json.loads(sys.stdin.readline())
    stop_with_the_parent()
    try:
        number = start_or_continue(config)["signal"]
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        number = signal.SIGINT
    return 128 + number if number else 0


if __name__ == "__main__":
    sys.exit(main())
