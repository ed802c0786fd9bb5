"""Settings that apply unless the user sets them: an agent's tuned ones, and a robot's preset.

conf/tuned/AGENT.yaml has an entry for each task, and one named `default` for all of them. An agent or env file gets the
tuning of the built-in one that it extends. conf/preset/NAME.yaml has the `env` settings that suit one robot, and a
table's entry TASK_PRESET replaces its entry TASK for that robot. Both win over the built-in groups, and lose to the
user's own files, to `trainer=`, to an experiment and to the command line. A run stores their values, so it never
depends on these files.
"""

import json
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from noeira_cli.config import overrides
from noeira_cli.config.sources import SearchPath
from noeira_cli.errors import UsageError, suggest
from noeira_cli.system.files import CONF, MENAGERIE
from noeira_cli.system.yaml_files import command_line, flatten, leaves, read_literal, typed

DEFAULT = "default"
FAST, FAST_ON_CPU, FAST_ON_GPU = "fast", "fast_cpu", "fast_gpu"
"""`tuned=fast` stands for one of the other two entries, by the run's device."""
PAPER = "paper"
"""`tuned=paper` stands for the first of the entries paper_AGENT_TASK, paper_AGENT, paper_TASK and paper."""
FOR_IMAGES = "cnn_for_images"
"""A key of the `network` section: whether pictures replace it. A list means true, and that these keys are kept."""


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


