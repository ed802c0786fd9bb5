"""A search's configs: the start with some settings changed, and the experiment file that `noeira train` takes."""

import copy
import functools
from pathlib import Path
from typing import Any

from noeira_cli.config.compose import compose
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.tuned import FOR_IMAGES
from noeira_cli.config.validate import PARTS, Config, built_in_class, to_plain
from noeira_cli.system import imports, yaml_files
from noeira_cli.system.files import write_text


def varied(start: Config, settings: dict[str, Any]) -> Config:
    """Return a copy with these dotted keys set. Changing `env.num_envs` keeps the update-to-data ratio."""
    config, updates = copy.deepcopy(start), start["trainer"]["updates_per_step"]
    if updates and isinstance(count := settings.get("env.num_envs"), int | float):
        config["trainer"]["updates_per_step"] = max(1, round(updates / start["env"]["num_envs"] * count))
    if settings.get("trainer.update_ratio") is not None:
        config["trainer"]["updates_per_step"] = None
    for key, value in settings.items():
        *path, name = key.split(".")
        functools.reduce(_section, path, config)[name] = value
    return config


def _section(parent: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(parent.get(name), dict):
        parent[name] = {}
    return parent[name]


_LEFT_OUT = ("run_dir", "resume", "trust", "logger", "seed", "policies", "tuned")


def write_experiment(path: Path, config: Config, about: str) -> None:
    """Write `config` as its choice for each config group, plus every setting that differs from their defaults."""
    choices = {section: name for section in PARTS if (name := _choice(section, config))}
    chosen = [f"{section}={name}" for section, name in choices.items()]
    # Some defaults are interpolated from these two, and must still follow them in the experiment.
    leading = {"env.num_envs": config["env"]["num_envs"], "total_steps": config["total_steps"]}
    plain = to_plain(compose([*chosen, *(f"{key}={value}" for key, value in leading.items())], SearchPath()))
    changes = _differences({key: value for key, value in config.items() if key not in _LEFT_OUT}, plain)
    if FOR_IMAGES in plain["network"].keys() - config["network"].keys():  # the file's `network` is no choice
        changes["network"] = changes.get("network", {}) | {FOR_IMAGES: True}
    changes["env"] = {"num_envs": config["env"]["num_envs"]} | changes.get("env", {})
    changes |= {key: config[key] for key in ("total_steps", "policies") if config[key]}
    for section in PARTS.keys() - choices.keys():  # a user's own class, which needs its --config-dir again
        choices[section], changes[section] = config[section]["name"], config[section]
    defaults = {"defaults": [{f"override /{section}": name} for section, name in choices.items()]}
    write_text(path, f"# @package _global_\n# {about}\n{yaml_files.dump(defaults | changes)}")


def _choice(section: str, config: Config) -> str | None:
    """Return a built-in choice with this section's class, preferably of the same name, or else one to change."""
    key, name, names = PARTS[section][0], config[section]["name"], SearchPath().files(section)
    for candidate in sorted(names, key=lambda other: other != name):
        if imports.split(built_in_class(section, candidate)) == imports.split(config[section][key]):
            return candidate
    started_from = str(config.get("tuned")).partition("/")[0] if section == "agent" else "custom"
    return started_from if started_from in names else None


def _differences(given: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    changed = {}
    for key, value in given.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            if inner := _differences(value, base[key]):
                changed[key] = inner
        elif value != base.get(key):
            changed[key] = value
    return changed
