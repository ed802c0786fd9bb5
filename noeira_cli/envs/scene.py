"""What a renderer needs to draw one moment of a task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import mujoco

_GREEN, _RED = (0.1, 0.8, 0.2, 1), (1, 0.2, 0.15, 1)


class Scene(NamedTuple):
    """A model, its joint positions, and the simulated seconds between two steps."""

    model: "mujoco.MjModel"
    qpos: np.ndarray
    seconds_per_step: float
    follow: int | None = None
    """The body that the camera follows. With None, the renderer chooses."""
    arrows: np.ndarray | None = None
    """A row for each arrow to draw: its start, its end and its RGBA colour. Every step must give as many."""


def command_arrows(origin: np.ndarray, yaw: float, command: Sequence[float], actual: Sequence[float]) -> np.ndarray:
    """Draw a command in green, and under it the actual motion in red. Each is forward, leftward and turning speed.

    One arrow shows the velocity. The other, ahead of it, points to the side that the nose turns to.
    """
    ahead, left = np.array([[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0]])
    rows = []
    for (forward, sideways, turning), colour, lift in ((command, _GREEN, 0.04), (actual, _RED, 0)):
        start = origin + np.array([0, 0, lift])
        nose = start + 0.3 * ahead - np.array([0, 0, 0.1])
        rows.append([*start, *(start + 0.5 * (forward * ahead + sideways * left)), *colour])
        rows.append([*nose, *(nose + 0.3 * turning * left), *colour])
    return np.array(rows)
