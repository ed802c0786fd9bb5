"""The interface between a task and a physics simulator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np
import torch
from mujoco import batch
from mujoco.batch import MODEL_FIELDS
from torch import Tensor

from noeira_cli.errors import UsageError, suggest
from noeira_cli.spaces.batches import leading

STATE: tuple[str, ...] = tuple(batch._STATE_FIELDS)
"""The fields of MuJoCo's integration state. They are always present, and may be written in place."""

AFTER_CONSTRAINT = frozenset({"cacc", "cfrc_int", "cfrc_ext"})
"""Fields that stepping skips. As in Gymnasium they follow the last substep, and are zero after a reset."""

TOO_LARGE = 1e10
"""mjMAXVAL: a state beyond it has diverged, as in the C engine."""

_SAVED_MODEL = "model."
"""In a state dict, this precedes the name of a per-environment model field."""


def has_hidden_state(model: mujoco.MjModel) -> bool:
    """Whether the next step may depend on more than `STATE`: on what is asleep, IPC's contacts or a plugin's memory."""
    flags = mujoco.mjtEnableBit.mjENBL_SLEEP | mujoco.mjtEnableBit.mjENBL_IPC
    return bool(model.opt.enableflags & int(flags) or model.nplugin)


class Physics(ABC):
    """Many simulations of one model. Fields are tensors named as in MjData: `physics.qpos`.

    `fields` names the derived ones to keep. As in MuJoCo, they lag the state by one substep.
    """

    fields_are_current = False
    """Set this before the first step, and only the fields that depend on accelerations lag, as in dm_control."""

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
        self.model_fields: dict[str, Tensor] = {}
        """The MjModel arrays that each simulation has its own values of. Only `set_model_fields` may write them."""
        self.diverged = torch.zeros(num_envs, dtype=torch.bool, device=device)
        """True for each simulation that diverged in the last step."""
        self.options: dict[str, Any] = {}
        """The further arguments that it was built with."""
        self.inexact_because: str | None = None
        """Why the state that was last loaded will not go on exactly as the saved simulations would have."""

    @abstractmethod
    def step(self, ctrl: Tensor, substeps: int) -> None:
        """Apply `ctrl`, and advance by `substeps` of the model's time steps."""

    @abstractmethod
    def set_state(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> None:
        """Where `mask` is true, clear the simulation, set its state and refresh its derived fields."""

    def check(self) -> None:  # noqa: B027
        """Raise RunError if any step so far was not simulated in full. It may read the device."""

    def traced_tensors(self) -> list[dict[str, Any]]:
        """The dicts that hold its tensors, if `step` can be traced. Otherwise none."""
        return []

    def set_model_fields(self, values: Mapping[str, Tensor], mask: Tensor | None = None) -> None:
        """Give each simulation its own values of some MjModel arrays, such as `body_mass` or `opt.gravity`.

        Each value is [num_envs, ...]. With `mask`, only those simulations change. The constants that MuJoCo derives
        from these arrays are refreshed, and the derived data fields follow at the next `set_state` or `step`.
        """
        added = False
        for name, value in values.items():
            if name not in self.model_fields:
                self.model_fields[name], added = self._expand(name, self._nominal(name)), True
            field = self.model_fields[name]
            if value.shape != field.shape:
                raise UsageError(f"{name} must have shape {list(field.shape)}, not {list(value.shape)}.")
            field.copy_(value if mask is None else torch.where(leading(mask, field), value, field))
        if any(name in mujoco.MjModel._setconst_inputs or name.startswith("opt.") for name in values):
            self._refresh_constants(torch.ones_like(self.diverged) if mask is None or added else mask)

    def _nominal(self, name: str) -> np.ndarray:
        if name not in MODEL_FIELDS:
            hint = suggest(name, MODEL_FIELDS)
            raise UsageError(f"MjModel has no array {name!r} that can vary by simulation. {hint}")
        nominal = np.asarray(attrgetter(name)(self.model))
        if nominal.dtype.kind != "f":
            raise UsageError(f"{name} is part of the model's structure. Only arrays of floats can vary by simulation.")
        return nominal

    @abstractmethod
    def _expand(self, name: str, nominal: np.ndarray) -> Tensor:
        """Return the [num_envs, ...] tensor from which steps will read this model array, filled with `nominal`."""

    @abstractmethod
    def _refresh_constants(self, mask: Tensor) -> None:
        """Do what `mj_setConst` does, for the simulations where `mask` is true."""

    @classmethod  # noqa: B027
    def use_only(cls, device: torch.device) -> None:
        """Keep this process's simulations off every GPU but `device`. Call it before building any."""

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
        whole = AFTER_CONSTRAINT.intersection(self.derived) or has_hidden_state(self.model)
        mjdata = 4 * mujoco.MjData(self.model).nbuffer if whole else 0
        return 3 * sum(value.nbytes for value in self.initial.values()) + mjdata

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of every data field and per-environment model field. Any back end can load it."""
        model_fields = {_SAVED_MODEL + name: tensor for name, tensor in self.model_fields.items()}
        return {name: tensor.clone() for name, tensor in (self.tensors | model_fields).items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Continue from `state_dict`."""
        self.set_model_fields({k.removeprefix(_SAVED_MODEL): v for k, v in state.items() if k.startswith(_SAVED_MODEL)})
        for name, tensor in self.tensors.items():
            tensor.copy_(state[name])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Physics":
        copy = type(self)(self.model, self.num_envs, self.derived, self.device, **self.options)
        copy.fields_are_current = self.fields_are_current
        copy.load_state_dict(self.state_dict())
        return copy
