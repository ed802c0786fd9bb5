"""Describes the Python objects that a run was given, so that two runs can be told apart by them."""

import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import pickle
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any

import gymnasium
import numpy as np
import torch

from noeira_cli.paths import is_users
from noeira_cli.secrets_filter import HIDDEN, is_secret

_DEEPEST, _LONGEST, _MOST_ENTRIES = 8, 80, 2_000
_PLAIN = (bool, int, float, complex, str, bytes, type(None), PurePath, np.generic, range, torch.dtype, enum.Enum)
_MODULE_STATE = vars(torch.nn.Module()).keys()


class Fingerprint:
    """`values` maps a dotted name to a short text for each part of the objects. `modules` has where their code is."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.modules: set[str] = set()
        self.skips_containers = False
        """Whether to leave out what lists, dicts and other objects hold, and keep to code and plain values."""
        self._open: list[Any] = []

    def add(self, name: str, value: Any, depth: int = 0) -> None:
        """Describe `value` and what it holds. A part named as a seed is left out, so that seeds can be pooled."""
        last = name.rpartition(".")[2]
        if re.fullmatch(r"(\w+_)?seeds?", last.lower()) or len(self.values) >= _MOST_ENTRIES:
            return
        if any(value is other for other in self._open):
            return
        if self.skips_containers and not (isinstance(value, _PLAIN) or callable(value)):
            return
        hidden = is_secret(last) and isinstance(value, str | bytes)
        self.values[name] = HIDDEN if hidden else "?"
        with contextlib.suppress(Exception):  # a user's object may fail in any way, and the run must still start
            if not hidden:
                self._describe(name, value, depth)

    def _describe(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().double().numpy()
        if isinstance(value, np.ndarray) and value.size > _LONGEST:
            self.values[name] = _digest(value.tobytes())
        elif isinstance(value, np.ndarray) or _is_data(value):
            text = repr(value.tolist() if isinstance(value, np.ndarray) else value)
            self.values[name] = text if len(text) <= _LONGEST else _digest(text.encode())
        else:
            named = value if inspect.isclass(value) or inspect.isroutine(value) else type(value)
            self.values[name] = getattr(named, "__qualname__", "")
            self.modules |= {getattr(one, "__module__", None) or "" for one in getattr(named, "__mro__", [named])}
            if self.skips_containers and not isinstance(value, types.FunctionType | functools.partial):
                return  # a callback that is an object keeps counts and the like in its attributes
            self._open.append(value)
            try:
                for key, part in _parts(value) if depth < _DEEPEST else ():
                    self.add(f"{name}.{key}", part, depth + 1)
            finally:
                self._open.pop()


def _is_data(value: Any) -> bool:
    return all(map(_is_data, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN)


def _digest(content: bytes) -> str:
    return "#" + hashlib.sha256(content).hexdigest()[:8]


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    """What an object's behaviour follows from."""
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | set | frozenset):
        yield from enumerate(value if isinstance(value, list | tuple) else sorted(value, key=repr))
    elif isinstance(value, functools.partial):
        yield from {"function": value.func, **dict(enumerate(value.args)), **value.keywords}.items()  # type: ignore[misc]
    elif isinstance(value, types.MethodType):
        yield from (("function", value.__func__), ("self", value.__self__))
    elif isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif inspect.isclass(value):
        own = [vars(one) for one in reversed(value.__mro__) if _is_users_class(one)]
        members = {key: part for one in own for key, part in one.items() if key == "__init__" or key[:2] != "__"}
        yield from ((key, part) for key, part in members.items() if inspect.isfunction(part) or _is_data(part))
    elif isinstance(value, gymnasium.Env):
        if isinstance(value, gymnasium.Wrapper):
            yield from (("arguments", getattr(value, "_saved_kwargs", None)), ("env", value.env))
        elif value.spec is not None:
            yield from (("id", value.spec.id), ("kwargs", value.spec.kwargs))
        yield from (
            (key, part)
            for key, part in vars(value).items()
            if key[0] != "_" and (_is_data(part) or isinstance(part, np.ndarray | dict))
        )
    elif isinstance(value, types.ModuleType | np.random.Generator | np.random.RandomState | torch.Generator):
        return
    elif attributes := getattr(value, "__dict__", None):
        yield from ((key, part) for key, part in attributes.items() if key not in _MODULE_STATE)
        yield from value.state_dict().items() if isinstance(value, torch.nn.Module) else ()
    else:
        yield "content", _digest(pickle.dumps(value))


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    codes = list(_nested(function.__code__))
    constants = [[c for c in code.co_consts if not isinstance(c, types.CodeType | frozenset)] for code in codes]
    yield "code", _digest(repr([(c.co_code, c.co_names) for c in codes] + constants).encode())
    for parameter in inspect.signature(function, follow_wrapped=False).parameters.values():
        if parameter.default is not parameter.empty:
            yield parameter.name, parameter.default
    visible = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it may not have been assigned yet
            visible[name] = cell.cell_contents
    for name, attribute in dict.fromkeys(
        read for code in codes for read in _reads(code, function.__code__.co_freevars)
    ):
        used = visible.get(name, types)
        imported = name not in function.__code__.co_freevars and callable(used)
        if isinstance(used, types.ModuleType) or (imported and getattr(used, "__module__", "") != function.__module__):
            continue
        if attribute and not callable(part := getattr(used, attribute, len)):  # `args.width`, and not all of `args`
            yield f"{name}.{attribute}", part
        elif name != "__class__":
            yield name, used


def _reads(code: types.CodeType, enclosed: Collection[str]) -> Iterator[tuple[str, str | None]]:
    """Each global or enclosed name that the code reads, with the attribute that it then takes from it, if any."""
    for one, following in pairwise(dis.get_instructions(code)):
        if one.opname == "LOAD_GLOBAL" or (one.opname == "LOAD_DEREF" and one.argval in enclosed):
            yield one.argval, following.argval if following.opname == "LOAD_ATTR" else None


def _is_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return is_users(Path(file)) if file else cls.__module__ == "__main__"  # as in a notebook


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
