"""Hindsight experience replay (Andrychowicz et al., 2017)."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.errors import log
from noeira_cli.replay.base import GoalReplay, Goals, Layout, Transitions
from noeira_cli.replay.uniform import Batch, UniformReplay
from noeira_cli.settings import Count, Natural
from noeira_cli.system import imports

_WIDTH_STEP = 32


class InfoStore(nn.Module):
    """A ring of `length` steps, with a string of bytes for each environment. It widens to fit the longest."""

    def __init__(self, length: int, copies: int) -> None:
        super().__init__()
        self.table, self.steps = np.zeros((length, copies), "S1"), 0

    def add(self, encoded: np.ndarray) -> None:
        """Keep one step of every environment."""
        if encoded.itemsize > self.table.itemsize:
            self._resize(-(-encoded.itemsize // _WIDTH_STEP) * _WIDTH_STEP)
        self.table[self.steps % len(self.table)] = encoded
        self.steps += 1

    def _resize(self, width: int) -> None:
        wider = np.zeros(self.table.shape, f"S{width}")  # its memory is only touched as it fills
        wider[: self.steps] = self.table[: self.steps]
        self.table = wider

    def read(self, age: Tensor, env: Tensor) -> list[bytes]:
        """The entries from `age` steps before the newest. Older rows than it has, such as preloaded ones, get none."""
        time = self.steps - 1 - age.cpu().numpy()
        return np.where(time >= 0, self.table[time % len(self.table), env.cpu().numpy()], b"").tolist()

    def saved_tensors(self) -> list[Tensor]:
        """The used part, as bytes that share its memory."""
        return [torch.from_numpy(self.table[: self.steps].view(np.uint8))]

    def clear(self) -> None:
        """Discard everything."""
        self.steps = 0

    def get_extra_state(self) -> dict[str, Any]:
        return {"steps": self.steps, "width": self.table.itemsize}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["width"] != self.table.itemsize:
            self._resize(state["width"])
        self.steps = state["steps"]


_TOLERATED_SHARE = 0.05
"""Goals are stored as float32, so a few rewards may differ from the environment's at the edge of a threshold."""
_NONE_SEEN = -1e30


