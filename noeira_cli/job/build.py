"""Builds a job's envs, agent, replay and engine. Every rank, and every tool that runs a job's kernels, comes here."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from noeira_cli.config.validate import Config, class_of, dataset_share, logger_class_and_arguments
from noeira_cli.datasets.dataset import Dataset
from noeira_cli.envs.actions import has_huge_bound
from noeira_cli.envs.env import Env
from noeira_cli.envs.multi_agent import MultiAgentEnv
from noeira_cli.errors import UsageError, log, suggest
from noeira_cli.job.choices import Job, Kept, claimed_machine, resolve
from noeira_cli.job.dataset import env_of_data, source_for
from noeira_cli.job.env import (
    check_task,
    choose_backend,
    describe_auto,
    evaluation_env,
    place,
    reference_copy,
    reference_env,
    stepping_device,
)
from noeira_cli.job.given import NOTHING_GIVEN, Given
from noeira_cli.job.learner import build_learner, refuse_misfit
from noeira_cli.job.memory import refuse_if_too_large
from noeira_cli.job.starting import fit_pixel_scales
from noeira_cli.report.display import Display
from noeira_cli.runs.rows import row_key
from noeira_cli.settings import Settings
from noeira_cli.system import imports, yaml_files
from noeira_cli.system.randomness import stream
from noeira_cli.training.collector import Collector
from noeira_cli.training.engine import Engine
from noeira_cli.training.learners.base import Learner


class Built(NamedTuple):
    """A job that is ready for its loop."""

    job: Job
    engine: Engine
    eval_env: Env

    @property
    def kept(self) -> Kept:
        """Its choices, as another rank must take them."""
        backend = self.engine.collector.env.simulator.backend
        return Kept(self.job.masked, backend.name if backend else None)


@contextmanager
def built(
    config: Config,
    display: Display,
    given: Given = NOTHING_GIVEN,
    kept: Kept | None = None,
    rank: int = 0,
    memory_cap: float = math.inf,
) -> Iterator[Built]:
    """Resolve a validated config's automatic choices, and build the job. It must run within the block."""
    with ExitStack() as stack:
        machine = stack.enter_context(claimed_machine(config))
        episodes = config["trainer"]["eval_episodes"]
        source = source_for("dataset", config["dataset"], config["trust"]) if config["dataset"] else None
        with stream(config["seed"], "task"):
            if given.env is not None:
                eval_env = reference_copy(given.env, episodes)
            elif source is not None and not class_of("env", config).playable:
                eval_env = env_of_data(config, source)
            else:
                eval_env = evaluation_env(config, episodes)
        stack.callback(eval_env.close)
        job = resolve(config, machine, eval_env, kept)
        config, eval_env.masked = job.config, job.masked
        refuse_misfit(config, eval_env)
        dataset = None if source is None else Dataset(source, eval_env)
        refuse_if_too_large(job, eval_env, given.network, memory_cap, dataset)

        if dataset_share(config) == 1:  # it is never stepped, and only holds the task's description and shared state
            env = given.env or (reference_env(config, 1) if eval_env.task.playable else eval_env)
        else:
            env = given.env or reference_env(config, config["env"]["num_envs"])
        if env is not given.env:
            stack.callback(env.close)
        env.masked = job.masked
        env.task.set_training_stride(env.num_envs * config["trainer"]["processes"])
        stack.callback(env.task.set_training_stride, None)
        if env.recipe is not None:  # make_env has placed it already
            check_task(env, env.device)
        elif dataset_share(config) < 1:
            env = _place(env, job, kept, display)
        learner = build_learner(config, env, given.network, machine.device, dataset)
        _warn_of_unused_settings(config, learner, env)
        _describe_agents(learner)
        if eval_env.task.playable:
            fit_pixel_scales(config, learner, eval_env)

        engine = Engine(Collector(env, learner), Settings(**config["trainer"]), config["seed"], rank, dataset)
        stack.callback(engine.release)
        if config["init_from"]:
            engine.random_until = 0
        yield Built(job, engine, eval_env)


