"""The kernels that gather experience: act, step the environments, store."""

import torch
from torch import Tensor, nn

from noeira_cli.envs.env import Env, Step
from noeira_cli.envs.spaces import actions_for
from noeira_cli.replay.uniform import Batch
from noeira_cli.training.learner import Learner


class Collector(nn.Module):
    """Holds all of a run's tensors. Its own buffers, on the learner's device, join the kernels.

    A task in plain torch runs as the one kernel `collect`. Any other steps between the kernels
    `act` and `store`, on its own device.
    """

    obs: Tensor
    action: Tensor
    command: Tensor
    next_obs: Tensor
    final_obs: Tensor
    reward: Tensor
    terminated: Tensor
    diverged: Tensor
    random_until: Tensor

    def __init__(self, env: Env, learner: Learner, random_until: int) -> None:
        super().__init__()
        count, device = env.num_envs, learner.step.device
        actions = actions_for(env.action_space)
        action = torch.zeros(count, actions.width, dtype=torch.int64 if env.discrete else torch.float32)
        buffers = {name: torch.zeros(count, env.observation_size) for name in ("obs", "next_obs", "final_obs")}
        buffers |= {name: torch.zeros(count, dtype=torch.bool) for name in ("terminated", "diverged")}
        buffers |= {"action": action, "command": actions(action), "reward": torch.zeros(count)}
        buffers["random_until"] = torch.tensor(random_until)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.to(device), persistent=False)
        self.env, self.learner, self.actions = env, learner, actions.to(device)

    @property
    def fused(self) -> bool:
        """Whether `collect` can be one kernel."""
        return self.env.traceable and self.env.device == self.obs.device

    def synchronise(self) -> None:
        """Pick up the environments' observations, after they were reset or loaded."""
        self.obs.copy_(self.env.obs)

    @torch.no_grad()
    def act(self) -> None:
        """Kernel: choose actions, uniformly at random until learning starts."""
        step = self.learner.step
        chosen = self.learner.agent.act(self.obs, step)
        self.action.copy_(torch.where(step < self.random_until, self.actions.random(len(chosen)), chosen))
        self.command.copy_(self.actions(self.action))

    def step_envs(self) -> None:
        """Step the environments. With native physics and a GPU learner, data crosses here only."""
        step: Step = self.env.advance(self.command.to(self.env.device))
        self.next_obs.copy_(step.obs)
        self.final_obs.copy_(step.final_obs)
        self.reward.copy_(step.reward)
        self.terminated.copy_(step.terminated)
        self.diverged.copy_(step.diverged)

    @torch.no_grad()
    def store(self) -> None:
        """Kernel: keep the transitions. A time limit is not a termination, so it bootstraps."""
        batch = Batch(self.obs, self.action, self.reward, self.final_obs, self.terminated)
        self.learner.replay.add(batch, keep=~self.diverged)
        self.obs.copy_(self.next_obs)
        self.learner.step.add_(len(self.obs))

    def collect(self) -> None:
        """Kernel: all three."""
        self.act()
        self.step_envs()
        self.store()
