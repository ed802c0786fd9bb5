"""The native back end: MuJoCo's C engine on a thread pool, reached through its C API."""

import contextlib
import ctypes
import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_void_p
from typing import Any, NamedTuple

import mujoco
import numpy as np
import torch
from mujoco import _batch, batch
from torch import Tensor

from noeira_cli.envs.physics.base import AFTER_CONSTRAINT, STATE, Physics, has_hidden_state
from noeira_cli.envs.physics.models import quiet
from noeira_cli.errors import UsageError
from noeira_cli.system.graph_breaks import on_host
from noeira_cli.system.threads import thread_count

_WARNING = mujoco.mjtWarning
_FATAL = [int(_WARNING.mjWARN_BADQPOS), int(_WARNING.mjWARN_BADQVEL), int(_WARNING.mjWARN_BADQACC)]
_FATAL += [int(_WARNING.mjWARN_BADCTRL)]
_NO_STAGE, _VELOCITY_STAGE = mujoco.mjtStage.mjSTAGE_NONE.value, mujoco.mjtStage.mjSTAGE_VEL.value
_ALL_STAGES = mujoco.mjtStage.mjSTAGE_ACC.value
_CALLBACKS = ("passive", "control", "contactfilter", "sensor", "time", "act_dyn", "act_gain", "act_bias")
MAX_STEPS = 100_000
"""The longest episode that a `Journal` plays again. It bounds the memory of a task that never resets its physics."""
_PREFIX = "journal."
_NOT_RESTORED = "The state of the model's sleeping bodies, IPC contacts or plugins is not restored"


class NativePhysics(Physics):
    """Simulates with the C engine, in float64 on the CPU. The state's tensors are views of the engine's memory."""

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
                    self._batch.step(substeps, stage=_VELOCITY_STAGE if self.fields_are_current else _NO_STAGE)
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
        self.inexact_because = None if exact else _NOT_RESTORED

    def _expand(self, name: str, nominal: np.ndarray) -> Tensor:
        values = self._batch.expand(name, nominal)
        values[:] = nominal
        return torch.from_numpy(values)

    def _refresh_constants(self, mask: Tensor) -> None:
        self._batch.set_const(np.flatnonzero(mask.numpy()))


class _Config(ctypes.Structure):
    _fields_ = (("nthread", c_int), ("persistent", c_bool), ("room_for_later_fields", ctypes.c_int64 * 32))


def _load_library() -> ctypes.CDLL:
    """The MuJoCo that Python has loaded, with the signatures that mujoco.h gives."""
    library, some, sizes = ctypes.CDLL(_batch.__file__), (c_void_p, c_int), (POINTER(c_int), POINTER(c_int))
    signatures = {
        "defaultConfig": (None,),
        "makeBatch": (c_void_p, c_int, c_void_p, c_char_p, c_int),
        "deleteBatch": (None,),
        "nstate": (c_int,),
        "state": (c_void_p,),
        "stateComponent": (c_void_p, c_int, POINTER(c_int)),
        "warning": (c_void_p,),
        "status": (c_void_p,),
        "error": (c_char_p, c_int),
        "output": (c_void_p, c_char_p, *sizes),
        "expand": (c_void_p, c_char_p, *sizes),
        "step": (c_int, *some, c_int, c_int),
        "forward": (c_int, *some, c_int),
        "reset": (c_int, *some, c_void_p, c_int),
        "setConst": (c_int, *some),
        "apply": (c_int, *some, c_void_p, c_void_p, c_int),
    }
    for name, (result, *after_the_first) in signatures.items():
        function = getattr(library, f"mjb_{name}")
        function.restype, function.argtypes = result, (c_void_p, *after_the_first)
    return library


_C = _load_library()


class _Handle:
    """Frees a batch once nothing refers to it, or to any array in its memory."""

    def __init__(self, address: int) -> None:
        self.address = address
        weakref.finalize(self, _C.mjb_deleteBatch, address).atexit = False


