"""A task on one's own MJCF model: the example quadruped holds its body at a chosen height.

noeira train env=custom env.task=examples/stand.py:Stand env.height=0.2
"""

from pathlib import Path

import torch
from torch import Tensor

from noeira_cli import MujocoTask


class Stand(MujocoTask):
    """The same code runs on native MuJoCo, MuJoCo Warp and MJX."""

    def __init__(self, num_envs: int, height: float = 0.2) -> None:
        model = Path(__file__).parent / "quadruped" / "scene.xml"
        super().__init__(num_envs, model, frame_skip=5, fields=["xpos"], reset_noise_scale=0.02)
        self.init_qpos.copy_(torch.tensor(self.model.key("home").qpos))
        self.height, self.torso = height, self.model.body("torso").id

    def observe(self) -> Tensor:
        return torch.cat([self.physics.qpos[:, 2:], self.physics.qvel], dim=1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        self.simulate(action)
        height = self.physics.xpos[:, self.torso, 2]
        return 1 - 10 * (height - self.height).abs(), height < 0.05
