"""Refuses to record a kernel whose Python code has effects of its own, which a replay of its operators would lack."""

import contextlib
import functools
import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from noeira_cli.kernels import places
from noeira_cli.kernels.python_state import Entry, PythonState

KEEP_IN_BUFFER = "Keep such state in a buffer (register_buffer), and change that in place."
CHANGE_IN_PLACE = "Change a parameter or buffer in place, as with x.copy_(new) or x += step."
DRAW_FROM_TORCH = "Draw from torch's global generator, as torch.rand_like does."
_MOST_NAMED = 8

_CLOCKS = [getattr(time, name + unit) for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")]
_UNREPEATABLE = {*_CLOCKS, os.urandom}
_RANDOM_SEEDING = ("urandom", "default_rng", "RandomState", "SystemRandom", "secrets")
_LEADS_THERE = {*(clock.__name__ for clock in _CLOCKS), *_RANDOM_SEEDING}


class FrozenStateError(RuntimeError):
    """A kernel must run as it is written. The message names what a recording would freeze, and the fix."""


def listed(names: Iterable[object]) -> str:
    """Join names for a message, each once, and cut a long list short."""
    each = list(dict.fromkeys(map(str, names)))
    if len(each) > _MOST_NAMED:
        each[_MOST_NAMED - 1 :] = [f"{len(each) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(each[:-1]), each[-1]]))


def global_generators() -> list[places.Place]:
    """Snapshots of the generators that `numpy.random.rand`, `random.random` and their kin draw from."""
    return [places.in_generator("numpy.random", np.random), places.in_generator("the module `random`", random)]


class Inspection:
    """Around the recording of a kernel: raises FrozenStateError if it changed Python state, and puts that back."""

    def __init__(self, owner: nn.Module, function: Callable[[], Any] | None = None) -> None:
        self.state = PythonState(owner, function)
        self._generators = global_generators()
        self._seed, self._torch_state = torch.initial_seed(), torch.get_rng_state()
        self._faults: dict[str, list[object]] = {}

    def report(self, template: str, subject: object) -> None:
        """Note a fault. Those with one template are told in one sentence, with their subjects in place of `{}`."""
        self._faults.setdefault(template, []).append(subject)

    def name(self, value: Any) -> str:
        """What a user calls an object."""
        return self.state.paths.get(id(value)) or f"a {type(value).__name__}"

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Record or warm up the kernel in this block."""
        failure = None
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(register_optimizer_step_pre_hook(self._refuse_optimiser).remove)
                self._protect(stack)
                # These two slow a trace, so they are used only where they can find something.
                names = {name for code in self.state.users_code for name in code.co_names}
                if names & _LEADS_THERE:
                    stack.enter_context(profiled(self._see_call))
                if "Generator" in names or any(isinstance(one, torch.Generator) for one in self.state.found):
                    stack.enter_context(_OwnGenerators(lambda own: self._report_draw(self.name(own))))
                yield
        except Exception as error:
            failure = error
            self._name_plain_tensor(error)
        finally:
            self._report_changes()
        if self._faults:
            sentences = (template.format(listed(subjects)) for template, subjects in self._faults.items())
            raise FrozenStateError(" ".join(sentences)) from failure
        if failure is not None:
            raise failure

    def _report_changes(self) -> None:
        drawn = [Entry(place, None) for place in self._generators if place.differences()]
        for entry in (*self.state.changes(), *drawn):
            if entry.place.random:
                self._report_draw(entry)
            else:
                self._report_state(entry)
        if torch.initial_seed() != self._seed:
            self.report("It calls {}, which it would do only once. Leave seeding to the run.", "torch.manual_seed")
            torch.set_rng_state(self._torch_state)
        self.state.restore()
        for place, _ in drawn:
            place.put(place.before)

    def _report_draw(self, subject: object) -> None:
        self.report(f"It draws from {{}}, which a recording cannot do at each call. {DRAW_FROM_TORCH}", subject)

    def _report_state(self, subject: object) -> None:
        self.report(f"It changes {{}}, which is Python state, and would stand still. {KEEP_IN_BUFFER}", subject)

    def _protect(self, stack: contextlib.ExitStack) -> None:
        """Until `stack` closes, keep the kernel from changing what could not be put back."""
        for value in self.state.found:
            if isinstance(value, np.ndarray) and value.nbytes > places.LARGEST_COPY and value.flags.writeable:
                value.flags.writeable = False
                stack.callback(setattr, value.flags, "writeable", True)
            elif isinstance(value, functools._lru_cache_wrapper):
                stack.callback(_forget_if_grown, value, value.cache_info().misses)
        hidden = {id(value) for value in self.state.found if self.state.is_iterator(value)}
        for place in self.state.places if hidden else ():
            if iterators := {key: one for key, one in place.before.items() if id(one) in hidden}:
                tripwires = {key: _Tripwire(self._report_state, self.name(one)) for key, one in iterators.items()}
                place.put(place.before | tripwires)
                stack.callback(_replace, place, tripwires, iterators)

    def _refuse_optimiser(self, optimiser: torch.optim.Optimizer, *_: Any) -> NoReturn:
        template = "It steps {}, an optimiser of torch.optim, whose state is in Python. Use noeira_cli.Adam."
        self.report(template, self.name(optimiser))
        raise FrozenStateError

    def _see_call(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "c_call" and callee in _UNREPEATABLE:
            while frame.f_back and frame.f_globals.get("__name__") in ("random", "secrets"):
                frame = frame.f_back
            if self.state.is_users(frame.f_globals):
                where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                if callee is os.urandom:
                    template = f"It draws from a new generator at {{}}, which it would do only once. {DRAW_FROM_TORCH}"
                else:
                    template = "It reads the clock at {}, which would stand still. Count steps instead."
                self.report(template, where)

    def _name_plain_tensor(self, error: Exception) -> None:
        """If tracing met a tensor that had no stand-in, find which in the frames that raised."""
        if "convert all Tensors to FakeTensors" not in str(error):
            return
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        values = (value for frame in reversed(frames) for value in frame.f_locals.values())
        tensor = next((value for value in values if type(value) in (Tensor, nn.Parameter)), None)
        registered = tensor is not None and self.state.is_registered(tensor)
        for place in self.state.places if tensor is not None else ():
            for key, value in place.before.items():
                if value is not tensor or (place.registered and registered):
                    continue
                if place.registered:
                    fault = "whose module is not registered, and so not saved"
                    fix = "Hold modules in attributes, an nn.ModuleList or an nn.ModuleDict."
                elif registered:
                    fault = "a second reference to a parameter or buffer"
                    fix = "Reach it through its module at each call, as with module.parameters()."
                else:
                    fault = "a tensor that is neither a parameter nor a buffer"
                    fix = f'Create it with self.register_buffer("{key if place.named else "NAME"}", ...).'
                return self.report(f"It uses {{}}, {fault}. {fix}", place.label(key))
        self.report("It uses {} that is neither a parameter nor a buffer. Create it with register_buffer.", "a tensor")


class _OwnGenerators(TorchFunctionMode):
    """Reports each call that is given a generator, since a draw on fake tensors leaves no mark on it."""

    def __init__(self, report: Callable[[torch.Generator], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in (*args, *(kwargs or {}).values()):
            if isinstance(value, torch.Generator) and value is not torch.default_generator:
                self._report(value)
        return func(*args, **(kwargs or {}))


class _Tripwire:
    """Stands in for an iterator, which could not be wound back."""

    def __init__(self, report: Callable[[str], None], name: str) -> None:
        self._report = functools.partial(report, name)

    def __iter__(self) -> "_Tripwire":
        return self

    def __next__(self, *_: Any) -> NoReturn:
        self._report()
        raise FrozenStateError

    send = __next__


def _replace(place: places.Place, old: dict[Any, Any], new: dict[Any, Any]) -> None:
    by_id = {id(old[key]): new[key] for key in old}
    place.put({key: by_id.get(id(value), value) for key, value in place.get().items()})


def _forget_if_grown(cached: Any, misses: int) -> None:
    """Empty a `functools.cache` that may now hold fake tensors."""
    if cached.cache_info().misses != misses:
        cached.cache_clear()


@contextlib.contextmanager
def profiled(see: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Within the block, `see` is told of every call that this thread makes."""
    before = sys.getprofile()
    sys.setprofile(see)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
