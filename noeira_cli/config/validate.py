"""Checks a whole config before anything is allocated, and returns it as plain data."""

import copy
import inspect
import pkgutil
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from annotated_types import Interval
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import nn

from noeira_cli.agents.base import Agent
from noeira_cli.config import policies
from noeira_cli.config.arguments import MISSING, check_arguments, check_value, is_inherited, keys_read
from noeira_cli.config.hydra_block import referred_to
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.tuned import FOR_IMAGES
from noeira_cli.envs.physics.backends import BACKENDS
from noeira_cli.envs.randomisation import Ranges
from noeira_cli.envs.task import Task
from noeira_cli.errors import MissingError, UsageError, suggest
from noeira_cli.networks.factory import kind_of
from noeira_cli.replay.base import ExperienceStore
from noeira_cli.report.logger import Logger
from noeira_cli.runs import upgrade
from noeira_cli.runs.trust import READY_MADE
from noeira_cli.settings import Count, Device, Seed, Settings, varies
from noeira_cli.system import imports
from noeira_cli.system.files import MINARI, user_path
from noeira_cli.system.yaml_files import flatten, read_literal, refuse_runaway_interpolations

Config = dict[str, Any]

PARTS: dict[str, tuple[str, type, int]] = {
    "env": ("task", Task, 1),
    "agent": ("_target_", Agent, 2),
    "network": ("_target_", nn.Module, 2),
    "replay": ("_target_", ExperienceStore, 1),
}
"""For each section that builds a class: the key that names it, its base, and how many arguments the builder passes."""


@dataclass
class _TopLevel:
    seed: Seed
    device: Device
    total_steps: Count
    env: dict
    agent: dict
    network: dict
    replay: dict
    trainer: dict
    logger: dict | None = None
    policies: dict | None = None
    run_dir: str | None = None
    resume: str | None = None
    trust: bool = False
    tuned: str | None = None
    init_from: str | None = None
    init_only: Literal["actor"] | None = None
    dataset: str | None = None
    name: str | int | float | None = None
    tags: Sequence[str | int | float] | str | None = None
    note: str | int | float | None = None


TOP_LEVEL_KEYS = frozenset(_TopLevel.__annotations__)


_OWN_KEYS: dict[str, dict[str, tuple[Any, Any]]] = {
    "env": {
        "num_envs": (Annotated[int, Interval(ge=1, le=2**24)], 32),
        "physics": (str, "auto"),
        "max_episode_steps": (Count | None, None),
    },
    "network": {"normalize_obs": (bool, False), "actor_hidden": (Sequence[Count] | None, None)},
}
"""The keys of a section that noeira itself reads, rather than the section's class: each one's type and default."""


def class_arguments(section: str, config: Config) -> dict[str, Any]:
    """The keys of a section that go to its class. A user's agent is spared the inherited ones that it does not read."""
    spared = unread_keys(section, config) if section == "agent" else ()
    return copy.deepcopy({key: value for key, value in _offered(section, config).items() if key not in spared})


def _offered(section: str, config: Config) -> dict[str, Any]:
    own = {"name", PARTS[section][0], *_OWN_KEYS.get(section, {}), *_reserved(section, config)}
    return {key: value for key, value in config[section].items() if key not in own}


def _reserved(section: str, config: Config) -> set[str]:
    """The keys that a section may have, and that noeira applies. A task that takes one of them gets it instead."""
    if section != "env":
        return {"network": {FOR_IMAGES}, "replay": {"preload"}}.get(section, set())
    task = class_of("env", config)
    own = {"history"} - (keys_read(task) or set())
    return {*task.reserved_keys, *own} - inspect.signature(task).parameters.keys()


def unread_keys(section: str, config: Config) -> list[str]:
    """The keys of a section that are for its class, which is a user's and does not read them."""
    if config[section].get(PARTS[section][0]) == READY_MADE:
        return []
    part = class_of(section, config)
    read = None if imports.is_noeiras(part.__module__) else keys_read(part)
    return [key for key in _offered(section, config) if read is not None and key not in read]


def refuse_unread(config: Config, saved: Config | None = None, sections: Collection[str] = PARTS) -> None:
    """Raise for a key that the user set and that nothing reads. What a `saved` run has already is let through."""
    for tag in (None, *(config.get("policies") or ())):
        now, before = (policies.own_config(one, tag) if one and tag else one or {} for one in (config, saved))
        for section in sections:
            for key in unread_keys(section, now):
                kept = key in before.get(section, {}) and before[section][key] == now[section][key]
                if not (kept or is_inherited(section, key, now)):
                    raise _not_read(section, key, class_of(section, now), PARTS[section][2])


