"""Describes the Python objects that a run was given, so that two runs can be told apart by them."""

import contextlib
import enum
import functools
import hashlib
import inspect
import pickle
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import gymnasium
import numpy as np
import torch

from noeira_cli.secrets_filter import HIDDEN, is_secret

_DEEPEST, _LONGEST, _MOST_ENTRIES = 8, 80, 2_000
_PLAIN = (bool, int, float, complex, str, bytes, type(None), PurePath, np.generic, range, torch.dtype, enum.Enum)
_MODULE_STATE = vars(torch.nn.Module()).keys()


class Fingerprint:
    """`values` maps a dotted name to a short text for each part of the objects. `modules` has where their code is."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.modules: set[str] = set()

    def add(self, name: str, value: Any, depth: int = 0) -> None:
        """Describe `value` and what it holds. A part named as a seed is left out, so that seeds can be pooled."""
        last = name.rpartition(".")[2]
        if "seed" in last.lower() or len(self.values) >= _MOST_ENTRIES:
            return
        self.values[name] = HIDDEN if is_secret(last) else "?"
        with contextlib.suppress(Exception):  # a user's object may fail in any way, and the run must still start
            if not is_secret(last):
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
            for key, part in _parts(value) if depth < _DEEPEST else ():
                self.add(f"{name}.{key}", part, depth + 1)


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
        if not inspect.getmodule(value) or not hasattr(inspect.getmodule(value), "__file__"):  # as in a notebook
            yield from ((key, part) for key, part in vars(value).items() if key == "__init__" or key[:2] != "__")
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
    elif own := getattr(value, "__dict__", None):
        yield from ((key, part) for key, part in own.items() if key not in _MODULE_STATE)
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
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it has not been assigned yet
            continue
    for name in dict.fromkeys(name for code in codes for name in code.co_names if name in function.__globals__):
        used = function.__globals__[name]
        imported = callable(used) and getattr(used, "__module__", None) != function.__module__
        if not (imported or isinstance(used, types.ModuleType)):
            yield name, used


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
