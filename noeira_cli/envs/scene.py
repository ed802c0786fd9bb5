"""What a renderer needs to draw one moment of a task."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import mujoco


class Scene(NamedTuple):
    """A model, its joint positions, and the simulated seconds between two steps."""

    model: "mujoco.MjModel"
    qpos: np.ndarray
    seconds_per_step: float
