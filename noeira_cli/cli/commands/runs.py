"""usage: noeira runs [FOLDER ...] [key=value ...]

Lists the runs in and below each folder, by default outputs/, oldest first.

  tags=[a,b]   only the runs that have all of these tags
  json=true    print one JSON list, and nothing else
"""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noeira_cli.analysis.grouping import RunRecord
from noeira_cli.cli.flags import as_list, read_options
from noeira_cli.errors import UsageError, log
from noeira_cli.report.display import print_fitted, score_text
from noeira_cli.runs.folder import CONFIG, METRICS, OUTPUTS, Identity, find_runs, is_live, read_config, read_summary
from noeira_cli.runs.rows import last_score, read_rows
from noeira_cli.system.files import user_path
from noeira_cli.system.yaml_files import flatten


@dataclass(frozen=True)
class Options:
    """The command's own keys."""

    tags: Sequence[str | int | float] | str | int = ()
    json: bool = False


def main(argv: list[str]) -> int:
    """Print a line for each run. One whose config cannot be read is named in a warning."""
    settings = [one for one in argv if one.partition("=")[0].isidentifier() and "=" in one and not Path(one).exists()]
    options = Options(**read_options(settings, Options))
    paths = [user_path(one) for one in argv if one not in settings] or [OUTPUTS] * OUTPUTS.is_dir()
    paths = [path for path in paths if not path.is_dir() or any(path.rglob(CONFIG))]
    entries = []
    for folder in {folder.resolve(): folder for path in paths for folder in find_runs(path)}.values():
        try:
            entries.append(_describe(folder))
        except UsageError as error:
            log.warning(f"{folder} is left out. {error}")
    entries = sorted(
        (one for one in entries if {*as_list(options.tags)} <= {*one["tags"]}), key=lambda one: one["date"]
    )
    if options.json:
        print(json.dumps(entries))
    elif not entries:
        print("There are no such runs. noeira train makes one under outputs/.")
    else:
        labels = [key for key in ("name", "tags", "note") if any(entry[key] for entry in entries)]
        rows = [
            [
                *(one["date"][:16].replace("T", " "), one["status"], one["env"], one["agent"], str(one["seed"])),
                *(f"{one['steps']:,}", score_text(one["score"], one["diverged"]), one["path"]),
                *(",".join(one[key]) if key == "tags" else one[key] or "" for key in labels),
            ]
            for one in entries
        ]
        heads = ["date", "status", "env", "agent", "seed", "steps", "score", "path", *labels]
        print_fitted(heads, rows, heads.index("path"), ("seed", "steps"))
    return 0


def _describe(folder: Path) -> dict[str, Any]:
    config, rows, summary = flatten(read_config(folder)), list(read_rows(folder / METRICS)), read_summary(folder)
    status = summary.get("status") or ("running" if is_live(folder) else "unfinished")
    began = Identity.of(folder).clock[0][1] if (folder / "run.json").exists() else (folder / CONFIG).stat().st_mtime
    score, diverged = last_score(rows)
    return {
        "date": time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(began)),
        "status": status,
        "env": RunRecord(folder, config, rows, status).env,
        "agent": str(config.get("agent.name")),
        "seed": config.get("seed"),
        "steps": summary.get("steps", rows[-1]["step"] if rows else 0),
        "score": summary.get("eval_return", score),
        "diverged": summary.get("eval_diverged", diverged),
        "path": str(folder),
        **{key: None if config.get(key) is None else str(config[key]) for key in ("name", "note")},
        "tags": as_list(config.get("tags")),
    }
