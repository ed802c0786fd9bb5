"""Decides whether a run evaluates beside its training, and starts the workers. It is also the module that they run."""

import math
import os
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import gymnasium
import torch
from gymnasium.envs.registration import EnvSpec

from noeira_cli.config.validate import Config
from noeira_cli.envs.env import Env
from noeira_cli.envs.hosted.task import HostedTask
from noeira_cli.envs.task import is_built_in
from noeira_cli.errors import log
from noeira_cli.evaluation.workers import EvaluationWorkers, Unavailable, serve
from noeira_cli.job.build import Built
from noeira_cli.job.env import evaluation_env
from noeira_cli.job.given import Given
from noeira_cli.system import devices, memory, threads
from noeira_cli.system.randomness import stream
from noeira_cli.training.engine import Engine

AUTO_WORKERS = 3
"""On a GPU, the default job's evaluation takes longer than the training between two of them."""
WORKER_BYTES = 2**30
"""The free memory that `auto` wants for each. Most of it is a margin beyond torch's libraries."""
WORTHWHILE_STEPS = 20_000
"""A worker takes seconds to start. It pays off if its episodes may last this long, one after another."""


class _Recipe(NamedTuple):
    """What a worker needs to build the evaluation env as the run did."""

    config: Config
    masked: bool
    registration: EnvSpec | None
    """That of its Gymnasium id, which the program that trains may have made."""
    threads: int
    """Torch's are the run's own number, since the last bits of a matrix product can depend on it."""
    physics_threads: int


@contextmanager
def evaluation_workers(
    parts: Built, first_step: int, given: Given, users_files: Collection[Path]
) -> Iterator[EvaluationWorkers | None]:
    """Start the workers, or give None if training is to wait for each evaluation. It says which, and why.

    `users_files` are those behind the env.
    """
    config, engine, env = parts.job.config, parts.engine, parts.eval_env
    if not env.task.playable:
        yield None
        return
    asked, workers = engine.settings.eval_workers, None
    # Any other env may carry something over from one evaluation to the next, so one process must play them all.
    forgets = is_built_in(env.task) and not isinstance(env.task, HostedTask)
    reason = "trainer.eval_workers=0" if asked == 0 else given.needs_waiting() or _obstacle(engine, forgets)
    free = _free_cores(engine, parts.job.machine.cores)
    if asked == "auto":
        count = min(free, AUTO_WORKERS, memory.available(devices.CPU) // WORKER_BYTES)
        lacking = None if count else "too little memory is free" if free else "no core is free"
        reason = reason or _too_short(engine, env, first_step, config["total_steps"])
        reason = reason or lacking or _shared_with_training(engine, users_files)
        how = f"chosen by trainer.eval_workers=auto: {_some(free, 'core')} free"
    else:
        count, how = asked, "as asked" if forgets or asked == 1 else "this env's evaluations are played in turn"
    if reason is None:
        count, registration = count if forgets else 1, gymnasium.registry.get(str(config["env"].get("id")))
        recipe = _Recipe(config, env.masked, registration, torch.get_num_threads(), max(1, free // count))
        try:
            workers = EvaluationWorkers(__name__, recipe, count, engine.settings.max_minutes)
        except Unavailable as cause:
            reason = str(cause)
    if workers is None:
        log.info(f"evaluation: training waits for it ({reason})")
        yield None
        return
    with closing(workers):
        log.info(f"evaluation: beside training, on {_some(workers.count, 'worker')} ({how})")
        yield workers


def _obstacle(engine: Engine, forgets: bool) -> str | None:
    """Why workers could not give the results of a run that waits, if there is a reason."""
    if engine.settings.stop_at_return is not None:
        return "trainer.stop_at_return needs each score at once"
    if engine.learner.plans_actions and engine.device.type == "cuda":
        return "the policy plans on the GPU"
    if engine.settings.video_every and not forgets:
        return "trainer.video_every plays on the same env"
    return None


def _free_cores(engine: Engine, cores: int) -> int:
    """A rank that learns on a GPU keeps one core busy, and one on a CPU a core for each of its threads."""
    ranks = 1 if "LOCAL_RANK" in os.environ else engine.settings.processes  # torchrun has shared out the cores already
    return max(0, cores - ranks * (1 if engine.device.type == "cuda" else torch.get_num_threads()))


def _too_short(engine: Engine, env: Env, first_step: int, total_steps: int) -> str | None:
    interval = engine.settings.eval_every and max(engine.settings.eval_every, engine.stride)
    before_the_end = (total_steps - 1) // interval - first_step // interval if interval else 0
    rounds = math.ceil(engine.settings.eval_episodes / env.num_envs)
    if before_the_end * rounds * env.max_episode_steps < WORTHWHILE_STEPS:
        return "there is too little of it to repay starting a worker"
    return None


def _shared_with_training(engine: Engine, users_files: Collection[Path]) -> str | None:
    """A worker's env cannot see what the training env keeps in its class or module, as one in this process can."""
    env, own_code = engine.collector.env, any(file.suffix == ".py" for file in users_files)
    if env.eager_because or (isinstance(env.task, HostedTask) and not env.task.workers and own_code):
        return "your env may share Python state with its copies; if it does not, set trainer.eval_workers=1"
    return None


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@contextmanager
def _open_env(recipe: _Recipe) -> Iterator[Env]:
    config, masked, registration, *thread_counts = recipe
    if registration is not None:
        gymnasium.registry[registration.id] = registration
    with threads.limited_to(*thread_counts), devices.configured(devices.CPU, config["trainer"]["deterministic"], False):
        with stream(config["seed"], "task"):
            env = evaluation_env(config, config["trainer"]["eval_episodes"])
        env.masked = masked
        with closing(env):
            yield env


if __name__ == "__main__":
    try:
        serve(_open_env)
    except SystemExit:  # SIGTERM. The env is closed, and the run need not wait a second for torch to unload
        sys.stdout.flush()
        os._exit(128 + signal.SIGTERM)
