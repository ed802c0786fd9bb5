"""Builds environments, agents and replays from a validated config."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gymnasium import Space
from torch import nn

from noeira_cli.agents.base import Agent
from noeira_cli.config import classes, memory
from noeira_cli.config.compose import Sources, compose, options
from noeira_cli.config.validate import Config, class_arguments, class_of, to_plain
from noeira_cli.envs import spaces
from noeira_cli.envs.audit import Finding, audit, untraceable
from noeira_cli.envs.env import Env
from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.task import Task
from noeira_cli.errors import UsageError
from noeira_cli.networks.mlp import Network
from noeira_cli.randomness import stream
from noeira_cli.replay.uniform import UniformReplay
from noeira_cli.report.logger import Logger
from noeira_cli.training.kernels.trace import trace

CPU = torch.device("cpu")
Warn = Callable[[str], None]


def build_task(config: Config, num_envs: int) -> Task:
    """The task, on the CPU. Whatever it draws while it is constructed follows from the run's seed."""
    task_class = class_of("env", config)
    with _users_code(task_class), stream(config["seed"], "task"):
        return task_class(num_envs, **class_arguments("env", config))


def reference_env(config: Config, num_envs: int) -> Env:
    """The env on the CPU, with native physics: what policies are scored on."""
    return wrap(build_task(config, num_envs), num_envs, config["env"]["max_episode_steps"])


def wrap(task: Task, num_envs: int, max_episode_steps: int | None) -> Env:
    """A task as an env on the CPU."""
    with _users_code(type(task)):
        if isinstance(task, MujocoTask):
            task.attach("mujoco", CPU)
        return Env(task, num_envs, max_episode_steps)


def ready_made(env: Any) -> Env:
    """An env or a task that was given in Python."""
    if isinstance(env, Env):
        return env
    if not isinstance(env, Task):
        raise UsageError("env must be a Task, or come from make_env. For Gymnasium, use env=gymnasium.")
    with _users_code(type(env)):
        count = getattr(env, "num_envs", None) or len(spaces.flatten(env.observation_space, env.observe()))
    return wrap(env, count, None)


@contextmanager
def _users_code(task_class: type) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # a user's class may fail in any way
        raise UsageError(f"{task_class.__name__} could not be built. {classes.user_error(error)}") from None


def reference_copy(env: Env) -> Env:
    """An env to evaluate on, for one that was given ready-made."""
    try:
        task = copy.deepcopy(env.task)
    except Exception as error:
        raise UsageError(f"Evaluation needs a copy of the env, which failed. {classes.user_error(error)}") from None
    return wrap(task.to(CPU), env.num_envs, env.max_episode_steps)


def place(env: Env, physics: str, device: torch.device, warn: Warn) -> Env:
    """Move an env that is on the CPU to where it runs best beside a learner on `device`."""
    task = env.task
    if isinstance(task, MujocoTask):
        if physics == "mjx" or (physics == "auto" and device.type == "cuda"):
            try:
                task.attach("mjx", device)
            except UsageError as error:
                if physics == "mjx":
                    raise
                warn(f"The physics runs in native MuJoCo. {error}")
        return env.to(task.physics.device)
    if physics != "auto":
        raise UsageError(f"env.physics={physics} needs a MuJoCo task, and {type(task).__name__} is not one. Use auto.")
    return env.to(device) if env.traceable else env


def inspect(spare: Env) -> list[Finding]:
    """Every reason why a task cannot run inside a kernel on a GPU."""
    findings = audit(spare)
    if spare.traceable and all(finding.gpu_only for finding in findings):
        findings += untraceable(spare, trace)
    return findings


def vet(env: Env, device: torch.device, warn: Warn) -> None:
    """Try a user's task out. One that cannot join a kernel still trains: eagerly, on the CPU."""
    if type(env.task).__module__.startswith("noeira_cli."):
        return
    try:
        probe = reference_copy(env)
    except UsageError:
        if env.traceable:
            warn(f"{type(env.task).__name__} runs eagerly, on the host: it holds something that cannot be copied.")
        env.traceable = False
        return
    findings = inspect(probe)
    for finding in findings:
        if finding.fatal:
            raise UsageError(str(finding))
    findings = [finding for finding in findings if device.type == "cuda" or not finding.gpu_only]
    if findings and (env.traceable or device.type == "cuda" or any(finding.unsaved for finding in findings)):
        env.traceable = False
        how = "eagerly, on the host" if not env.task.external else "more slowly"
        how += ", and will not resume exactly" * any(finding.unsaved for finding in findings)
        warn(f"{type(env.task).__name__} runs {how}. {findings[0]} For every cause, run noeira check-env.")


def build_agent(config: Config, observation_space: Space, action_space: Space, network: Network | None) -> Agent:
    """The agent, with fresh weights that follow from the run's seed."""
    agent_class = class_of("agent", config)
    if agent_class.discrete != spaces.is_discrete(action_space):
        kind = "continuous" if agent_class.discrete else "discrete"
        fitting = " or ".join(
            f"agent={name}" for name, cls in built_in_agents().items() if cls.discrete != agent_class.discrete
        )
        raise UsageError(
            f"agent={config['agent']['name']} does not fit env={config['env']['name']}, "
            f"whose actions are {kind} ({action_space}). Use {fitting}."
        )
    if network is None:
        network = functools.partial(class_of("network", config), **class_arguments("network", config))
    sizes = spaces.observation_size(observation_space), spaces.actions_for(action_space).count
    with stream(config["seed"], "weights"):
        return agent_class(*sizes, network, **class_arguments("agent", config))


@functools.cache
def built_in_agents() -> dict[str, Any]:
    """Each `agent=` choice and its class."""
    names = options("agent", Sources())
    return {name: class_of("agent", to_plain(compose([f"agent={name}"], Sources()))) for name in names}


def build_replay(config: Config, env: Env, device: torch.device) -> UniformReplay:
    """The replay, allocated directly on `device`."""
    width = spaces.actions_for(env.action_space).width
    with device:
        return class_of("replay", config)(env.observation_size, width, **class_arguments("replay", config))


def build_loggers(config: Config) -> list[Logger]:
    """The loggers that `logger=` chose."""
    loggers = []
    for name, entry in config["logger"].items():
        target = classes.locate(f"logger.{name}._target_", entry["_target_"], Logger)
        loggers.append(target(**{key: value for key, value in entry.items() if key != "_target_"}))
    return loggers


def check_fit(config: Config, sample: Env, network: Network | None, device: torch.device) -> None:
    """Refuse an agent that does not fit the task, or a run that does not fit in memory."""
    meta = torch.device("meta")
    try:
        with meta:
            agent = build_agent(config, sample.observation_space, sample.action_space, network)
        replay: nn.Module = build_replay(config, sample, meta)
    except (RuntimeError, NotImplementedError) as error:
        if "overflow" in str(error).lower():
            raise UsageError(
                "No machine has the memory for this run. Lower network.hidden or replay.capacity."
            ) from None
        return  # a user's network that cannot be sized without being built
    on_host = config["env"]["physics"] == "mujoco" or not (sample.traceable or isinstance(sample.task, MujocoTask))
    memory.refuse_if_too_large(sample, config["env"]["num_envs"], agent, replay, device, on_host)
