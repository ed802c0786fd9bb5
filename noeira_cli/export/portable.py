"""A policy as a pure function of tensors, with what a program needs to know to use it."""

from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from noeira_cli.agents.base import Recurrent
from noeira_cli.agents.tdmpc2 import Planner
from noeira_cli.envs.spaces import observation_size, to_plain
from noeira_cli.networks.heads import SquashedGaussian
from noeira_cli.training.policies import Policy


class Portable(nn.Module):
    """`obs` -> `action`, or with an LSTM `obs, state` -> `action, next_state`. Observations are raw and flat."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.normaliser, self.greedy, self.actions = policy.normaliser, policy.greedy, policy.actions
        self.is_prior = isinstance(self.greedy, Planner)
        if isinstance(self.greedy, Planner):
            self.greedy = nn.Sequential(self.greedy.model.encoder, SquashedGaussian(self.greedy.model.prior))
        self.observation_size = policy.observation_size
        self.state_size = self.greedy.memory_size if isinstance(self.greedy, Recurrent) else 0
        self.inputs = ["obs", "state"] if self.state_size else ["obs"]
        self.outputs = ["action", "next_state"] if self.state_size else ["action"]
        self.eval()

    def forward(self, obs: Tensor, state: Tensor | None = None) -> Any:
        normalised = self.normaliser(obs)
        if not isinstance(self.greedy, Recurrent):
            return self.actions(self.greedy(normalised))
        action, state = self.greedy(normalised, state)
        return (self.actions(action), state) if self.state_size else self.actions(action)

    def traced(self) -> torch.export.ExportedProgram:
        """Trace the policy with torch.export, with a dynamic batch size."""
        example = torch.zeros(3, self.observation_size), torch.zeros(3, self.state_size)
        batch = {0: torch.export.Dim("batch")}
        return torch.export.export(self, example[: len(self.inputs)], dynamic_shapes=[batch] * len(self.inputs))


def describe(portable: Portable, policy: Policy, task: dict[str, Any], origin: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata that is stored with an export. `task` is a checkpoint's `spaces` entry."""
    action = to_plain(policy.action_space)
    for side in {"low", "high"} & action.keys():  # JSON has no infinity, so use the bounds the policy scales to
        action[side] = getattr(portable.actions, side).view(policy.action_space.shape).tolist()
    return origin | {
        "policy": "TD-MPC2's policy prior, without planning" if portable.is_prior else "deterministic",
        "inputs": portable.inputs,
        "outputs": portable.outputs,
        "observation_size": portable.observation_size,
        "observation_layout": _layout(policy.observation_space, "obs", 0),
        "state_size": portable.state_size,
        "action_space": action,
        **{key: task.get(key) for key in ("actuators", "joints", "control_period")},
    }


def _layout(space: Space, name: str, start: int) -> list[dict[str, Any]]:
    if not isinstance(space, spaces.Dict):
        return [{"name": name, "start": start, "shape": list(space.shape or ())}]
    entries = []
    for key, part in space.items():
        entries += _layout(part, f"{name}.{key}", start)
        start += observation_size(part)
    return entries