def _not_read(section: str, key: str, part: type, positional: int = 0) -> UsageError:
    known = (keys_read(part) or frozenset()) - {"self", *list(inspect.signature(part).parameters)[:positional]}
    hint = suggest(str(key), known, f"{section}.") if known else "It takes none."
    return UsageError(f"There is no setting {section}.{key}: {part.__name__} does not read it. {hint}")


def randomised_ranges(config: Config) -> dict[str, Any]:
    """The checked entries of `env.randomize` that are in use."""
    given = config["env"].get("randomize") if "randomize" in _reserved("env", config) else None
    if given is None or given is False:
        return {}
    if not isinstance(given, dict):
        raise UsageError("env.randomize takes ranges, as in env.randomize.mass=[0.8,1.2], or false for none.")
    ranges = {name: span for name, span in check_arguments("env.randomize", given, Ranges).items() if span is not None}
    for name in () if class_of("env", config).varies_in_training else filter(lambda n: varies(ranges[n]), ranges):
        raise UsageError(
            f"env.randomize.{name} can follow a schedule or a curriculum only on a robot task. Give one range."
        )
    return ranges


def history_length(config: Config) -> int:
    """How many of the latest observations an agent is given together: `env.history`, unless the task reads that."""
    if "history" not in config["env"] or (
        config["env"]["task"] != READY_MADE and "history" not in _reserved("env", config)
    ):
        return 1
    return check_value("env.history", config["env"]["history"], Annotated[int, Interval(ge=1, le=64)])


def backend_options(config: Config) -> dict[str, dict[str, Any]]:
    """By each physics back end's name, the checked keys of `env.NAME`."""
    given = {name: config["env"].get(name) or {} for name in BACKENDS.keys() & _reserved("env", config)}
    return {
        name: check_arguments(f"env.{name}", check_value(f"env.{name}", keys, dict), BACKENDS[name].options)
        for name, keys in given.items()
    }


def class_of(section: str, config: Config) -> Any:
    """The class that a section names."""
    key, base, _ = PARTS[section]
    spec = config[section].get(key, MISSING)
    if spec == MISSING:
        raise MissingError(f"{section}.{key} has no value. Add {section}.{key}=my_file.py:MyClass to the command.")
    if spec == READY_MADE:
        raise UsageError(f"This run's {section} was given in Python. Pass it again, or name it with {section}.{key}=.")
    return imports.locate(f"{section}.{key}", spec, base)


def to_plain(config: DictConfig | Mapping[str, Any]) -> Config:
    """Copy a config into plain dicts and lists, resolving its interpolations and then dropping their helper keys."""
    try:
        tree = OmegaConf.create(config)  # type: ignore[arg-type]
        refuse_runaway_interpolations(raw := OmegaConf.to_container(tree))
        plain: Any = OmegaConf.to_container(tree, resolve=True)
        helpers = referred_to([raw]) - TOP_LEVEL_KEYS
        return {key: value for key, value in plain.items() if key not in helpers}
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def _may_be_new(config: Config) -> bool:
    """Whether the config names no run to resume. With `resume=auto`, there may be one or not."""
    return config["resume"] in (None, "", "auto")


def validate(given: Config) -> Config:
    """Check types, ranges, unknown keys and contradictions, and fill in defaults. The first fault raises UsageError."""
    _refuse_stray_keys(given)
    config: Config = asdict(_TopLevel(**check_arguments("", given, _TopLevel)))
    for key in config["trainer"].keys() & {*config["agent"], *config["network"]} - Settings.__annotations__.keys():
        home = "agent" if key in config["agent"] else "network"
        raise UsageError(f"There is no setting trainer.{key}. Did you mean {home}.{key}?")
    for section in PARTS:
        config[section] = validate_section(section, config)
    config["trainer"] = asdict(Settings(**check_arguments("trainer", config["trainer"], Settings)))
    is_new, loggers = _may_be_new(config), config["logger"] or {}
    config["logger"] = {name: _validate_logger(name, entry, is_new) for name, entry in loggers.items()}
    config["policies"] = policies.entries(config["policies"]) or None
    if is_new:
        refuse_unread(config)
    _settle_labels(config)
    _refuse_mismatched_parts(config)
    _refuse_contradictions(config)
    _refuse_misused_data(config)
    return config


def _settle_labels(config: Config) -> None:
    """Make the run's labels text and its sources absolute. A new run of a user's agent takes its class's name."""
    config |= {key: str(config[key]) for key in ("name", "note") if config[key] is not None}
    tags = config["tags"] or []
    config["tags"] = list(dict.fromkeys(map(str, [tags] if isinstance(tags, str) else tags)))
    if config["init_from"] is not None:
        if not config["init_from"]:
            raise UsageError("init_from= needs a run folder or a checkpoint file.")
        config["init_from"] = str(user_path(config["init_from"]).absolute())
    if config["dataset"] is not None:
        config["dataset"] = _place_of_data("dataset", config["dataset"])
    if _may_be_new(config):
        config["agent"]["name"] = agent_name(config["agent"]["name"], config["agent"]["_target_"])


