"""Adapts one Gymnasium environment."""

import sys
from typing import Any

import gymnasium
import numpy as np

from noeira_cli.envs.hosted.instance import AgentAdapter, Description, Instance, Record, one_number
from noeira_cli.errors import UsageError


class GymnasiumInstance(Instance):
    """A record holds the observation's leaves under their numbers, and `mask` if the environment gives one."""

    def start(self, seed: int) -> Description:
        env = self.env
        if not isinstance(env, gymnasium.Env):
            fix = "Use env=pettingzoo." if hasattr(env, "possible_agents") else "Return a single gymnasium.Env."
            raise UsageError(f"It is a {type(env).__name__}, not a gymnasium.Env. {fix}")
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise UsageError(f"It must set self.{name}, a Gymnasium space.")
        self.agent = agent = AgentAdapter(env.observation_space, env.action_space)
        for space in (env.observation_space, env.action_space):  # it may draw from them
            space.seed(seed)
        obs, info = self._reset(seed)
        agent.observation(obs)
        warnings = agent.choose_mask(obs, info, self._attribute("action_masks"))
        self.first_record = self._observed(obs, info, ended=False)
        modules = [cls.__module__ for cls in type(env.unwrapped).__mro__]
        return Description(
            spaces={"": (agent.observation_space, agent.action_space)},
            max_episode_steps=self._attribute("_max_episode_steps") or self.time_limit,
            masked=agent.masked,
            render_fps=env.metadata.get("render_fps"),
            renders_with_mujoco=any("mujoco" in name or "gymnasium_robotics" in name for name in modules),
            computes_reward=callable(self._attribute("compute_reward")),
            hardware=self._hardware(),
            warnings=warnings,
        )

    def _attribute(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None

    def _hardware(self) -> dict[str, Any]:
        period, model, names = getattr(self.env.unwrapped, "dt", None), getattr(self.env.unwrapped, "model", None), {}
        if "mujoco" in sys.modules and isinstance(model, sys.modules["mujoco"].MjModel):
            from noeira_cli.envs.physics.models import part_names

            names = part_names(model)
        return names | {"control_period": float(period) if isinstance(period, int | float) else None}

    def reset(self, seed: int) -> Record:
        return self._observed(*self._reset(seed), ended=False)

    def step(self, action: Any) -> Record:
        obs, reward, terminated, truncated, info = self._step(self.agent.action(action))
        record = self._observed(obs, info, ended=bool(terminated or truncated))
        record["reward"], record["metrics"] = one_number(reward, "the reward"), self._metrics(info)
        record["terminated"], record["truncated"] = bool(terminated), bool(truncated)
        return record

    def _observed(self, obs: Any, info: Any, ended: bool) -> Record:
        record: Record = dict(enumerate(self.agent.observation(obs)))
        if self.agent.masked:
            record["mask"] = self.agent.mask(obs, info, ended)
        return record

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, batched: bool) -> np.ndarray:
        """Call the environment's `compute_reward`, on the whole batch of goals or on each pair. `info` is empty."""
        function = self._attribute("compute_reward")
        if batched:
            return np.asarray(function(achieved, desired, np.full(len(achieved), {})), np.float32).ravel()
        return np.array([one_number(function(*pair, {}), "a reward") for pair in zip(achieved, desired, strict=True)])
