"""A task's mirror symmetry: how its observations and actions look with left and right exchanged."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.spaces.observations import Observations


class Swap(NamedTuple):
    """Column i of the mirror image is `signs[i]` times column `sources[i]`."""

    sources: np.ndarray
    signs: np.ndarray

    @staticmethod
    def joined(parts: "Sequence[Swap]") -> "Swap":
        """That of vectors which lie side by side."""
        starts = np.cumsum([0, *(len(part.signs) for part in parts)])
        sources = [start + part.sources for start, part in zip(starts, parts, strict=False)]
        return Swap(np.concatenate(sources), np.concatenate([part.signs for part in parts]))

    def __call__(self, values: Tensor) -> Tensor:
        return values[:, self.sources] * torch.tensor(self.signs).to(values.dtype)


class Symmetry(NamedTuple):
    """The mirror image of any transition is a transition too, with the same reward."""

    observations: dict[str, Swap]
    """By observation group."""
    actions: Swap


class Mirror(nn.Module):
    """Mirrors an agent's raw inputs, laid out as `inputs` says, and its actions. Columns are on the last axis."""

    def __init__(self, symmetry: Symmetry, inputs: Observations) -> None:
        super().__init__()
        seen = [symmetry.observations[group.name] for group in inputs.groups if not group.critic_only]
        present = [symmetry.observations[group.name] for group in inputs.groups]
        swaps = {"input": Swap.joined(seen * (inputs.history - 1) + present), "action": symmetry.actions}
        for name, swap in swaps.items():
            self.register_buffer(f"{name}_sources", torch.tensor(swap.sources, dtype=torch.int64), persistent=False)
            self.register_buffer(f"{name}_signs", torch.tensor(swap.signs, dtype=torch.float32), persistent=False)

    def inputs(self, values: Tensor) -> Tensor:
        """Those that are not yet normalised."""
        return values.index_select(-1, self.get_buffer("input_sources")) * self.get_buffer("input_signs")

    def actions(self, values: Tensor) -> Tensor:
        """In the agent's form, about 0."""
        return values.index_select(-1, self.get_buffer("action_sources")) * self.get_buffer("action_signs")
