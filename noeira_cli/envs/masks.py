"""Where a task's action masks come from: its observation's `action_mask`, or else its `action_masks()`."""

from typing import Any

from gymnasium import Space
from torch import Tensor

from noeira_cli.envs.leaves import ACTION_MASK, Leaf, find_leaf, mask_size
from noeira_cli.envs.spaces import seen_by_actor
from noeira_cli.envs.task import Task
from noeira_cli.errors import UsageError
from noeira_cli.inputs import InputLayout


def mask_leaf(observation_space: Space, action_space: Space) -> Leaf | None:
    """Return the part of the actor's observation that is its action mask, or None."""
    leaf = find_leaf(seen_by_actor(observation_space), ACTION_MASK)
    return leaf if leaf and not leaf.one_hot and leaf.size == mask_size(action_space) else None


def mask_layout(observation_space: Space, action_space: Space) -> InputLayout:
    """The layout of an agent's input, for a task with masks."""
    leaf = mask_leaf(observation_space, action_space)
    return InputLayout(mask_size(action_space), None if leaf is None else leaf.start)


def checked_masks(task: Task, masks: Any, shape: tuple[int, ...]) -> Tensor:
    """Return what the task's `action_masks()` gave as booleans, if it has the right shape."""
    if not isinstance(masks, Tensor) or masks.shape != shape:
        found = f"shape {list(masks.shape)}" if isinstance(masks, Tensor) else f"a {type(masks).__name__}"
        raise UsageError(
            f"{type(task).__name__}.action_masks() must give a tensor of shape {list(shape)}, not {found}. "
            "If it has another purpose, add trainer.action_masks=false."
        )
    return masks != 0
