"""A task that needs a memory.

noeira train env=custom env.task=examples/cue_recall.py:CueRecall agent=ppo agent.use_rnn=true
"""

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from noeira_cli import Task


class CueRecall(Task):
    """One of several cues shows at the first step. Naming it when asked, `delay` steps later, pays 1."""

    def __init__(self, num_envs: int, cues: int = 4, delay: int = 8) -> None:
        super().__init__()
        self.cues, self.delay = cues, delay
        self.observation_space, self.action_space = Box(0, 1, (cues + 1,)), Discrete(cues)
        self.register_buffer("cue", torch.zeros(num_envs, 1, dtype=torch.int64))
        self.register_buffer("age", torch.zeros(num_envs, 1, dtype=torch.int64))

    def reset(self, mask: Tensor) -> None:
        self.cue = torch.where(mask[:, None], torch.randint_like(self.cue, self.cues), self.cue)
        self.age = self.age.masked_fill(mask[:, None], 0)

    def observe(self) -> Tensor:
        shown = (self.cue == torch.arange(self.cues, device=self.cue.device)) & (self.age == 0)
        return torch.cat([shown, self.age == self.delay], dim=1).float()

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        asked = self.age[:, 0] == self.delay
        self.age += 1
        return (asked & (action == self.cue[:, 0])).float(), asked
