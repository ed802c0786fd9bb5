"""Start states, drawn on the host with the C engine, because some take a search or a simulation."""

import copy
import math
from collections.abc import Callable, Sequence

import mujoco
import numpy as np
import torch
from mujoco import batch
from torch import Tensor

from noeira_cli.envs.physics.base import STATE
from noeira_cli.envs.physics.models import quiet
from noeira_cli.system.threads import thread_count


class Starts:
    """`count` simulations in the model's default state. As in dm_control's resets, their actuators are off."""

    def __init__(self, model: mujoco.MjModel, count: int, fields: Sequence[str]) -> None:
        self.model, self.count = copy.copy(model), count
        self.model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ACTUATION)
        self._batch = batch.Batch(self.model, count, min(thread_count(), count))
        self._arrays = {name: self._batch.bind(name) for name in (*STATE, *fields)}
        self._contacts = self._batch.bind("ncon")
        self.qpos, self.qvel, self.act = (torch.from_numpy(self._arrays[name]) for name in ("qpos", "qvel", "act"))

    def uniform(self, low: float | np.ndarray, high: float | np.ndarray, *shape: int) -> Tensor:
        """[count, *shape] of uniform numbers."""
        shares = torch.rand(self.count, *shape, dtype=torch.float64)
        return torch.from_numpy(low + (high - low) * shares.numpy())

    def normal(self, *shape: int) -> Tensor:
        """[count, *shape] of standard normal numbers."""
        return torch.randn(self.count, *shape, dtype=torch.float64)

    def orient(self, quaternion: Tensor) -> None:
        """Turn the free root. `quaternion` may have any length."""
        self.qpos[:, 3:7] = quaternion / quaternion.norm(dim=1, keepdim=True)

    def randomise_joints(self, unlimited: bool = True) -> None:
        """Put each limited joint anywhere in its range and, with `unlimited`, each other hinge at any angle."""
        for joint in map(self.model.joint, range(self.model.njnt)):
            if joint.limited[0]:
                self.qpos[:, joint.qposadr[0]] = self.uniform(*joint.range)
            elif unlimited and joint.type[0] == int(mujoco.mjtJoint.mjJNT_HINGE):
                self.qpos[:, joint.qposadr[0]] = self.uniform(-math.pi, math.pi)

    def repeat_until_clear(self, move: Callable[[], object]) -> None:
        """Call `move`, which writes `qpos`, again and again. Each simulation keeps its first pose without a contact."""
        touching = np.ones(self.count, bool)
        while touching.any():
            kept = self.qpos[~touching]
            move()
            self.qpos[~touching] = kept
            with quiet():
                self._batch.forward(np.flatnonzero(touching).astype(np.int32), mujoco.mjtStage.mjSTAGE_POS.value)
            touching &= self._contacts.ravel() > 0

    def settle(self, steps: int) -> None:
        """Let time pass, and then set the clock back."""
        with quiet():
            self._batch.step(nstep=steps)
        self._arrays["time"][:] = 0

    def finished(self) -> dict[str, Tensor]:
        """The state's fields, and the derived ones that go with them."""
        with quiet():
            self._batch.forward()
        return {name: torch.tensor(array) for name, array in self._arrays.items()}
