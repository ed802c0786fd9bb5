"""Adapts one of PettingZoo's parallel environments."""

import copy
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from noeira_cli.envs.hosted.instance import AgentAdapter, Description, Instance, Record, one_number
from noeira_cli.envs.hosted.wrappers import own_or_wrapped
from noeira_cli.errors import UsageError
from noeira_cli.spaces.parts import ACTION_MASK, find_part

_MOVES_IN_A_CYCLE = 10
"""A cycle may take a step for each agent, or several. The limit that allows this many only stops an endless game."""
_SCOUTING_STEPS = 1000


class PettingZooInstance(Instance):
    """A record holds each agent's leaves and mask under (agent, number) and (agent, "mask"). Other arrays are by agent.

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
        return Description(
            spaces={str(agent): (own.observation_space, own.action_space) for agent, own in self.agents.items()},
            max_episode_steps=cycles if self.version == 1 else None,
            default_time_limit=int(cycles) * len(self.agents) * _MOVES_IN_A_CYCLE
            if isinstance(cycles, Integral)
            else None,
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
