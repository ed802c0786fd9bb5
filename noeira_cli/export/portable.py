"""A policy as a pure function of tensors, with what a program needs to know to use it."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.agents.base import Recurrent
from noeira_cli.envs.actions import HUGE_BOUND, BoxActions, box_within
from noeira_cli.evaluation.policies import Policy
from noeira_cli.spaces.parts import Part, to_plain


class Portable(nn.Module):
    """`obs` -> `action`. A memory adds `state` -> `next_state`, and masks may add the input `action_mask`.

    Observations are raw and flat.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        prior = policy.greedy.without_search() if isinstance(policy.greedy, Recurrent) else None
        self.is_prior = prior is not None
        if prior is not None:
            policy = copy.deepcopy(policy)
            policy.greedy = prior
        self.policy, self.observation_size, self.state_size = policy, policy.observation_size, policy.memory_size
        widths = {"obs": self.observation_size, "state": self.state_size}
        widths["action_mask"] = policy.inputs.mask_size * policy.takes_mask
        self.widths = {name: width for name, width in widths.items() if width}
        self.inputs, self.outputs = list(self.widths), ["action", "next_state"] if self.state_size else ["action"]
        self.eval()

    def forward(self, obs: Tensor, state: Tensor | None = None, action_mask: Tensor | None = None) -> Any:
        """Takes `inputs` in order, so a mask comes second where there is no state."""
        if not self.state_size:
            state, action_mask = obs[:, :0], state
        assert state is not None
        action, state = self.policy.step(obs, state, action_mask)
        return (action, state) if self.state_size else action

    def traced(self) -> torch.export.ExportedProgram:
        """Trace the policy with torch.export, with a dynamic batch size."""
        example, batch = tuple(torch.zeros(3, width) for width in self.widths.values()), torch.export.Dim("batch")
        return torch.export.export(self, example, dynamic_shapes=[{0: batch}] * len(example))


def describe(portable: Portable, policy: Policy, task: dict[str, Any], origin: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata that is stored with an export. `task` is a checkpoint's `spaces` entry."""
    action = to_plain(policy.action_space)
    for side in {"low", "high"} & action.keys():  # JSON has no infinity, so use the bounds the policy scales to
        action[side] = getattr(policy.actions, side).view(policy.action_space.shape).tolist()
    return origin | {
        "policy": "TD-MPC2's policy prior, without planning" if portable.is_prior else "deterministic",
        "inputs": portable.inputs,
        "outputs": portable.outputs,
        "observation_size": portable.observation_size,
        "observation_layout": [_describe_part(part) for part in policy.reader.parts],
        "state_size": portable.state_size,
        "action_space": action,
        **{key: task.get(key) for key in ("actuators", "joints", "control_period", "control_limits", "robot")},
    }


def keep_within(policy: Policy, limits: Sequence[Sequence[float | None]]) -> None:
    """Clamp the policy's actions to each control's limits, as the simulator did in training. None is no limit."""
    assert isinstance(policy.actions, BoxActions)
    low, high = np.array(limits, dtype=float).T
    inside = box_within(np.nan_to_num(low, nan=-HUGE_BOUND), np.nan_to_num(high, nan=HUGE_BOUND))
    for bound in (policy.actions.low, policy.actions.high):
        bound.clamp_(torch.from_numpy(inside.low), torch.from_numpy(inside.high))


def _describe_part(part: Part) -> dict[str, Any]:
    entry = {"name": ".".join(map(str, ("obs", *part.path))), "start": part.start}
    return entry | ({"shape": [part.size], "one_hot": True} if part.one_hot else {"shape": list(part.space.shape)})
