"""Rebuilds a policy, and the env it was trained on, from a checkpoint."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from noeira_cli.config import build, overrides, stored
from noeira_cli.config.validate import validate_section
from noeira_cli.envs import spaces
from noeira_cli.envs.env import Env
from noeira_cli.errors import UsageError
from noeira_cli.networks.mlp import Network
from noeira_cli.paths import user_path
from noeira_cli.training import store
from noeira_cli.training.evaluation import Policy

_SAME_TASK = {"env.task", "env.physics", "env.max_episode_steps"}


class Trained:
    """An opened checkpoint. `arguments` change its config; code it names runs only with `trust`."""

    def __init__(self, path: str | Path, arguments: Sequence[str], trust: bool, warn: Callable[[str], None]) -> None:
        opened = store.open_checkpoint(user_path(path))
        for note in opened.notes:
            warn(f"{note} Falling back to {opened.path}.")
        self.path, self.checkpoint, self.trust = opened.path, opened.checkpoint, trust
        self.config = stored.apply(self.checkpoint["config"], arguments)
        self._named = [overrides.split(argument)[0] for argument in arguments]

    def _admit(self, *sections: str) -> None:
        if not self.trust:
            stored.refuse_foreign_code(self.config, self._named, sections)
        for section in sections:
            self.config[section] = validate_section(section, self.config)

    def _state(self, prefix: str) -> dict[str, Any]:
        state = self.checkpoint["state"]
        return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

    def policy(self, network: Network | None = None) -> Policy:
        """The deterministic policy, on the CPU. It needs no task: the spaces are in the checkpoint."""
        self._admit("agent", *(["network"] if network is None else []))
        observation, action = (spaces.from_plain(self.checkpoint["spaces"][key]) for key in ("observation", "action"))
        agent = build.build_agent(self.config, observation, action, network)
        try:
            agent.load_state_dict(self._state("learner.agent."))
        except RuntimeError:
            raise UsageError(
                f"The weights in {self.path} do not fit this network. Use the one it was trained with."
            ) from None
        return Policy(agent.greedy(), observation, action).eval().requires_grad_(False)

    def env(self, num_envs: int, warn: Callable[[str], None]) -> Env:
        """The run's task. Its physics is native MuJoCo, the reference, unless the user names another."""
        self._admit("env")
        env = build.reference_env(self.config, num_envs)
        # A task that the user has changed keeps what its own constructor made.
        if {key for key in self._named if key.startswith("env.")} <= _SAME_TASK:
            env.adopt(self._state("env.task."))
        return build.place(env, self.config["env"]["physics"], build.CPU, warn) if "env.physics" in self._named else env


def refuse_misfit(policy: Policy, env: Env) -> None:
    """Raise unless the policy can act in the env."""
    sizes = [(part.observation_size, part.action_space.shape) for part in (policy, env)]
    if sizes[0] != sizes[1]:
        raise UsageError(
            f"The policy takes {sizes[0][0]} observations and gives actions of shape {sizes[0][1]}, "
            f"but the env has {sizes[1][0]} and {sizes[1][1]}. Use the task that it was trained on."
        )
