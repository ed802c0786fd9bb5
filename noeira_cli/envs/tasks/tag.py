"""Tag: taggers chase runners in a square arena."""

from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn.functional import pad

from noeira_cli.envs.multi_agent import Group, MultiAgentTask
from noeira_cli.errors import UsageError
from noeira_cli.settings import Count, Positive

_PIXELS = 384
_TAGGER, _RUNNER, _CAUGHT = (220, 70, 60), (60, 120, 220), (200, 200, 200)


class Tag(MultiAgentTask):
    """An action is a velocity, as a share of the top speed. The taggers come first among the agents.

    A runner within `catch_radius` of a tagger gets −1 and leaves the game, and the nearest tagger
    gets +1. An agent sees its place, and its nearest opponents and teammates, nearest first.
    """

    position: Tensor
    playing: Tensor
    speed: Tensor
    max_episode_steps, render_fps = 200, 25

    def __init__(
        self,
        num_envs: int,
        num_agents: Annotated[int, Interval(ge=2, lt=100_000)] = 5,
        num_taggers: Count | None = None,
        neighbours: Annotated[int, Interval(ge=1, lt=1000)] = 3,
        area_per_agent: Positive = 5.0,
        tagger_speed: Positive = 0.1,
        runner_speed: Positive = 0.1,
        catch_radius: Positive = 0.2,
    ) -> None:
        super().__init__()
        self.taggers = num_taggers or max(1, round(num_agents / 5))
        if self.taggers >= num_agents:
            raise UsageError(f"env.num_taggers ({self.taggers}) must be below env.num_agents ({num_agents}).")
        self.neighbours, self.catch_radius = neighbours, catch_radius
        self.half_side = (area_per_agent * num_agents) ** 0.5 / 2
        self.working_bytes = 12 * num_agents**2
        each = Box(-1, 1, (3 + 2 * 3 * neighbours,)), Box(-1, 1, (2,))
        self.groups = {"taggers": Group(self.taggers, *each), "runners": Group(num_agents - self.taggers, *each)}
        speeds = [tagger_speed] * self.taggers + [runner_speed] * (num_agents - self.taggers)
        self.register_buffer("speed", torch.tensor(speeds)[:, None], persistent=False)
        self.register_buffer("position", torch.zeros(num_envs, num_agents, 2))
        self.register_buffer("playing", torch.ones(num_envs, num_agents, dtype=torch.bool))

    def reset(self, mask: Tensor) -> None:
        start = self.half_side * (2 * torch.rand_like(self.position) - 1)
        self.position = torch.where(mask[:, None, None], start, self.position)
        self.playing = self.playing | mask[:, None]

    def active(self) -> Tensor:
        return self.playing

    def step(self, action: dict[str, Tensor]) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        velocity = torch.cat([action["taggers"], action["runners"]], dim=1)
        velocity = self.speed * velocity / velocity.square().sum(2, keepdim=True).sqrt().clamp(min=1)
        self.position = (self.position + velocity * self.playing[..., None]).clamp(-self.half_side, self.half_side)

        taggers, runners = self.position[:, : self.taggers], self.position[:, self.taggers :]
        squared, nearest = _squared_distances(runners, taggers).min(2)
        caught = (squared < self.catch_radius**2) & self.playing[:, self.taggers :]
        catches = torch.zeros_like(taggers[..., 0]).scatter_add(1, nearest, caught.float())
        self.playing = self.playing & ~pad(caught, (self.taggers, 0))
        return torch.cat([catches, -caught.float()], dim=1), ~self.playing[:, self.taggers :].any(1)

    def observe(self) -> dict[str, Tensor]:  # type: ignore[override]
        taggers, runners = slice(None, self.taggers), slice(self.taggers, None)
        return {"taggers": self._view(taggers, runners, 1.0), "runners": self._view(runners, taggers, -1.0)}

    def _view(self, team: slice, opponents: slice, role: float) -> Tensor:
        place = self.position[:, team] / self.half_side
        others = [self._nearest(team, opponents), self._nearest(team, team)]
        return torch.cat([place, torch.full_like(place[..., :1], role), *others], dim=2)

    def _nearest(self, team: slice, others: slice) -> Tensor:
        """For each neighbour, the direction to it and 1 / (1 + its distance). Zeros where there is none."""
        here, there = self.position[:, team], self.position[:, others]
        hidden = ~self.playing[:, None, others]
        if team == others:
            hidden = hidden | torch.eye(here.shape[1], dtype=torch.bool, device=here.device)
        count = min(self.neighbours, there.shape[1])
        squared, index = _squared_distances(here, there).masked_fill(hidden, torch.inf).topk(count, largest=False)
        offset = there.take_along_dim(index.flatten(1)[..., None], dim=1).unflatten(1, (-1, count)) - here[:, :, None]
        distance = squared.sqrt()[..., None]
        seen = torch.cat([offset / (distance + 1e-6), 1 / (1 + distance)], dim=3)
        return pad(seen.flatten(2), (0, 3 * (self.neighbours - count)))

    def render(self) -> np.ndarray:
        scale = _PIXELS / (2 * (self.half_side + self.catch_radius))
        radius = max(2, round(scale * self.catch_radius / 2))
        rows, columns = np.nonzero(np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1]) <= radius)
        image = np.full((_PIXELS, _PIXELS, 3), 245, np.uint8)
        corners = (self.position[0].cpu().numpy() * scale + _PIXELS / 2).round().astype(int) - radius
        playing = self.playing[0].tolist()
        for agent in sorted(range(len(playing)), key=lambda agent: (playing[agent], -agent)):
            colour = _TAGGER if agent < self.taggers else _RUNNER if playing[agent] else _CAUGHT
            x, y = corners[agent]
            image[(rows + y).clip(0, _PIXELS - 1), (columns + x).clip(0, _PIXELS - 1)] = colour
        return image


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """[N, A, 2] and [N, B, 2] -> [N, A, B]."""
    return (a[:, :, None, 0] - b[:, None, :, 0]).square() + (a[:, :, None, 1] - b[:, None, :, 1]).square()
