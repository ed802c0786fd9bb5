"""A robot as a task sees it: which bodies it is, its home, its forward direction and the ground."""

from collections.abc import Sequence
from typing import Annotated, Literal

import mujoco
import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.physics.base import Physics
from noeira_cli.envs.physics.models import quiet
from noeira_cli.envs.robots.ground import Ground
from noeira_cli.envs.robots.home import SETTLE_SECONDS, describe_direction, find_forward, find_home, height_of
from noeira_cli.envs.robots.tree import find_tree, name_of
from noeira_cli.settings import rule
from noeira_cli.spaces.batches import leading

_LEVEL = rule(lambda xyz: len(xyz) in (2, 3) and not any(xyz[2:]), "for x and y")
Direction = Literal["+x", "-x", "+y", "-y", "x", "y"] | Annotated[Sequence[float], _LEVEL]
_HOME_FIELDS = ("act", "ctrl", "history", "mocap_pos", "mocap_quat")
FALLEN_HEIGHT = 0.4
"""As a share of the main body's height at home."""
_LOOKS = 20
_BLOWN_UP = mujoco.mjtWarning.mjWARN_BADQACC.value


class Robot(nn.Module):
    """Makes the automatic choices. Each of `body`, `keyframe` and `forward` that is not None overrides one."""

    def __init__(
        self, model: mujoco.MjModel, body: str | None, keyframe: str | None, forward: Direction | None
    ) -> None:
        super().__init__()
        with quiet():
            self.tree = find_tree(model, body)
            self.ground = Ground(model, self.tree.bodies)
            self.home = find_home(model, self.tree, self.ground, keyframe)
        self.body, self.body_name = self.tree.body, name_of(model, "body", self.tree.body)
        self.heading = find_forward(self.tree, self.home.start, forward)
        """Forward at home, as a level unit vector in the world."""
        self.height = height_of(self.home.settled, self.tree, self.ground)
        """The main body's, above the ground, once it has settled."""
        for name in _HOME_FIELDS:
            self.register_buffer(name, torch.tensor(getattr(self.home.start, name)), persistent=False)
        self._fields = [name for name in _HOME_FIELDS if getattr(self.home.start, name).size]

    def on(self, model: mujoco.MjModel) -> "Robot":
        """Measure heights from the ground of `model`, which is an edited form of the robot's own."""
        self.ground = Ground(model, self.tree.bodies)
        return self

    def axes(self) -> np.ndarray:
        """Forward, left and up at home, as the columns of a matrix, in the main body's own frame."""
        up = np.array([0.0, 0, 1])
        in_world = np.stack([self.heading, np.cross(up, self.heading), up], axis=1)
        return self.home.start.xmat[self.body].reshape(3, 3).T @ in_world

    def stands(self, model: mujoco.MjModel, min_uprightness: float, lift: float = 0.0) -> bool:
        """Whether it stays up under the home controls on `model`, an edited form of its own, from `lift` higher."""
        data, tree, up = mujoco.MjData(model), self.tree, self.axes()[:, 2]
        data.qpos[:], data.ctrl[:] = self.home.start.qpos, self.home.controls.home
        if tree.height_qpos is not None:
            data.qpos[tree.height_qpos] += lift / tree.height_sign
        for _ in range(_LOOKS):
            with quiet():
                mujoco.mj_step(model, data, max(1, round(SETTLE_SECONDS / _LOOKS / model.opt.timestep)))
            low = height_of(data, tree, self.ground) < FALLEN_HEIGHT * self.height
            # MuJoCo puts a simulation that blows up back on its feet, and only counts a warning.
            if low or data.xmat[self.body, 6:] @ up < min_uprightness or data.warning[_BLOWN_UP].number:
                return False
        return True

    def start_actuators(self, physics: Physics, mask: Tensor) -> None:
        """After a reset, put controls, activations, delayed controls and mocap bodies as they are at home."""
        for name in self._fields:
            field = physics.tensors[name]
            field.copy_(torch.where(leading(mask, field), getattr(self, name), field))

    def choices(self) -> list[str]:
        """Lines that say what was chosen, and which key changes it."""
        moved = self.home.lowered_by
        placed = f", {'lowered' if moved > 0 else 'raised'} {abs(moved):.3g} m to the ground" if moved else ""
        return [
            f"main body: {self.body_name} (env.body); forward: {describe_direction(self.heading)} (env.forward)",
            f"home: {self.home.keyframe}{placed} (env.keyframe), {self.height:.3g} m high",
        ]
