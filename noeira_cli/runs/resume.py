"""Finds the checkpoint that a run resumes from, and checks that it fits what has been built."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from noeira_cli.envs import spaces
from noeira_cli.errors import UsageError
from noeira_cli.observations import Groups
from noeira_cli.runs import store
from noeira_cli.runs.folder import read_summary, run_of
from noeira_cli.training.collector import Collector
from noeira_cli.training.settings import Settings

_OPTIONAL = re.compile(
    r"env\.metric_sums\.|env\.task\._following\.|learner\.(policies\.\d+\.)?meter\.unlisted\."
    r"|learner\..*\.(pixel_scales|steps_explored)$"
)


def open_for_resume(source: Path, config: dict[str, Any], warn: Callable[[str], None]) -> store.Opened | None:
    """Open the checkpoint to resume from. Returns None if the run at `source` must start again from step 0."""
    resumed = store.open_checkpoint(source, with_replay=True) if store.candidates(source) else None
    origin, settings = run_of(source), Settings(**config["trainer"])
    ended = read_summary(origin).get("status") if origin else "done"
    if resumed is None and ended == "done":
        raise UsageError(f"The run in {source} is done, but its checkpoints are gone. Restore them from a copy.")
    # A run killed before its first save completed has lost at most one interval, and restarting it is exact.
    first_save = settings.save_interval + config["env"]["num_envs"] * settings.processes
    if resumed is None or (not ended and not resumed.replay and resumed.steps < first_save):
        warn(f"{source} was stopped before its first checkpoint, so it starts from step 0.")
        return None
    resumed.report_fallback(warn)
    return resumed


def refuse_other_shapes(collector: Collector, resumed: store.Opened) -> None:
    """Raise if a task file, model or network has been edited so that the checkpoint's tensors no longer fit."""

    def shapes(state: Mapping[str, Any]) -> dict[str, Any]:
        required = [(name, value) for name, value in state.items() if not _OPTIONAL.match(name)]
        return {name: list(value.shape) if isinstance(value, Tensor) else None for name, value in required}

    now, saved = shapes(collector.state_dict()), shapes(resumed.checkpoint["state"])
    for name in now | saved:
        if now.get(name, "absent") != saved.get(name, "absent"):
            raise UsageError(
                f"{resumed.path} does not fit this task or network: {name} is {saved.get(name, 'absent')} there "
                f"and {now.get(name, 'absent')} here. Use the files that the run was trained with."
            )
    if _observation_groups(resumed.checkpoint["spaces"]) != _observation_groups(collector.env.describe()):
        raise UsageError(
            f"{resumed.path} has observation groups in another order or dtype, or other critic-only ones. "
            "Use the task that the run was trained with."
        )


def _observation_groups(described: dict[str, Any]) -> list[Groups]:
    by_policy = described["groups"].values() if "groups" in described else [described]
    return [spaces.groups_in(spaces.from_plain(one["observation"])) for one in by_policy]
