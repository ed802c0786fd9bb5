"""Reads the `policies` map: which of a task's agents each policy acts for, and its own settings."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from noeira_cli.config.arguments import check_arguments
from noeira_cli.envs.multi_agent import Group, Lineup, Side
from noeira_cli.errors import UsageError, suggest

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


def line_up(config: Config, groups: Mapping[str, Group]) -> Lineup:
    """Assign agents to policies. If no policy lists its agents, each group gets a policy with the group's name."""
    given = entries(config.get("policies"))
    if all(entry.get("agents") is None for entry in given.values()):
        given = {name: {} for name in groups} | given
    group_of = [name for name, group in groups.items() for _ in range(group.size)]
    ids = {tag: _agent_ids(tag, entry.get("agents"), group_of) for tag, entry in given.items()}
    _refuse_gaps_and_repeats(ids, len(group_of))
    sides = {}
    for tag, own in ids.items():
        first, *rest = ((name, groups[name][1:]) for name in dict.fromkeys(group_of[agent] for agent in own))
        for name, spaces in rest:
            if spaces != first[1]:
                raise UsageError(
                    f"policies.{tag} holds agents of {first[0]} and of {name}, whose observation or action spaces "
                    "differ. Give each a policy of its own."
                )
        sides[tag] = Side(own, first[1], given[tag].get("frozen", False))
    return Lineup(groups, sides)


def _agent_ids(tag: str, listed: Any, group_of: list[str]) -> list[int]:
    """Expand a policy's `agents` setting into ids. It may hold ids, ranges such as `2-9`, and group names."""
    if listed is None and tag not in group_of:
        raise UsageError(
            f"policies.{tag} lists no agents, and no group has its name. {suggest(tag, group_of, 'policies.')} "
            f"Or add policies.{tag}.agents=[...]."
        )
    ids: list[int] = []
    for item in [tag] if listed is None else listed if isinstance(listed, list) else [listed]:
        if item in group_of:
            ids += [agent for agent, name in enumerate(group_of) if name == item]
        elif (ends := re.fullmatch(r"(\d+)(?:-(\d+))?", str(item))) and int(ends[2] or ends[1]) < len(group_of):
            first, last = int(ends[1]), int(ends[2] or ends[1])
            if first > last:
                raise UsageError(f"policies.{tag} has the range {item}, which runs backwards. Write {last}-{first}.")
            ids += range(first, last + 1)
        else:
            raise UsageError(
                f"policies.{tag} names the agent {item}, which the task lacks. Its agents are 0 to "
                f"{len(group_of) - 1}, and its groups {', '.join(dict.fromkeys(group_of))}."
            )
    if not ids:
        raise UsageError(f"policies.{tag} has no agents. Give it some, or drop it.")
    return ids


def _refuse_gaps_and_repeats(ids: dict[str, list[int]], count: int) -> None:
    counts = Counter(agent for own in ids.values() for agent in own)
    if repeated := [agent for agent, times in counts.items() if times > 1]:
        owners = " and ".join(f"policies.{tag}" for tag, own in ids.items() if repeated[0] in own)
        raise UsageError(f"policies repeats agent {repeated[0]}, in {owners}. List every agent exactly once.")
    if missing := [agent for agent in range(count) if agent not in counts]:
        shown = ", ".join(map(str, missing[:10])) + (f" and {len(missing) - 10} more" if len(missing) > 10 else "")
        noun = "agents" if len(missing) > 1 else "agent"
        raise UsageError(f"policies misses {noun} {shown}. List every agent exactly once.")
