"""Lets the jobs of one multirun or sweep share their kernels' plans, since tracing is most of a short job's start.

A plan is reused only where all that tracing could read is equal: every Python value, and the layout of every tensor.
"""

import contextlib
import hashlib
import io
import marshal
import operator
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from noeira_cli.kernels.compiler import write_cached
from noeira_cli.kernels.cpu.kernel import Plan
from noeira_cli.kernels.places import SCALARS
from noeira_cli.kernels.plan.views import POSITIONS
from noeira_cli.kernels.python_state import PythonState, is_simulator
from noeira_cli.kernels.trace import tensors_of

FOLDER = "NOEIRA_SHARED_PLANS"
"""The variable that names the jobs' common folder. It lasts no longer than their parent, which makes it."""


class SharedPlans:
    """The plans of one module's kernels, by their names. Make it before any kernel has run."""

    def __init__(self, owner: nn.Module) -> None:
        self.stem: Path | None = None
        # With several ranks, a trace also holds their process group.
        if FOLDER in os.environ and not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            tensors = tensors_of(owner)
            self._objects: list[Any] = [POSITIONS, *owner.modules(), *tensors]
            """What a plan refers to and must not copy. Each job has its own, in the same order."""
            self._places = {_identity(one): index for index, one in enumerate(self._objects)}
            with contextlib.suppress(Exception):  # a user's object may fail in any way, and then nothing is shared
                self.stem = Path(os.environ[FOLDER], self._digest(owner, tensors))

    def get(self, name: str, make: Callable[[], Plan]) -> Plan:
        """Load the kernel's plan if an earlier job has left it, and else make it and leave it."""
        if self.stem is None:
            return make()
        path = Path(f"{self.stem}-{name}")
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            return type("Reader", (pickle.Unpickler,), {"persistent_load": self._find})(file).load()
        plan = make()
        with contextlib.suppress(OSError, pickle.PicklingError, TypeError):
            write_cached(path, _pickled(plan, self._refer))
        return plan

    def _digest(self, owner: nn.Module, tensors: list[Tensor]) -> str:
        state = PythonState(owner)
        users = [[place.before for place in state.places], marshal.dumps(state.users_code)] if state.users_code else []
        modes = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
        return hashlib.sha256(_pickled([tensors, owner, users, modes], self._describe)).hexdigest()

    def _describe(self, value: Any) -> Any:
        """For the digest: what stands for an object that is not to be pickled whole."""
        if isinstance(value, Tensor):  # one that is not the owner's raises, since its values might matter
            layout = value.dtype, value.shape, value.stride(), value.storage_offset(), value.untyped_storage().nbytes()
            return repr((self._places[_identity(value)], layout, value.requires_grad))
        if isinstance(value, type | ModuleType):
            return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}"
        if not is_simulator(value):
            return None
        if id(value) not in self._places:
            self._places[id(value)] = len(self._objects)
            self._objects.append(value)
        return repr((type(value), {k: v for k, v in getattr(value, "__dict__", {}).items() if isinstance(v, SCALARS)}))

    def _refer(self, value: Any) -> int | str | None:
        if isinstance(value, torch._ops.OpOverload):
            return str(value)
        if isinstance(value, MethodType) and id(value.__self__) not in self._places:
            raise pickle.PicklingError("Another job's call would go to a copy of this object.")
        return self._places.get(_identity(value))

    def _find(self, reference: int | str) -> Any:
        return self._objects[reference] if isinstance(reference, int) else operator.attrgetter(reference)(torch.ops)


def _identity(value: Any) -> object:
    """A plan reaches a tensor through its memory alone, so any view of that serves."""
    return ("memory", value.untyped_storage()._cdata) if isinstance(value, Tensor) else id(value)


def _pickled(value: Any, stand_in: Callable[[Any], Any]) -> bytes:
    file = io.BytesIO()
    type("Writer", (cloudpickle.Pickler,), {"persistent_id": staticmethod(stand_in)})(file).dump(value)
    return file.getvalue()
