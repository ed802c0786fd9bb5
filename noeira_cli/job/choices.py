"""Makes a job's automatic choices once, and says what they were: device, threads, network, masks and physics."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import Space

from noeira_cli.config.arguments import built_in_settings
from noeira_cli.config.compose import IMAGE_KEYS
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.tuned import FOR_IMAGES
from noeira_cli.config.validate import Config, any_of, choices_where, class_of, validate_section
from noeira_cli.envs.env import Env
from noeira_cli.envs.multi_agent import MultiAgentEnv
from noeira_cli.envs.physics import backends
from noeira_cli.errors import UsageError, log
from noeira_cli.job.env import choose_backend
from noeira_cli.networks.factory import kind_of
from noeira_cli.runs.trust import READY_MADE
from noeira_cli.settings import Settings
from noeira_cli.spaces.observations import Observations
from noeira_cli.spaces.parts import seen_by_actor, source_of
from noeira_cli.system import devices, imports, memory, threads
from noeira_cli.system.yaml_files import Frozen


@dataclass(frozen=True)
class Machine:
    """What this process trains on."""

    device: torch.device
    threads: int
    physics_threads: int
    cores: int
    """All that the process may use, which evaluation's workers share with its threads."""


class Kept(NamedTuple):
    """The choices that were made before: by the run that is resumed, or by the leading rank."""

    masked: bool
    backend: str | None

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "Kept":
        """Those that a checkpoint was trained with."""
        state = checkpoint["state"].get("env.task._extra_state")
        backend = backends.that_saved(state) if isinstance(state, Mapping) else None
        return cls(checkpoint["spaces"].get("masked", False), backend.name if backend else None)


@dataclass(frozen=True)
class Job:
    """All that a job is built from. `device` and `env.physics` stay `auto` in its config, so that a run can move."""

    config: Config
    machine: Machine
    masked: bool
    """Whether the task has action masks, and they are used."""
    backend: backends.Backend
    """What `env.physics` stands for."""


@contextmanager
def claimed_machine(config: Config) -> Iterator[Machine]:
    """Choose the device and the threads. Within the block, torch is set up for them and for the run's precision."""
    settings = Settings(**config["trainer"])
    launched = settings.processes > 1 and "LOCAL_RANK" in os.environ
    sharing = 1 if launched else settings.processes  # a rank that was launched has its share in OMP_NUM_THREADS
    machine = Machine(
        device=_choose_device(config["device"], settings, int(os.environ["LOCAL_RANK"]) if launched else None),
        threads=settings.threads or threads.share(sharing),
        physics_threads=settings.threads or threads.physics_share(sharing),
        cores=threads.usable_cores(),
    )
    memory.keep_freed_memory()
    with (
        threads.limited_to(machine.threads, machine.physics_threads),
        threads.sharing_cores(machine.threads),
        devices.configured(machine.device, settings.deterministic, settings.precision == "tf32"),
    ):
        yield machine


def _choose_device(asked: str, settings: Settings, local_rank: int | None) -> torch.device:
    device, reason, faults = devices.choose(asked, local_rank or 0)
    if device.type == "cuda" and local_rank is None:
        devices.choose(asked, settings.processes - 1)  # refuses too few GPUs
    if settings.cuda_graph is True and device.type != "cuda":
        raise UsageError(f"trainer.cuda_graph=true needs a GPU, but the device is cpu ({reason}). Use auto.")
    log.info(f"device: {device} ({reason})")
    for fault in faults:
        log.warning(f"Training on the CPU, because {fault.cause}. {fault.fix}")
    if settings.precision == "tf32" and device.type != "cuda":
        log.warning("trainer.precision=tf32 needs a GPU, so this run uses float32.")
    return device


def resolve(config: Config, machine: Machine, sample: Env, kept: Kept | None) -> Job:
    """Make the choices that depend on the task, of which `sample` is a small batch."""
    masked = sample.masked and _uses_masks(config, kept)
    config = config | {"network": _choose_network(config, sample)}
    physics = config["env"]["physics"]
    if physics == "auto" and kept and kept.backend and machine.device.type == "cuda":
        physics = kept.backend
    backend = choose_backend(physics, config["env"]["num_envs"], machine.device)
    return Job(Frozen(config), machine, masked, backend)


def _uses_masks(config: Config, kept: Kept | None) -> bool:
    if not config["trainer"]["action_masks"]:
        log.info("action masks: ignored (trainer.action_masks=false)")
    elif not class_of("agent", config).masks_actions:
        others = " and ".join(f"agent={name}" for name in choices_where("agent", lambda agent: agent.masks_actions))
        log.warning(f"This agent ignores the task's action masks. {others} keep to them.")
    elif kept and not kept.masked:
        log.info("action masks: ignored (the run was begun without them, so its networks have no room for them)")
    else:
        log.info("action masks: used (the task gives them; trainer.action_masks=false ignores them)")
        return True
    return False


def _choose_network(config: Config, sample: Env) -> dict[str, Any]:
    """The `network` section. In a new run on pictures, a default that cannot read them gives way to one that can."""
    network = {key: value for key, value in config["network"].items() if key != FOR_IMAGES}
    given = network["_target_"] == READY_MADE
    described = sample.groups.values() if isinstance(sample, MultiAgentEnv) else [sample]
    spaces = [one.observation_space for one in described]
    seen = [Observations.of(space) for space in spaces]
    reads_images = not given and kind_of(class_of("network", config)) == "images"
    if reads_images and not any(one.find_images() for one in seen):
        _refuse_keys_for_images(config, source_of(spaces[0]) or seen_by_actor(spaces[0]))
    if reads_images or not all(one.has_pictures for one in seen):
        return network
    if config["network"].get(FOR_IMAGES) is False:
        return config["network"]
    if config["resume"]:
        return network
    if (replacement := network_for_images(config)) is None:
        readers = any_of("agent", lambda agent: agent.reads_images)
        log.info(f"network: {network['name']}, on flattened images (a network for images needs {readers})")
        return network
    why = f"chosen because the observation holds images; network={network['name']} flattens them"
    log.info(f"network: {replacement['name']} ({why})")
    return replacement


def network_for_images(config: Config) -> dict[str, Any] | None:
    """The section that replaces a built-in agent's default network for pictures. It keeps the changed settings."""
    network, agent, kept = config["network"], config["agent"]["_target_"], config["network"].get(FOR_IMAGES, True)
    is_default = kept and imports.is_noeiras(network["_target_"]) and network["name"] in SearchPath().files("network")
    if not (is_default and imports.is_noeiras(agent) and class_of("agent", config).reads_images):
        return None
    if (name := getattr(class_of("network", config), "for_images", None)) is None:
        return None
    before, after = built_in_settings("network", network["name"]), built_in_settings("network", name)
    changed = [key for key in network if network[key] != before.get(key)] + ([] if kept is True else kept)
    carried = {key: network[key] for key in changed if key in after}
    return validate_section("network", config | {"network": after | carried})


def _refuse_keys_for_images(config: Config, space: Space) -> None:
    """Name the setting that selected a network for images, if one that only it has did."""
    network, parameters = config["network"], inspect.signature(class_of("network", config)).parameters
    defaults = {key: parameters[key].default for key in IMAGE_KEYS if key in parameters}
    given = [key for key, default in defaults.items() if network.get(key, default) != default]
    if given:
        fix = "Drop it."
        if given[0] == "frame_stack":
            fix += f" For a memory of vectors, use env.history={network['frame_stack']} or agent.use_rnn=true."
        raise UsageError(f"network.{given[0]} is for images, and the observation is {space}. {fix}")
