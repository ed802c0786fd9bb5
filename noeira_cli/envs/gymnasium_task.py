"""Any Gymnasium environment, as a `Task`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from noeira_cli.envs.hosted.factory import Factory
from noeira_cli.envs.hosted.gymnasium_instance import GymnasiumInstance
from noeira_cli.envs.hosted.task import HostedTask, inside
from noeira_cli.envs.images import is_picture
from noeira_cli.envs.leaves import leaves_of
from noeira_cli.envs.spaces import ObservationGroups, encoded_box
from noeira_cli.envs.task import Observation
from noeira_cli.envs.tasks.dmc import task as dmc
from noeira_cli.errors import MissingError, RunError, UsageError, warn_once
from noeira_cli.ranges import Natural


class GymnasiumTask(HostedTask):
    """Observations are flattened as Gymnasium does, so discrete ones become one-hot.

    With `images`, an observation that holds a picture comes as groups instead, so that the picture stays in bytes.
    From Python, `entry_point` may be the class or the factory itself.
    """

    adapter = GymnasiumInstance
    action_masks: Callable[[], Tensor] | None = None
    compute_reward: Callable[[Tensor, Tensor], Tensor] | None = None

    def __init__(
        self,
        num_envs: int,
        id: str | None = None,
        kwargs: dict[str, Any] | None = None,
        entry_point: str | None = None,
        wrappers: Sequence[Any] = (),
        workers: Natural = 0,
        info_keys: Sequence[str] = (),
        images: bool = False,
    ) -> None:
        if id is None and entry_point is None:
            raise MissingError("env.id has no value. Add env.id=CartPole-v1, or env.entry_point=my_file.py:MyEnv.")
        if id in dmc.IDS:
            raise UsageError(f"Gymnasium has no env.id={id}. For DeepMind Control's task, add env=dmc.")
        super().__init__(num_envs, Factory(id, entry_point, kwargs or {}, wrappers), workers, info_keys)
        self.id, self.kwargs, self.images = id, kwargs or {}, images
        self.own_observation_space, self.action_space = self.description.spaces[""]
        self._leaves = leaves_of(self.own_observation_space)
        self.observation_space = Box(-np.inf, np.inf, (sum(leaf.size for leaf in self._leaves),))
        if images and any(is_picture(leaf.space) for leaf in self._leaves):
            self.observation_space = ObservationGroups({leaf.name: encoded_box(leaf) for leaf in self._leaves})
        if self.description.masked:
            self.action_masks = lambda: torch.from_numpy(self.arrays["mask"])
        if self.description.computes_reward:
            self.compute_reward = self._compute_reward
        self._takes_batches: bool | None = None

    def sibling(self, num_envs: int) -> "GymnasiumTask":
        factory = self.factory
        entry_point: Any = factory.entry_point
        settings = factory.wrappers, self.workers, self.info_keys, self.images
        return GymnasiumTask(num_envs, self.id, self.kwargs, entry_point, *settings)

    def flat_observations(self) -> Tensor:
        parts = [leaf.encode(self.arrays[number]) for number, leaf in enumerate(self._leaves)]
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))

    def observe(self) -> Observation:
        if not isinstance(self.observation_space, ObservationGroups):
            return self.flat_observations()
        arrays = ((leaf, self.arrays[number]) for number, leaf in enumerate(self._leaves))
        return {leaf.name: torch.from_numpy(leaf.encode(batch) if leaf.one_hot else batch) for leaf, batch in arrays}

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        return self.play(inside(self.action_space, action))

    def _compute_reward(self, achieved: Tensor, desired: Tensor) -> Tensor:
        """Call the environment's own. Its first batch shows whether it can take a batch at once."""
        space: Any = self.own_observation_space
        goals = (
            achieved.numpy().astype(space["achieved_goal"].dtype),
            desired.numpy().astype(space["desired_goal"].dtype),
        )
        if self._takes_batches is None:
            singly = self.pool.first("compute_reward", *goals, False)
            try:
                together = self.pool.first("compute_reward", *goals, True)
                self._takes_batches = together.shape == singly.shape and np.allclose(together, singly, atol=1e-5)
            except RunError:
                self._takes_batches = False
            if not self._takes_batches:
                warn_once(f"{self.factory.name}'s compute_reward takes no batch of goals, so it is called for each.")
        return torch.from_numpy(self.pool.first("compute_reward", *goals, self._takes_batches)).float()
