"""A batch of observations is one flat float32 tensor, or a dict of named groups with their own shapes and dtypes.

The functions here take either form, so the code between a task and its networks is written once.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from noeira_cli.spaces.parts import Parts

_FLAT, _MASK = "flat observation", "action mask"
"""A task's groups are named by identifiers, so none has these names."""


class GroupBuffers(nn.Module):
    """A dict of tensors held as buffers, so that kernels and checkpoints find them."""

    def __init__(self, tensors: dict[str, Tensor], persistent: bool = True) -> None:
        super().__init__()
        self.names = list(tensors)
        for name, tensor in tensors.items():
            self.register_buffer(f"group_{name}", tensor, persistent)

    def __getitem__(self, name: str) -> Tensor:
        return getattr(self, f"group_{name}")


def register(module: nn.Module, name: str, obs: Any, persistent: bool = True) -> None:
    """`register_buffer`, for observations in either form."""
    if isinstance(obs, Tensor):
        module.register_buffer(name, obs, persistent)
    else:
        module.add_module(name, GroupBuffers(obs, persistent))


def each(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """Apply `function` to flat observations, or group by group. The others may have more groups than the first."""
    if isinstance(first, Tensor):
        return function(first, *others)
    names = first.names if isinstance(first, GroupBuffers) else first
    return {name: function(first[name], *(other[name] for other in others)) for name in names}


def assign(target: Any, source: Any) -> None:
    """Copy `source` into `target`, in place."""
    each(lambda old, new: old.copy_(new), target, source)


def where(mask: Tensor, chosen: Any, otherwise: Any) -> Any:
    """`torch.where`, with a mask over the leading axes."""
    return each(lambda a, b: torch.where(leading(mask, a), a, b), chosen, otherwise)


def leading(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` with trailing axes of size 1, so that it broadcasts over the leading axes of `like`."""
    return tensor.view(*tensor.shape, *[1] * (like.dim() - tensor.dim()))


def allocate(groups: Parts, *batch: int, make: Callable[..., Tensor] = torch.zeros) -> dict[str, Tensor]:
    """A tensor for each group, with the axes `batch` in front."""
    return {group.name: make(*batch, *group.space.shape, dtype=getattr(torch, group.dtype)) for group in groups}


def with_mask(obs: Any, mask: Tensor | None) -> Any:
    """Join observations and their action masks, if they have any, into one dict of groups."""
    if mask is None:
        return obs
    groups = {_FLAT: obs} if isinstance(obs, Tensor) else each(lambda part: part, obs)
    return groups | {_MASK: mask}


def without_mask(obs: Any) -> tuple[Any, Tensor | None]:
    """The inverse of `with_mask`. Groups keep the mask among them, which `as_vector` passes over."""
    names = () if isinstance(obs, Tensor) else obs.names if isinstance(obs, GroupBuffers) else obs
    return obs[_FLAT] if _FLAT in names else obs, obs[_MASK] if _MASK in names else None


def as_vector(obs: Any, groups: Parts) -> Tensor:
    """Flatten the groups and concatenate them in order, as float32 input for a network. Batch axes are kept."""
    if isinstance(obs, Tensor):
        return obs
    batch = obs[groups[0].name].shape[: -len(groups[0].space.shape) or None]
    return torch.cat([obs[group.name].reshape(*batch, group.size).float() for group in groups], dim=-1)


def flatten(space: Space, obs: Any) -> Tensor:
    """Flatten observations to [B, O] float32. A Dict's entries are concatenated in the space's order."""
    if isinstance(obs, Mapping):
        assert isinstance(space, spaces.Dict)
        return torch.cat([flatten(part, obs[key]) for key, part in space.items()], dim=1)
    return obs.reshape(len(obs), -1).float()
