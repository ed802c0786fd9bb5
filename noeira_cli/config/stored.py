"""Configs that come out of checkpoints: what may be trusted in them, and what a resume may change."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import MISSING, fields
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from noeira_cli.config import classes, overrides, yaml_files
from noeira_cli.config.compose import GROUPS, Sources, compose
from noeira_cli.config.validate import PARTS, Config, class_of, to_plain
from noeira_cli.config.yaml_files import flatten, leaves
from noeira_cli.errors import UsageError
from noeira_cli.training import store
from noeira_cli.training.settings import Settings

_PACKAGES = {"env": "envs", "agent": "agents", "network": "networks", "replay": "replay", "logger": "report"}
_MAY_CHANGE = re.compile(
    r"total_steps|device|run_dir|resume|trust|logger\..*|trainer\.(?!learning_starts|processes).*"
    r"|env\.(physics|task|model)|network\._target_|agent\.(?!name|_target_).*"
    r"|policies\.[\w-]+\.(frozen|agent\..*)"
)


def foreign_code(config: Config) -> dict[str, str]:
    """The settings that would import code from outside noeira, or contact a server."""
    # Every pair, not the flattened dict, in which a literal key "agent._target_" could hide the real one.
    return {key: str(value) for key, value in leaves(config) if _reaches_outside(key, value)}


def _reaches_outside(key: str, value: object) -> bool:
    if key == "env.task" or key.endswith("._target_"):
        # Only noeira's own modules are imported, and `locate` takes only the right base class from them.
        own = rf"noeira_cli\.{_PACKAGES.get(key.partition('.')[0])}(\.[a-z]\w*)+\.[A-Z]\w*"
        is_own = re.fullmatch(own, str(value)) and ".py." not in str(value)  # that would name a file
        return value != classes.READY_MADE and not is_own
    if key in ("env.id", "env.kwargs.env_id"):
        return ":" in str(value)  # Gymnasium imports the module that precedes it
    # These would send the run, and perhaps the user's credentials, to someone else.
    return bool(value and re.fullmatch(r"logger\..*\.(tracking_uri|entity)", key))


def refuse_foreign_code(config: Config, named: Collection[str], sections: Collection[str]) -> None:
    """Raise if these sections of a stored config name code that the user has not named too."""
    for section in sections:
        if section in PARTS and not isinstance(config.get(section), dict):
            raise UsageError(f"The checkpoint's config has no {section} section, so it cannot be opened.")
    for key, value in foreign_code(config).items():
        if key.partition(".")[0] in sections and key not in named:
            raise UsageError(
                f"This checkpoint reaches outside noeira, with {key}={value}. "
                f"If you trust it, add trust=true, or name it yourself with {key}=..."
            )


def apply(config: Config, arguments: Sequence[str]) -> Config:
    """A stored config with a user's `key=value` arguments. Its own strings are never interpolated."""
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
    config = apply(saved, [a for a in arguments if not re.match(rf"[+~]*(({'|'.join(GROUPS)})=|logger\.)", a)])
    if config["trust"] is not True:
        refuse_foreign_code(config, named, config.keys())
    if "logger" in named:
        config["logger"] = to_plain(compose([f"logger={named['logger']}"], Sources(sources.folder))).get("logger")
    config = apply(config, [argument for argument in arguments if overrides.split(argument)[0].startswith("logger.")])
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
                f"{_typed(key, now.get(key))} cannot apply to a resumed run, which has {_typed(key, before.get(key))}. "
                "Drop it, or start a new run."
            )
    if config["total_steps"] <= steps - config["env"]["num_envs"] * config["trainer"]["processes"]:
        raise UsageError(f"total_steps={config['total_steps']} cannot apply: the run is already at step {steps}.")


def _typed(key: str, value: object) -> str:
    """A setting as it is written on the command line."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
