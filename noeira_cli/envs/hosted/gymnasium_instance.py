"""Adapts one Gymnasium environment."""

import sys
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from noeira_cli.envs.hosted import infos, wrappers
from noeira_cli.envs.hosted.instance import AgentAdapter, Description, Instance, Record, one_number
from noeira_cli.errors import UsageError, log
from noeira_cli.spaces.parts import ACTION_MASK, parts_of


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
        action_space = wrappers.effective_action_space(env) if self.version > 1 else env.action_space
        self.agent = agent = AgentAdapter(env.observation_space, action_space)
        for space in (env.observation_space, env.action_space):  # it may draw from them
            space.seed(seed)
        obs, info = self._reset(seed)
        agent.observation(obs)
        warnings = agent.choose_mask(obs, info, self._attribute("action_masks"))
        self._watches_for_mask = bool(agent.mask_size) and not (agent.masked or warnings)
        self.first_record = self._observed(obs, info, ended=False)
        modules = [cls.__module__ for cls in type(env.unwrapped).__mro__]
        ends_by = wrappers.shortest_time_limit(env) if self.version > 1 else None
        return Description(
            spaces={"": (agent.observation_space, agent.action_space)},
            max_episode_steps=ends_by or self._attribute("_max_episode_steps") or self.time_limit,
            masked=agent.masked,
            render_fps=env.metadata.get("render_fps"),
            renders_with_mujoco=any("mujoco" in name or "gymnasium_robotics" in name for name in modules),
            goal_methods=tuple(m for m in ("compute_reward", "compute_terminated") if callable(self._attribute(m))),
            reward_wrappers=wrappers.reward_wrappers(env),
            ends_by=ends_by,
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
        if self.tap is not None:
            record["score"] = wrappers.own_or_wrapped(self.tap.take()[None], record["reward"])
        if self._watches_for_mask and ACTION_MASK in info:
            log.warning(f"step's info[{ACTION_MASK!r}] is ignored, because reset's info has none. Give one there too.")
        if self.keeps_info:
            record["info"] = infos.encode(info)
        return record

    def _observed(self, obs: Any, info: Any, ended: bool) -> Record:
        record: Record = dict(enumerate(self.agent.observation(obs)))
        if self.agent.masked:
            record["mask"] = self.agent.mask(obs, info, ended)
        return record

    def implements(self, method: str) -> bool:
        """Whether a method for goals returns something, for the goals of the first observation."""
        leaves = {part.path: number for number, part in enumerate(parts_of(self.agent.observation_space))}
        achieved, desired = (self.first_record[leaves[name,]].copy() for name in ("achieved_goal", "desired_goal"))
        try:
            return self._attribute(method)(achieved, desired, infos.Unread()) is not None
        except NotImplementedError:
            return False
        except infos.InfoNeededError:
            return True

    def judge_goals(
        self, method: str, achieved: np.ndarray, desired: np.ndarray, batched: bool, encoded: Sequence[bytes] | None
    ) -> np.ndarray | None:
        """Call a method for goals on the whole batch, or on each pair. Returns None if it needs the `encoded` infos."""
        function = self._attribute(method)
        given = [infos.Unread()] * len(achieved) if encoded is None else list(map(infos.decode, encoded))
        try:
            if batched:
                return np.asarray(function(achieved, desired, np.full(len(given), given[0])), np.float32).ravel()
            values = map(function, achieved, desired, given)
            return np.array([one_number(value, f"the result of {method}") for value in values])
        except infos.InfoNeededError:
            return None