def tune(layers: Sequence[Layer], arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the tuned entry that applies, as AGENT/TASK, and Hydra overrides for the settings the user left alone."""
    given = dict(map(overrides.split, arguments))
    composed = {key: value for layer in layers for key, value in layer.settings.items()} | given
    agent, asked = _agent_table(layers, composed), composed.get("tuned", "auto")
    table = read_literal(SearchPath().files("tuned")[agent]) if agent else {}
    preset = _preset(layers, composed)
    if asked == "auto":
        task = _closest_entry(table, _task(layers, composed), preset)
    else:
        task = DEFAULT if asked in (None, "null") else str(asked).rpartition("/")[2]
        if task == FAST and FAST_ON_CPU in table:
            task = FAST_ON_GPU if _on_gpu(overrides.unquote(str(composed.get("device")))) else FAST_ON_CPU
        if task == PAPER:
            task = _paper_entry(table, layers, composed)
        if agent is None and "tuned" in given:
            raise UsageError("tuned= cannot apply, because this config extends no built-in agent. Drop it.")
        if agent and task not in (*table, DEFAULT):
            raise UsageError(f"The tuned table for {agent} has no entry {task!r}. {suggest(task, table, 'tuned=')}")
    own = {key for layer in layers if layer.chosen for key in (*layer.settings, *layer.choices)} | given.keys()
    entry = table.get(DEFAULT, {}) | table.get(task, {})
    # A network that the user chose keeps its own size, and a replay gets only the keys that it has.
    settings = {k: v for k, v in entry.items() if k not in own and not ("network" in own and k.startswith("network."))}
    settings = {k: v for k, v in settings.items() if k in composed or not k.startswith("replay.")}
    settings |= _left_alone(preset, own) | _for_images(layers, composed, own)
    settings |= _for_update_ratio(composed, own, given)
    lines = [f"++{key}={json.dumps(value).replace('Infinity', 'inf')}" for key, value in settings.items()]
    return next((f"{agent}/{name}" for name in (task, DEFAULT) if name in table), None), lines


def _closest_entry(table: dict[str, Any], task: str, preset: dict[str, Any]) -> str:
    entries = (f"{task}_{name}" for name in _lineage(preset.get("preset")))
    return next((entry for entry in entries if entry in table), task)


def default_agent(given: dict[str, str]) -> str | None:
    """The agent that conf/default_agents.yaml has for the env and the robot of a command, if it has one."""
    table, asked = read_literal(CONF / "default_agents.yaml"), given.get("env.preset", "auto")
    has_preset = "env.model" in given if asked == "auto" else asked in _presets()
    preset = preset_settings(asked, given.get("env.model")) if has_preset else {}
    return table.get(_closest_entry(table, given.get("env", ""), preset))


def _paper_entry(table: dict[str, Any], layers: Sequence[Layer], composed: dict[str, Any]) -> str:
    if PAPER not in table:
        raise UsageError(
            "No paper's settings are known for this agent, as it extends no built-in one. Set them yourself."
        )
    agents = [f"{PAPER}_{layer.name}" for layer in reversed(layers) if layer.group == "agent"]
    task = _task(layers, composed)
    return next(name for start in (*agents, PAPER) for name in (f"{start}_{task}", start) if name in table)


def _for_update_ratio(composed: dict[str, Any], own: set[str], given: dict[str, Any]) -> dict[str, Any]:
    """`trainer.update_ratio` takes the place of a `trainer.updates_per_step` that was set with less authority."""
    ratio, count = "trainer.update_ratio", "trainer.updates_per_step"
    outranks = count not in given if ratio in given else count not in own
    return {count: None} if composed.get(ratio) not in (None, "null") and outranks else {}


def _for_images(layers: Sequence[Layer], composed: dict[str, Any], own: set[str]) -> dict[str, Any]:
    """For a network that pictures may replace, record the choices of the user's that its values do not show."""
    if (key := f"network.{FOR_IMAGES}") not in composed or key in own:
        return {}
    if own & {"network", "network.name"}:
        return {key: False}
    defaults = {k: typed(v) for layer in layers if not layer.chosen for k, v in layer.settings.items() if k in own}
    same = [k for k, default in defaults.items() if typed(composed[k]).replace(" ", "") == default]
    keys = [k.removeprefix("network.") for k in same if k.startswith("network.")]
    return {key: keys} if keys else {}


def _preset(layers: Sequence[Layer], composed: dict[str, Any]) -> dict[str, Any]:
    """The settings of the robot's preset, for a config that extends an env with presets."""
    if not any("env.preset" in layer.settings and layer.name in SearchPath().files("env") for layer in layers):
        return {}
    asked, model = (overrides.unquote(str(composed.get(f"env.{key}"))) for key in ("preset", "model"))
    return preset_settings(None if asked in ("None", "null") else asked, model)


def _on_gpu(device: str) -> bool:
    from noeira_cli.system.devices import torch_faults  # it imports torch, which other configs do not wait for

    return not torch_faults() if device == "auto" else device.startswith("cuda")


def _agent_table(layers: Sequence[Layer], composed: dict[str, Any]) -> str | None:
    """Name the tuned table to use: that of the nearest agent file extended, else of the agent's name or class."""
    lineage = [layer.name for layer in reversed(layers) if layer.group == "agent"]
    class_name = str(composed.get("agent._target_")).replace(":", ".").rpartition(".")[2].lower()
    candidates = [*lineage, composed.get("agent.name"), class_name] if lineage else []
    return next((name for name in candidates if name in SearchPath().files("tuned")), None)


def _task(layers: Sequence[Layer], composed: dict[str, Any]) -> str:
    """Name the entry to use: the nearest built-in env extended, else one with the same task class, else `custom`."""
    built_in = SearchPath().files("env")

    def is_that_env(layer: Layer) -> bool:
        """A user's file may only share a built-in one's name. A copy also has most of its keys."""
        if not layer.chosen:
            return True
        keys = read_literal(built_in[layer.name]).keys()
        present = {key.split(".")[1] for key in composed if key.startswith("env.")}
        return 2 * len(keys & present) > len(keys)

    extended = (
        one.name for one in reversed(layers) if one.group == "env" and one.name in built_in and is_that_env(one)
    )
    same_class = (name for name, file in built_in.items() if read_literal(file)["task"] == composed.get("env.task"))
    return next(extended, None) or next(same_class, "custom")


def describe(config: dict[str, Any]) -> str:
    """Describe in one line which tuned entry a run uses, which of its settings apply, and which were overridden."""
    agent, _, task = (config["tuned"] or "").partition("/")
    if agent not in SearchPath().files("tuned"):
        return "tuned settings: none for this agent and env"
    table, actual = read_literal(SearchPath().files("tuned")[agent]), flatten(config)
    entry = table.get(DEFAULT, {}) | table.get(task, {})
    sizes = {"total_steps": config["total_steps"], "env": {"num_envs": config["env"]["num_envs"]}}
    wanted = OmegaConf.create(sizes | {"entry": entry}).entry
    kept = {key: actual[key] for key in entry if key in actual and actual[key] == wanted[key]}
    replaced = [key for key in entry if key not in kept]
    parts = [command_line(kept), f"your own: {', '.join(replaced)}" if replaced else ""]
    return f"tuned settings ({config['tuned']}): {'; '.join(filter(None, parts))}"


def _presets() -> dict[str, dict[str, Any]]:
    return {file.stem: read_literal(file) for file in sorted(CONF.glob("preset/*.yaml"))}


def _lineage(name: str | None) -> dict[str, dict[str, Any]]:
    """That preset and then those that it extends, each by its name. With no name, no file is read."""
    presets, found = _presets() if name else {}, {}
    while name in presets:
        found[name] = presets[name]
        name = presets[name].get("extends")
    return found


def _whole_preset(name: str) -> dict[str, Any]:
    layers = reversed(_lineage(name).values())
    return {key: value for layer in layers for key, value in layer.items() if key != "extends"}


def preset_settings(asked: Any, model: Any) -> dict[str, Any]:
    """Return the `env` settings of the preset that `env.preset` asks for, with its name under `preset`.

    `auto` goes by the robot's name in Menagerie, which is also that of its folder there.
    """
    presets, text = _presets(), str(model)
    if asked == "auto":
        robot = (
            text.removeprefix(MENAGERIE).partition("/")[0] if text.startswith(MENAGERIE) else PurePath(text).parent.name
        )
        asked = robot if robot in presets else None
    if asked is None:
        return {"preset": None}
    if not isinstance(asked, str) or asked not in presets:
        raise UsageError(f"There is no env.preset named {asked!r}. {suggest(str(asked), presets)}")
    return _whole_preset(asked) | {"preset": asked}


def _left_alone(chosen: dict[str, Any], own: set[str]) -> dict[str, Any]:
    """Those of a preset's settings, by dotted key, that the user's `own` keys do not replace.

    A gain for some joints, such as `env.kp.ankle`, replaces the preset's for all those joints, and keeps the rest.
    """
    settings: dict[str, Any] = {}
    for name, value in chosen.items():
        key = f"env.{name}"
        parts = [one.removeprefix(f"{key}.") for one in own if one.startswith(f"{key}.")]
        if key not in own and parts:
            by_joint = value if isinstance(value, dict) else {"default": value}
            settings |= {f"{key}.{n}": gain for n, gain in by_joint.items() if not any(part in n for part in parts)}
        elif key not in own or name == "preset":
            settings |= dict(leaves({key: value}))
    return settings


def describe_preset(env: dict[str, Any]) -> str:
    """Say which preset a run's `env` section names, and which of its settings hold there."""
    preset, actual = _whole_preset(env["preset"]), flatten(env)
    kept = (key for key, value in leaves(preset) if value in (actual.get(key), actual.get(f"{key}.default")))
    keys = ", ".join(dict.fromkeys(f"env.{key.partition('.')[0]}" for key in kept)) or "nothing"
    return f"preset: {env['preset']} (env.preset), for {keys}"
