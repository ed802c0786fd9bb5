"""Which policy acts for which agents."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

from noeira_cli.envs import multi_agent
from noeira_cli.envs.multi_agent import Group
from noeira_cli.spaces.parts import mask_size, observation_size


class Side(NamedTuple):
    """The agents of one policy."""

    ids: list[int]
    spaces: tuple[Space, Space]
    """The observation and action spaces of one agent."""
    frozen: bool


class Lineup(nn.Module):
    """Moves tensors between an env's [N, agents, ...] and each policy's [N × its agents, ...]."""

    order: Tensor
    places: Tensor

    def __init__(self, groups: Mapping[str, Group], sides: dict[str, Side]) -> None:
        super().__init__()
        self.sides, self.tags, self.joint_spaces = sides, list(sides), multi_agent.joint_spaces(groups)
        self.groups = dict(groups)
        self._counts = [len(side.ids) for side in sides.values()]
        self._widths = [observation_size(side.spaces[0]) for side in sides.values()]
        order = torch.tensor([agent for side in sides.values() for agent in side.ids])
        self.register_buffer("order", order, persistent=False)
        self.register_buffer("places", order.argsort(), persistent=False)

    def take(self, joint: Tensor, index: int) -> Tensor:
        """Select the agents of the policy at `index`: [N, agents, ...] -> [N × its agents, ...]."""
        return joint.index_select(1, self.order.split(self._counts)[index]).flatten(0, 1)

    def observations(self, joint: Tensor, index: int) -> Tensor:
        """Select the observations of the policy at `index`, without their padding."""
        return self.take(joint[..., : self._widths[index]], index)

    def masks(self, joint: Tensor | None, index: int) -> Tensor | None:
        """Select the action masks of the policy at `index`, without their padding. None if it has none."""
        width = mask_size(self.sides[self.tags[index]].spaces[1])
        return self.take(joint[..., :width], index) if joint is not None and width else None

    def join(self, actions: Sequence[Tensor]) -> Tensor:
        """Merge every policy's actions into the [N, agents, width] tensor that the env takes."""
        parts = [part.unflatten(0, (-1, count)) for part, count in zip(actions, self._counts, strict=True)]
        return multi_agent.join(parts, self.joint_spaces[1].shape[1]).index_select(1, self.places)

    def mean(self, by_agent: Sequence[float], tag: str | None = None) -> float:
        """Average `by_agent` over the policy `tag`'s agents. With no tag, average the learning policies' means."""
        if tag is not None:
            return statistics.fmean(by_agent[agent] for agent in self.sides[tag].ids)
        learning = [tag for tag, side in self.sides.items() if not side.frozen] or self.tags
        return statistics.fmean(self.mean(by_agent, tag) for tag in learning)
