"""What a task asks of a simulator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import mujoco
import numpy as np
import torch
from torch import Tensor

from noeira_cli.errors import UsageError, suggest

STATE = (
    *("time", "qpos", "qvel", "act", "qacc_warmstart"),
    *("ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat"),
)
"""The fields that determine the next step. They are always present, and may be written in place."""

AFTER_CONSTRAINT = frozenset({"cacc", "cfrc_int", "cfrc_ext"})
"""Fields that stepping skips. As in Gymnasium they follow the last substep, and are zero after a reset."""


class Physics(ABC):
    """Many simulations of one model. Fields are tensors named as in MjData: `physics.qpos`.

    `fields` names the derived ones to keep. As in MuJoCo, they lag the state by one substep.
    """

    name: ClassVar[str]

    def __init__(self, model: mujoco.MjModel, num_envs: int, fields: Sequence[str], device: torch.device) -> None:
        self.model, self.num_envs, self.device = model, num_envs, device
        self.derived = tuple(name for name in dict.fromkeys(fields) if name not in STATE)
        data = mujoco.MjData(model)
        arrays = [name for name in dir(data) if isinstance(getattr(data, name, None), np.ndarray)]
        for name in self.derived:
            if name not in arrays:
                raise UsageError(f"MjData has no array {name!r}. {suggest(name, arrays)}")
        self.initial = {name: np.array(getattr(data, name)) for name in (*STATE, *self.derived)}
        self.tensors: dict[str, Tensor] = {}
        self.diverged = torch.zeros(num_envs, dtype=torch.bool, device=device)
        """Where the last step broke down."""

    @abstractmethod
    def step(self, ctrl: Tensor, substeps: int) -> None:
        """Hold `ctrl` for `substeps` of the model's time steps."""

    @abstractmethod
    def set_state(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> None:
        """Where `mask` is true, clear the simulation, set its state and refresh its derived fields."""

    def __getattr__(self, name: str) -> Tensor:
        if name in self.__dict__.get("tensors", ()):
            return self.tensors[name]
        raise AttributeError(f"Physics has no field {name!r}. List it in MujocoTask's `fields` argument.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("tensors", ()):
            self.tensors[name].copy_(value)  # the simulator holds this memory, so it is never rebound
        else:
            super().__setattr__(name, value)

    def bytes_per_simulation(self) -> int:
        """A rough figure for the memory estimate: the fields, and a whole MjData if each needs one."""
        whole = bool(AFTER_CONSTRAINT.intersection(self.derived))
        return 3 * sum(value.nbytes for value in self.initial.values()) + whole * 4 * mujoco.MjData(self.model).nbuffer

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of every field. Either back end can load it."""
        return {name: tensor.clone() for name, tensor in self.tensors.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Continue from `state_dict`."""
        for name, tensor in self.tensors.items():
            tensor.copy_(state[name])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Physics":
        copy = type(self)(self.model, self.num_envs, self.derived, self.device)
        copy.load_state_dict(self.tensors)
        return copy
