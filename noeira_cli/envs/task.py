"""The base class of every environment's rules."""

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space
from torch import Tensor, nn

if TYPE_CHECKING:
    from noeira_cli.envs.scene import Scene

Observation = Tensor | dict[str, "Observation"]


class Task(nn.Module):
    """Many copies of one problem, stepped together. All state is buffers, with copies on axis 0.

    A subclass takes `num_envs` as its first argument, sets both spaces (for one copy), and defines
    `reset`, `observe` and `step`. Time limits and automatic resets are added around it.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int = 1000
    """The time limit, unless `env.max_episode_steps` gives another."""
    render_fps: float = 30
    """How many steps a second a video shows, for a task that has `render`."""
    external: bool = False
    """Whether stepping calls out of torch, to a simulator. If so it is never traced."""
    working_bytes: int = 0
    """What stepping one copy needs beyond its buffers, if that is enough to matter to the memory estimate."""

    def reset(self, mask: Tensor) -> None:
        """Draw new start states where `mask` is true, and leave the others alone."""
        raise NotImplementedError

    def observe(self) -> Observation:
        """The current observations: [num_envs, ...], or a dict of those for a Dict space."""
        raise NotImplementedError

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Apply actions, in the action space's units. Returns reward and terminated: [num_envs]."""
        raise NotImplementedError

    def truncated(self) -> Tensor | None:
        """Optional: where the last step cut an episode short for a reason outside the problem."""
        return None

    def diverged(self) -> Tensor | None:
        """Optional: where the last step broke down. Non-finite values are found without this."""
        return None

    def hardware(self) -> dict[str, Any]:
        """Optional, for exports: the `control_period` in seconds, and the names of the `actuators` and `joints`."""
        return {}

    def scene(self) -> "Scene | None":
        """Optional: a MuJoCo model that shows the task, and the first copy's pose in it."""
        return None

    def render(self) -> np.ndarray | None:
        """Optional, for a task with no scene: the first copy as [height, width, 3] bytes."""
        return None
