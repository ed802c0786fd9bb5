"""Adapts one Gymnasium environment, or one of PettingZoo's parallel environments, to the records that a task stacks."""

import copy
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, wrappers

from noeira_cli.envs.hosted import infos, instance
from noeira_cli.envs.hosted.instance import AgentAdapter, Description, Instance, Record, one_number, own_or_wrapped
from noeira_cli.errors import UsageError, log
from noeira_cli.spaces.parts import ACTION_MASK, find_part, parts_of

_MOVES_IN_A_CYCLE = 10
"""A cycle may take a step for each agent, or several. The limit that allows this many only stops an endless game."""
_SCOUTING_STEPS = 1000


class GymnasiumInstance(Instance):
    """A record holds the observation's parts under their numbers, and `mask` if the environment gives one."""

    def start(self, seed: int) -> Description:
        env = self.env
        if not isinstance(env, gymnasium.Env):
            fix = "Use env=pettingzoo." if hasattr(env, "possible_agents") else "Return a single gymnasium.Env."
            raise UsageError(f"It is a {type(env).__name__}, not a gymnasium.Env. {fix}")
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise UsageError(f"It must set self.{name}, a Gymnasium space.")
        action_space = effective_action_space(env) if self.version > 1 else env.action_space
        self.agent = agent = AgentAdapter(env.observation_space, action_space)
        for space in (env.observation_space, env.action_space):  # it may draw from them
            space.seed(seed)
        obs, info = self._reset(seed)
        agent.observation(obs)
        warnings = agent.choose_mask(obs, info, self._attribute("action_masks"))
        self._watches_for_mask = bool(agent.mask_size) and not (agent.masked or warnings)
        self.first_record = self._observed(obs, info, ended=False)
        modules = [cls.__module__ for cls in type(env.unwrapped).__mro__]
        ends_by = _shortest_time_limit(env) if self.version > 1 else None
        return Description(
            spaces={"": (agent.observation_space, agent.action_space)},
            max_episode_steps=ends_by or self._attribute("_max_episode_steps") or self.time_limit,
            masked=agent.masked,
            render_fps=env.metadata.get("render_fps"),
            renders_with_mujoco=any("mujoco" in name or "gymnasium_robotics" in name for name in modules),
            goal_methods=tuple(m for m in ("compute_reward", "compute_terminated") if callable(self._attribute(m))),
            reward_wrappers=_reward_wrappers(env),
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
            record["score"] = instance.own_or_wrapped(self.tap.take()[None], record["reward"])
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
        numbers = {part.path: number for number, part in enumerate(parts_of(self.agent.observation_space))}
        achieved, desired = (self.first_record[numbers[name,]].copy() for name in ("achieved_goal", "desired_goal"))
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


def _layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """Yield each wrapper from the outermost in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)


def effective_action_space(env: gymnasium.Env) -> Space:
    """The action space. `ClipAction` declares an unbounded one, but acts only within the bounds beneath it."""
    for layer in _layers(env):
        if layer.action_space != env.action_space:
            break
        if isinstance(layer, wrappers.ClipAction):
            return effective_action_space(layer.env)
    return env.action_space


def _shortest_time_limit(env: gymnasium.Env) -> int | None:
    """The lowest limit of any `TimeLimit` among its wrappers."""
    return min((one._max_episode_steps for one in _layers(env) if isinstance(one, wrappers.TimeLimit)), default=None)


def _reward_wrappers(env: gymnasium.Env) -> list[str]:
    """Name the wrappers whose class says that they change the reward."""
    kinds = gymnasium.RewardWrapper | wrappers.NormalizeReward
    return [type(layer).__name__ for layer in _layers(env) if isinstance(layer, kinds)]


class PettingZooInstance(Instance):
    """A record holds each agent's parts and mask under (agent, number) and (agent, "mask"). Other arrays are by agent.

    The episode ends when no agent is left. It is truncated if any agent was at that step, and otherwise terminated.
    """

    def start(self, seed: int) -> Description:
        env = self.env
        if not hasattr(env, "possible_agents") or hasattr(env, "agent_iter"):
            fix = "Name its parallel_env." if hasattr(env, "agent_iter") else "For Gymnasium, use env=gymnasium."
            raise UsageError(f"It is not a PettingZoo parallel environment with possible_agents. {fix}")
        self.agents = {
            agent: AgentAdapter(env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents
        }
        self._warnings: dict[str, None] = {}
        obs, infos = self._reset(seed)
        self._find_masks(obs, infos, env.agents)
        if self.version > 1:
            self._find_masks({agent: _blank_mask(own) for agent, own in self.agents.items()}, infos, self.agents)
            if not self._any_masked() and self._scout(seed):
                obs, infos = self._reset(seed)
        masked = self._any_masked()
        self._records_masks = masked or self.version > 1  # another copy may meet a mask that this one has not
        self.first_record = self._observed(obs, infos, env.agents, ended=False)
        cycles = getattr(env.unwrapped, "max_cycles", None)
        most_steps = int(cycles) * len(self.agents) * _MOVES_IN_A_CYCLE if isinstance(cycles, Integral) else None
        return Description(
            spaces={str(agent): (own.observation_space, own.action_space) for agent, own in self.agents.items()},
            max_episode_steps=cycles if self.version == 1 else None,
            default_time_limit=most_steps,
            masked=masked,
            render_fps=getattr(env, "metadata", {}).get("render_fps"),
            warnings=list(self._warnings),
        )

    def _any_masked(self) -> bool:
        return any(adapter.masked for adapter in self.agents.values())

    def _find_masks(self, obs: Mapping[Any, Any], infos: Mapping[Any, Any], present: Collection) -> None:
        """Look for the masks of those agents that have shown none so far."""
        for agent in present:
            adapter, seen, info = self.agents[agent], obs.get(agent), infos.get(agent) or {}
            offered = ACTION_MASK in info or (isinstance(seen, Mapping) and ACTION_MASK in seen)
            if offered and seen is not None and not adapter.masked:
                self._warnings |= dict.fromkeys(adapter.choose_mask(seen, info))

    def _scout(self, seed: int) -> bool:
        """Play at random until the agents that join late have shown whether they have masks. Returns whether it did."""
        env = self.env
        awaited = {agent for agent, adapter in self.agents.items() if adapter.mask_size} - set(env.agents)
        if not awaited:
            return False
        spaces = {agent: copy.deepcopy(adapter.action_space) for agent, adapter in self.agents.items()}
        for space in spaces.values():
            space.seed(seed)
        for _ in range(_SCOUTING_STEPS):
            if not awaited or not env.agents or self._any_masked():
                break
            obs, *_, infos = self._step({one: self.agents[one].action(spaces[one].sample()) for one in env.agents})
            self._find_masks(obs, infos, env.agents)
            awaited -= set(env.agents)
        return True

    def reset(self, seed: int) -> Record:
        obs, infos = self._reset(seed)
        return self._observed(obs, infos, self.env.agents, ended=False)

    def step(self, action: Any) -> Record:
        playing = set(self.env.agents)
        chosen = zip(self.agents.items(), action, strict=True)
        actions = {agent: adapter.action(own) for (agent, adapter), own in chosen if agent in playing}
        obs, rewards, terminations, truncations, infos = self._step(actions)
        staying = {agent for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))}
        # Those that a time limit stopped stay in the record, so that their values are bootstrapped.
        stopped = {agent for agent in playing if truncations.get(agent) and not terminations.get(agent)}
        record = self._observed(obs, infos, staying or stopped, ended=not staying)
        record["reward"] = [one_number(rewards.get(agent, 0), "a reward") for agent in self.agents]
        if self.tap is not None:  # a wrapper that ends the game at an illegal move does not step it
            own, pairs = self.tap.take() or rewards, zip(self.agents, record["reward"], strict=True)
            record["score"] = [
                own_or_wrapped(own.get(agent, 0.0), reward) * (agent in playing) for agent, reward in pairs
            ]
        record["terminated"], record["truncated"] = not (staying or stopped), bool(stopped and not staying)
        values = np.ma.masked_invalid([self._metrics(infos.get(agent) or {}) for agent in self.agents])
        record["metrics"] = values.mean(0).filled(np.nan)
        return record

    def _observed(self, obs: Mapping[Any, Any], infos: Mapping[Any, Any], active: Collection, ended: bool) -> Record:
        record: Record = {"active": [agent in active for agent in self.agents]}
        if self.version > 1:
            self._find_masks(obs, infos, active)
            record["masked"] = [adapter.masked for adapter in self.agents.values()]
        for agent, adapter in self.agents.items():
            if agent in active and agent not in obs:
                raise UsageError(f"It gives no observation for {agent}, which is still in the game.")
            arrays = adapter.observation(obs[agent]) if agent in active else adapter.blank()
            record |= {(str(agent), number): array for number, array in enumerate(arrays)}
            if self._records_masks:
                given = adapter.mask(obs[agent], infos.get(agent) or {}, ended) if agent in active else None
                record[str(agent), "mask"] = np.ones(adapter.mask_size, bool) if given is None else given
        return record


def _blank_mask(adapter: AgentAdapter) -> dict[str, np.ndarray]:
    """As much of an observation as shows that it holds a mask, for an agent that has not joined yet."""
    part = find_part(adapter.observation_space, ACTION_MASK)
    return {} if part is None else {ACTION_MASK: np.ones(part.space.shape)}
