"""Finds the state that agents, networks and tasks keep in Python, which a traced or captured kernel takes as fixed."""

import array
import contextlib
import dis
import functools
import io
import itertools
import logging
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.kernels import places
from noeira_cli.kernels.places import Place
from noeira_cli.system.files import is_users

_NO_STATE = (*places.SCALARS, range, PurePath, logging.Logger, io.IOBase, random.SystemRandom)
_SIMULATORS = ("noeira_cli.envs.physics.", "noeira_cli.envs.hosted.")  # they save themselves, and step outside kernels
_AROUND = tuple(f"noeira_cli.{part}" for part in ("training", "report", "runs", "envs.env"))
_THREADED = ("_thread", "threading", "queue", "multiprocessing", "concurrent", "asyncio")
_DERIVED = ("_flat_weights", "_flat_weight_refs")  # nn.LSTM's list of its parameters, which it renews by itself
_MOST_FOLLOWED = 1_000
"""How many of one container's items are looked into. More would be a data set, and would slow the start."""
_LIBRARY_DEPTH = 4
"""How many of other libraries' objects are followed in a row."""


class Entry(NamedTuple):
    """One key of one place."""

    place: Place
    key: Any

    def __str__(self) -> str:
        return self.place.label(self.key)


class _Route(NamedTuple):
    """How a value was reached."""

    path: str
    holder: Entry | None = None
    inside: bool = False
    """Whether it belongs to an agent or a task. Around those, noeira's own modules are passed through."""
    depth: int = 0


