"""Describes the Python objects that a run was given, so that two runs can be told apart by them."""

import contextlib
import enum
import functools
import hashlib
import inspect
import pickle
import re
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import gymnasium
import numpy as np
import torch

from noeira_cli.system.files import is_users
from noeira_cli.system.secrets_filter import HIDDEN, is_secret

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
    """Its text, its defaults, and the variables around it that it reads. What it imports counts only by its name."""
    source, codes = _source(function), list(_nested(function.__code__))
    names = [name for code in codes for name in code.co_names]
    constants = [constant for code in codes for constant in code.co_consts if _is_data(constant)]
    yield "code", f"text {_digest((source or repr([function.__qualname__, names, constants])).encode())}"
    for parameter in inspect.signature(function, follow_wrapped=False).parameters.values():
        if parameter.default is not parameter.empty:
            yield parameter.name, parameter.default
    enclosed = inspect.getclosurevars(function).nonlocals
    visible = {name: function.__globals__[name] for name in names if name in function.__globals__} | dict(enclosed)
    for name, used in visible.items():
        imported = name not in enclosed and callable(used) and getattr(used, "__module__", "") != function.__module__
        if imported or isinstance(used, types.ModuleType):
            continue
        for attribute in re.findall(rf"(?<![\w.]){name}\b(?:\.(\w+))?", source or name):
            part = getattr(used, attribute, len)  # `args.width`, and not all of `args`
            yield (name, used) if callable(part) else (f"{name}.{attribute}", part)


def _source(function: types.FunctionType) -> str:
    """Its text, or nothing if it has none. A lambda's is cut out of its lines, which may hold others."""
    try:
        if function.__name__ != "<lambda>":
            return inspect.getsource(function.__code__)
        lines = [line.encode() for line in inspect.findsource(function.__code__)[0]]
    except OSError:
        return ""
    spans: list[Any] = sorted({span for span in function.__code__.co_positions() if span[3]})
    pieces = [b"".join([*lines[top - 1 : end - 1], lines[end - 1][:right]])[left:] for top, end, left, right in spans]
    return b" ".join(pieces).decode()


def _is_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return is_users(Path(file)) if file else cls.__module__ == "__main__"  # as in a notebook


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
