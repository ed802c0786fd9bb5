"""The kernels that gather experience: act, step the environments, store."""

import torch
from torch import Tensor, nn

from noeira_cli.envs.env import Env
from noeira_cli.training.learners.base import Learner, Outcome


class Collector(nn.Module):
    """Holds all of a run's tensors. Its own buffers, on the learner's device, join the kernels.

    A task in plain torch runs as the one kernel `collect`. Any other steps between the kernels
    `act` and `store`, on its own device.
    """

    obs: Tensor
    command: Tensor
    next_obs: Tensor
    final_obs: Tensor
    reward: Tensor
    terminated: Tensor
    done: Tensor
    valid: Tensor

    def __init__(self, env: Env, learner: Learner) -> None:
        super().__init__()
        buffers = {name: torch.zeros(env.obs.shape) for name in ("obs", "next_obs", "final_obs")}
        buffers |= {name: torch.zeros(env.reward_shape, dtype=torch.bool) for name in ("terminated", "done", "valid")}
        buffers["reward"] = torch.zeros(env.reward_shape)
        kind = torch.int64 if env.discrete else torch.float32
        buffers["command"] = torch.zeros(env.num_envs, *(env.action_space.shape or ()), dtype=kind)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.to(next(learner.buffers()).device), persistent=False)
        self.env, self.learner = env, learner

    @property
    def fused(self) -> bool:
        """Whether `collect` can be one kernel."""
        return self.env.traceable and self.env.device == self.obs.device

    def synchronise(self) -> None:
        """Pick up the environments' observations, after they were reset or loaded."""
        self.obs.copy_(self.env.obs)

    @torch.no_grad()
    def act(self, randomly: bool = False) -> None:
        """Kernel: choose actions."""
        self.command.copy_(self.learner.act(self.obs, randomly))

    def step_envs(self) -> None:
        """Step the environments. With native physics and a GPU learner, data crosses here only."""
        step = self.env.advance(self.command.to(self.env.device))
        buffers = self.next_obs, self.final_obs, self.reward, self.terminated, self.done, self.valid
        for buffer, value in zip(buffers, (step.obs, step.final_obs, step.reward, *step.endings()), strict=True):
            buffer.copy_(value)

    @torch.no_grad()
    def store(self) -> None:
        """Kernel: keep the transitions."""
        self.learner.store(Outcome(self.obs, self.reward, self.final_obs, self.terminated, self.done, self.valid))
        self.obs.copy_(self.next_obs)

    def collect(self, randomly: bool = False) -> None:
        """Kernel: all three."""
        self.act(randomly)
        self.step_envs()
        self.store()
