"""`resume=auto`: one command that starts a run, continues it, or finds it done."""

from pathlib import Path
from typing import Any

from noeira_cli.errors import UsageError
from noeira_cli.paths import is_auto, user_path
from noeira_cli.runs.folder import is_run, read_summary


def settle(config: dict[str, Any]) -> dict[str, Any]:
    """Replace `resume: auto` with the run's folder if that holds a run, and otherwise with None."""
    if not is_auto(config["resume"]):
        return config
    if not config["run_dir"]:
        raise UsageError("resume=auto needs run_dir=FOLDER, so that every attempt finds the same run.")
    return config | {"resume": config["run_dir"] if is_run(user_path(config["run_dir"])) else None}


def finished(config: dict[str, Any]) -> dict[str, Any] | None:
    """The summary of the run to resume, if it is done and these settings ask no more of it."""
    summary = read_summary(user_path(config["resume"])) if config["resume"] else {}
    if summary.get("status") != "done":
        return None
    target, score = config["trainer"]["stop_at_return"], summary.get("eval_return")
    reached = target is not None and score is not None and score >= target
    return summary if reached or summary.get("steps", 0) >= config["total_steps"] else None


def listed(changed: dict[str, str]) -> str:
    """Word the settings that have changed, from their earlier values."""
    return ", ".join(f"{key} was {before}" for key, before in changed.items())


def refuse_other_settings(folder: Path, changed: dict[str, str]) -> None:
    """A run that is done must not pass for the result of a command that asks for something else."""
    if changed:
        raise UsageError(f"{folder} is done, but with other settings: {listed(changed)}. Choose another run_dir.")