def _place_of_data(key: str, given: str) -> str:
    if not given:
        raise UsageError(f"{key}= needs an .npz or .hdf5 file, a run's folder or {MINARI}ID.")
    return given if given.startswith(MINARI) else str(user_path(given).absolute())


def agent_name(name: str, target: str) -> str:
    """A user's class that has only the name of the built-in agent whose settings it took is named after itself."""
    borrowed = name in ("agent", *SearchPath().files("agent")) and not imports.is_noeiras(target)
    return imports.split(target)[1].lower() if borrowed else name


def validate_section(section: str, config: Config) -> dict[str, Any]:
    """Check one of the sections in PARTS. Paths become absolute, so that the run opens from anywhere."""
    key, _, positional = PARTS[section]
    checked = {"name": section} | config[section]
    own = _OWN_KEYS.get(section, {})
    for name, (kind, default) in own.items():
        checked[name] = check_value(f"{section}.{name}", checked.get(name, default), kind)
    if section == "env":
        check_value("env.physics", checked["physics"], Literal["auto", *BACKENDS])
    checked["name"] = str(checked["name"])
    if check_value(f"{section}.{FOR_IMAGES}", checked.get(FOR_IMAGES, False), bool | list[str]) is True:
        del checked[FOR_IMAGES]  # as if it were absent
    if checked.get(key) == READY_MADE:
        return checked
    part = class_of(section, config)
    if section == "env":
        randomised_ranges(config)
        backend_options(config)
        history_length(config)
    if section == "replay" and check_value("replay.preload", checked.get("preload"), str | None):
        checked["preload"] = _place_of_data("replay.preload", checked["preload"])
    also = [*own, *_reserved(section, config)]
    checked |= check_arguments(section, class_arguments(section, config), part, positional, also)
    if section in upgrade.VERSIONED and (newest := upgrade.newest_version(part)):
        checked.setdefault("version", newest)  # so every run that is stored names its own
    _refuse_relabelling(section, checked["name"], checked[key])
    checked[key] = imports.absolute(checked[key])
    model = checked.get("model") if section == "env" else None
    if isinstance(model, str) and user_path(model).is_file():
        checked["model"] = str(user_path(model).absolute())
    return part.checked_settings(checked) if hasattr(part, "checked_settings") else checked


def choices_where(section: str, fits: Callable[[Any], object]) -> list[str]:
    """The built-in choices of a group whose class `fits`."""
    specs = {name: built_in_class(section, name) for name in SearchPath().files(section)}
    return [name for name, spec in specs.items() if spec != MISSING and fits(pkgutil.resolve_name(spec))]


def any_of(section: str, fits: Callable[[Any], object]) -> str:
    """Word those choices for a message, as in `agent=dqn or agent=ppo`."""
    return " or ".join(f"{section}={name}" for name in choices_where(section, fits))


def built_in_class(section: str, name: str) -> str:
    """The import path of the class that a built-in choice, such as agent=ddpg, builds."""
    choice = read_literal(SearchPath().files(section)[name])
    return choice.get(PARTS[section][0]) or built_in_class(section, choice["defaults"][0])


def _refuse_relabelling(section: str, name: str, target: str) -> None:
    """`name` is only a label, so env.name=hopper would otherwise train HalfCheetah under that name."""
    built_in = name in SearchPath().files(section) and imports.is_noeiras(target)
    if built_in and built_in_class(section, name) not in (target, MISSING):
        raise UsageError(f"{section}.name is only a label. To choose {name}, write {section}={name}.")


