"""The pendulum with its velocity hidden, which an agent must work out from what it has seen.

noeira train env=pendulum env.task=examples/hidden_velocity.py:HiddenVelocity agent=sac agent.use_rnn=true
"""

from gymnasium.spaces import Box
from torch import Tensor

from noeira_cli.envs.tasks.classic import Pendulum


class HiddenVelocity(Pendulum):
    """It shows only the cosine and the sine of its angle."""

    def __init__(self, num_envs: int) -> None:
        super().__init__(num_envs)
        self.observation_space = Box(-1, 1, (2,))

    def observe(self) -> Tensor:
        return super().observe()[:, :2]
