"""The update kernel: sample, learn, and add up what is to be logged."""

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import Agent
from noeira_cli.errors import RunError
from noeira_cli.replay.uniform import UniformReplay


class Learner(nn.Module):
    """An agent, its replay, and the run's step count on their device."""

    step: Tensor
    sums: Tensor
    count: Tensor
    first_bad_step: Tensor

    def __init__(self, agent: Agent, replay: UniformReplay, precision: str = "float32") -> None:
        super().__init__()
        self.agent, self.replay, self.reduced = agent, replay, precision == "bfloat16"
        self.register_buffer("step", torch.zeros((), dtype=torch.int64))
        self.register_buffer("sums", torch.zeros(len(agent.metrics), dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("first_bad_step", torch.full((len(agent.metrics),), -1), persistent=False)

    def update(self) -> None:
        """Kernel: one update."""
        batch = self.replay.sample(self.agent.batch_size)
        with torch.enable_grad(), torch.autocast(self.step.device.type, torch.bfloat16, self.reduced, False):
            logged = self.agent.update(batch, self.step)
        values = torch.stack([logged[name].detach().float() for name in self.agent.metrics])
        self.sums += values
        self.count += 1
        fresh = ~values.isfinite() & (self.first_bad_step < 0)
        self.first_bad_step.copy_(torch.where(fresh, self.step, self.first_bad_step))

    def take_means(self) -> dict[str, float]:
        """The metrics' means since they were last taken. It reads the device."""
        count, sums = int(self.count), self.sums.tolist()
        self.sums.zero_()
        self.count.zero_()
        return {name: total / count for name, total in zip(self.agent.metrics, sums, strict=True) if count}

    def check_finite(self) -> None:
        """Raise if a logged value or any of the agent's state is not finite. It reads the device."""
        steps = self.first_bad_step.tolist()
        first = min((step for step in steps if step >= 0), default=None)
        if first is not None:
            names = ", ".join(name for name, step in zip(self.agent.metrics, steps, strict=True) if step == first)
            raise RunError(f"{names} became non-finite at step {first}. Try a lower learning rate or smaller rewards.")
        state = self.agent.state_dict()
        finite = torch.stack([tensor.isfinite().all() for tensor in state.values()]).tolist()
        if not all(finite):
            name = list(state)[finite.index(False)]
            raise RunError(f"{name} became non-finite by step {int(self.step)}. Try a lower learning rate.")
