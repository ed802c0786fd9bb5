"""Scoring a policy that trains on a GPU, in environments that step on the host."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import Recurrent
from noeira_cli.envs.env import Env
from noeira_cli.evaluation.policies import Policy
from noeira_cli.kernels.runner import Kernel
from noeira_cli.kernels.trace import standing_in
from noeira_cli.spaces.parts import flatten
from noeira_cli.system.transfers import Download, Upload


def moved_to_cpu(policy: nn.Module) -> AbstractContextManager[None]:
    """Within the block, the policy runs on the CPU with a copy of its weights, so no step waits for the GPU."""
    return standing_in(policy, {tensor: tensor.detach().cpu() for tensor in (*policy.parameters(), *policy.buffers())})


class GpuPlanner(nn.Module):
    """Runs a planning policy on the GPU, as the CPU is too slow. A step is one upload, one kernel and one download."""

    obs: Tensor
    starting: Tensor
    memory: Tensor
    action: Tensor

    def __init__(self, policy: Policy, env: Env) -> None:
        super().__init__()
        assert isinstance(policy.greedy, Recurrent)
        self.policy, self.planner, self.device = policy, policy.greedy, policy.device
        self._starting = torch.ones(env.num_envs, dtype=torch.bool)
        obs = torch.zeros(env.num_envs, policy.observation_size)
        self._upload = Upload({"obs": obs, "starting": self._starting}, self.device)
        buffers = self._upload.on_device | {
            "memory": torch.zeros(env.num_envs, self.planner.memory_size, device=self.device),
            "action": torch.zeros(env.num_envs, *(env.action_space.shape or ()), device=self.device),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self._download = Download(self.action)
        self.kernel: Kernel = self.plan
        """What `forward` runs: `plan`, or a CUDA graph of it."""

    @torch.no_grad()
    def plan(self) -> None:
        """Kernel: choose the actions."""
        memory = self.memory.masked_fill(self.starting[:, None], 0)
        action, memory = self.planner(self.policy.normaliser(self.obs), memory)
        self.memory.copy_(memory)
        self.action.copy_(self.policy.actions(action))

    def forward(self, obs: Any) -> Tensor:
        self._upload.send({"obs": flatten(self.policy.observation_space, obs), "starting": self._starting})
        self._starting.fill_(False)
        self.kernel()
        self._download.start()
        return self._download.wait()

    def reset(self, mask: Tensor | None = None) -> None:
        """Clear the planner's memory where `mask` is true, or everywhere, because new episodes start there."""
        self._starting |= True if mask is None else mask
