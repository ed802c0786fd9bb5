"""What a domain, which is one model and its tasks, is built from: its base class, start states and shapes of reward."""

import copy
import importlib.util
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

import mujoco
import numpy as np
import torch
from mujoco import batch
from torch import Tensor, nn

from noeira_cli.envs.physics.base import STATE, Physics
from noeira_cli.envs.physics.models import loading, quiet
from noeira_cli.errors import UsageError
from noeira_cli.system.threads import thread_count

X, Y, Z = range(3)
XZ = slice(X, None, 2)


class Starts:
    """Start states, drawn on the host with the C engine, because some take a search or a simulation.

    They begin as `count` simulations in the model's default state. As in dm_control's resets, their actuators are off.
    """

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


class Domain(nn.Module):
    """One task of a domain. Its methods read a `Physics`, and return [num_envs, ...] tensors."""

    name: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]]
    fields: ClassVar[tuple[str, ...]] = ()
    """The derived MjData arrays that it reads."""
    substeps: ClassVar[int] = 1
    target_marker: str | None = None
    """For a task whose target moves between episodes: whether the model shows it as a `geom` or a `site`."""

    def __init__(self, task: str, num_envs: int) -> None:
        super().__init__()
        self.task = task
        file = str(_suite_folder() / f"{self.name}.xml")
        with loading(file):
            spec = mujoco.MjSpec.from_file(file)
            spec.option.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_ENERGY)  # nothing reads it, and MJX lacks it
            self.edit(spec)
            self.model = spec.compile()
        if self.target_marker is not None:
            self.target = nn.Buffer(torch.zeros(num_envs, 3, dtype=torch.float64))
            """Where each episode's target is in the world."""

    def edit(self, spec: mujoco.MjSpec) -> None:
        """Change the model as dm_control does for this task."""

    def start(self, starts: Starts) -> None:
        """Draw start states."""
        starts.randomise_joints()

    def observe(self, physics: Physics) -> list[Tensor]:
        """The parts of the observation, in dm_control's order."""
        raise NotImplementedError

    def reward(self, physics: Physics) -> Tensor:
        """The reward of one control step, from 0 to 1."""
        raise NotImplementedError

    def draw_target(self) -> Tensor:
        """New values for `target`."""
        raise NotImplementedError

    def uniform(self, low: float, high: float) -> Tensor:
        """One number for each environment's target."""
        return self.target.new_empty(len(self.target)).uniform_(low, high)

    def position(self, physics: Physics, body: str) -> Tensor:
        """Where a body is: [num_envs, 3]."""
        return physics.xpos[:, self.model.body(body).id]

    def rotation(self, physics: Physics, body: str) -> Tensor:
        """A body's axes, as the columns of [num_envs, 3, 3]."""
        return physics.xmat[:, self.model.body(body).id].unflatten(1, (3, 3))

    def sensors(self, physics: Physics, *names: str) -> Tensor:
        """These sensors' readings, side by side."""
        spans = [(int(sensor.adr[0]), int(sensor.dim[0])) for sensor in map(self.model.sensor, names)]
        return torch.cat([physics.sensordata[:, start : start + size] for start, size in spans], dim=1)


def _suite_folder() -> Path:
    """Find the models without importing dm_control, whose own dependencies may be missing."""
    package = importlib.util.find_spec("dm_control")
    if package is None or package.origin is None:
        raise UsageError("env=dmc needs the models of the `dmc` extra. Run: pip install --no-deps dm-control")
    return Path(package.origin).parent / "suite"


def in_frame(vector: Tensor, rotation: Tensor) -> Tensor:
    """Express vectors in the axes that are `rotation`'s columns."""
    return (vector[:, :, None] * rotation).sum(1)


def bell(distance: Tensor, margin: float) -> Tensor:
    """1 up to a distance of 0, and then a Gaussian that is 0.1 at `margin`."""
    return (math.log(0.1) * (distance.clamp(min=0) / margin).square()).exp()


def ramp(distance: Tensor, reach: float) -> Tensor:
    """1 up to a distance of 0, and then a line that is 0 from `reach` on."""
    return (1 - distance / reach).clamp(0, 1)


def economy(physics: Physics) -> Tensor:
    """A factor from 1 for no controls to 0.8 for full ones."""
    return 1 - physics.ctrl.square().clamp(max=1).mean(1) / 5


def clear_arena(spec: mujoco.MjSpec, floor_size: float, unused: list[object]) -> None:
    """Remove the walls, the ball and the `unused` parts, which only other tasks need."""
    for part in [*unused, spec.body("ball"), *(spec.geom(f"wall_{side}") for side in ("px", "nx", "py", "ny"))]:
        spec.delete(part)
    spec.geom("floor").size[:2] = floor_size
