"""Any Gymnasium environment, as a `Task`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from noeira_cli.envs.hosted.factory import Factory
from noeira_cli.envs.hosted.goals import GoalFunction
from noeira_cli.envs.hosted.gymnasium_instance import GymnasiumInstance
from noeira_cli.envs.hosted.task import HostedTask, inside
from noeira_cli.envs.images import is_picture
from noeira_cli.envs.leaves import leaves_of
from noeira_cli.envs.spaces import ObservationGroups, encoded_box
from noeira_cli.envs.task import Observation
from noeira_cli.envs.tasks.dmc import task as dmc
from noeira_cli.errors import MissingError, UsageError
from noeira_cli.ranges import Natural


class GymnasiumTask(HostedTask):
    """Observations are flattened as Gymnasium does, so discrete ones become one-hot.

    With `images`, an observation that holds a picture comes as groups instead, so that the picture stays in bytes.
    From Python, `entry_point` may be the class or the factory itself.
    """

    adapter, versioned = GymnasiumInstance, True
    action_masks: Callable[[], Tensor] | None = None
    compute_reward: GoalFunction | None = None
    compute_terminated: GoalFunction | None = None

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
        score_wrapped: bool = False,
        max_episode_steps: int | None = None,
        version: Literal[1, 2] = 2,
    ) -> None:
        if id is None and entry_point is None:
            raise MissingError("env.id has no value. Add env.id=CartPole-v1, or env.entry_point=my_file.py:MyEnv.")
        if id in dmc.IDS:
            raise UsageError(f"Gymnasium has no env.id={id}. For DeepMind Control's task, add env=dmc.")
        factory = Factory(id, entry_point, kwargs or {}, wrappers, max_episode_steps, version)
        super().__init__(num_envs, factory, workers, info_keys, score_wrapped)
        self.id, self.kwargs, self.images = id, kwargs or {}, images
        self.own_observation_space, self.action_space = self.description.spaces[""]
        self._leaves = leaves_of(self.own_observation_space)
        self.observation_space = Box(-np.inf, np.inf, (sum(leaf.size for leaf in self._leaves),))
        if images and any(is_picture(leaf.space) for leaf in self._leaves):
            self.observation_space = ObservationGroups({leaf.name: encoded_box(leaf) for leaf in self._leaves})
        if self.description.masked:
            self.action_masks = lambda: torch.from_numpy(self.arrays["mask"])
        for method in self.description.goal_methods:
            setattr(self, method, GoalFunction(self.pool, method, self.own_observation_space))

    def sibling(self, num_envs: int) -> "GymnasiumTask":
        factory: Any = self.factory
        settings = factory.wrappers, self.workers, self.info_keys, self.images, self.score_wrapped
        return GymnasiumTask(
            num_envs, self.id, self.kwargs, factory.entry_point, *settings, factory.max_episode_steps, factory.version
        )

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
