"""Builds the training engine from a validated config."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from noeira_cli.build.env import check_task, place, reference_copy, reference_env, stepping_device
from noeira_cli.build.learner import build_learner
from noeira_cli.build.memory import refuse_if_too_large
from noeira_cli.config.validate import Config
from noeira_cli.envs.env import Env
from noeira_cli.envs.physics import backends
from noeira_cli.errors import UsageError
from noeira_cli.hardware import crowding, devices, memory, threads
from noeira_cli.networks.factory import Network
from noeira_cli.report.display import Display
from noeira_cli.training.collector import Collector
from noeira_cli.training.engine import Engine
from noeira_cli.training.evaluation import MAX_EVAL_ENVS
from noeira_cli.training.learners.base import Learner
from noeira_cli.training.settings import Settings
from noeira_cli.yaml_files import flatten


@dataclass
class EngineBuilder:
    """Chooses the device on construction, then builds the engine. `env` and `network` replace the config's own."""

    config: Config
    display: Display
    env: Env | None = None
    network: Network | None = None

    def __post_init__(self) -> None:
        self.settings = Settings(**self.config["trainer"])
        launched = self.settings.processes > 1 and "LOCAL_RANK" in os.environ
        # torchrun and the leader give each rank its share already, in OMP_NUM_THREADS.
        self.threads = self.settings.threads or threads.share(1 if launched else self.settings.processes)
        local_rank = int(os.environ["LOCAL_RANK"]) if launched else 0
        self.device, reason, faults = devices.choose(self.config["device"], local_rank)
        if self.device.type == "cuda" and not launched:
            devices.choose(self.config["device"], self.settings.processes - 1)  # refuses too few GPUs
        if self.settings.cuda_graph is True and self.device.type != "cuda":
            raise UsageError(f"trainer.cuda_graph=true needs a GPU, but the device is cpu ({reason}). Use auto.")
        self.display.note(f"device: {self.device} ({reason})")
        for fault in faults:
            self.display.warn(f"Training on the CPU, because {fault.cause}. {fault.fix}")
        if self.settings.precision == "tf32" and self.device.type != "cuda":
            self.display.warn("trainer.precision=tf32 needs a GPU, so this run uses float32.")

    @contextmanager
    def process_settings(self) -> Iterator[None]:
        """Build and run inside this block, which sets torch's threads, device and precision, and then restores them."""
        memory.keep_freed_memory()
        deterministic, tf32 = self.settings.deterministic, self.settings.precision == "tf32"
        with (
            threads.limited_to(self.threads),
            crowding.sharing_cores(self.threads),
            devices.configured(self.device, deterministic, tf32),
        ):
            yield

    def build(self, rank: int = 0, memory_cap: float = math.inf) -> tuple[Engine, Env]:
        """Build the engine, and a separate env for evaluation."""
        config = self.config
        if self.env is not None:
            eval_env = reference_copy(self.env)
        else:
            eval_env = reference_env(config, min(self.settings.eval_episodes, MAX_EVAL_ENVS))
        refuse_if_too_large(config, eval_env, self.network, self.device, memory_cap)
        env = self.env or reference_env(config, config["env"]["num_envs"])
        if env.recipe is None:
            env = self._place(env)
        else:  # make_env has placed it already
            check_task(env, env.device, self.display.warn)
        learner = build_learner(config, env, self.network, self.device)
        self._warn_of_unused_settings(learner, env)
        return Engine(Collector(env, learner), self.settings, config["seed"], rank), eval_env

    def _place(self, env: Env) -> Env:
        """Move the env to the best device and physics back end for this learner, and report what `auto` chose."""
        physics, device = self.config["env"]["physics"], self.device
        backend = backends.choose(physics, env.num_envs, device)
        target = stepping_device(env, physics, env.num_envs, device)
        check_task(env, target, self.display.warn)
        if env.task.physics_backend and target.type == "cuda" and self.settings.processes > 1:
            backend.load().use_only(device)
        env = place(env, physics, target, self.display.warn)
        if physics == "auto" and device.type == "cuda" and env.task.physics_backend == backend:
            why = backends.why_chosen(backend, env.num_envs)
            self.display.note(f"physics: {backend.name} (chosen by env.physics=auto: {why})")
        return env

    def _warn_of_unused_settings(self, learner: Learner, env: Env) -> None:
        total_steps, agent, warn = self.config["total_steps"], self.config["agent"]["name"], self.display.warn
        if learner.first_update > total_steps:
            limit = "trainer.learning_starts" if learner.learning_starts else "the first batch"
            warn(
                f"total_steps ({total_steps:,}) is below {limit} "
                f"({learner.first_update:,}), so this run only acts at random and learns nothing."
            )
        if env.metric_sums.ignored_because:
            warn(env.metric_sums.ignored_because)
        settings = flatten(self.config)
        if unused := [key for key in learner.unused_settings if settings.get(key)]:
            warn(
                f"agent={agent} ignores {' and '.join(unused)}. What it keeps and how often it learns "
                "follow from agent.batch_size, agent.minibatch_size and agent.update_epochs."
            )
        agent_groups = learner.agents()[0].problem.groups
        if dropped := [group.name for group in env.observation_groups if group not in agent_groups]:
            warn(f"agent={agent} has no critic apart from its actor, so it is not given {' and '.join(dropped)}.")
