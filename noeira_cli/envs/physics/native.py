"""MuJoCo's C engine on a thread pool."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
import torch
from mujoco import batch
from torch import Tensor

from noeira_cli.envs.physics.base import AFTER_CONSTRAINT, STATE, Physics, has_hidden_state
from noeira_cli.envs.physics.journal import Journal
from noeira_cli.envs.physics.models import quiet
from noeira_cli.envs.physics.simulations import NO_STAGE, VELOCITY_STAGE, Simulations
from noeira_cli.system.graph_breaks import on_host

_WARNING = mujoco.mjtWarning
_FATAL = [int(_WARNING.mjWARN_BADQPOS), int(_WARNING.mjWARN_BADQVEL), int(_WARNING.mjWARN_BADQACC)]
_FATAL += [int(_WARNING.mjWARN_BADCTRL)]


class NativePhysics(Physics):
    """Simulates with the C engine, in float64 on the CPU. The state's tensors are views of the engine's memory."""

    name = "mujoco"

    def __init__(self, model: mujoco.MjModel, num_envs: int, fields: Sequence[str], device: torch.device) -> None:
        super().__init__(model, num_envs, fields, torch.device("cpu"))
        self._late = [name for name in self.derived if name in AFTER_CONSTRAINT]
        # The AFTER_CONSTRAINT fields are computed from a whole MjData, so each simulation must then keep its own.
        self._batch = Simulations(model, num_envs, persistent=bool(self._late) or has_hidden_state(model))
        self._journal = Journal(self._batch) if has_hidden_state(model) else None
        self._blank, self._diverged = self._batch.state[0].copy(), self.diverged.numpy()
        self._outputs = {name: self._batch.output(name, self.initial[name]) for name in self.derived}
        self._arrays = {name: self._batch.state_field(name, self.initial[name]) for name in STATE}
        for name in self.derived:
            self._arrays[name] = np.zeros((num_envs, *self.initial[name].shape), self.initial[name].dtype)
        self.tensors = {name: torch.from_numpy(array) for name, array in self._arrays.items()}

    def traced_tensors(self) -> list[dict[str, Any]]:
        return [self.tensors, self.model_fields, vars(self)]

    def step(self, ctrl: Tensor, substeps: int) -> None:
        on_host(functools.partial(self._step, substeps), self.tensors["ctrl"].copy_(ctrl))

    def _step(self, substeps: int, _: Tensor) -> None:
        diverged = self._diverged
        diverged.fill(False)
        try:
            with quiet():
                if self._journal is not None:
                    self._journal.step(substeps)
                else:
                    self._batch.step(substeps, stage=VELOCITY_STAGE if self.fields_are_current else NO_STAGE)
        except batch.SimulationError as error:
            diverged[error.ids] = True
        # The engine silently restarts a simulation that diverges. Only its warning counters reveal that.
        if np.count_nonzero(self._batch.warnings):
            diverged |= self._batch.warnings[:, _FATAL].any(axis=1)
            self._batch.warnings[:] = 0
        if self._late:
            with contextlib.suppress(batch.SimulationError):  # only for a simulation that has diverged already
                self._batch.post_constraint()
        for name, output in self._outputs.items():
            self._arrays[name][:] = output

    def set_state(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> None:
        chosen = np.flatnonzero(mask.numpy())
        self._clear(chosen)
        self._arrays["qpos"][chosen] = qpos.numpy()[chosen]
        self._arrays["qvel"][chosen] = qvel.numpy()[chosen]
        if self._journal is not None:
            self._journal.restarted(chosen)
        self._forward(chosen)
        for name, output in self._outputs.items():
            self._arrays[name][chosen] = output[chosen]
        for name in self._late:
            self._arrays[name][chosen] = 0

    def _clear(self, chosen: np.ndarray) -> None:
        if self._batch.persistent:
            self._batch.reset(chosen)
        else:  # a simulation's state is just its row, and writing it directly avoids waking the threads
            self._batch.state[chosen] = self._blank

    def _forward(self, chosen: np.ndarray) -> None:
        if len(self._outputs) > len(self._late):
            with quiet():
                self._batch.forward(chosen)

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | (self._journal.state_dict() if self._journal else {})

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        super().load_state_dict(state)
        if self._journal is None:
            return

        def restart(chosen: np.ndarray, rows: np.ndarray) -> None:
            self._clear(chosen)
            self._batch.state[chosen] = rows
            self._forward(chosen)

        loaded = self._batch.state.copy()  # it includes what the task wrote after the last step
        with quiet():
            exact = self._journal.play(state, restart)
        self._batch.state[:], self._batch.warnings[:] = loaded, 0
        if not exact:
            self.inexact_because = "The state of the model's sleeping bodies, IPC contacts or plugins is not restored"

    def _expand(self, name: str, nominal: np.ndarray) -> Tensor:
        values = self._batch.expand(name, nominal)
        values[:] = nominal
        return torch.from_numpy(values)

    def _refresh_constants(self, mask: Tensor) -> None:
        self._batch.set_const(np.flatnonzero(mask.numpy()))
