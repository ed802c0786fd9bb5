"""Builds environments, moves them to a device, and checks users' tasks before training."""

import copy
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from noeira_cli.checks.audit import Finding, audit, untraceable
from noeira_cli.config import tuned
from noeira_cli.config.arguments import explain_unknown_argument
from noeira_cli.config.validate import Config, backend_options, class_arguments, class_of, randomised_ranges
from noeira_cli.envs.env import Env
from noeira_cli.envs.hosted.task import HostedTask
from noeira_cli.envs.multi_agent import MultiAgentEnv, MultiAgentTask
from noeira_cli.envs.physics import backends
from noeira_cli.envs.task import Task, is_built_in
from noeira_cli.errors import MissingError, RunError, UsageError, log
from noeira_cli.evaluation.episodes import MAX_EVAL_ENVS
from noeira_cli.kernels.trace import trace
from noeira_cli.system import imports, threads
from noeira_cli.system.devices import CPU
from noeira_cli.system.randomness import stream


def build_task(config: Config, num_envs: int) -> Task:
    """Build the task on the CPU. Random draws in its constructor are seeded from the run's seed."""
    task_class = class_of("env", config)
    if not task_class.playable:
        raise MissingError(f"env={config['env']['name']} has nothing to run. Name an environment, as in env=hopper.")
    if "preset" in task_class.reserved_keys and config["env"].get("preset"):
        log.info(tuned.describe_preset(config["env"]))
    with users_code(task_class), stream(config["seed"], "task"):
        try:
            task = task_class(num_envs, **class_arguments("env", config), **time_limit_argument(task_class, config))
        except TypeError as error:
            explain_unknown_argument("env", task_class, error)
            raise
        if options := backend_options(config):
            task.backend_options = options
        if ranges := randomised_ranges(config):
            task.randomise_model(ranges)
    return task


def reference_env(config: Config, num_envs: int) -> Env:
    """Build the env on the CPU with native physics. Policies are evaluated on this form of it."""
    return wrap(build_task(config, num_envs), num_envs, config["env"]["max_episode_steps"])


def evaluation_env(config: Config, episodes: int) -> Env:
    """Build the env on which a policy plays this many episodes."""
    if issubclass(class_of("env", config), HostedTask):
        return reference_env(config, in_equal_rounds(episodes, config["env"]["num_envs"]))
    return reference_env(config, min(episodes, MAX_EVAL_ENVS))


def in_equal_rounds(episodes: int, in_training: int) -> int:
    """How many hosted environments to evaluate on: no more than training has, so that no worker holds more."""
    return math.ceil(episodes / math.ceil(episodes / min(in_training, MAX_EVAL_ENVS)))


def wrap(task: Task, num_envs: int, max_episode_steps: int | None) -> Env:
    """Wrap a task in an `Env`, on the CPU."""
    with users_code(type(task)):
        task.to(CPU).find_simulator().place_on(CPU, backends.NATIVE)
        if isinstance(task, HostedTask) and max_episode_steps:
            task.default_time_limit = False
        if isinstance(task, MultiAgentTask):
            return MultiAgentEnv(task, num_envs, max_episode_steps)
        return Env(task, num_envs, max_episode_steps)


@contextmanager
def users_code(task_class: type) -> Iterator[None]:
    """Turn any error in the block into a UsageError that names the task's class."""
    try:
        yield
    except (UsageError, RunError):
        raise
    except Exception as error:  # a user's class may fail in any way
        raise UsageError(f"{task_class.__name__} could not be built. {imports.user_error(error)}") from None


def reference_copy(env: Env, episodes: int = MAX_EVAL_ENVS) -> Env:
    """Copy an env that was given in Python onto the CPU, for evaluation."""
    if isinstance(env.task, HostedTask):
        count, limit = in_equal_rounds(episodes, env.num_envs), env.max_episode_steps
        return wrap(env.task.sibling(count), count, None if env.task.default_time_limit else limit)
    try:
        task = copy.deepcopy(env.task)
    except Exception as error:
        raise UsageError(f"Evaluation needs a copy of the env, which failed. {imports.user_error(error)}") from None
    return wrap(task, env.num_envs, env.max_episode_steps)


