"""Any Gymnasium environment, as a `Task`."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from noeira_cli.envs.hosted.adapters import GymnasiumInstance
from noeira_cli.envs.hosted.block import Factory
from noeira_cli.envs.hosted.task import GoalFunction, HostedTask, inside
from noeira_cli.envs.task import Observation
from noeira_cli.envs.tasks.dmc import suite
from noeira_cli.errors import MissingError, UsageError
from noeira_cli.settings import Natural
from noeira_cli.spaces.observations import is_picture
from noeira_cli.spaces.parts import ObservationGroups, encoded_box, made_from, parts_of


class GymnasiumTask(HostedTask):
    """Observations are flattened as Gymnasium does, so discrete ones become one-hot.

    With `images`, an observation that holds a picture comes as groups instead, so that the picture stays in bytes.
    From Python, `entry_point` may be the class or the factory itself.
    """

    adapter, versioned = GymnasiumInstance, True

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
        if id in suite.IDS:
            raise UsageError(f"Gymnasium has no env.id={id}. For DeepMind Control's task, add env=dmc.")
        factory = Factory(id, entry_point, kwargs or {}, wrappers, max_episode_steps, version)
        super().__init__(num_envs, factory, workers, info_keys, score_wrapped)
        given = id, kwargs, entry_point, wrappers, workers, info_keys, images, score_wrapped, max_episode_steps, version
        self.sibling = lambda count: GymnasiumTask(count, *given)
        source, self.action_space = self.description.spaces[""]
        self._parts = parts_of(source)
        space: Space = Box(-np.inf, np.inf, (sum(part.size for part in self._parts),))
        if images and any(is_picture(part.space) for part in self._parts):
            space = ObservationGroups({part.name: encoded_box(part) for part in self._parts})
        self.observation_space = made_from(space, source)
        if self.description.masked:
            self.action_masks = lambda: torch.from_numpy(self.arrays["mask"])
        for method in self.description.goal_methods:
            setattr(self, method, GoalFunction(self.pool, method, source))

    def observe(self) -> Observation:
        if not isinstance(self.observation_space, ObservationGroups):
            columns = [part.encode(self.arrays[number]) for number, part in enumerate(self._parts)]
            return torch.from_numpy(np.concatenate(columns, axis=1, dtype=np.float32))
        arrays = ((part, self.arrays[number]) for number, part in enumerate(self._parts))
        return {part.name: torch.from_numpy(part.encode(batch) if part.one_hot else batch) for part, batch in arrays}

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        return self.play(inside(self.action_space, action))
