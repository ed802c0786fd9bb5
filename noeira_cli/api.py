"""The Python interface. `noeira_cli` exports these names."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import torch
from omegaconf import DictConfig

from noeira_cli.agents.base import Agent
from noeira_cli.agents.base import OffPolicyAgent as OffPolicyAgent
from noeira_cli.agents.ppo import compute_advantage as compute_advantage
from noeira_cli.agents.sac import SAC as SAC
from noeira_cli.config import tuned
from noeira_cli.config.arguments import check_value
from noeira_cli.config.compose import compose
from noeira_cli.config.load import load
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import to_plain, validate_section
from noeira_cli.envs.env import Env
from noeira_cli.envs.mujoco_task import MujocoTask as MujocoTask
from noeira_cli.envs.multi_agent import Group as Group
from noeira_cli.envs.multi_agent import MultiAgentTask as MultiAgentTask
from noeira_cli.envs.task import Task
from noeira_cli.envs.tasks.joystick import Joystick as Joystick
from noeira_cli.envs.tasks.lift import Lift as Lift
from noeira_cli.envs.tasks.locomotion import Locomotion as Locomotion
from noeira_cli.envs.tasks.reach import Reach as Reach
from noeira_cli.errors import Printer, UsageError
from noeira_cli.evaluation.episodes import UNSEEN_SEED, run_episodes
from noeira_cli.evaluation.policies import Acting
from noeira_cli.job.env import place, reference_env
from noeira_cli.job.given import ready_made
from noeira_cli.job.train import train as train
from noeira_cli.job.trained import LoadedCheckpoint, refuse_misfit
from noeira_cli.networks.factory import Network
from noeira_cli.networks.mlp import ensemble as ensemble
from noeira_cli.networks.optim import Adam as Adam
from noeira_cli.networks.optim import frozen_copy as frozen_copy
from noeira_cli.networks.optim import polyak as polyak
from noeira_cli.networks.optim import trainable as trainable
from noeira_cli.replay.uniform import Batch as Batch
from noeira_cli.settings import Count, Device, Seed
from noeira_cli.spaces.parts import ObservationGroups as ObservationGroups
from noeira_cli.system import devices

_ENVS_FOR_A_POLICY = 8


def load_config(overrides: Sequence[str] = (), *, config_dir: str | Path | None = None) -> DictConfig:
    """Return the validated config for arguments such as `["env=hopper", "agent=sac"]` or `["resume=RUN"]`."""
    return load(overrides, SearchPath(None if config_dir is None else Path(config_dir)))


def load_policy(
    checkpoint: str | Path, *, trust: bool = False, network: Network | None = None, sample: bool = False
) -> Acting:
    """Load a policy: a module, on the CPU, that maps raw observations [B, O] to actions in the env's units.

    It also takes a Gymnasium environment's own observation, and then returns one action. A policy with an LSTM,
    stacked frames, a history or a planner has a memory: call its `reset(mask)` where episodes end.
    With `sample`, it explores as it did in training.
    """
    return LoadedCheckpoint(checkpoint, (), trust).policy(network, sample)


def load_agent(
    checkpoint: str | Path, *, trust: bool = False, network: Network | None = None, policy: str | None = None
) -> Agent:
    """Load a whole agent, on the CPU: its actor, its critics and all else. `policy` is a tag, where there are many.

    Its networks take `agent.normaliser(obs)`, and actions in ±1 or as indices.
    """
    return LoadedCheckpoint(checkpoint, (), trust).agent(network, policy)


def evaluate(
    checkpoint: str | Path | torch.nn.Module,
    episodes: int = 10,
    seed: int | None = None,
    *,
    env: Env | Task | gymnasium.Env | Callable[..., gymnasium.Env] | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Score a run, a checkpoint or a policy: `mean_return`, `std_return`, `returns`, `lengths` and `diverged`.

    A task that reports `is_success` adds `success_rate`. If every episode diverged, the returns are None.
    A checkpoint is scored on its own task unless `env` is given. A policy needs `env`.
    `seed` gives the episodes that a run of that seed is scored on. By default they are ones that no run has seen.
    """
    episodes = check_value("episodes", episodes, Count)
    seed = UNSEEN_SEED if seed is None else check_value("seed", seed, Seed)
    if isinstance(checkpoint, torch.nn.Module):
        if env is None:
            raise UsageError("To score a policy, pass env=make_env(...) too.")
        with ready_made(env, {"seed": seed, "env": {"num_envs": _ENVS_FOR_A_POLICY}}, episodes) as batched:
            return run_episodes(checkpoint, batched, episodes, seed)
    trained = LoadedCheckpoint(checkpoint, (), trust)
    policy = trained.policy()
    scene = closing(trained.env(episodes)) if env is None else ready_made(env, trained.config, episodes)
    with scene as batched:
        refuse_misfit(policy, batched)
        return run_episodes(policy, batched, episodes, seed)


def make_env(name: str, num_envs: int = 1, physics: str = "auto", device: str = "cpu", **settings: Any) -> Env:
    """Build a batch of the environment that `env=name` selects. `settings` are its other `env.` keys.

    A Gymnasium environment's observations are flat, even with pictures, unless `images=True` is given.
    """
    config = to_plain(compose([f"env={name}"], SearchPath()))
    settings = {"images": False} | settings if "images" in config["env"] else settings
    settings = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
    if "preset" in config["env"]:
        for key, value in tuned.preset_settings(settings.pop("preset", "auto"), settings.get("model")).items():
            terms, _, name = key.rpartition(".")  # as in rewards.alive
            (config["env"][terms] if terms else config["env"])[name] = value
    config["env"] |= {"num_envs": num_envs, "physics": physics} | settings
    config["env"] = validate_section("env", config)
    chosen, _, _ = devices.choose(check_value("device", str(device), Device))
    with Printer():
        env = place(reference_env(config, config["env"]["num_envs"]), physics, chosen)
    env.recipe = config["env"]
    return env
