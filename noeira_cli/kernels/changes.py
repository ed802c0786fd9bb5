"""Finds changes to Python state while a run trains, and whether a kernel reads what changed."""

import contextlib
import itertools
import operator
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from noeira_cli.kernels.freezing import profiled
from noeira_cli.kernels.places import Place
from noeira_cli.kernels.python_state import Entry, PythonState
from noeira_cli.kernels.runner import Kernel
from noeira_cli.kernels.trace import trace

_BY_ANY_NAME = {"getattr", "vars", "__dict__", "globals", "attrgetter", "asdict", "eval"}
_TORCH_LAYERS = ("torch.nn.", "torch.distributions.")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Changes:
    """Tells what has changed since it was made, each thing once. Finding nothing takes tens of microseconds."""

    def __init__(self, *roots: Any) -> None:
        self.state = PythonState(*roots)
        registered = (place for place in self.state.places if place.registered)
        entries = (Entry(place, key) for place in registered for key in place.before)
        self._tensors = {entry: one for entry in entries if (one := entry.place.before[entry.key]) is not None}
        self._index()

    def _index(self) -> None:
        """Lay out the snapshot so that a few calls, each with its loop in C, can compare most of it."""
        watched = [place for place in self.state.places if place.named or not place.ignored]
        self._quick = [place for place in watched if place.table is not None and not place.ignored]
        self._tables = [place.get() for place in self._quick]
        self._lengths = list(map(len, self._tables))
        self._values = [value for table in self._tables for value in table.values()]
        self._others = [place for place in watched if place.table is None or place.ignored]
        self._small = [place for place in self._others if not place.large]
        self._memory = self._where()

    def _where(self) -> list[tuple[int, bool]]:
        tensors = self._tensors.values()
        return list(zip(map(Tensor.data_ptr, tensors), map(_REQUIRES_GRAD, tensors), strict=True))

    def take(self, thorough: bool = True) -> list[Entry]:
        """Return the new changes. Only a `thorough` look takes in large containers and generators."""
        values = itertools.chain.from_iterable(map(dict.values, self._tables))
        same = list(map(len, self._tables)) == self._lengths and all(map(operator.is_, values, self._values))
        among: list[Place] = self._others if thorough else self._small
        changed = self.state.changes(among if same else among + self._quick)
        if (memory := self._where()) != self._memory:
            changed += [one for one, old, new in zip(self._tensors, self._memory, memory, strict=True) if old != new]
        for entry in changed:
            entry.place.ignored.add(entry.key)
            self._tensors.pop(entry, None)
        if changed or not same:
            self._index()
        return changed


class Reads:
    """What a kernel depends on: the tensors and attributes of modules that it uses, and the other names in its code.

    Finding them takes a trace, so it is put off until something has changed. They stay true until one of them does.
    """

    def __init__(self, state: PythonState, owner: nn.Module, kernel: Kernel) -> None:
        self._state, self._names = state, set[Any]()
        self._tensors: set[Entry] = set()
        self._attributes: set[tuple[int, str]] = set()
        ran: dict[CodeType, dict[str, Any]] = {}

        def see(frame: FrameType, *_: Any) -> None:
            ran[frame.f_code] = frame.f_globals

        def watched() -> None:
            with _noting_attributes(self._attributes), profiled(see):
                kernel()

        try:
            used = {tensor.data_ptr() for tensor in trace(owner, watched).tensors}
        except Exception:  # so nothing is known
            self._anything = True
            return
        self._anything = False
        for code, namespace in ran.items():
            users = state.is_users(namespace)
            if users or str(namespace.get("__name__")).startswith(("noeira_cli.", *_TORCH_LAYERS)):
                texts = [text for text in code.co_consts if isinstance(text, str)]
                self._names.update(code.co_names, code.co_freevars, texts, [code.co_name])
            self._anything |= users and not _BY_ANY_NAME.isdisjoint(code.co_names)
        for place in (place for place in state.places if place.registered):
            unused = [key for key, one in place.get().items() if one is not None and one.data_ptr() not in used]
            self._tensors.update(Entry(place, key) for key in (*place.before, *place.get()) if key not in unused)

    def includes(self, entry: Entry) -> bool:
        """Whether a change to `entry` may change what the kernel does."""
        if self._anything or entry.place.registered:
            return self._anything or entry in self._tensors
        return self._state.is_reached(entry, self._mentions)

    def _mentions(self, entry: Entry) -> bool:
        if entry.place.module is None:
            return entry.key in self._names
        return (id(entry.place.module), entry.key) in self._attributes


@contextlib.contextmanager
def _noting_attributes(noted: set[tuple[int, str]]) -> Iterator[None]:
    """Within the block, note each attribute of a module that is read or set."""
    kind: Any = nn.Module
    assign = kind.__setattr__

    def get(module: nn.Module, name: str) -> Any:
        noted.add((id(module), name))
        return object.__getattribute__(module, name)

    def put(module: nn.Module, name: str, value: Any) -> None:
        noted.add((id(module), name))
        assign(module, name, value)

    kind.__getattribute__, kind.__setattr__ = get, put
    try:
        yield
    finally:
        del kind.__getattribute__
        kind.__setattr__ = assign
