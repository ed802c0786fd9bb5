"""A resumed run's config, and what may differ from its checkpoint."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from noeira_cli.config import overrides, stored, yaml_files
from noeira_cli.config.compose import GROUPS, Sources, compose
from noeira_cli.config.validate import Config, class_of, to_plain
from noeira_cli.config.yaml_files import flatten, leaves
from noeira_cli.errors import UsageError
from noeira_cli.report.display import typed
from noeira_cli.training import store
from noeira_cli.training.collector import Collector
from noeira_cli.training.settings import Settings

_MAY_CHANGE = re.compile(
    r"total_steps|device|run_dir|resume|trust|logger\..*|trainer\.(?!learning_starts|processes).*"
    r"|env\.(physics|task|model)|network\._target_|agent\.(?!name|_target_).*"
    r"|policies\.[\w-]+\.(frozen|agent\..*)"
)


def for_resume(path: Path, arguments: Sequence[str], sources: Sources) -> DictConfig:
    """The saved run's config, with the arguments applied."""
    folder = store.run_of(path)
    if folder is not None and not store.candidates(path):  # it was stopped before its first save
        saved = yaml_files.read_literal(folder / "config.yaml")
    else:
        saved = store.open_checkpoint(path).checkpoint["config"]
        if folder is not None:
            saved = _with_later_changes(saved, folder)
    saved |= {"run_dir": None, "resume": None, "trust": False}

    named = dict(overrides.split(argument) for argument in arguments)
    for group in named.keys() & set(GROUPS) - {"logger"}:
        current = saved.get(group, {}).get("name", "default" if group == "trainer" else None)
        if named[group] != current:
            raise UsageError(f"{group}={named[group]} cannot apply to a resumed run. Drop it, or start a new run.")
    if "logger" in named:
        saved["logger"] = {}
    config = stored.apply(saved, [a for a in arguments if not re.match(rf"[+~]*(({'|'.join(GROUPS)})=|logger\.)", a)])
    if config["trust"] is not True:
        stored.refuse_foreign_code(config, named, config.keys())
    if "logger" in named:
        config["logger"] = to_plain(compose([f"logger={named['logger']}"], Sources(sources.folder))).get("logger")
    config = stored.apply(
        config, [argument for argument in arguments if overrides.split(argument)[0].startswith("logger.")]
    )
    return OmegaConf.create(yaml_files.literal(config))


def _with_later_changes(saved: Config, folder: Path) -> Config:
    """A resume may have changed settings, and been stopped before it saved. config.yaml remembers them."""
    try:
        latest = yaml_files.read_literal(folder / "config.yaml")
    except UsageError:
        return saved
    for key, value in leaves(latest):
        section, _, name = key.partition(".")
        if not _MAY_CHANGE.fullmatch(key) or "." in name:
            continue
        if not name:
            saved[key] = value
        elif isinstance(saved.get(section), dict):
            saved[section][name] = value
    return saved | {"logger": latest.get("logger", {}), "policies": latest.get("policies")}


def refuse_changes(config: Config, saved: Config, steps: int) -> None:
    """Raise for a setting that differs from the checkpoint's and cannot change in mid-run."""
    # A setting that was added after the checkpoint was saved had its default then.
    defaults = {f"trainer.{field.name}": field.default for field in fields(Settings) if field.default is not MISSING}
    now, before = flatten(config), defaults | flatten(saved)
    fixed = tuple(f"agent.{name}" for name in class_of("agent", config).fixed)
    for key in now | before:
        if now.get(key) != before.get(key) and (key.endswith(fixed) or not _MAY_CHANGE.fullmatch(key)):
            raise UsageError(
                f"{key}={typed(now.get(key))} cannot apply to a resumed run, which has {key}={typed(before.get(key))}. "
                "Drop it, or start a new run."
            )
    if config["total_steps"] <= steps - config["env"]["num_envs"] * config["trainer"]["processes"]:
        raise UsageError(f"total_steps={config['total_steps']} cannot apply: the run is already at step {steps}.")


def refuse_other_shapes(collector: Collector, resumed: store.Opened) -> None:
    """A task file or model may have been edited since the checkpoint was saved."""

    def shapes(state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: list(value.shape) if isinstance(value, torch.Tensor) else None for name, value in state.items()}

    now, saved = shapes(collector.state_dict()), shapes(resumed.checkpoint["state"])
    for name in now | saved:
        if now.get(name, "absent") != saved.get(name, "absent"):
            raise UsageError(
                f"{resumed.path} does not fit this task or network: {name} is {saved.get(name, 'absent')} there "
                f"and {now.get(name, 'absent')} here. Use the files that the run was trained with."
            )
