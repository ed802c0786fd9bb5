"""The base class of a domain, which is one model and its tasks, and the shapes that rewards are made of."""

import importlib.util
import math
import warnings
from pathlib import Path
from typing import ClassVar

import mujoco
import torch
from torch import Tensor, nn

from noeira_cli.envs.physics.base import Physics
from noeira_cli.envs.physics.models import quiet
from noeira_cli.envs.tasks.dmc.starts import Starts
from noeira_cli.errors import UsageError

X, Y, Z = range(3)
XZ = slice(X, None, 2)


class Domain(nn.Module):
    """One task of a domain. Its methods read a `Physics`, and return [num_envs, ...] tensors."""

    name: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]]
    fields: ClassVar[tuple[str, ...]] = ()
    """The derived MjData arrays that it reads."""
    substeps: ClassVar[int] = 1
    target: Tensor
    """Where each episode's target is in the world, if `target_marker` is not None."""

    def __init__(self, task: str, num_envs: int) -> None:
        super().__init__()
        self.task = task
        with quiet(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*deprecated")
            spec = mujoco.MjSpec.from_file(str(_suite_folder() / f"{self.name}.xml"))
            spec.option.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_ENERGY)  # nothing reads it, and MJX lacks it
            self.edit(spec)
            self.model = spec.compile()
        if self.target_marker() is not None:
            self.register_buffer("target", torch.zeros(num_envs, 3, dtype=torch.float64))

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

    def target_marker(self) -> str | None:
        """For a task whose target moves between episodes: whether the model shows it as a `geom` or a `site`."""
        return None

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
