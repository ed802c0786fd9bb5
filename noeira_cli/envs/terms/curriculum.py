"""A robot task's weights and ranges, each of which may follow a schedule or the robots' success."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.settings import COSINE, CURRICULUM, varies
from noeira_cli.settings.schedule import Schedule


class Curriculum(nn.Module):
    """`curriculum[key]` is a setting's present value: a number, or a range's two ends.

    A schedule goes by the run's step. A curriculum goes by `difficulty`, from 0 to 1, which each episode raises if it
    was a success and lowers if not, by its length over `steps`. Outside training every setting has its final value.
    """

    def __init__(self, num_envs: int, steps: int) -> None:
        super().__init__()
        self.num_envs, self.steps = num_envs, steps
        self.stride: int | None = None
        """While it is trained on: the run's steps that one step of the batch counts for."""
        self.final: dict[str, Any] = {}
        self.paths = nn.ModuleList()
        self._moving: dict[str, tuple[str, range]] = {}
        """For each setting that varies: the buffer that it follows, and the places of its numbers in `paths`."""

    def add(self, key: str, setting: Any, is_range: bool = False) -> Any:
        """Take on a setting, in any of the forms of `Varying`. Returns its final value."""
        if varies(setting):
            words = [word for word in setting[:1] if word == COSINE]
            points = list(enumerate(setting[1:])) if setting[0] == CURRICULUM else setting[len(words) :]
            columns = np.array([np.broadcast_to(value, 1 + is_range) for _, value in points], float).T.tolist()
            clock = "difficulty" if setting[0] == CURRICULUM else "step"
            self._moving[key] = clock, range(len(self.paths), len(self.paths) + len(columns))
            for column in columns:
                self.paths.append(Schedule([*words, *zip((at for at, _ in points), column, strict=True)]))
            self._start(clock)
            setting = points[-1][1]
        self.final[key] = tuple(np.broadcast_to(setting, 2).tolist()) if is_range else setting
        return self.final[key]

    def _start(self, clock: str) -> None:
        if clock == "step":
            self.step: Tensor = nn.Buffer(torch.zeros((), dtype=torch.int64))
        else:
            self.difficulty: Tensor = nn.Buffer(torch.zeros((), dtype=torch.float64))
            self.verdicts: Tensor = nn.Buffer(torch.zeros(self.num_envs, dtype=torch.int64))
            """Each episode's length so far, negated unless it would be a success if it ended now."""

    def begin(self, stride: int | None) -> None:
        """Go back to the start of training or, with None, leave it."""
        self.stride = stride
        for progress in self.buffers(recurse=False):
            progress.zero_()

    def _follows(self, clock: str) -> bool:
        return self.stride is not None and clock in self._buffers

    def __getitem__(self, key: str) -> Any:
        if self.stride is None or key not in self._moving:
            return self.final[key]
        clock, places = self._moving[key]
        values = [self.paths[place](getattr(self, clock)).float() for place in places]
        return values if isinstance(self.final[key], Sequence) else values[0]

    def is_used(self, key: str) -> bool:
        """Whether the setting is ever anything but 0."""
        return key in self._moving or bool(np.any(self.final[key]))

    def count_step(self, success: Tensor) -> None:
        """Let one step pass. `success` is whether each episode would be one if it ended now."""
        if self.stride is not None and self._follows("step"):
            self.step = self.step + self.stride
        if self._follows("difficulty"):
            self.verdicts = torch.where(success, 1, -1) * (self.verdicts.abs() + 1)

    def end_episodes(self, mask: Tensor) -> None:
        """Judge the episodes that have ended, where `mask` is true."""
        if self.stride is not None and self._follows("difficulty"):
            change = (self.verdicts * mask).sum().double() * (self.stride / self.num_envs / self.steps)
            self.difficulty = (self.difficulty + change).clamp(0, 1)
            self.verdicts = self.verdicts.masked_fill(mask, 0)

    def metrics(self) -> dict[str, Tensor]:
        """The difficulty, if any setting follows it."""
        if "difficulty" not in self._buffers:
            return {}
        return {"difficulty": (self.difficulty + (self.stride is None)).clamp(max=1).float().expand(self.num_envs)}
