"""Spreads legged robots over uneven ground, and moves each between its rows of difficulty."""

import copy

import mujoco
import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.physics.models import quiet
from noeira_cli.envs.robots.ground import ground_geoms, in_contact
from noeira_cli.envs.robots.robot import Robot
from noeira_cli.envs.task import constant
from noeira_cli.errors import UsageError

_PLACES, _TRIES, _STRIDE = 128, 30, 0.1
_MOST_RELIEF, _LEEWAY = 0.5, 0.15
"""As shares of the robot's height: how far the ground under its feet may differ, and be from where it is mapped."""


class Starts(nn.Module):
    """A table of poses, facing any way, in which the robot stands on the ground of `model` and hits nothing.

    `middles` is [rows, areas, 2]. A row's poses lie within `reach`, along x and y, of its areas' middles.
    `feet` is [feet, 3], at home.
    """

    def __init__(
        self,
        num_envs: int,
        model: mujoco.MjModel,
        robot: Robot,
        feet: np.ndarray,
        middles: np.ndarray,
        reach: np.ndarray,
    ) -> None:
        super().__init__()
        self.address, self.rows = robot.tree.floor_qpos[0], len(middles)
        surveyor, random = _Surveyor(model, robot, feet), np.random.default_rng(0)
        table = []
        for areas in middles:
            poses: list[np.ndarray] = []
            for _ in range(_PLACES * _TRIES):
                place = areas[len(poses) % len(areas)] + random.uniform(-reach, reach)
                poses += surveyor.poses_at(place, random.uniform(-np.pi, np.pi))
                if len(poses) == _PLACES:
                    break
            if not poses:
                raise UsageError("The robot can stand nowhere within env.spread. Raise it, or set it to 0.")
            table.append(np.resize(poses, (_PLACES, 7)))
        self.poses = constant(np.concatenate(table))
        self.row: Tensor = nn.Buffer(torch.zeros(num_envs, dtype=torch.int64))

    def move(self, up: Tensor, down: Tensor) -> None:
        """One that passes the hardest row goes to any, so that the easier ones are not forgotten."""
        row = (self.row + up.long() - down.long()).clamp(min=0)
        self.row = torch.where(row < self.rows, row, self._draw(self.rows))

    def place(self, qpos: Tensor, hardest: bool) -> None:
        """Write a pose from each robot's row, or from the hardest, into `qpos`."""
        row = self.rows - 1 if hardest else self.row
        qpos[:, self.address : self.address + 7] = self.poses.index_select(0, row * _PLACES + self._draw(_PLACES))

    def _draw(self, count: int) -> Tensor:
        return (count * torch.rand(len(self.row), device=self.row.device)).long().clamp(max=count - 1)


class _Surveyor:
    """Tries the robot in one place after another."""

    def __init__(self, model: mujoco.MjModel, robot: Robot, feet: np.ndarray) -> None:
        self.model, self.robot, self.data = model, robot, mujoco.MjData(model)
        self.data.qpos[:] = robot.home.start.qpos
        self.root = self.data.qpos[robot.tree.floor_qpos[0] :][:7]
        self.home, self.feet = copy.copy(self.root), feet[:, :2] - self.root[:2]
        self.home_ground = self._ground(feet).max()
        self.own = np.isin(model.geom_bodyid, robot.tree.bodies)
        self.fixed = np.isin(np.arange(model.ngeom), ground_geoms(model, robot.tree.bodies))
        mapped = robot.ground.layers[robot.ground.layers.isfinite()].tolist()
        heights, spacing = [self.home_ground, *mapped], _MOST_RELIEF * robot.height
        self.storeys = np.arange(min(heights), max(heights) + spacing, spacing)

    def _ground(self, points: np.ndarray) -> np.ndarray:
        return self.robot.ground(torch.tensor(points, dtype=torch.float32)).numpy()

    def _storey_at(self, place: np.ndarray) -> float:
        """The ground that it would be on after walking straight there from home, through any walls. So no roof is."""
        if len(self.storeys) == 1:
            return self.storeys[0]
        line = np.linspace(self.home[:2], place, 2 + int(np.linalg.norm(place - self.home[:2]) / _STRIDE))
        points = np.zeros((len(line), len(self.storeys), 3))
        points[..., :2], points[..., 2] = line[:, None], self.storeys
        height = self.home_ground
        for under in self._ground(points):
            height = under[np.searchsorted(self.storeys, height + self.robot.height, "right") - 1]
        return height

    def poses_at(self, place: np.ndarray, yaw: float) -> list[np.ndarray]:
        """Its pose there, or none if it has no room."""
        cos, sin, leeway = np.cos(yaw), np.sin(yaw), _LEEWAY * self.robot.height
        relief = _MOST_RELIEF * self.robot.height
        above = np.full(len(self.feet), self._storey_at(place) + relief)
        under = self._ground(np.column_stack([place + self.feet @ [[cos, sin], [-sin, cos]], above]))
        self.root[:2], height = place, self.home[2] + under.max() - self.home_ground
        mujoco.mju_mulQuat(self.root[3:], np.array([np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]), self.home[3:])
        stands = np.ptp(under) < relief and not self._touches(height + leeway) and self._touches(height - leeway)
        return [np.array([*place, height, *self.root[3:]])] if stands else []

    def _touches(self, height: float) -> bool:
        self.root[2] = height
        with quiet():
            mujoco.mj_kinematics(self.model, self.data)
            mujoco.mj_collision(self.model, self.data)
        return in_contact(self.data, self.own, self.fixed)