class HindsightReplay(UniformReplay, GoalReplay):
    """Of every `goals` + 1 sampled transitions, `goals` are given a goal that their own episode went on to achieve.

    Every step gets a row, so the row of environment e at time t is (t mod length) × copies + e.

    A relabelled transition ends its episode if its new goal would have, or if something other than the real goal did.
    In `version` 1, which older runs have, it keeps its ending, and its reward gets an empty `info`.
    """

    versioned: ClassVar[bool] = True
    gives_steps = False
    best_rewards: Tensor
    """The highest reward for a real goal among the steps that went on, and among those that terminated."""
    starts: Tensor
    usable: Tensor
    ends: Tensor
    episode_start: Tensor
    staged_index: Tensor
    staged: Tensor
    cursor: Tensor

    def __init__(
        self,
        layout: Layout,
        capacity: Count = 1_000_000,
        n_step: Literal[1] = 1,
        goals: Natural = 4,
        strategy: Literal["future", "final"] = "future",
        reward: str | None = None,
        version: Literal[1, 2] = 2,
    ) -> None:
        self.copies, self.length = layout.copies, capacity // layout.copies
        super().__init__(layout, self.length * self.copies, n_step)
        self.share, self.strategy, self.reward_spec = goals / (goals + 1), strategy, reward
        self.register_buffer("starts", torch.zeros(self.capacity, dtype=torch.int64), persistent=False)
        self.register_buffer("usable", torch.zeros(self.capacity, dtype=torch.bool), persistent=False)
        # Each episode's latest time, by its start. It is twice as long, as an episode outlives its first rows.
        self.register_buffer("ends", torch.zeros(2 * self.capacity, dtype=torch.int64), persistent=False)
        self.register_buffer("episode_start", torch.zeros(self.copies, dtype=torch.int64))
        self.changes_endings = version > 1 and goals > 0
        self.infos: InfoStore | None = None
        if self.changes_endings:
            self.register_buffer("best_rewards", torch.full((2,), _NONE_SEEN))
        self._keeps_infos = version > 1

    @staticmethod
    def checked_settings(settings: dict[str, Any]) -> dict[str, Any]:
        """Make the path of `replay.reward` absolute."""
        return settings | {"reward": imports.absolute(settings["reward"])} if settings.get("reward") else settings

    def connect(self, goals: Goals, batches: int, batch_size: int) -> None:
        self.goals, self._goal_size, device = goals, math.prod(goals.shape), self.rows.device
        if goals.send_infos_to is not None and self._keeps_infos:
            self.infos = InfoStore(self.length, self.copies)
            goals.send_infos_to(self.infos.add)
        if not goals.on_device:
            staged = torch.zeros(batches, batch_size, self._goal_size + 2, device=device)
            self.register_buffer("staged", staged, persistent=False)
            self.register_buffer("staged_index", torch.zeros_like(staged[..., 0]).long(), persistent=False)
            self.register_buffer("cursor", torch.zeros(1, dtype=torch.int64, device=device), persistent=False)

    def add(self, new: Transitions) -> Tensor:
        time, env = self.added // self.copies, torch.arange(self.copies, device=self.added.device)
        index = super().add(new._replace(valid=torch.ones_like(new.valid)))
        self.starts[index], self.usable[index] = self.episode_start, new.valid
        self.ends[self._end_slot(self.episode_start, env)] = time.expand(self.copies)
        self.episode_start.copy_(torch.where(new.done, time + 1, self.episode_start))
        return index

    def _end_slot(self, start: Tensor, env: Tensor) -> Tensor:
        return start % (2 * self.length) * self.copies + env

    def _goal(self, index: Tensor, start: int, following: bool) -> Tensor:
        """Read a goal from the observation, or the `following` one, of the rows at `index`."""
        start += sum(self.widths[:3]) if following else 0
        return self.rows[:, start : start + self._goal_size][index]

    def _draw_goals(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Draw rows. Returns their indices, their goals, and which of those are new."""
        index, now = self.draw(count), (self.added // self.copies - 1).clamp(min=0)
        env, time = index % self.copies, now - (now - index // self.copies) % self.length
        later = self.ends[self._end_slot(self.starts[index], env)]
        if self.strategy == "future":
            later = time + torch.randint(2**62, (count,), device=index.device) % (later - time + 1).clamp(min=1)
        reached = self._goal(later % self.length * self.copies + env, self.goals.achieved, following=True)
        relabelled = torch.rand(count, device=index.device) < self.share
        return (
            index,
            torch.where(relabelled[:, None], reached, self._goal(index, self.goals.desired, False)),
            relabelled,
        )

    def _judge(self, function: Callable[..., Tensor], index: Tensor, goal: Tensor) -> Tensor:
        """Apply the task's reward or ending to what the rows at `index` achieved, and these goals."""
        pair = self._goal(index, self.goals.achieved, following=True), goal
        device = index.device if self.goals.on_device else self.goals.task_device
        arguments: list[Any] = [part.to(device).view(-1, *self.goals.shape) for part in pair]
        if (infos := self.infos) is not None:
            age = (self.added // self.copies - 1 - index // self.copies) % self.length
            arguments.append(lambda: infos.read(age, index % self.copies))
        return function(*arguments).float().to(index.device)

    def _for_real_goals(self, function: Callable[..., Tensor], index: Tensor, needed: Tensor, rest: Tensor) -> Tensor:
        """Judge the rows' real goals where that is `needed`. Elsewhere, return the `rest`."""
        goal = self._goal(index, self.goals.desired, following=False)
        if self.goals.on_device:
            return torch.where(needed, self._judge(function, index, goal), rest)
        return rest.masked_scatter(needed, self._judge(function, index[needed], goal[needed])) if needed.any() else rest

    def _relabel(self, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Draw rows. Returns their indices, and each one's goal, reward and whether it terminates."""
        index, goal, relabelled = self._draw_goals(count)
        computed, recorded = self._judge(self.goals.reward, index, goal), self.rows[:, sum(self.widths[:2])][index]
        if not self.goals.on_device:
            _warn_if_different(computed, recorded, ~relabelled & self.usable[index])
        terminated = self.rows[:, -1][index] == 0
        if self.changes_endings:
            reached, reached_real = self._reached(index, goal, computed, relabelled, terminated)
            terminated = torch.where(relabelled, reached | (terminated & ~reached_real), terminated)
        return index, goal, torch.where(relabelled, computed, recorded), terminated

    def _reached(
        self, index: Tensor, goal: Tensor, reward: Tensor, relabelled: Tensor, terminated: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Whether each row's `goal` ends its episode and, for the rows that `terminated`, whether its real one did.

        With no function to ask, goals end episodes once a real ending has paid more than any step that went on. Every
        reward above those steps' is then an ending.
        """
        if (function := self.goals.terminated) is not None:
            ends = self._judge(function, index, goal)
            return ends != 0, self._for_real_goals(function, index, relabelled & terminated, ends) != 0
        real = self._for_real_goals(self.goals.reward, index, relabelled & terminated, reward)
        kinds = torch.stack([~relabelled & ~terminated, terminated]) & self.usable[index]
        self.best_rewards.copy_(self.best_rewards.maximum(torch.where(kinds, real, _NONE_SEEN).amax(1)))
        going_on, ending = self.best_rewards
        shown = (ending > going_on) & (going_on > _NONE_SEEN)
        return shown & (reward > going_on), shown & (real > going_on)

    def host_work(self) -> dict[str, Callable[[], None]]:
        return {} if self.goals.on_device else {"relabel": self.stage}

    def stage(self) -> None:
        """Draw and relabel the batches of a step's updates, on the host. It waits for the device."""
        index, goal, reward, terminated = self._relabel(self.staged_index.numel())
        self.staged.copy_(torch.cat([goal, reward[:, None], terminated[:, None]], dim=1).view_as(self.staged))
        self.staged_index.copy_(index.view_as(self.staged_index))
        self.cursor.zero_()

    def sample(self, batch_size: int, gamma: float, step: Tensor) -> tuple[Batch, Tensor]:
        if self.goals.on_device:
            index, goal, reward, terminated = self._relabel(batch_size)
        else:
            index, staged = self.staged_index[self.cursor][0], self.staged[self.cursor][0]
            goal, reward, terminated = staged[:, :-2], staged[:, -2], staged[:, -1] != 0
            self.cursor.copy_((self.cursor + 1) % len(self.staged))
        batch, start = self.read(index, gamma), self.goals.desired
        obs, next_obs = (
            torch.cat([part[:, :start], goal, part[:, start + self._goal_size :]], dim=1)
            for part in (batch.obs, batch.next_obs)
        )
        discount = gamma * (~terminated).float()
        return Batch(obs, batch.action, reward, next_obs, discount, self.usable[index].float()), index

    def end_episodes(self) -> None:
        self.episode_start.copy_((self.added // self.copies).expand(self.copies))

    def trial_values(self) -> list[tuple[Tensor, Tensor]]:
        usable = self.usable[:256]  # or no row would have any weight
        return [*super().trial_values(), (usable, torch.ones_like(usable))]

    def saved_tensors(self) -> list[Tensor]:
        count = int(self.added)
        infos = [] if self.infos is None else self.infos.saved_tensors()
        return [*super().saved_tensors(), self.starts[:count], self.usable[:count], self.ends[:count], *infos]

    def clear(self) -> None:
        super().clear()
        for tensor in (self.episode_start, self.starts, self.usable, self.ends):
            tensor.zero_()
        if self.infos is not None:
            self.infos.clear()


def _warn_if_different(computed: Tensor, recorded: Tensor, kept: Tensor) -> None:
    if (kept & ~torch.isclose(computed, recorded, atol=1e-4)).sum() > max(1, _TOLERATED_SHARE * int(kept.sum())):
        log.warning(
            "compute_reward does not give the rewards that step gave, so relabelled goals are rewarded differently "
            "from real ones. Apply any change of the reward, such as a wrapper's, in compute_reward too."
        )
