"""Any of PettingZoo's parallel environments, as a `MultiAgentTask`."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor

from noeira_cli.envs.hosted.adapters import PettingZooInstance
from noeira_cli.envs.hosted.block import Factory
from noeira_cli.envs.hosted.task import HostedTask, inside
from noeira_cli.envs.multi_agent import Group, MultiAgentTask
from noeira_cli.envs.task import Observation
from noeira_cli.errors import UsageError
from noeira_cli.settings import Natural
from noeira_cli.spaces.parts import encoded_box, parts_of


class PettingZooTask(HostedTask, MultiAgentTask):
    """Agents whose names differ only by a number, and whose spaces are the same, form a group."""

    adapter, versioned = PettingZooInstance, True

    def __init__(
        self,
        num_envs: int,
        entry_point: str,
        kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        workers: Natural = 0,
        info_keys: Sequence[str] = (),
        score_wrapped: bool = False,
        version: Literal[1, 2] = 2,
    ) -> None:
        factory = Factory(None, entry_point, kwargs or {}, wrappers, version=version)
        super().__init__(num_envs, factory, workers, info_keys, score_wrapped)
        given = entry_point, kwargs, wrappers, workers, info_keys, score_wrapped, version
        self.sibling = lambda count: PettingZooTask(count, *given)
        spaces = self.description.spaces
        self._members = _group_agents(spaces)
        self._parts = {name: parts_of(spaces[agents[0]][0]) for name, agents in self._members.items()}
        self.groups = {}
        for name, agents in self._members.items():
            boxes = [(part.name, encoded_box(part)) for part in self._parts[name]]
            observed = Dict(boxes) if self._parts[name][0].path else boxes[0][1]
            self.groups[name] = Group(len(agents), observed, spaces[agents[0]][1])
        self._order = [list(spaces).index(agent) for agents in self._members.values() for agent in agents]
        """For each of noeira's agent numbers, which go group by group, the agent's place in `possible_agents`."""
        if self.description.masked:
            self.action_masks = lambda: {name: self._stacked(name, "mask") for name in self._members}

    def _stacked(self, group: str, key: Any, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Tensor:
        return torch.from_numpy(np.stack([convert(self.arrays[agent, key]) for agent in self._members[group]], axis=1))

    def _tensors(self, group: str) -> dict[str, Tensor]:
        parts = enumerate(self._parts[group])
        return {part.name: self._stacked(group, n, part.encode if part.one_hot else np.asarray) for n, part in parts}

    def observe(self) -> Observation:
        seen = {name: self._tensors(name) for name in self._members}
        return {name: own if self._parts[name][0].path else own["obs"] for name, own in seen.items()}  # type: ignore[misc]

    def active(self) -> Tensor:
        return torch.from_numpy(self.arrays["active"][:, self._order])

    def step(self, action: Any) -> tuple[Tensor, Tensor]:
        spaces = self.description.spaces
        if not self.description.masked and np.any(self.arrays.get("masked")):
            agent = list(spaces)[self.arrays["masked"].any(0).argmax()]
            raise UsageError(
                f"{self.factory.name} gives {agent} an action mask, but gave none at the start, so the policies have "
                "no input for one. Have reset give an action_mask in the info of every agent with discrete actions."
            )
        by_agent = {
            agent: inside(spaces[agent][1], action[name][:, place])
            for name, agents in self._members.items()
            for place, agent in enumerate(agents)
        }
        reward, terminated = self.play([list(own) for own in zip(*(by_agent[agent] for agent in spaces), strict=True)])
        return reward[:, self._order], terminated

    def unwrapped_reward(self) -> Tensor | None:
        own = super().unwrapped_reward()
        return None if own is None else own[:, self._order]


def _group_agents(spaces: dict[str, tuple[Space, Space]]) -> dict[str, list[str]]:
    """List each group's agents. Namesakes whose spaces differ each get a group of their own."""
    namesakes: dict[str, list[str]] = {}
    for agent in spaces:
        namesakes.setdefault(_identifier(re.sub(r"[\W_]*\d+$", "", agent)), []).append(agent)
    groups: dict[str, list[str]] = {}
    for name, agents in namesakes.items():
        alike = all(spaces[agent] == spaces[agents[0]] for agent in agents)
        groups |= {name: agents} if alike else {_identifier(agent): [agent] for agent in agents}
    return groups


def _identifier(text: str) -> str:
    word = re.sub(r"\W", "_", text)
    return word if word.isidentifier() else f"agent{word}"
