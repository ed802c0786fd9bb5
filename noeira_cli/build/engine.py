"""Builds the training engine from a validated config."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from noeira_cli.build.env import (
    announce,
    check_task,
    choose_backend,
    describe_auto,
    evaluation_env,
    place,
    reference_copy,
    reference_env,
    stepping_device,
)
from noeira_cli.build.images import choose_network, fit_pixel_scales
from noeira_cli.build.learner import build_learner
from noeira_cli.build.memory import refuse_if_too_large
from noeira_cli.config.validate import Config, class_of
from noeira_cli.envs import spaces
from noeira_cli.envs.env import Env
from noeira_cli.envs.multi_agent import MultiAgentEnv
from noeira_cli.envs.physics import backends
from noeira_cli.errors import UsageError, suggest
from noeira_cli.hardware import crowding, devices, memory, threads
from noeira_cli.networks.factory import Network
from noeira_cli.randomness import stream
from noeira_cli.report.display import Display
from noeira_cli.training.best import row_key
from noeira_cli.training.collector import Collector
from noeira_cli.training.engine import Engine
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
    backend: str | None = None
    """The physics that `auto` keeps to on a GPU: a resumed run's, or the leader's. `build` sets it to what it took."""

    def __post_init__(self) -> None:
        self.settings, self._opened = Settings(**self.config["trainer"]), ExitStack()
        launched = self.settings.processes > 1 and "LOCAL_RANK" in os.environ
        # torchrun and the leader give each rank its share already, in OMP_NUM_THREADS.
        sharing = 1 if launched else self.settings.processes
        self.threads = self.settings.threads or threads.share(sharing)
        self.physics_threads = self.settings.threads or threads.physics_share(sharing)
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
        """Build and run inside this block. It sets torch's threads, device and precision, and then closes the envs."""
        memory.keep_freed_memory()
        deterministic, tf32 = self.settings.deterministic, self.settings.precision == "tf32"
        with (
            self._opened,
            threads.limited_to(self.threads, self.physics_threads),
            crowding.sharing_cores(self.threads),
            devices.configured(self.device, deterministic, tf32),
        ):
            yield

    def build(
        self, rank: int = 0, memory_cap: float = math.inf, saved_spaces: dict[str, Any] | None = None
    ) -> tuple[Engine, Env]:
        """Build the engine, and a separate env for evaluation. `saved_spaces` are those of the checkpoint to resume."""
        config, episodes = self.config, self.settings.eval_episodes
        with stream(config["seed"], "task"):
            eval_env = evaluation_env(config, episodes) if self.env is None else reference_copy(self.env, episodes)
        self._opened.enter_context(closing(eval_env))
        announce(eval_env.task, config, self.display.note, self.display.warn)
        eval_env.masked = eval_env.masked and self._uses_masks(saved_spaces)
        choose_network(config, eval_env, self.display)
        placed = config | {"env": config["env"] | {"physics": self._choose_backend(config["env"]["num_envs"]).name}}
        refuse_if_too_large(placed, eval_env, self.network, self.device, memory_cap)
        env = self.env or self._opened.enter_context(closing(reference_env(config, config["env"]["num_envs"])))
        env.masked = eval_env.masked
        if env.recipe is None:
            env = self._place(env)
        else:  # make_env has placed it already
            check_task(env, env.device, self.display.warn)
        learner = build_learner(config, env, self.network, self.device)
        self._warn_of_unused_settings(learner, env)
        self._describe_choices(learner)
        fit_pixel_scales(config, learner, eval_env, self.display)
        engine = Engine(Collector(env, learner), self.settings, config["seed"], rank)
        if config.get("init_from"):
            engine.random_until = 0
        return engine, eval_env

    def _uses_masks(self, saved_spaces: dict[str, Any] | None) -> bool:
        """Decide whether to use a task's action masks, and say so."""
        trainer = self.config["trainer"]
        if saved_spaces is not None and not saved_spaces.get("masked"):
            trainer["action_masks"] = False  # the run was begun without them, so its networks have no room for them
        if not trainer.get("action_masks", True):
            self.display.note("action masks: ignored (trainer.action_masks=false)")
        elif not class_of("agent", self.config).masks_actions:
            self.display.warn("This agent ignores the task's action masks. agent=ppo and agent=dqn keep to them.")
        else:
            self.display.note("action masks: used (the task gives them; trainer.action_masks=false ignores them)")
            return True
        return False

    def _describe_choices(self, learner: Learner) -> None:
        for part in learner.agent_learners():
            if cnn := part.agent.image_encoder():
                self.display.note(f"images: {cnn.describe()}")
            if spaces.has_huge_bound(part.spaces[1]):
                self.display.warn(
                    f"A bound of the action space {part.spaces[1]} is so large that it counts as none. Such an action "
                    "stays within 2 of its other bound, or in ±1. For another range, give the space real bounds."
                )

    def _choose_backend(self, num_envs: int) -> backends.Backend:
        physics = self.config["env"]["physics"]
        kept = self.backend if physics == "auto" and self.device.type == "cuda" else None
        return choose_backend(kept or physics, num_envs, self.device)

    def _place(self, env: Env) -> Env:
        """Move the env to the best device and physics back end for this learner, and report what `auto` chose."""
        physics, device, backend = self.config["env"]["physics"], self.device, self._choose_backend(env.num_envs)
        target = stepping_device(env, backend.name, env.num_envs, device)
        check_task(env, target, self.display.warn)
        if env.task.physics_backend and target.type == "cuda" and self.settings.processes > 1:
            backend.load().use_only(device)
        slow = env.task.physics_backend and backend.compiles
        with self.display.busy(f"comparing {backend.title} with native MuJoCo") if slow else nullcontext():
            env = place(env, physics, target, self.display.warn, backend)
        if physics == "auto" and env.task.physics_backend == backend:
            if backend != choose_backend(physics, env.num_envs, device):
                self.display.note(f"physics: {backend.name} (as before this resume; env.physics changes it)")
            elif device.type == "cuda":
                self.display.note(describe_auto(backend, env.num_envs))
            elif self.backend not in (None, backend.name):
                self.display.note(
                    f"physics: {backend.name} (chosen by env.physics=auto: there is no GPU for {self.backend})"
                )
        self.backend = env.task.physics_backend and env.task.physics_backend.name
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


def saved_backend(checkpoint: Mapping[str, Any]) -> str | None:
    """Name the physics back end that a checkpoint was trained on, if its task has one."""
    state = checkpoint["state"].get("env.task._extra_state")
    backend = backends.that_saved(state) if isinstance(state, Mapping) else None
    return backend.name if backend else None


def refuse_unknown_best_by(config: Config, engine: Engine, has_callbacks: bool) -> None:
    """Raise for a `trainer.best_by` that no row can hold. Callbacks and a user's agent may add any name."""
    env, agents = engine.collector.env, engine.learner.agents()
    names = ["eval_return", "eval_success_rate", "eval_std", "episode_return", "episode_length", "mean_reward"]
    names += [*agents[0].metrics, *(f"eval_task/{name}" for name in env.metric_sums.names)]
    best_by, is_open = (
        engine.settings.best_by,
        has_callbacks or not config["agent"]["_target_"].startswith("noeira_cli."),
    )
    if not (is_open or isinstance(env, MultiAgentEnv) or row_key(best_by, names)):
        hint = suggest(best_by.lstrip("-"), [name.removeprefix("eval_task/") for name in names])
        raise UsageError(f"trainer.best_by={best_by} is not a metric of this run. {hint}")