class PythonState:
    """A snapshot of all that can be reached from `roots`: attributes, containers, helper objects and, for code that
    is not a library's, class attributes, closures and the globals that it names.
    """

    def __init__(self, *roots: Any) -> None:
        self.places: list[Place] = []
        self.paths: dict[int, str] = {}
        """What a user calls each object that was reached, by its id."""
        self.found: list[Any] = []
        self.users_code: list[CodeType] = []
        self._caches: set[Entry] = set()
        """The entries that hold only what can be worked out again."""
        self._object_of: dict[Place, int] = {}
        self._holders: dict[int, list[Entry | None]] = {}
        self._globals: set[tuple[int, str]] = set()
        modules = [module for root in roots if isinstance(root, nn.Module) for module in root.modules()]
        self._packages = {_package(kind) for module in modules for kind in type(module).__mro__}
        self._packages -= {"torch", "noeira_cli", *sys.stdlib_module_names}
        tensors = (one for module in modules for one in (*module._parameters.values(), *module._buffers.values()))
        self._registered = {_storage(tensor) for tensor in tensors if tensor is not None}
        self._queue: deque[tuple[Any, _Route]] = deque()
        for root in roots:  # one at a time, and breadth first, so that each object gets its plainest name
            self._reach(root, _Route("self"))
            while self._queue:
                self._open(*self._queue.popleft())

    def changes(self, among: list[Place] | None = None) -> list[Entry]:
        """The entries that differ from the snapshot, but for caches and ignored ones."""
        among = self.places if among is None else among
        changed = [Entry(place, key) for place in among for key in place.differences() if key not in place.ignored]
        return [entry for entry in changed if self.is_reached(entry, lambda one: one not in self._caches, every=True)]

    def restore(self) -> None:
        """Put back all that differs from the snapshot."""
        for place in self.places:
            if place.differences():
                place.put(place.before)

    def is_reached(self, entry: Entry, passes: Callable[[Entry], bool], every: bool = False) -> bool:
        """Whether on some route to `entry` the last name `passes` or, with `every`, all the names do."""
        pending, seen = [entry], {entry}
        while pending:
            one = pending.pop()
            if one.place.named and not passes(one):
                continue
            holders = self._holders.get(self._object_of[one.place], [None])
            if None in holders or (one.place.named and not every):
                return True
            fresh = [holder for holder in holders if holder is not None and holder not in seen]
            seen.update(fresh)
            pending += fresh
        return False

    def is_users(self, namespace: Mapping[str, Any]) -> bool:
        """Whether a module, given by its globals, is a user's file or in the package of an agent, network or task."""
        package, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
        if package in self._packages:
            return True
        return _is_users_file(file) if isinstance(file, str) else package not in {"torch", *sys.stdlib_module_names}

    def is_iterator(self, value: Any) -> bool:
        """Whether it is an iterator whose position is hidden from us, as a generator's is."""
        return isinstance(value, Iterator) and not (isinstance(value, _NO_STATE) or self._is_users_class(type(value)))

    def is_registered(self, tensor: Tensor) -> bool:
        """Whether it is a parameter or buffer of one of the roots, or a view of one."""
        return _storage(tensor) in self._registered

    def _reach(self, value: Any, route: _Route) -> None:
        if isinstance(value, _NO_STATE):
            return
        self._holders.setdefault(id(value), []).append(route.holder)
        if id(value) not in self.paths:
            if not route.inside and (root := getattr(type(value), "state_root", None)):
                route = route._replace(path=root, inside=True)
            self.paths[id(value)] = route.path
            self.found.append(value)  # which also keeps its id from being used again
            self._queue.append((value, route))

    def _add(self, place: Place, owner: Any, route: _Route, label: Callable[[Any], str] | None = None) -> Place:
        """Record a place that belongs to the object `owner`, and go on to what it holds."""
        self.places.append(place)
        self._object_of[place] = id(owner)
        if not places.only_scalars(place.before.values()):
            holding = ((key, value) for key, value in place.before.items() if not isinstance(value, _NO_STATE))
            for key, value in itertools.islice(holding, _MOST_FOLLOWED):
                self._reach(value, route._replace(path=(label or place.label)(key), holder=Entry(place, key)))
        return place

    def _open(self, value: Any, route: _Route) -> None:
        path = route.path
        if is_simulator(value):
            return
        if isinstance(value, Tensor):
            if not self.is_registered(value):
                self._add(places.in_tensor(path, value), value, route)
        elif isinstance(value, places.GENERATORS):
            self._add(places.in_generator(path, value), value, route)
        elif isinstance(value, np.ndarray | bytearray | array.array):
            self._add(places.in_array(path, value), value, route)
        elif isinstance(value, FunctionType):
            self._open_function(value, route)
        elif isinstance(value, ModuleType):
            if self.is_users(vars(value)):
                self._open_globals(vars(value), [name for name in vars(value) if not name.startswith("__")], route)
        elif isinstance(value, type):
            self._open_class(value, route)
        elif isinstance(value, torch.optim.Optimizer):  # the rest of it is saved, and no kernel may step it
            self._pass_on(value, route, [value.param_groups], f"{path}.param_groups")
        elif parts := _wrapped_parts(value):
            self._pass_on(value, route, parts)
        else:
            self._open_items(value, route)
            self._open_attributes(value, route)

    def _pass_on(self, value: Any, route: _Route, parts: Any, path: str | None = None) -> None:
        """Go on to the parts of an object that cannot itself change."""
        if not places.only_scalars(parts):
            fixed = dict(enumerate(parts))
            place = Place(lambda _: path or route.path, lambda: fixed, lambda _: None)
            self._add(place, value, route)
            self.places.pop()

    def _open_items(self, value: Any, route: _Route) -> None:
        def item(key: Any) -> str:
            return f"{route.path}[{key!r}]" if isinstance(key, places.SCALARS) else route.path

        if isinstance(value, dict):
            hooks = route.path.endswith(("_hooks", "_with_kwargs", "_always_called"))
            place = self._add(places.in_dict((lambda _: route.path) if hooks else item, value, False), value, route)
            place.table = None if value else value
        elif isinstance(value, list | deque | set):
            self._add(places.in_collection(route.path, value), value, route, item)
        elif isinstance(value, tuple | frozenset):
            self._pass_on(value, route, value)
        elif self.is_iterator(value):
            self._add(places.in_iterator(route.path, value), value, route)

    def _open_attributes(self, value: Any, route: _Route) -> None:
        kind: Any = type(value)
        table = getattr(value, "__dict__", {}) if kind.__dictoffset__ else {}
        users = self._is_users_class(kind)

        def label(name: str) -> str:
            return f"{route.path}.{name}"

        if kind.__module__.startswith(_AROUND if route.inside else "noeira_cli."):
            for name, child in table.get("_modules", {}).items():
                self._reach(child, _Route(label(name)))
            return
        if not (users or isinstance(value, nn.Module) or _package(kind) == "noeira_cli"):
            if route.depth == _LIBRARY_DEPTH or any(_package(type(part)) in _THREADED for part in table.values()):
                return  # another thread may be changing it
            route = route._replace(depth=route.depth + (not isinstance(value, dict | list | tuple)))
        for base in kind.__mro__:
            if self._is_users_class(base):
                self._reach(base, route._replace(path=base.__name__, holder=None))
        if isinstance(value, nn.Module):
            for part in ("_modules", "_parameters", "_buffers"):
                self.paths[id(table[part])] = route.path
                place = self._add(places.in_dict(label, table[part], named=part != "_modules"), value, route)
                place.table, place.registered = table[part], part != "_modules"
            self.paths[id(table.get("_non_persistent_buffers_set"))] = route.path
        if isinstance(table, dict) and kind.__dictoffset__ and (table or not isinstance(value, dict)):
            place = self._add(places.in_dict(label, table, named=True), value, route)
            place.table, place.module = table, value if isinstance(value, nn.Module) else None
            cached = [name for name in table if name in _DERIVED or (not users and "cache" in str(name))]
            self._caches.update(Entry(place, name) for name in (*cached, *_members(kind, functools.cached_property)))
        members = _members(kind, MemberDescriptorType).items()
        if slots := {name: member for name, member in members if "__slots__" in vars(member.__objclass__)}:
            read = functools.partial(_read_slots, value, slots)
            self._add(places.in_attributes(label, value, read), value, route)

    def _is_users_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return self.is_users(vars(module) if module else {"__name__": kind.__module__})

    def _open_class(self, kind: type, route: _Route) -> None:
        if not self._is_users_class(kind):
            return
        # A module is built before any kernel runs, so what only its constructor uses does not matter.
        unused = ("_abc_impl", "__init__") if issubclass(kind, nn.Module) else ("_abc_impl",)

        def read() -> dict[str, Any]:
            own = vars(kind).items()
            return {name: one for name, one in own if name not in unused and (name[:2] != "__" or callable(one))}

        self._add(places.in_attributes(lambda name: f"{kind.__name__}.{name}", kind, read), kind, route)
        for base in kind.__bases__:
            self._reach(base, route._replace(holder=None))

    def _open_function(self, function: FunctionType, route: _Route) -> None:
        code, name = function.__code__, function.__name__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not self.is_users(function.__globals__):  # it may still wrap a user's function
            held = [one for key, cell in cells.items() for one in places.in_cell("", cell, key).before.values()]
            self._pass_on(function, route, [one for one in held if callable(one)])
            return
        for variable, cell in cells.items():
            self._add(places.in_cell(f"the closure variable {variable}", cell, variable), cell, route)
        self._add(places.in_dict(lambda key: f"{name}.{key}", vars(function), named=True), function, route)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._pass_on(function, route, defaults, f"a default argument of {name}")
        for part in _with_nested(code):
            self.users_code.append(part)
            steps = _reaching_out(part)
            self._open_globals(function.__globals__, [step.argval for step in steps if "_GLOBAL" in step.opname], route)
            for step in steps:
                if step.opname == "IMPORT_NAME":
                    self._reach(sys.modules.get(step.argval), route._replace(holder=None))

    def _open_globals(self, namespace: dict[str, Any], names: list[str], route: _Route) -> None:
        for name in names:
            if (id(namespace), name) not in self._globals:
                self._globals.add((id(namespace), name))
                self._add(places.in_global(f"the global {name}", namespace, name), namespace, route)


