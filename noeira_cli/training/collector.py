"""The kernels that gather experience: act, step the environments, store."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from noeira_cli.envs.env import Env
from noeira_cli.envs.task import is_built_in
from noeira_cli.spaces.batches import assign, each, register, with_mask
from noeira_cli.system.transfers import Download, Upload
from noeira_cli.training.learners.base import Learner, Outcome

_RESULTS = ("next_obs", "final_obs", "reward", "terminated", "done", "valid")


def _advance(env: Env, actions: Tensor, into: nn.Module) -> None:
    """Step `env`, and write the results into the buffers of `into` that are named in `_RESULTS`."""
    step = env.advance(actions)
    obs, final_obs = step.obs, step.final_obs
    if env.masked:
        obs, final_obs = with_mask(obs, env.action_masks()), with_mask(final_obs, env.final_mask)
    for name, value in zip(_RESULTS, (obs, final_obs, step.reward, *step.endings()), strict=True):
        assign(getattr(into, name), value)


class HostSide(nn.Module):
    """An env on the host, with the pinned memory through which it reaches a learner on a GPU.

    It holds nothing that is on the GPU, so its step can be compiled for the CPU.
    """

    command: Tensor

    def __init__(self, env: Env, download: Download, upload: Upload) -> None:
        super().__init__()
        self.env, self.download, self.upload = env, download, upload
        for name, tensor in (upload.on_host | {"command": download.on_host}).items():
            register(self, name, tensor, persistent=False)

    def step(self) -> None:
        """Kernel: step the env with the actions that were downloaded, and lay out its results for the upload."""
        _advance(self.env, self.command, self)


class Collector(nn.Module):
    """Holds all of a run's tensors. Its own buffers, on the learner's device, pass data between the kernels.

    A task in plain torch runs as the one kernel `collect`. Any other task steps on its own device, between
    the kernels `act` and `store`.
    """

    obs: Any
    next_obs: Any
    final_obs: Any
    command: Tensor
    reward: Tensor
    terminated: Tensor
    done: Tensor
    valid: Tensor
    _host: HostSide | None

    def __init__(self, env: Env, learner: Learner) -> None:
        super().__init__()
        device = next(learner.buffers()).device
        blank = functools.partial(torch.zeros_like, device="cpu")
        like = with_mask(env.obs, env.final_mask if env.masked else None)
        buffers = {name: each(blank, like) for name in ("obs", "next_obs", "final_obs")}
        buffers |= {name: torch.zeros(env.reward_shape, dtype=torch.bool) for name in ("terminated", "done", "valid")}
        buffers["reward"] = torch.zeros(env.reward_shape)
        kind = torch.int64 if env.discrete else torch.float32
        buffers["command"] = torch.zeros(env.num_envs, *(env.action_space.shape or ()), dtype=kind)
        crosses = device.type == "cuda" and env.device.type == "cpu"
        upload = Upload({name: buffers[name] for name in _RESULTS}, device) if crosses else None
        for name, tensor in (buffers | (upload.on_device if upload else {})).items():
            register(self, name, each(lambda part: part.to(device), tensor), persistent=False)
        # It is no submodule, or checkpoints would hold the env twice.
        vars(self)["_host"] = HostSide(env, Download(self.command), upload) if upload else None
        self.env, self.learner = env, learner

    @property
    def fused(self) -> bool:
        """Whether `collect` can be one kernel."""
        return self.env.traceable and self.env.device == self.command.device

    @property
    def simulates_on_gpu(self) -> bool:
        """Whether a simulator outside torch steps on the learner's GPU. Its calls are then graph breaks."""
        return self.command.is_cuda and self.env.device == self.command.device and not self.env.traceable

    @property
    def compiles_around_physics(self) -> bool:
        """Whether the task's own work can be compiled, around the call to a simulator on a CPU.

        A user's task is left eager: it may keep state in Python that changes too seldom for a check to see.
        """
        return is_built_in(self.env.task) and bool(self.env.outside_tensors())

    def agent_state(self) -> dict[str, Tensor]:
        """The entries of the state dict that belong to agents, which data-parallel ranks keep identical."""
        agents = self.learner.agents()
        paths = tuple(f"{path}." for path, module in self.named_modules() if module in agents)
        return {name: tensor for name, tensor in self.state_dict().items() if name.startswith(paths)}

    def synchronise(self) -> None:
        """Copy the environments' current observations, after they were reset or loaded."""
        assign(self.obs, with_mask(self.env.obs, self.env.action_masks()))

    @torch.no_grad()
    def act(self, randomly: bool = False) -> None:
        """Kernel: choose actions."""
        self.command.copy_(self.learner.act(self.obs, randomly))

    def fetch_actions(self) -> Callable[[], Tensor]:
        """Start moving the actions to the environments' device. Returns a function that waits for them."""
        if self._host is None:
            return lambda: self.command.to(self.env.device)
        self._host.download.start()
        return self._host.download.wait

    @property
    def step_owner(self) -> nn.Module:
        """The module that holds the tensors of `step_kernel`."""
        return self._host or self

    @property
    def step_kernel(self) -> Callable[[], None]:
        """`step_envs` without its transfers: run it once the actions have been fetched, and then `send_results`."""
        return self.step_envs if self._host is None else self._host.step

    def send_results(self) -> None:
        """Start moving the results of `step_kernel` to the learner's device, unless they are there already."""
        if self._host is not None:
            self._host.upload.start()

    def step_envs(self, actions: Tensor | None = None) -> None:
        """Step the environments, with `actions` if they have been fetched already."""
        _advance(self.env, self.fetch_actions()() if actions is None else actions, self.step_owner)
        self.send_results()

    @torch.no_grad()
    def store(self) -> None:
        """Kernel: pass the step's transitions to the learner, and advance the observations."""
        self.learner.store(Outcome(self.obs, self.reward, self.final_obs, self.terminated, self.done, self.valid))
        assign(self.obs, self.next_obs)

    def collect(self, randomly: bool = False) -> None:
        """Kernel: act, step the environments, and store the transitions."""
        self.act(randomly)
        self.step_envs()
        self.store()
