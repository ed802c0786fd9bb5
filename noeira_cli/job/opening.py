"""Opens a job's run: a new one, or one to resume, which must fit the job. `resume=auto` may be either, or done."""

import math
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from noeira_cli.config import tuned
from noeira_cli.config.load import MAY_CHANGE
from noeira_cli.config.tuned import FOR_IMAGES
from noeira_cli.config.validate import Config, class_of, dataset_share, refuse_unread, unread_keys
from noeira_cli.errors import UsageError, log
from noeira_cli.job.choices import network_for_images
from noeira_cli.runs import checkpoints, upgrade
from noeira_cli.runs.folder import is_run
from noeira_cli.runs.run import Run
from noeira_cli.spaces.parts import from_plain, groups_in
from noeira_cli.system.files import user_path
from noeira_cli.system.yaml_files import flatten, typed
from noeira_cli.training.collector import Collector

_CHANGES_LEARNING = re.compile(
    r"agent\.(?!name|_target_).*|network\.shift|env\.physics|policies\..*"
    r"|trainer\.(updates_per_step|update_ratio|precision|overlap)"
)


class Opening(NamedTuple):
    """A run whose folder is locked, if it has one yet."""

    config: Config
    """Its `resume` is None unless the run goes on from a checkpoint."""
    run: Run
    changed: dict[str, str]
    """The settings that this resume changes and that alter what is learned, each with its earlier value."""
    finished: dict[str, Any] | None = None
    """The summary, if `resume=auto` found the run done and these settings ask no more of it."""


def open_run(config: Config, locks: ExitStack) -> Opening:
    """Lock the folder, read any checkpoint, and refuse the settings that cannot apply to it."""
    automatic = config["resume"] == "auto"
    if automatic:
        if not config["run_dir"]:
            raise UsageError("resume=auto needs run_dir=FOLDER, so that every attempt finds the same run.")
        config = config | {"resume": config["run_dir"] if is_run(user_path(config["run_dir"])) else None}
    run = Run(config, locks)
    if run.resumed is None:
        log.info(tuned.describe(config))
        if idle := unread_keys("agent", config):
            log.info(f"agent: {config['agent']['name']} does not read the defaults for {', '.join(idle)}")
        return Opening(config | {"resume": None}, run, {})

    saved = upgrade.agent_settings(upgrade.versions(run.resumed.checkpoint["config"], config), config)
    config = _with_first_choices(config, saved) if automatic else config
    refuse_unread(config, saved)
    changed = _changes(config, saved, run.resumed.steps)
    finished = _finished(config, run.earlier_summary) if automatic else None
    if automatic and changed:
        listed = ", ".join(f"{key} was {before}" for key, before in changed.items())
        if finished:  # it must not pass for the result of a command that asks for something else
            raise UsageError(f"{run.path} is done, but with other settings: {listed}. Choose another run_dir.")
        log.warning(f"{run.path} goes on with other settings than it had: {listed}.")
    return Opening(config, run, changed, finished)


def _with_first_choices(config: Config, saved: Config) -> Config:
    """Add to a command's config what the run took by itself when it began: its label, versions and network."""
    if saved["agent"]["_target_"] == config["agent"]["_target_"]:
        config = config | {"agent": config["agent"] | {"name": saved["agent"]["name"]}}
    for section in upgrade.VERSIONED:
        if "version" in config[section] and saved[section].get("version", math.inf) < config[section]["version"]:
            config = config | {section: config[section] | {"version": saved[section]["version"]}}
    network = network_for_images(config)
    return config | {"network": network} if network and network["name"] == saved["network"]["name"] else config


def _changes(config: Config, saved: Config, steps: int) -> dict[str, str]:
    """Return `Opening.changed`. Raises for a setting that differs and cannot change in mid-run."""
    now, before = flatten(config), flatten(saved)
    differing = [key for key in now | before if now.get(key) != before.get(key) and key != f"network.{FOR_IMAGES}"]
    fixed = tuple(f"agent.{name}" for name in class_of("agent", config).fixed)
    for key in differing:
        if key.endswith(fixed) or not MAY_CHANGE.fullmatch(key):
            raise UsageError(
                f"{key}={typed(now.get(key))} cannot apply to a resumed run, which has {key}={typed(before.get(key))}. "
                "Drop it, or start a new run."
            )
    stride = 1 if dataset_share(config) == 1 else config["env"]["num_envs"] * config["trainer"]["processes"]
    if config["total_steps"] <= steps - stride:
        raise UsageError(f"total_steps={config['total_steps']} cannot apply: the run is already at step {steps}.")
    return {key: typed(before.get(key)) for key in differing if _CHANGES_LEARNING.fullmatch(key)}


def _finished(config: Config, summary: dict[str, Any]) -> dict[str, Any] | None:
    target, score = config["trainer"]["stop_at_return"], summary.get("eval_return")
    reached = target is not None and score is not None and score >= target
    is_done = summary.get("status") == "done" and (reached or summary.get("steps", 0) >= config["total_steps"])
    return summary if is_done else None


def refuse_other_shapes(collector: Collector, resumed: checkpoints.Opened) -> None:
    """Raise if a task file, model or network has been edited so that the checkpoint's tensors no longer fit."""

    def shapes(state: Mapping[str, Any]) -> dict[str, Any]:
        required = [(name, value) for name, value in state.items() if ".metric_sums." not in name]
        return {name: list(value.shape) if isinstance(value, Tensor) else None for name, value in required}

    now, saved = shapes(collector.state_dict()), shapes(upgrade.state(resumed.checkpoint["state"], collector))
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


def _observation_groups(described: dict[str, Any]) -> list[Any]:
    by_policy = described["groups"].values() if "groups" in described else [described]
    groups = (group for one in by_policy for group in groups_in(from_plain(one["observation"])))
    return [(group.name, group.space.shape, group.dtype, group.critic_only) for group in groups]
