"""A cart that carries an unknown load to the origin. Each episode has its own mass, which only the critic is told.

noeira train env=custom env.task=examples/payload.py:Payload
"""

import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from noeira_cli import MujocoTask, ObservationGroups

XML = """<mujoco><option timestep="0.01" iterations="1" ls_iterations="1"/>
<worldbody><body name="cart"><joint name="x" type="slide" axis="1 0 0" damping="0.5"/>
<geom type="box" size=".1 .1 .1" mass="1" contype="0"/></body></worldbody>
<actuator><motor joint="x" ctrlrange="-4 4"/></actuator></mujoco>"""


class Payload(MujocoTask):
    """The cart weighs between `lightest` and `heaviest` kilograms."""

    max_episode_steps = 100

    def __init__(self, num_envs: int, lightest: float = 0.5, heaviest: float = 4.0) -> None:
        super().__init__(num_envs, mujoco.MjModel.from_xml_string(XML), frame_skip=5, reset_noise_scale=1.0)
        self.lightest, self.heaviest, self.cart = lightest, heaviest, self.model.body("cart").id
        groups = {"sensors": Box(-np.inf, np.inf, (2,)), "mass": Box(0, np.inf, (1,))}
        self.observation_space = ObservationGroups(groups, critic_only=["mass"])
        self.physics.set_model_fields({"body_mass": torch.tensor(self.model.body_mass).repeat(num_envs, 1)})

    def reset(self, mask: Tensor) -> None:
        masses = self.physics.model_fields["body_mass"].clone()
        masses[:, self.cart].uniform_(self.lightest, self.heaviest)
        self.physics.set_model_fields({"body_mass": masses}, mask)
        super().reset(mask)

    def observe(self) -> dict[str, Tensor]:
        sensors = torch.cat([self.physics.qpos, self.physics.qvel], dim=1)
        return {"sensors": sensors, "mass": self.physics.model_fields["body_mass"][:, self.cart, None]}

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        self.simulate(action)
        distance = self.physics.qpos[:, 0].abs()
        return -distance, torch.zeros_like(distance, dtype=torch.bool)

    def metrics(self) -> dict[str, Tensor]:
        return {"speed": self.physics.qvel[:, 0].abs()}
