"""A record of the current episodes' inputs, for models whose state MuJoCo can neither give out nor take back."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from mujoco import batch
from torch import Tensor

from noeira_cli.envs.physics.simulations import Simulations

MAX_STEPS = 100_000
"""The longest episode that can be played again. It bounds the memory of a task that never resets its physics."""
_PREFIX = "journal."


class _Step(NamedTuple):
    substeps: int
    written: np.ndarray
    """A mask of the entries of the state that the task wrote before the step: usually the controls."""
    values: np.ndarray
    """[written entries, simulations]."""


class Journal:
    """Holds each simulation's start state and all that was written to it since. Playing that again restores it."""

    def __init__(self, simulations: Simulations) -> None:
        self._batch = simulations
        self._start, self._latest = simulations.state.copy(), simulations.state.copy()
        self._age = np.zeros(simulations.count, np.int64)
        self._steps: deque[_Step] = deque(maxlen=MAX_STEPS)

    def restarted(self, chosen: np.ndarray) -> None:
        """Record that these simulations were just cleared and given their start states."""
        self._start[chosen] = self._latest[chosen] = self._batch.state[chosen]
        self._age[chosen] = 0
        for _ in range(len(self._steps) - self._age.max()):
            self._steps.popleft()

    def step(self, substeps: int) -> None:
        """Step every simulation, and record it."""
        state = self._batch.state
        written = (state.view(np.int64) != self._latest.view(np.int64)).any(axis=0)  # by bits: -0.0 wakes a body
        self._steps.append(_Step(substeps, written, state.T[written]))
        self._age += 1
        try:
            self._batch.step(substeps)
        finally:
            self._latest[:] = state

    def state_dict(self) -> dict[str, Tensor]:
        """The record, as tensors."""
        count, width = self._start.shape
        arrays = {
            "start": self._start,
            "latest": self._latest,
            "age": self._age,
            "substeps": np.array([step.substeps for step in self._steps], np.int64),
            "written": np.array([step.written for step in self._steps], bool).reshape(-1, width),
            "values": np.concatenate([np.zeros((0, count)), *(step.values for step in self._steps)]),
        }
        return {_PREFIX + name: torch.tensor(array) for name, array in arrays.items()}

    def play(self, saved: dict[str, Tensor], restart: Callable[[np.ndarray, np.ndarray], None]) -> bool:
        """Play a saved record, and return whether it led to the saved state. `restart` takes ids and their states."""
        record = {name.removeprefix(_PREFIX): one.numpy() for name, one in saved.items() if name.startswith(_PREFIX)}
        if not record or record["start"].shape != self._start.shape:
            return False
        self._start[:], self._latest[:], self._age[:] = record["start"], record["latest"], record["age"]
        values = np.split(record["values"], np.cumsum(record["written"].sum(axis=1)))
        self._steps = deque(map(_Step, record["substeps"].tolist(), record["written"], values), MAX_STEPS)
        restart(np.arange(len(self._age)), self._start)
        for index, step in enumerate(self._steps):
            playing = np.flatnonzero(self._age >= len(self._steps) - index)
            self._batch.state[np.ix_(playing, step.written)] = step.values.T[playing]
            try:
                self._batch.step(step.substeps, playing)
            except batch.SimulationError:
                return False
        return np.array_equal(self._batch.state, self._latest, equal_nan=True)
