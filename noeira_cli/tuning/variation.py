"""Builds one trial's config from a search's starting config and the settings to try."""

import copy
import functools
from typing import Any

from noeira_cli.config.validate import Config


def varied(start: Config, settings: dict[str, Any]) -> Config:
    """Return a copy with these dotted keys set. Changing `env.num_envs` keeps the update-to-data ratio."""
    config, updates = copy.deepcopy(start), start["trainer"]["updates_per_step"]
    if updates and isinstance(count := settings.get("env.num_envs"), int | float):
        config["trainer"]["updates_per_step"] = max(1, round(updates / start["env"]["num_envs"] * count))
    for key, value in settings.items():
        *path, name = key.split(".")
        functools.reduce(_section, path, config)[name] = value
    return config


def _section(parent: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(parent.get(name), dict):
        parent[name] = {}
    return parent[name]