def _place(env: Env, job: Job, kept: Kept | None, display: Display) -> Env:
    """Move the env to the best device and physics back end for this learner, and report what `auto` chose."""
    physics, device, backend = job.config["env"]["physics"], job.machine.device, job.backend
    target = stepping_device(env, backend.name, env.num_envs, device)
    check_task(env, target)
    if env.simulator.backend and target.type == "cuda" and job.config["trainer"]["processes"] > 1:
        backend.load().use_only(device)
    slow = env.simulator.backend and backend.compiles
    with display.busy(f"comparing {backend.title} with native MuJoCo") if slow else nullcontext():
        env = place(env, physics, target, backend)
    if physics == "auto" and env.simulator.backend == backend:
        if backend != choose_backend(physics, env.num_envs, device):
            log.info(f"physics: {backend.name} (as before this resume; env.physics changes it)")
        elif device.type == "cuda":
            log.info(describe_auto(backend, env.num_envs))
        elif kept and kept.backend not in (None, backend.name):
            log.info(f"physics: {backend.name} (chosen by env.physics=auto: there is no GPU for {kept.backend})")
    return env


def _describe_agents(learner: Learner) -> None:
    for part in learner.agent_learners():
        for encoder in part.agent.image_encoders()[:1]:
            log.info(f"images: {encoder.describe()}")
        if has_huge_bound(part.spaces[1]):
            log.warning(
                f"A bound of the action space {part.spaces[1]} is so large that it counts as none. Such an action "
                "stays within 2 of its other bound, or in ±1. For another range, give the space real bounds."
            )


def _warn_of_unused_settings(config: Config, learner: Learner, env: Env) -> None:
    total_steps, agent = config["total_steps"], config["agent"]["name"]
    if learner.first_update > total_steps:
        limit = "trainer.learning_starts" if learner.learning_starts else "the first batch"
        log.warning(
            f"total_steps ({total_steps:,}) is below {limit} ({learner.first_update:,}), so this run learns nothing."
        )
    if env.metric_sums.ignored_because:
        log.warning(env.metric_sums.ignored_because)
    settings = yaml_files.flatten(config)
    if unused := [key for key in learner.unused_settings if settings.get(key)]:
        log.warning(
            f"agent={agent} ignores {' and '.join(unused)}. What it keeps and how often it learns "
            "follow from agent.batch_size, agent.minibatch_size and agent.update_epochs."
        )
    seen = [group.name for group in learner.agents()[0].problem.observations.groups]
    if dropped := [group.name for group in env.observation_groups if group.name not in seen]:
        log.warning(f"agent={agent} has no critic apart from its actor, so it is not given {' and '.join(dropped)}.")


def refuse_unknown_best_by(config: Config, engine: Engine, has_callbacks: bool) -> None:
    """Raise for a `trainer.best_by` that no row can hold. Callbacks and a user's agent may add any name."""
    env, best_by = engine.collector.env, engine.settings.best_by
    names = ["eval_return", "eval_success_rate", "eval_std", "episode_return", "episode_length", "mean_reward"]
    names += [*engine.learner.agents()[0].metrics, *(f"eval_task/{name}" for name in env.metric_sums.given)]
    is_open = has_callbacks or not imports.is_noeiras(config["agent"]["_target_"]) or isinstance(env, MultiAgentEnv)
    if not (is_open or row_key(best_by, names)):
        hint = suggest(best_by.lstrip("-"), [name.removeprefix("eval_task/") for name in names])
        raise UsageError(f"trainer.best_by={best_by} is not a metric of this run. {hint}")


def build_loggers(config: Config, given: Any = None) -> list[Any]:
    """Return the run's loggers. `given`, an object with `log(row)` or a list of them, replaces those of `logger=`."""
    if given is not None:
        loggers = list(given) if isinstance(given, list | tuple) and not hasattr(given, "log") else [given]
        if not all(hasattr(member, "log") for member in loggers):
            raise UsageError("A logger needs a method log(row), which takes a dict of numbers.")
        return loggers
    entries = (logger_class_and_arguments(name, entry) for name, entry in copy.deepcopy(config["logger"]).items())
    return [logger_class(**arguments) for logger_class, arguments in entries]
