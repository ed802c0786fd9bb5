"""Reads what runs left in their folders. It needs no torch, and acts on nothing that it reads."""

import json
from pathlib import Path
from typing import Any

from noeira_cli.config import yaml_files
from noeira_cli.errors import UsageError, suggest


def is_run(path: Path) -> bool:
    """Whether `path` is a run's folder."""
    return (path / "config.yaml").is_file() and (path / "metrics.jsonl").is_file()


def find_runs(path: Path) -> list[Path]:
    """The run at `path`, or every run below it."""
    if not path.exists():
        nearby = [str(other) for other in path.parent.glob("*") if other.is_dir()]
        raise UsageError(f"{path} does not exist. {suggest(str(path), nearby) if nearby else 'Give a run folder.'}")
    found = [path] if is_run(path) else sorted(f.parent for f in path.rglob("metrics.jsonl") if is_run(f.parent))
    if not found:
        raise UsageError(f"There is no run in {path}. Give a folder that holds config.yaml and metrics.jsonl.")
    return found


def read_config(folder: Path) -> dict[str, Any]:
    """config.yaml, with nothing interpolated."""
    return yaml_files.read_literal(folder / "config.yaml")


def read_summary(folder: Path) -> dict[str, Any]:
    """summary.json. It is empty for a run that is live or was killed."""
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}
