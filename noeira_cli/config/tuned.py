"""Tuned settings: conf/tuned/AGENT.yaml has an entry for each task, and one named `default` for all of them.

An agent or env file gets the tuning of the built-in one that it extends. Tuned settings win over the built-in
groups, and lose to the user's own agent and env files, to `trainer=`, to an experiment and to the command line.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from noeira_cli.config import overrides
from noeira_cli.config.sources import Sources
from noeira_cli.errors import UsageError, suggest
from noeira_cli.report.display import command_line
from noeira_cli.yaml_files import flatten, read_literal

DEFAULT = "default"


class Layer(NamedTuple):
    """One of the YAML files that a config is composed from."""

    group: str
    name: str
    settings: dict[str, Any]
    """By dotted key. A group that it chooses, such as `network`, is among the keys."""
    chosen: bool
    """Whether it is a user's file, an experiment or a `trainer=`, rather than a built-in default."""


def tune(layers: Sequence[Layer], arguments: Sequence[str], sources: Sources) -> tuple[str | None, list[str]]:
    """Return the tuned entry that applies, as AGENT/TASK, and Hydra overrides for the settings the user left alone."""
    first_agent = next((index for index, layer in enumerate(layers) if layer.group == "agent"), len(layers))
    own = {key: value for layer in layers[first_agent:] if layer.chosen for key, value in layer.settings.items()}
    own |= dict(map(overrides.split, arguments))
    composed = {key: value for layer in layers for key, value in layer.settings.items()} | own
    agent = _agent_table(layers, composed)
    if agent is None:
        return None, []
    table, asked = read_literal(Sources().files("tuned")[agent]), composed.get("tuned", "auto")
    task = _task(layers, composed) if asked == "auto" else None if asked == "null" else asked
    task = str(task).rpartition("/")[2] if task else None
    if asked != "auto" and task is not None and task not in table:
        raise UsageError(f"The tuned table for {agent} has no entry {task!r}. {suggest(task, table, 'tuned=')}")
    settings = table.get(DEFAULT, {}) | table.get(task or "", {}) | _users_tuned_files(layers, agent, sources)
    if "network" in own:  # a network that the user chose keeps its own size
        settings = {key: value for key, value in settings.items() if not key.startswith("network.")}
    entry = next((f"{agent}/{name}" for name in (task, DEFAULT) if name in table), None)
    return entry, [f"++{key}={json.dumps(value)}" for key, value in settings.items() if key not in own]


def _agent_table(layers: Sequence[Layer], composed: dict[str, Any]) -> str | None:
    """Name the tuned table to use: that of the nearest agent file extended, else of the agent's name or class."""
    lineage = [layer.name for layer in reversed(layers) if layer.group == "agent"]
    class_name = str(composed.get("agent._target_")).replace(":", ".").rpartition(".")[2].lower()
    candidates = [*lineage, composed.get("agent.name"), class_name] if lineage else []
    return next((name for name in candidates if name in Sources().files("tuned")), None)


def _task(layers: Sequence[Layer], composed: dict[str, Any]) -> str:
    """Name the entry to use: the nearest built-in env extended, else one with the same task class, else `custom`."""
    built_in = Sources().files("env")
    extended = (layer.name for layer in reversed(layers) if layer.group == "env" and layer.name in built_in)
    same_class = (name for name, file in built_in.items() if read_literal(file)["task"] == composed.get("env.task"))
    return next(extended, None) or next(same_class, "custom")


def _users_tuned_files(layers: Sequence[Layer], agent: str, sources: Sources) -> dict[str, Any]:
    """Read the user's tuned/ENV_AGENT.yaml and tuned/off_policy/ENV.yaml, which is the layout of earlier releases."""
    names = {layer.group: layer.name for layer in layers}
    kind = "on_policy" if agent == "ppo" else "off_policy"
    settings: dict[str, Any] = {}
    for name in (f"{kind}/{names.get('env')}", f"{names.get('env')}_{names['agent']}"):
        if sources.folder and (file := sources.folder / "tuned" / f"{name}.yaml").is_file():
            settings |= flatten(read_literal(file))
    return settings


def describe(config: dict[str, Any]) -> str:
    """Describe in one line which tuned entry a run uses, which of its settings apply, and which were overridden."""
    agent, _, task = (config["tuned"] or "").partition("/")
    if agent not in Sources().files("tuned"):
        return "tuned settings: none for this agent and env"
    table, actual = read_literal(Sources().files("tuned")[agent]), flatten(config)
    entry = table.get(DEFAULT, {}) | table.get(task, {})
    wanted = OmegaConf.create({"env": {"num_envs": config["env"]["num_envs"]}, "entry": entry}).entry
    kept = {key: actual[key] for key in entry if key in actual and actual[key] == wanted[key]}
    replaced = [key for key in entry if key not in kept]
    parts = [command_line(kept), f"your own: {', '.join(replaced)}" if replaced else ""]
    return f"tuned settings ({config['tuned']}): {'; '.join(filter(None, parts))}"
