"""The settings of a saved run, with a user's arguments applied, and which of them a resume may change."""

import re
from collections.abc import Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from noeira_cli import yaml_files
from noeira_cli.config import overrides
from noeira_cli.config.compose import compose
from noeira_cli.config.sources import GROUPS, Sources
from noeira_cli.config.tuned import CNN_FOR_IMAGES
from noeira_cli.config.validate import PARTS, Config, built_in_class, class_of, to_plain
from noeira_cli.envs import versions
from noeira_cli.errors import UsageError, warn_once
from noeira_cli.report.display import typed
from noeira_cli.runs import store, trust
from noeira_cli.runs.folder import read_config, run_of, without_location
from noeira_cli.training.settings import Settings
from noeira_cli.yaml_files import flatten, leaves

_MAY_CHANGE = re.compile(
    r"total_steps|device|run_dir|resume|trust|name|tags|note|logger\..*|trainer\.(?!learning_starts|processes|action_masks).*"
    r"|env\.(physics|task|model|entry_point|workers|info_keys)|network\.(_target_|shift)|agent\.(?!name|_target_).*"
    r"|replay\.reward|policies\.[\w-]+\.(frozen|agent\..*)"
)

_VERSIONED = ("env", "replay")

_CHANGES_LEARNING = re.compile(
    r"agent\.(?!name|_target_).*|network\.shift|env\.physics|policies\..*|trainer\.(updates_per_step|precision|overlap)"
)


def changes_to_learning(config: Config, saved: Config) -> dict[str, str]:
    """The settings that a resume may change and that alter what is learned, each with its earlier value."""
    now, before = flatten(config), _with_defaults(saved)
    return {
        k: typed(before.get(k)) for k in now | before if _CHANGES_LEARNING.fullmatch(k) and now.get(k) != before.get(k)
    }


def _with_defaults(saved: Config) -> dict[str, Any]:
    """Flatten a stored config. A setting that was added after it was saved had its default then."""
    defaults = {f"trainer.{field.name}": field.default for field in fields(Settings) if field.default is not MISSING}
    return defaults | flatten(saved)


def with_versions(saved: Config, admitted: Config | None = None, sections: Sequence[str] = _VERSIONED) -> Config:
    """Give each section of a stored config the `version` that it was trained with.

    This imports the sections' classes, so admit the config first, or give an `admitted` one to take them from.
    """
    config = admitted or saved
    named = [section for section in sections if config[section].get(PARTS[section][0]) != trust.READY_MADE]
    return saved | {section: versions.for_stored_run(saved[section], class_of(section, config)) for section in named}


def with_env_version(saved: Config) -> Config:
    """As `with_versions`, for a reader that has admitted only the `env` section."""
    return with_versions(saved, sections=["env"])


def apply(config: Config, arguments: Sequence[str]) -> Config:
    """Apply a user's `key=value` arguments to a stored config. The stored strings are never interpolated."""
    try:
        merged = OmegaConf.create(yaml_files.literal(config))
        for line in overrides.for_hydra(arguments, ()):
            override = OverridesParser.create().parse_override(line)
            if override.is_delete():
                raise UsageError(f"{line} cannot apply to a saved run: give the setting a value instead.")
            OmegaConf.update(merged, override.key_or_group, override.value())
    except OmegaConfBaseException as error:
        raise UsageError(f"These settings do not fit the saved run's: {str(error).splitlines()[0]}") from None
    return to_plain(merged)


def for_resume(path: Path, arguments: Sequence[str], sources: Sources) -> DictConfig:
    """The saved run's config, with the arguments applied."""
    folder = run_of(path)
    if folder is not None and not store.candidates(path):  # it was stopped before its first save
        saved = read_config(folder)
    else:
        saved = store.open_checkpoint(path).checkpoint["config"]
        if folder is not None:
            saved = _with_later_changes(saved, folder)
    saved = without_location(saved)

    named = dict(overrides.split(argument) for argument in arguments)
    for group in named.keys() & set(GROUPS) - {"logger"}:
        current = saved.get(group, {}).get("name", "default" if group == "trainer" else None)
        if named[group] != current:
            raise UsageError(f"{group}={named[group]} cannot apply to a resumed run. Drop it, or start a new run.")
    if "logger" in named:
        saved["logger"] = {}
    config = apply(saved, [a for a in arguments if not re.match(rf"[+~]*(({'|'.join(GROUPS)})=|logger\.)", a)])
    trust.admit(config, overrides.given(arguments), str(path))
    config = with_versions(config)
    if "logger" in named:
        composed = compose([f"logger={named['logger']}"], Sources(sources.groups_folder))
        config["logger"] = to_plain(composed).get("logger")
    config = apply(config, [argument for argument in arguments if overrides.split(argument)[0].startswith("logger.")])
    return OmegaConf.create(yaml_files.literal(config))


def with_first_choices(config: Config, saved: Config) -> Config:
    """For `resume=auto`: add to the command's config what the run chose by itself when it began."""
    if saved["agent"]["_target_"] == config["agent"]["_target_"]:  # older runs have the name of the agent's parent
        config = config | {"agent": config["agent"] | {"name": saved["agent"]["name"]}}
    for section in (section for section in _VERSIONED if saved[section].get("version", 1) == 1):
        unversioned = {key: value for key, value in config[section].items() if key != "version"}
        first = with_versions(config | {section: unversioned}, sections=[section])
        config = first if "version" in first[section] else config
    if saved["network"]["name"] == "cnn" and config["network"]["_target_"] == built_in_class("network", "mlp"):
        return config | {"network": saved["network"]} if config["network"].get(CNN_FOR_IMAGES, True) else config
    if CNN_FOR_IMAGES not in saved["network"]:
        return config | {"network": {key: value for key, value in config["network"].items() if key != CNN_FOR_IMAGES}}
    return config


def _with_later_changes(saved: Config, folder: Path) -> Config:
    """Apply the settings in config.yaml, which an earlier resume may have changed before it saved a checkpoint."""
    try:
        latest = read_config(folder)
    except UsageError as error:
        warn_once(f"{error} The checkpoint's own settings are used.")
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


def refuse_changes(config: Config, resumed: store.Opened) -> None:
    """Raise for a setting that differs from the checkpoint's and cannot change in mid-run."""
    saved = with_versions(resumed.checkpoint["config"], config)
    now, before, steps = flatten(config), _with_defaults(saved), resumed.steps
    fixed = tuple(f"agent.{name}" for name in class_of("agent", config).fixed)
    for key in now | before:
        if now.get(key) != before.get(key) and (key.endswith(fixed) or not _MAY_CHANGE.fullmatch(key)):
            raise UsageError(
                f"{key}={typed(now.get(key))} cannot apply to a resumed run, which has {key}={typed(before.get(key))}. "
                "Drop it, or start a new run."
            )
    if config["total_steps"] <= steps - config["env"]["num_envs"] * config["trainer"]["processes"]:
        raise UsageError(f"total_steps={config['total_steps']} cannot apply: the run is already at step {steps}.")