def logger_class_and_arguments(name: str, entry: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Import the class that an entry of the `logger` section names, and return it with the entry's other keys."""
    arguments = {key: value for key, value in entry.items() if key != "_target_"}
    return imports.locate(f"logger.{name}._target_", entry["_target_"], Logger), arguments


def _validate_logger(name: str, entry: Any, is_new: bool) -> dict[str, Any]:
    if not isinstance(entry, dict) or "_target_" not in entry:
        raise UsageError(f"There is no setting logger.{name}. Choose loggers with logger=NAME: see noeira list.")
    target, arguments = logger_class_and_arguments(name, entry)
    checked = check_arguments(f"logger.{name}", arguments, target)
    if is_new and (read := keys_read(target)) is not None and (unread := checked.keys() - read):
        raise _not_read(f"logger.{name}", min(unread), target)
    return entry | checked


def _refuse_stray_keys(config: Config) -> None:
    """Raise for an unknown top-level key, suggesting a key of that name inside a section if there is one."""
    known = list(_TopLevel.__annotations__)
    for key in config:
        if key not in known:
            nested = flatten({name: config[name] for name in known if isinstance(config.get(name), dict)})
            inner = [path for path in nested if re.search(rf"[._]{re.escape(str(key))}$", path)]
            hint = f"Did you mean {' or '.join(inner)}?" if inner else suggest(str(key), [*known, "experiment"])
            helper = f"A key of your own must be used, as ${{{key}}}."
            raise UsageError(f"There is no setting or group named {key}. {hint} {helper}")


def _refuse_mismatched_parts(config: Config) -> None:
    agent, names = class_of("agent", config), {section: config[section]["name"] for section in PARTS}
    if agent.replay_kind != class_of("replay", config).kind:
        raise UsageError(
            f"agent={names['agent']} learns from {agent.replay_kind}, which replay={names['replay']} does not give. "
            f"Use {any_of('replay', lambda replay: replay.kind == agent.replay_kind)}."
        )
    if config["network"]["_target_"] == READY_MADE:
        return
    if not _fits(agent, network := class_of("network", config)):
        raise UsageError(
            f"agent={names['agent']} does not fit network={names['network']}{getattr(network, 'misfit_advice', '')}. "
            f"Use {any_of('network', lambda other: _fits(agent, other))}, "
            f"or else {any_of('agent', lambda other: _fits(other, network))}."
        )
    if agent.replay_kind == "rollouts" and config["network"].get("dropout"):
        raise UsageError("network.dropout would make the policy that learns differ from the one that acted. Use 0.")
    if config["network"]["actor_hidden"] is not None and "hidden" not in config["network"]:
        raise UsageError("network.actor_hidden replaces network.hidden for the actor, and this network has none.")


def _fits(agent: type[Agent], network: type) -> bool:
    return agent.reads_images if kind_of(network) == "images" else kind_of(network) in agent.network_kinds


def _refuse_contradictions(config: Config) -> None:
    capacity = config["replay"].get("capacity") if class_of("replay", config).kind != "rollouts" else None
    needs = {"env.num_envs": config["env"]["num_envs"], "agent.batch_size": config["agent"].get("batch_size", 1)}
    for key, needed in needs.items():
        if capacity is not None and capacity < needed:
            raise UsageError(f"replay.capacity ({capacity:,}) must be at least {key} ({needed:,}). Change either.")
    if config["trainer"]["update_ratio"] and config["trainer"]["updates_per_step"]:
        raise UsageError("trainer.update_ratio and trainer.updates_per_step are both set. Set one of them to null.")
    if config["trainer"]["cuda_graph"] is True and config["device"] == "cpu":
        raise UsageError("trainer.cuda_graph=true needs a GPU, but device=cpu. Use trainer.cuda_graph=auto.")
    if config["init_only"] and not config["init_from"]:
        raise UsageError("init_only says what to take from init_from, which is not set. Add init_from=RUN.")


def dataset_share(config: Config) -> float:
    """The share of each batch that the dataset gives: 0 with none, and 1 in an offline run."""
    if not config.get("dataset"):
        return 0
    return config["trainer"]["dataset_share"] or class_of("agent", config).dataset_share


def _refuse_misused_data(config: Config) -> None:
    agent, name, share = class_of("agent", config), f"agent={config['agent']['name']}", dataset_share(config)
    if not share and agent.needs_dataset != "no" and not (agent.needs_dataset == "to start" and config["init_from"]):
        go_on = ", or go on from a trained run with init_from=RUN" * (agent.needs_dataset == "to start")
        raise UsageError(f"{name} learns from data. Add dataset=FILE{go_on}.")
    if not share and config["trainer"]["dataset_share"]:
        raise UsageError("trainer.dataset_share is set, but there is no dataset. Add dataset=FILE.")
    if share and (agent.replay_kind == "rollouts" or (share < 1 and agent.replay_kind != "transitions")):
        fitting = any_of("agent", lambda other: other.replay_kind == "transitions")
        raise UsageError(f"{name} learns from {agent.replay_kind}, which a dataset cannot join. Use {fitting}.")
    if 0 < share < 1 and agent.needs_dataset == "always":
        raise UsageError(f"{name} would learn to copy its own actions. Drop trainer.dataset_share.")
    if share == 1 and config["trainer"]["update_ratio"]:
        raise UsageError("Each step of an offline run is one update. Drop trainer.update_ratio, and set total_steps.")
    if share == 1 and config["replay"].get("preload"):
        raise UsageError("An offline run has no replay for replay.preload to fill. Drop it.")
    if config["env"]["task"] != READY_MADE and not class_of("env", config).playable:
        needs = [f"trainer.{key}" for key in ("stop_at_return", "video_every") if config["trainer"][key]]
        if share < 1 or needs:
            raise UsageError(f"{name if share < 1 else needs[0]} needs an environment. Name one, as in env=hopper.")