class Simulations:
    """Like `mujoco.batch.Batch`, which has no way to run a function of MuJoCo's, such as `post_constraint`, on all.

    Arrays are views of MuJoCo's memory, with simulations on axis 0. `ids` are in rising order, and None is all.
    With `persistent`, each simulation keeps a whole MjData. A call in which some fail raises `SimulationError`.
    """

    def __init__(self, model: mujoco.MjModel, count: int, persistent: bool) -> None:
        for name in _CALLBACKS:
            callback = getattr(mujoco, f"get_mjcb_{name}")()
            if callback is not None and not isinstance(callback, ctypes._CFuncPtr):  # type: ignore[attr-defined]
                raise UsageError(f"MuJoCo's threads cannot call Python. Remove the callback: set_mjcb_{name}(None).")
        config, error = _Config(), ctypes.create_string_buffer(1000)
        _C.mjb_defaultConfig(byref(config))
        config.nthread, config.persistent = min(thread_count(), count), persistent
        if not (address := _C.mjb_makeBatch(model._address, count, byref(config), error, len(error))):
            raise UsageError(f"MuJoCo cannot simulate {count:,} copies of this model: {error.value.decode()}")
        self._handle, self.count, self.persistent, self.threads = _Handle(address), count, persistent, config.nthread
        self.state = self._view(_C.mjb_state(address), np.float64, _C.mjb_nstate(address))
        """Each simulation's integration state. It may be written."""
        warnings = self._view(_C.mjb_warning(address), np.intc, 2 * mujoco.mjtWarning.mjNWARNING.value)
        self.warnings = warnings[:, 1::2]
        """How often each kind of `mjtWarning` has arisen."""
        self._status = self._view(_C.mjb_status(address), np.intc, 1)[:, 0]

    def _view(self, address: int, dtype: type | np.dtype, width: int) -> np.ndarray:
        memory = (ctypes.c_byte * (self.count * width * np.dtype(dtype).itemsize)).from_address(address)
        memory.handle = self._handle  # type: ignore[attr-defined]
        return np.frombuffer(memoryview(memory), dtype).reshape(self.count, width)

    def state_field(self, name: str, like: np.ndarray) -> np.ndarray:
        """The columns of `state` that are an MjData field, shaped as `like`."""
        size = c_int()
        first = _C.mjb_stateComponent(self._handle.address, int(batch._STATE_FIELDS[name]), byref(size))
        start = (first - self.state.ctypes.data) // self.state.itemsize
        return self.state[:, start : start + size.value].reshape(self.count, *like.shape)

    def output(self, name: str, like: np.ndarray) -> np.ndarray:
        """A derived MjData field, which every later call refreshes."""
        return self._field(_C.mjb_output, name, like)

    def expand(self, name: str, like: np.ndarray) -> np.ndarray:
        """Give each simulation its own values of an MjModel field, and return them."""
        return self._field(_C.mjb_expand, name, like)

    def _field(self, find: "ctypes._NamedFuncPointer", name: str, like: np.ndarray) -> np.ndarray:
        size, item_bytes = c_int(), c_int()
        address = find(self._handle.address, name.encode(), byref(size), byref(item_bytes))
        if not address or size.value * item_bytes.value != like.nbytes:
            raise UsageError(f"MuJoCo cannot keep {name} for each simulation, since its size is not fixed.")
        return self._view(address, like.dtype, like.size).reshape(self.count, *like.shape)

    def step(self, substeps: int, ids: np.ndarray | None = None, stage: int = _NO_STAGE) -> None:
        """Call `mj_step` so many times, and then compute the stages up to `stage`."""
        self._call(_C.mjb_step, ids, substeps, stage)

    def forward(self, ids: np.ndarray) -> None:
        """Call `mj_forward`."""
        self._call(_C.mjb_forward, ids, _ALL_STAGES)

    def reset(self, ids: np.ndarray) -> None:
        """Call `mj_resetData`."""
        self._call(_C.mjb_reset, ids, None, _NO_STAGE)

    def set_const(self, ids: np.ndarray) -> None:
        """Call `mj_setConst`."""
        self._call(_C.mjb_setConst, ids)

    def post_constraint(self) -> None:
        """Call `mj_rnePostConstraint` on what the last call left, in a persistent batch."""
        self._call(_C.mjb_apply, None, _C.mj_rnePostConstraint, None, 0)  # it ignores the last two of four arguments
        self._call(_C.mjb_forward, None, _NO_STAGE)  # this computes nothing, and refreshes the outputs

    def _call(self, function: "ctypes._NamedFuncPointer", ids: np.ndarray | None, *more: object) -> None:
        if ids is None:
            failures = function(self._handle.address, None, self.count, *more)
        else:
            ids = np.ascontiguousarray(ids, np.intc)
            failures = len(ids) and function(self._handle.address, ids.ctypes.data, len(ids), *more)
        if failures:
            failed = np.flatnonzero(self._status) if ids is None else ids[self._status[ids] != 0]
            raise batch.SimulationError(failed, _C.mjb_error(self._handle.address, int(failed[0])).decode())


class _Step(NamedTuple):
    substeps: int
    written: np.ndarray
    """A mask of the entries of the state that the task wrote before the step: usually the controls."""
    values: np.ndarray
    """[written entries, simulations]."""


class Journal:
    """A record of the current episodes' inputs, for models whose state MuJoCo can neither give out nor take back.

    It holds each simulation's start state and all that was written to it since. Playing that again restores it.
    """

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
