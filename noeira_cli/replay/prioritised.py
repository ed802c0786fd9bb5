"""Prioritised replay (Schaul et al., 2016), the proportional kind."""

import torch
from torch import Tensor, nn

from noeira_cli.errors import UsageError
from noeira_cli.replay.base import Layout, Transitions
from noeira_cli.replay.ring import Span
from noeira_cli.replay.uniform import Batch, UniformReplay
from noeira_cli.settings import Count, Fraction, Probability
from noeira_cli.settings.schedule import Schedule

# Priorities are whole numbers, so sums are exact and a draw never lands on an empty row.
_UNIT, _HIGHEST = 2**16, 2**30


class SumTree(nn.Module):
    """A sum tree of non-negative integers, in which each node has 32 children."""

    FAN = 32

    def __init__(self, size: int) -> None:
        super().__init__()
        self.depth = 0
        while not self.depth or size > 1:
            size = -(-size // self.FAN)
            self.register_buffer(f"level_{self.depth}", torch.zeros(size * self.FAN, dtype=torch.int64), False)
            self.depth += 1

    def levels(self) -> list[Tensor]:
        """Return the tree's levels, leaves first."""
        return [self.get_buffer(f"level_{depth}") for depth in range(self.depth)]

    def put(self, index: Tensor, values: Tensor) -> None:
        """Set leaves. Indices may repeat only with equal values."""
        for level in self.levels():
            level[index] = values
            index = index // self.FAN
            values = level.view(-1, self.FAN)[index].sum(1)

    def find(self, shares: Tensor) -> Tensor:
        """Return the leaves at which the cumulative sum passes these fractions, in [0, 1), of the total."""
        levels = self.levels()
        total = levels[-1].sum()
        left = (shares * total).long().minimum(total - 1)
        index = torch.zeros_like(left)
        for level in reversed(levels):
            children = level.view(-1, self.FAN)[index]
            passed = children.cumsum(1) <= left[:, None]
            left = left - (children * passed).sum(1)
            index = index * self.FAN + passed.sum(1)
        return index


class PrioritisedReplay(UniformReplay):
    """Draws in proportion to |TD error| to the power `alpha`. New rows get the highest priority so far."""

    highest: Tensor

    def __init__(
        self,
        layout: Layout,
        capacity: Count = 1_000_000,
        n_step: Span = 1,
        alpha: Fraction = 0.6,
        beta: Probability = 0.4,
    ) -> None:
        super().__init__(layout, capacity, n_step)
        self.alpha, self.beta = alpha, Schedule(beta)
        self.tree = SumTree(capacity + 1)  # the spare row's leaf stays at 0
        self.register_buffer("highest", torch.tensor(_UNIT))

    def add(self, new: Transitions) -> Tensor:
        index = super().add(new)
        self.tree.put(index, self.highest * (index < self.capacity))
        return index

    def sample(self, batch_size: int, gamma: float, step: Tensor) -> tuple[Batch, Tensor]:
        # Stratified sampling: one draw from each equal share of the total, so the indices are sorted.
        offsets = torch.rand(batch_size, device=step.device, dtype=torch.float64)
        index = self.tree.find((torch.arange(batch_size, device=step.device) + offsets) / batch_size)
        priority = self.tree.levels()[0][index].clamp(min=1)
        weight = (priority.min() / priority) ** self.beta(step).float()
        return self.read(index, gamma)._replace(weight=weight), index

    def learn(self, index: Tensor, logged: dict[str, Tensor]) -> None:
        given = logged.get("td_error")
        if not isinstance(given, Tensor) or given.shape != index.shape:
            found = f"one of shape {list(given.shape)}" if isinstance(given, Tensor) else "none"
            raise UsageError(
                f'replay=prioritised needs a "td_error" of shape {list(index.shape)}, one for each transition, in what '
                f"the agent's update returns, and it gave {found}. Return that, or use replay=uniform."
            )
        error = given.detach().float().abs().nan_to_num(0)
        priority = ((error + 1e-6) ** self.alpha * _UNIT).clamp(1, _HIGHEST).long()
        self.highest.copy_(self.highest.maximum(priority.max()))
        # A row that was drawn several times takes its first error, whichever thread writes last.
        first = torch.cat([index[:1] >= 0, index[1:] != index[:-1]]) & (index < self.added)
        self.tree.put(torch.where(first, index, self.capacity), priority * first)

    def learned_tensors(self) -> list[Tensor]:
        return self.tree.levels()

    def saved_tensors(self) -> list[Tensor]:
        return [*super().saved_tensors(), *self.learned_tensors()]

    def clear(self) -> None:
        super().clear()
        for level in self.tree.levels():
            level.zero_()
