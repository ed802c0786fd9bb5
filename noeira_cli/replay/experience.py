"""A replay, with what its rows need beside them: their frames, and the links between them."""

from typing import Any, NamedTuple

from torch import Tensor

from noeira_cli.replay.base import ExperienceStore, Layout, Replay, Transitions
from noeira_cli.replay.frames import FrameStore
from noeira_cli.replay.windows import Links
from noeira_cli.spaces.batches import as_vector


class Drawn(NamedTuple):
    """A sample, whose observations are laid out as an agent's input. Windows lie in it one after another."""

    batch: Any
    rows: Tensor
    """The index of each row that was drawn, or with which a window ends."""
    whole: Tensor | None
    """For images: whether each of those still has all its frames."""
    starts: Tensor | None
    """For windows: their `starts`."""


class Experience:
    """Its owner registers its `stores` as modules. `more_frames` is room for the frames of so many more episodes."""

    def __init__(self, replay: Replay, layout: Layout, more_frames: int = 0) -> None:
        self.replay, self.copies, self.groups = replay, layout.copies, layout.observations.groups
        self.steps = layout.window + replay.span - 1
        self.frames: FrameStore | None = None
        self.links: Links | None = None
        with next(replay.buffers()).device:
            if layout.observations.images:
                self.frames = FrameStore(layout.observations, self.copies, replay.capacity + more_frames, replay.span)
            if layout.window:
                self.links = Links(self.copies, replay.capacity, replay.span)

    def stores(self) -> list[ExperienceStore]:
        """The replay, and then the others that it needs."""
        return [store for store in (self.replay, self.frames, self.links) if store is not None]

    def add(self, new: Transitions) -> None:
        """Store one step of every environment."""
        if self.frames is not None:
            final = new.terminated & (not self.replay.changes_endings)
            obs, next_obs = self.frames.add(new.obs, new.next_obs, final, new.done)
            new = new._replace(obs=obs, next_obs=next_obs)
        index = self.replay.add(new)
        if self.links is not None:
            self.links.add(index, new.done)

    def sample(self, count: int, gamma: float, step: Tensor) -> Drawn:
        """Draw so many rows or, if the layout asks for them, windows."""
        batch, index = self.replay.sample(count, gamma, step)
        whole = starts = None
        if self.links is not None:
            rows, exists, starts = self.links.leading_to(index, self.steps)
            weight = (batch.weight * exists.T.float()).T.flatten()
            batch = self.replay.read(rows.flatten(), gamma)._replace(weight=weight)
        obs, next_obs = (as_vector(part, self.groups) for part in (batch.obs, batch.next_obs))
        if self.frames is not None:
            (obs, whole), (next_obs, _) = self.frames.expand(obs), self.frames.expand(next_obs)
            batch = batch._replace(weight=batch.weight * whole.float())  # a row that has lost a frame teaches nothing
            whole = whole.view(count, -1)[:, -1]
        return Drawn(batch._replace(obs=obs, next_obs=next_obs), index, whole, starts)

    def end_episodes(self) -> None:
        """Mark each environment's newest step as the end of its episode."""
        for store in (self.replay, self.frames, self.links):
            if store is not None:
                store.end_episodes()