def is_simulator(value: Any) -> bool:
    """Whether it is part of what steps a task outside the kernels."""
    return any(kind.__module__.startswith(_SIMULATORS) for kind in type(value).__mro__)


@functools.cache
def _is_users_file(file: str) -> bool:
    return is_users(Path(file))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _storage(tensor: Tensor) -> int:
    """A number that a tensor shares with its views."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _wrapped_parts(value: Any) -> list[Any]:
    """What a method, a partial or a decorator's result calls, and on what."""
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, BuiltinMethodType | MethodWrapperType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return [value.func]
    return [value.__wrapped__] if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper) else []


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=4096)
def _reaching_out(code: CodeType) -> list[dis.Instruction]:
    """The instructions that use a global, or import."""
    return [step for step in dis.get_instructions(code) if "_GLOBAL" in step.opname or step.opname == "IMPORT_NAME"]


@functools.lru_cache(maxsize=1024)
def _members(kind: type, sort: type) -> dict[str, Any]:
    return {name: one for base in kind.__mro__ for name, one in vars(base).items() if isinstance(one, sort)}


def _read_slots(value: Any, slots: Mapping[str, MemberDescriptorType]) -> dict[str, Any]:
    filled = {}
    for name, slot in slots.items():
        with contextlib.suppress(AttributeError):
            filled[name] = slot.__get__(value)
    return filled
