"""One job of a multirun or a sweep, in a child process."""

import signal
import sys
from pathlib import Path
from typing import Any

from noeira_cli import processes, yaml_files
from noeira_cli.errors import RunError, UsageError
from noeira_cli.runs.folder import is_run


def start_or_continue(config: dict[str, Any]) -> dict[str, Any]:
    """Train. If the job's folder holds a run, that is this job's own, from before it was interrupted."""
    from noeira_cli.train import train

    if config["run_dir"] and is_run(Path(config["run_dir"])):
        config = config | {"resume": config["run_dir"]}
    return train(yaml_files.literal(config))


def main() -> int:
    """The exit status, as `noeira train` would give it."""
    config = processes.receive()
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
