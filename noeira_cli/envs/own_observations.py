"""Reads the observations that a policy is given, in noeira's form or in the environment's own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from noeira_cli.envs.leaves import leaves_of
from noeira_cli.envs.spaces import flatten, observation_size
from noeira_cli.errors import UsageError


class ObservationReader:
    """`space` is the task's. `own_space` is that of the Gymnasium environment behind it, if there is one."""

    def __init__(self, space: Space, own_space: Space | None) -> None:
        self.space, self.size, self.leaves = space, observation_size(space), leaves_of(own_space or space)
        self._hosted, self._nested = own_space is not None, bool(self.leaves[0].path)

    def read(self, obs: Any, device: torch.device) -> tuple[Tensor, bool]:
        """Return a flat batch, and whether `obs` was a single observation, with no batch axis."""
        if not self._is_own(obs):
            return flatten(self.space, _tensors(obs, device)), False
        values = [np.asarray(_on_host(leaf.pick(obs))) for leaf in self.leaves]
        single = all(value.shape == leaf.space.shape for leaf, value in zip(self.leaves, values, strict=True))
        parts = []
        for leaf, value in zip(self.leaves, values, strict=True):
            batch = value[None] if single else value
            if batch.shape[1:] != leaf.space.shape or not batch.ndim:
                raise UsageError(
                    f"The policy takes a batch of observations, [B, {self.size}], or the environment's own. "
                    f"{leaf.name} has shape {list(value.shape)}, and its space is {leaf.space}."
                )
            parts.append(leaf.encode(batch))
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32)).to(device), single

    def _is_own(self, obs: Any) -> bool:
        """Whether it is anything but a batch in the task's form."""
        if isinstance(obs, Mapping):
            if not self._hosted:
                return np.shape(self.leaves[0].pick(obs)) == self.leaves[0].space.shape
            return not isinstance(self.space, spaces.Dict) or any(
                name not in obs or np.shape(obs[name])[1:] != box.shape or np.shape(obs[name]) == box.shape
                for name, box in self.space.items()
            )
        if self._nested:
            return self._hosted and isinstance(obs, tuple)
        shape, own_shape = np.shape(obs), self.leaves[0].space.shape
        if shape == own_shape:
            return self._hosted or shape[0] > 1
        return self._hosted and shape[1:] != (self.size,)


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, Tensor) else value


def _tensors(obs: Any, device: torch.device) -> Any:
    if isinstance(obs, Mapping):
        return {key: _tensors(value, device) for key, value in obs.items()}
    return torch.as_tensor(obs, device=device)
