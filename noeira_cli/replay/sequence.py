"""Short runs of consecutive steps, for agents that learn a model."""

from typing import NamedTuple

from torch import Tensor

from noeira_cli.replay.base import Layout, Transitions
from noeira_cli.replay.ring import Ring
from noeira_cli.settings import Count
from noeira_cli.spaces.batches import each, leading


class Sequences(NamedTuple):
    """`obs` is the first observation, [B, O]. The other fields are [steps, B, ...]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor
    valid: Tensor
    """1 until the episode ends. After that, every field is 0."""


class SequenceReplay(Ring):
    """A row is the sequence that starts at one step, so none crosses an episode's end or the ring's."""

    kind = "sequences"

    def __init__(self, layout: Layout, capacity: Count = 1_000_000) -> None:
        span, first, following = layout.span, layout.observation_column(), layout.observation_column(layout.span)
        super().__init__(layout, span, [first, span * layout.action_size, span, following, span, span], capacity)

    def add(self, new: Transitions) -> Tensor:
        recent = self.slide(new)

        def within_episode(field: Tensor) -> Tensor:
            return field.masked_fill(~leading(recent.valid[..., 0], field), 0)

        fields = [each(within_episode, x) for x in (recent.action, recent.reward, recent.next_obs, recent.terminated)]
        return self.write([each(lambda obs: obs[:, 0], recent.obs), *fields, recent.valid], recent.valid[:, 0, 0])

    def sample(self, batch_size: int, gamma: float, step: Tensor) -> tuple[Sequences, Tensor]:
        index = self.draw(batch_size)
        obs, *rest = self.columns(index)
        by_step = [x.unflatten(1, (self.span, -1)) if isinstance(x, Tensor) else x for x in rest]
        action, reward, next_obs, terminated, valid = (each(lambda part: part.transpose(0, 1), x) for x in by_step)
        return Sequences(obs, action, reward[..., 0], next_obs, terminated[..., 0], valid[..., 0]), index
