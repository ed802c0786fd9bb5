"""MuJoCo's batch of simulations, through its C API, and the number of threads that step it."""

import ctypes
import weakref
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_void_p

import mujoco
import numpy as np
from mujoco import _batch, batch

from noeira_cli.errors import UsageError
from noeira_cli.system.threads import thread_count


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
NO_STAGE, VELOCITY_STAGE = mujoco.mjtStage.mjSTAGE_NONE.value, mujoco.mjtStage.mjSTAGE_VEL.value
_ALL_STAGES = mujoco.mjtStage.mjSTAGE_ACC.value
_CALLBACKS = ("passive", "control", "contactfilter", "sensor", "time", "act_dyn", "act_gain", "act_bias")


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

    def step(self, substeps: int, ids: np.ndarray | None = None, stage: int = NO_STAGE) -> None:
        """Call `mj_step` so many times, and then compute the stages up to `stage`."""
        self._call(_C.mjb_step, ids, substeps, stage)

    def forward(self, ids: np.ndarray) -> None:
        """Call `mj_forward`."""
        self._call(_C.mjb_forward, ids, _ALL_STAGES)

    def reset(self, ids: np.ndarray) -> None:
        """Call `mj_resetData`."""
        self._call(_C.mjb_reset, ids, None, NO_STAGE)

    def set_const(self, ids: np.ndarray) -> None:
        """Call `mj_setConst`."""
        self._call(_C.mjb_setConst, ids)

    def post_constraint(self) -> None:
        """Call `mj_rnePostConstraint` on what the last call left, in a persistent batch."""
        self._call(_C.mjb_apply, None, _C.mj_rnePostConstraint, None, 0)  # it ignores the last two of four arguments
        self._call(_C.mjb_forward, None, NO_STAGE)  # this computes nothing, and refreshes the outputs

    def _call(self, function: "ctypes._NamedFuncPointer", ids: np.ndarray | None, *more: object) -> None:
        if ids is None:
            failures = function(self._handle.address, None, self.count, *more)
        else:
            ids = np.ascontiguousarray(ids, np.intc)
            failures = len(ids) and function(self._handle.address, ids.ctypes.data, len(ids), *more)
        if failures:
            failed = np.flatnonzero(self._status) if ids is None else ids[self._status[ids] != 0]
            raise batch.SimulationError(failed, _C.mjb_error(self._handle.address, int(failed[0])).decode())
