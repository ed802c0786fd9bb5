"""Tuned settings: conf/tuned/AGENT.yaml has an entry for each task, and one named `default` for all of them.

An agent or env file gets the tuning of the built-in one that it extends. Tuned settings win over the built-in
groups, and lose to the user's own files, to `trainer=`, to an experiment and to the command line.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from noeira_cli.config import overrides, presets
from noeira_cli.config.sources import Sources
from noeira_cli.errors import UsageError, suggest
from noeira_cli.paths import CONF
from noeira_cli.report.display import command_line
from noeira_cli.yaml_files import flatten, leaves, read_literal

DEFAULT = "default"
FAST, FAST_ON_CPU, FAST_ON_GPU = "fast", "fast_cpu", "fast_gpu"
"""`tuned=fast` stands for one of the other two entries, by the run's device."""
CNN_FOR_IMAGES = "cnn_for_images"
"""A key of the `network` section. It is false where the user chose an MLP, which images then do not replace."""


class Layer(NamedTuple):
    """One of the YAML files that a config is composed from."""

    group: str
    name: str
    settings: dict[str, Any]
    """By dotted key."""
    choices: list[str]
    """The groups that its defaults list chooses from."""
    chosen: bool
    """Whether it is a user's file, an experiment or a `trainer=`, rather than a built-in default."""


def tune(layers: Sequence[Layer], arguments: Sequence[str], sources: Sources) -> tuple[str | None, list[str]]:
    """Return the tuned entry that applies, as AGENT/TASK, and Hydra overrides for the settings the user left alone."""
    typed = dict(map(overrides.split, arguments))
    composed = {key: value for layer in layers for key, value in layer.settings.items()} | typed
    agent, asked = _agent_table(layers, composed), composed.get("tuned", "auto")
    table = read_literal(Sources().files("tuned")[agent]) if agent else {}
    if asked == "auto":
        task = _task(layers, composed)
    else:
        task = DEFAULT if asked in (None, "null") else str(asked).rpartition("/")[2]
        if task == FAST and FAST_ON_CPU in table:
            task = FAST_ON_GPU if _on_gpu(overrides.unquote(str(composed.get("device")))) else FAST_ON_CPU
        if agent is None and "tuned" in typed:
            raise UsageError("tuned= cannot apply, because this config extends no built-in agent. Drop it.")
        if agent and task not in (*table, DEFAULT):
            raise UsageError(f"The tuned table for {agent} has no entry {task!r}. {suggest(task, table, 'tuned=')}")
    own = _own_keys(layers, agent) | typed.keys()
    entry = table.get(DEFAULT, {}) | table.get(task, {})
    # A network that the user chose keeps its own size.
    settings = {k: v for k, v in entry.items() if k not in own and not ("network" in own and k.startswith("network."))}
    if composed.get("replay.name") == "her":  # its transitions are of one step
        settings.pop("replay.n_step", None)
    settings |= _preset(layers, composed, own)
    settings |= _users_tuned_files(layers, agent, sources)
    chose_network = own & {"network", "network.name"} and f"network.{CNN_FOR_IMAGES}" not in own
    if chose_network and composed.get("network._target_") == "noeira_cli.networks.mlp.MLP":
        settings[f"network.{CNN_FOR_IMAGES}"] = False
    lines = [f"++{key}={json.dumps(value).replace('Infinity', 'inf')}" for key, value in settings.items()]
    return next((f"{agent}/{name}" for name in (task, DEFAULT) if name in table), None), lines


def _preset(layers: Sequence[Layer], composed: dict[str, Any], own: set[str]) -> dict[str, Any]:
    """The settings of the robot's preset that the user left alone, for a config that extends env=joystick."""
    if not any((layer.group, layer.name) == ("env", "joystick") for layer in layers):
        return {}
    asked, model = (overrides.unquote(str(composed.get(f"env.{key}"))) for key in ("preset", "model"))
    chosen = presets.choose(None if asked in ("None", "null") else asked, model)
    return presets.left_alone(chosen, own)


def _on_gpu(device: str) -> bool:
    from noeira_cli.hardware.gpu_faults import torch_faults  # it imports torch, which other configs do not wait for

    return not torch_faults() if device == "auto" else device.startswith("cuda")


def _own_keys(layers: Sequence[Layer], agent: str | None) -> set[str]:
    """The keys that the user's files set, and the groups that they choose from.

    A main file, a replacement for a default, or an agent file that lists tuned/ files may be a copy of a built-in
    one. There, only the values that differ from the built-in ones count.
    """
    built_in = flatten(read_literal(CONF / "train.yaml"))
    for group, name in {"trainer": DEFAULT, "replay": "uniform", "agent": agent or "sac"}.items():
        built_in |= dict(leaves(read_literal(CONF / group / f"{name}.yaml"), f"{group}."))
    keys, before_agent = set(), True
    for layer in layers:
        before_agent &= layer.group != "agent"
        if layer.chosen and (before_agent or any(group.startswith("tuned") for group in layer.choices)):
            keys |= {key for key, value in layer.settings.items() if value != built_in.get(key)} | {layer.group}
        elif layer.chosen:
            keys |= {*layer.settings, *layer.choices}
    return keys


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


def _users_tuned_files(layers: Sequence[Layer], agent: str | None, sources: Sources) -> dict[str, Any]:
    """Read the files in the user's own tuned/ folder, which has the layout of earlier releases."""
    names = {layer.group: layer.name for layer in layers}
    kind, env = "on_policy" if agent == "ppo" else "off_policy", names.get("env")
    settings: dict[str, Any] = {}
    for name in (f"agent/{agent}", f"{kind}/{env}", f"{env}_{names.get('agent')}"):
        if sources.groups_folder and (file := sources.groups_folder / "tuned" / f"{name}.yaml").is_file():
            settings |= flatten(read_literal(file))
    later = {
        key for layer in layers if layer.chosen and layer.group in ("trainer", "experiment") for key in layer.settings
    }
    return {key: value for key, value in settings.items() if key not in later}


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
