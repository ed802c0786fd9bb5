"""Puts a dataset into a replay, by the path that the agent's own steps take."""

import functools
from typing import Any

import torch
from torch import Tensor

from noeira_cli.datasets.dataset import Dataset
from noeira_cli.datasets.files import MASKS
from noeira_cli.replay.experience import Experience
from noeira_cli.spaces.batches import with_mask
from noeira_cli.training.learners.base import Outcome
from noeira_cli.training.learners.off_policy import OffPolicyLearner


@torch.no_grad()
def fill(experience: Experience, dataset: Dataset, learner: OffPolicyLearner) -> None:
    """Store all the data, as if each of the replay's environments had played some of its episodes.

    The agent and its normaliser see it too. The run's count of steps does not move.
    """
    device, lanes = learner.step.device, experience.copies
    memory = torch.zeros(lanes, learner.agent.layout.memory_size, device=device)
    past = torch.zeros(lanes, learner.inputs.past_size, device=device)
    for piece in dataset.pieces():
        arrays = {name: torch.from_numpy(array).to(device) for name, array in piece.arrays.items()}
        first, end = piece.lanes(lanes)
        steps = int((end - first).max()) + experience.replay.span - 1  # the last rows leave the replay's window so
        rows = torch.from_numpy(first).to(device) + torch.arange(steps, device=device)[:, None]
        in_use = rows < torch.from_numpy(end).to(device)
        for index, valid in zip(rows * in_use, in_use, strict=True):
            taken = {name: array.index_select(0, index) for name, array in arrays.items()}
            obs, next_obs = map(functools.partial(_observation, taken), ("obs", "next_obs"), MASKS)
            # Padding is one episode that has terminated, and so needs no frames.
            ending = taken["terminated"] | ~valid, taken["done"] & valid, valid
            outcome = Outcome(obs, taken["reward"] * valid, next_obs, *ending)
            learner.keep(experience, outcome, taken["action"], memory, past)
            memory.masked_fill_(taken["done"][:, None], 0)
        experience.end_episodes()
        memory.zero_()
        past.zero_()


def _observation(taken: dict[str, Tensor], kind: str, mask: str) -> Any:
    groups = {name.partition("/")[2]: part for name, part in taken.items() if name.startswith(f"{kind}/")}
    return with_mask(groups or taken[kind], taken.get(mask))