def choose_backend(physics: str, num_envs: int, device: torch.device) -> backends.Backend:
    """The back end that `env.physics` stands for, on this process's cores."""
    return backends.choose(physics, num_envs, device, threads.physics_cores())


def describe_auto(backend: backends.Backend, num_envs: int) -> str:
    """Say what `env.physics=auto` chose on a GPU, and why."""
    why = backends.why_chosen(backend, num_envs, threads.physics_cores())
    return f"physics: {backend.name} (chosen by env.physics=auto: {why})"


def place(env: Env, physics: str, device: torch.device, backend: backends.Backend | None = None) -> Env:
    """Move an env from the CPU to `device`, if it should run there. `backend` is what `physics` stands for."""
    if env.simulator.backend is None:
        if physics != "auto":
            name = type(env.task).__name__
            raise UsageError(f"env.physics={physics} needs a MuJoCo task, and {name} is not one. Use auto.")
        return env.to(device) if env.traceable else env
    if backend is None:
        backend = choose_backend(physics, env.num_envs, device)
        if physics == "auto" and device.type == "cuda" and not backend.on_device:
            log.warning(f"{describe_auto(backend, env.num_envs)}. So its tensors are on the CPU.")
    others = backends.candidates(env.num_envs, device, threads.physics_cores()) if physics == "auto" else []
    chain = list(dict.fromkeys([backend, *others]))
    for tried, fallback in zip(chain, [*chain[1:], None], strict=True):
        try:
            if tried != env.simulator.backend:
                env.simulator.place_on(device, tried)
            break
        except UsageError as error:
            if fallback is None:
                raise
            log.warning(f"The physics runs in {fallback.title}. {error}")
    return env.to(device if env.simulator.backend.on_device else CPU)


def stepping_device(env: Env, physics: str, num_envs: int, learner_device: torch.device) -> torch.device:
    """Choose the device that steps `num_envs` of this task: the learner's if that works and is faster, else the CPU."""
    simulates_there = env.simulator.backend and choose_backend(physics, num_envs, learner_device).on_device
    return learner_device if env.traceable or simulates_there else CPU


def find_faults(spare: Env) -> list[Finding]:
    """List every reason why a task cannot run inside a kernel on a GPU. It steps `spare`, so pass a copy."""
    findings = audit(spare)
    if spare.traceable and all(finding.gpu_only for finding in findings):
        findings += untraceable(spare, trace)
    return findings


def check_task(env: Env, device: torch.device) -> None:
    """Check a user's task that will step on `device`. One that cannot be traced or captured still trains, eagerly."""
    if is_built_in(env.task) or isinstance(env.task, HostedTask):
        return
    name, joins_kernels = type(env.task).__name__, env.traceable or device.type == "cuda"
    how = "more slowly" if env.task.external else "eagerly, on the host"
    try:
        probe = reference_copy(env)
    except UsageError:
        if joins_kernels:
            env.traceable, env.eager_because = False, f"{name} holds something that cannot be copied."
            log.warning(f"{name} runs {how}: it holds something that cannot be copied.")
        return
    findings = find_faults(probe)
    for finding in findings:
        if finding.fatal:
            raise UsageError(str(finding))
    findings = [finding for finding in findings if device.type == "cuda" or not finding.gpu_only]
    if findings and joins_kernels:
        env.traceable, env.eager_because = False, str(findings[0])
    unsaved = env.unsaved_because = "; ".join(finding.problem for finding in findings if finding.unsaved)
    if findings and (joins_kernels or unsaved):
        caveat = ", and will not resume exactly" if unsaved else ""
        more = "".join(f" Also, {finding.problem}." for finding in findings[1:] if finding.unsaved)
        log.warning(f"{name} runs {how}{caveat}. {findings[0]}{more} For every cause, run noeira check-env.")


def time_limit_argument(task_class: type, config: Config) -> dict[str, Any]:
    """`env.max_episode_steps`, for a task that applies it beneath its wrappers."""
    takes = issubclass(task_class, HostedTask) and "max_episode_steps" in inspect.signature(task_class).parameters
    return {"max_episode_steps": config["env"]["max_episode_steps"]} if takes else {}
