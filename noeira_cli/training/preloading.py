"""`replay.preload`: puts demonstrations into the replay, by the path that the agent's own steps take."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noeira_cli.envs.actions import BoxActions
from noeira_cli.envs.env import Env
from noeira_cli.errors import UsageError, log
from noeira_cli.evaluation import recording
from noeira_cli.evaluation.recording import MASKS, named_parts
from noeira_cli.spaces.batches import with_mask
from noeira_cli.training.learners.base import Learner, Outcome
from noeira_cli.training.learners.off_policy import OffPolicyLearner

_ROUNDING = 1e-4


class Demonstrations:
    """A file of transitions that has been checked against a run's spaces and replay."""

    def __init__(self, path: Path, env: Env, learner: Learner) -> None:
        if not isinstance(learner, OffPolicyLearner):
            raise UsageError("replay.preload needs an agent that learns from a replay, such as agent=sac or agent=dqn.")
        self.env, self.learner, self.where = env, learner, f"replay.preload={path}"
        parts = named_parts("obs", env.obs) | named_parts("next_obs", env.obs)
        parts |= dict.fromkeys(MASKS, env.final_mask) if env.masked else {}
        shapes = {name: tuple(part.shape[1:]) for name, part in parts.items()}
        shapes |= {"action": env.action_space.shape or (), "reward": (), "terminated": (), "truncated": ()}
        arrays = recording.read(path, shapes)
        with path.open("rb") as file:
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.count = len(arrays["reward"])
        if self.count > learner.replay.capacity:
            raise UsageError(f"{self.where} has {self.count:,} transitions. Raise replay.capacity to at least that.")
        log.info(f"replay.preload: {self.count:,} transitions")
        self.fields = {name: torch.from_numpy(arrays[name]).to(part.dtype) for name, part in parts.items()}
        ended, terminated = (arrays[name] != 0 for name in ("truncated", "terminated"))
        ended |= terminated
        ended[-1] = True
        for name in (name for name in parts if name.startswith("obs")):
            jumps = ~np.isclose(arrays[name][1:], arrays[f"next_{name}"][:-1], atol=1e-5).reshape(
                self.count - 1, int(np.prod(shapes[name]))
            ).all(1)
            ended[:-1] |= jumps  # rows that do not follow on must not be joined into a return of several steps
        self.fields |= {"terminated": torch.from_numpy(terminated), "done": torch.from_numpy(ended)}
        self.fields |= {
            "reward": torch.from_numpy(arrays["reward"]).float(),
            "action": self._agents_form(arrays["action"]),
        }

    def _agents_form(self, given: np.ndarray) -> Tensor:
        """Convert actions from the task's units, and refuse any outside its action space."""
        sampler, action = self.env.sampler, torch.from_numpy(given).double().reshape(self.count, -1)
        if isinstance(sampler, BoxActions):
            action = ((action - sampler.centre.cpu()) / sampler.radius.cpu()).nan_to_num(0)
            outside = action.abs() > 1 + _ROUNDING
            action = action.clamp(-1, 1)
        else:
            action = action - sampler.start.cpu()
            outside = (action < 0) | (action >= sampler.sizes.cpu()) | (action != action.round())
        if outside.any():
            row = int(outside.any(1).nonzero()[0])
            raise UsageError(
                f"{self.where}: the action in row {row}, {given[row].tolist()}, is outside {self.env.action_space}. "
                "Give actions in the task's own units."
            )
        return action.float()

    def _lanes(self) -> np.ndarray:
        """Deal whole episodes out to the environments. Returns the row of each step and environment, or -1."""
        lanes: list[list[int]] = [[] for _ in range(self.env.num_envs)]
        ends = np.flatnonzero(self.fields["done"].numpy()) + 1
        for start, end in zip([0, *ends], ends, strict=False):
            min(lanes, key=len).extend(range(start, end))
        steps = max(map(len, lanes)) + self.learner.replay.span - 1  # the last rows leave the replay's window so
        return np.array([lane + [-1] * (steps - len(lane)) for lane in lanes]).T

    @torch.no_grad()
    def load(self) -> None:
        """Fill the replay and the normalisers. The run's count of steps stays at 0."""
        learner, device = self.learner, self.learner.step.device
        for rows in torch.from_numpy(self._lanes().copy()):
            taken = {name: field[rows.clamp(min=0)].to(device) for name, field in self.fields.items()}
            valid = (rows >= 0).to(device)
            learner.action.copy_(taken["action"])
            obs, next_obs = (self._observation(taken, *names) for names in zip(("obs", "next_obs"), MASKS, strict=True))
            ending = taken["terminated"] & valid, taken["done"] | ~valid, valid
            learner.store(Outcome(obs, taken["reward"] * valid, next_obs, *ending))
        learner.step.zero_()
        learner.end_episodes()

    def _observation(self, taken: dict[str, Tensor], name: str, mask: str) -> Any:
        groups = {group.name: taken[f"{name}/{group.name}"] for group in self.env.observation_groups}
        return with_mask(groups or taken[name], taken.get(mask))
