"""Reads the `policies` map: which of a task's agents each policy acts for, and its own settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from noeira_cli.config.arguments import check_arguments
from noeira_cli.errors import UsageError

Config = dict[str, Any]


@dataclass
class _Entry:
    agents: list[int | str] | int | str | None = None
    frozen: bool = False
    checkpoint: str | None = None
    agent: dict | None = None
    network: dict | None = None


def entries(given: Mapping[Any, Any] | None) -> dict[str, dict[str, Any]]:
    """Return each policy's settings as a dict, expanding the `tag: agents` shorthand. Checks that need a task wait."""
    checked = {}
    for tag, entry in (given or {}).items():
        if not isinstance(tag, str) or not re.fullmatch(r"\w[\w-]*", tag):
            raise UsageError(f"policies: the tag {tag!r} must be a word, of letters, digits, _ and -.")
        long_form = entry if isinstance(entry, dict) else {"agents": entry}
        checked[tag] = check_arguments(f"policies.{tag}", long_form, _Entry)
        for section in ("agent", "network"):
            if named := {"name", "_target_"} & (checked[tag].get(section) or {}).keys():
                raise UsageError(f"policies.{tag}.{section}.{min(named)} cannot differ between policies. Drop it.")
    return checked


def own_config(config: Config, tag: str) -> Config:
    """Return the run's config with the policy `tag`'s own `agent` and `network` settings applied."""
    entry = entries(config.get("policies")).get(tag, {})
    return config | {section: config[section] | (entry.get(section) or {}) for section in ("agent", "network")}
