"""One job of a multirun or a sweep, in a child process."""

import sys
from pathlib import Path
from typing import Any

from noeira_cli import processes, yaml_files
from noeira_cli.errors import exit_status
from noeira_cli.paths import is_auto
from noeira_cli.runs.folder import is_run


def start_or_continue(config: dict[str, Any]) -> dict[str, Any]:
    """Train, resuming if the job's folder already holds a run: that can only be this job's own, interrupted earlier."""
    from noeira_cli.train import train

    if config["run_dir"] and is_run(Path(config["run_dir"])) and not is_auto(config["resume"]):
        config = config | {"resume": config["run_dir"] if config["resume"] else "auto"}
    return train(yaml_files.literal(config), raise_on_interrupt=False)


def main() -> int:
    """Run the job that the parent sends. Returns 0, or 128+N if signal N stopped it, as `noeira train` does."""
    number = start_or_continue(processes.receive())["signal"]
    return 128 + number if number else 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
