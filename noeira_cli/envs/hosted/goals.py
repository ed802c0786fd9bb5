"""A Gymnasium environment's `compute_reward` or `compute_terminated`, as a function of batches of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noeira_cli.envs.hosted.pool import EnvWorkers
from noeira_cli.errors import RunError, log


class GoalFunction:
    """Its calls show whether the environment's method can take a batch at once, and whether it reads `info`."""

    def __init__(self, pool: EnvWorkers, method: str, observation_space: Any) -> None:
        self.pool, self.method, self._space = pool, method, observation_space
        self._takes_batches: bool | None = None
        self._reads_info = False

    def is_implemented(self) -> bool:
        """Whether the method gives anything. An environment may define it only to satisfy its base class."""
        return self.pool.first("ask", "implements", self.method)

    def __call__(self, achieved: Tensor, desired: Tensor, infos: Callable[[], Sequence[bytes]] | None = None) -> Tensor:
        """`infos` fetches each pair's encoded `info`. Without it they are empty."""
        goals = (
            achieved.numpy().astype(self._space["achieved_goal"].dtype),
            desired.numpy().astype(self._space["desired_goal"].dtype),
        )
        values = None if self._reads_info else self._without_info(goals)
        if values is None:
            self._reads_info = True
            values = self._ask(goals, False, infos() if infos else [b""] * len(achieved))
        return torch.from_numpy(values).float()

    def _without_info(self, goals: tuple[np.ndarray, np.ndarray]) -> np.ndarray | None:
        """The values, or None if the method looks at `info`."""
        if self._takes_batches is not None or len(goals[0]) < 2:
            return self._ask(goals, bool(self._takes_batches))
        if (singly := self._ask(goals, False)) is None:
            return None
        try:
            together = self._ask(goals, True)
        except RunError:
            together = None
        self._takes_batches = (
            together is not None and together.shape == singly.shape and np.allclose(together, singly, atol=1e-5)
        )
        if not self._takes_batches and self.method == "compute_reward":  # few environments batch their endings
            log.warning(f"{self.pool.name}'s compute_reward takes no batch of goals, so it is called for each.")
        return together if self._takes_batches else singly

    def _ask(self, goals: tuple[np.ndarray, np.ndarray], batched: bool, infos: Sequence[bytes] | None = None) -> Any:
        return self.pool.first("ask", "judge_goals", self.method, *goals, batched, infos)
