"""Adapts one of PettingZoo's parallel environments."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from noeira_cli.envs.hosted.instance import AgentAdapter, Description, Instance, Record, one_number
from noeira_cli.errors import UsageError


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
        obs, infos = self._reset(seed)
        warnings = [text for one in env.agents for text in self.agents[one].choose_mask(obs[one], infos.get(one, {}))]
        self.masked = any(adapter.masked for adapter in self.agents.values())
        self.first_record = self._observed(obs, infos, env.agents, ended=False)
        return Description(
            spaces={str(agent): (own.observation_space, own.action_space) for agent, own in self.agents.items()},
            max_episode_steps=getattr(env.unwrapped, "max_cycles", None),
            masked=self.masked,
            render_fps=getattr(env, "metadata", {}).get("render_fps"),
            warnings=list(dict.fromkeys(warnings)),
        )

    def reset(self, seed: int) -> Record:
        obs, infos = self._reset(seed)
        return self._observed(obs, infos, self.env.agents, ended=False)

    def step(self, action: Any) -> Record:
        playing = set(self.env.agents)
        pairs = zip(self.agents.items(), action, strict=True)
        actions = {agent: adapter.action(own) for (agent, adapter), own in pairs if agent in playing}
        obs, rewards, terminations, truncations, infos = self._step(actions)
        staying = {agent for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))}
        # Those that a time limit stopped stay in the record, so that their values are bootstrapped.
        stopped = {agent for agent in playing if truncations.get(agent) and not terminations.get(agent)}
        record = self._observed(obs, infos, staying or stopped, ended=not staying)
        record["reward"] = [one_number(rewards.get(agent, 0), "a reward") for agent in self.agents]
        record["terminated"], record["truncated"] = not (staying or stopped), bool(stopped and not staying)
        values = np.ma.masked_invalid([self._metrics(infos.get(agent) or {}) for agent in self.agents])
        record["metrics"] = values.mean(0).filled(np.nan)
        return record

    def _observed(self, obs: Mapping[Any, Any], infos: Mapping[Any, Any], active: Collection, ended: bool) -> Record:
        record: Record = {"active": [agent in active for agent in self.agents]}
        for agent, adapter in self.agents.items():
            if agent in active and agent not in obs:
                raise UsageError(f"It gives no observation for {agent}, which is still in the game.")
            arrays = adapter.observation(obs[agent]) if agent in active else adapter.blank()
            record |= {(str(agent), number): array for number, array in enumerate(arrays)}
            if self.masked:
                given = adapter.mask(obs[agent], infos.get(agent) or {}, ended) if agent in active else None
                record[str(agent), "mask"] = np.ones(adapter.mask_size, bool) if given is None else given
        return record
