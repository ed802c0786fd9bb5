"""CartPole-v1 and Pendulum-v1 in plain torch, so that they run inside the kernels."""

import functools
import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from noeira_cli.envs.task import Scene, Task


class CartPole(Task):
    """Balance a pole by pushing its cart. The state is x, its rate, the angle and its rate."""

    state: Tensor
    DT, GRAVITY, FORCE = 0.02, 9.8, 10.0
    POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
    MAX_X, MAX_ANGLE = 2.4, math.radians(12)

    def __init__(self, num_envs: int, terminate_when_unhealthy: bool = True) -> None:
        super().__init__()
        high = np.array([2 * self.MAX_X, np.inf, 2 * self.MAX_ANGLE, np.inf], np.float32)
        self.observation_space, self.action_space = Box(-high, high), Discrete(2)
        self.terminate_when_unhealthy = terminate_when_unhealthy
        self.register_buffer("state", torch.zeros(num_envs, 4))

    def reset(self, mask: Tensor) -> None:
        self.state = torch.where(mask[:, None], 0.1 * torch.rand_like(self.state) - 0.05, self.state)

    def observe(self) -> Tensor:
        return self.state

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        _, speed, angle, spin = self.state.unbind(1)
        sin, cos = angle.sin(), angle.cos()
        share = self.POLE_MASS / self.TOTAL_MASS
        push = (2 * action - 1) * (self.FORCE / self.TOTAL_MASS) + share * self.HALF_LENGTH * spin.square() * sin
        spin_rate = (self.GRAVITY * sin - cos * push) / (self.HALF_LENGTH * (4 / 3 - share * cos.square()))
        acceleration = push - share * self.HALF_LENGTH * spin_rate * cos
        self.state += self.DT * torch.stack([speed, acceleration, spin, spin_rate], dim=1)
        fallen = (self.state[:, 0].abs() > self.MAX_X) | (self.state[:, 2].abs() > self.MAX_ANGLE)
        if self.terminate_when_unhealthy:
            return torch.ones_like(speed), fallen
        return (~fallen).float(), torch.zeros_like(fallen)

    def hardware(self) -> dict[str, Any]:
        return {"control_period": self.DT}

    def scene(self) -> Scene:
        return Scene(_drawing(_CART), self.state[0, ::2].cpu().double().numpy(), self.DT)


class Pendulum(Task):
    """Swing a pendulum up and hold it there. The state is the angle from upright and its rate."""

    state: Tensor
    DT, GRAVITY, MAX_SPIN, MAX_TORQUE = 0.05, 10.0, 8.0, 2.0

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        high = np.array([1, 1, self.MAX_SPIN], np.float32)
        self.observation_space = Box(-high, high)
        self.action_space = Box(-self.MAX_TORQUE, self.MAX_TORQUE, (1,))
        self.register_buffer("state", torch.zeros(num_envs, 2))

    def reset(self, mask: Tensor) -> None:
        angle, spin = (2 * torch.rand_like(self.state) - 1).unbind(1)
        self.state = torch.where(mask[:, None], torch.stack([math.pi * angle, spin], dim=1), self.state)

    def observe(self) -> Tensor:
        angle, spin = self.state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), spin], dim=1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        angle, spin = self.state.unbind(1)
        torque = action[:, 0].clamp(-self.MAX_TORQUE, self.MAX_TORQUE)
        cost = _wrap(angle).square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = (spin + self.DT * (1.5 * self.GRAVITY * angle.sin() + 3 * torque)).clamp(-self.MAX_SPIN, self.MAX_SPIN)
        # Wrapped, so that float32 keeps its precision however often the pendulum goes round.
        self.state = torch.stack([_wrap(angle + self.DT * spin), spin], dim=1)
        return -cost, torch.zeros_like(cost, dtype=torch.bool)

    def hardware(self) -> dict[str, Any]:
        return {"control_period": self.DT}

    def scene(self) -> Scene:
        return Scene(_drawing(_ROD), self.state[0, :1].cpu().double().numpy(), self.DT)


def _wrap(angle: Tensor) -> Tensor:
    return (angle + math.pi) % (2 * math.pi) - math.pi


_ROD = """<body><joint axis="0 1 0"/><geom type="capsule" fromto="0 0 0 0 0 1" size=".05" rgba=".9 .5 .2 1"/></body>"""
_CART = f"""<geom type="capsule" fromto="-2.4 0 0 2.4 0 0" size=".02"/>
    <body><joint type="slide" axis="1 0 0"/><geom type="box" size=".25 .1 .1" rgba=".3 .5 .9 1"/>{_ROD}</body>"""


@functools.cache
def _drawing(bodies: str) -> Any:
    """A model that is only ever drawn, never stepped."""
    import mujoco

    return mujoco.MjModel.from_xml_string(
        f"""<mujoco><visual><headlight ambient=".5 .5 .5"/></visual>
        <worldbody><camera name="track" pos="0 -4.5 0" xyaxes="1 0 0 0 0 1"/>{bodies}</worldbody></mujoco>"""
    )
