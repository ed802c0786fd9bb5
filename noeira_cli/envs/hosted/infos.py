"""A step's `info` as JSON, which a replay keeps for the functions that judge its relabelled goals."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from noeira_cli.errors import UsageError

MOST_BYTES, _MOST_VALUES = 1024, 64
"""What is kept of one `info`, and of one array in it. The smallest entries are kept first."""
_ARRAY, _LEFT_OUT = "noeira.array", "noeira.left_out"


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.size <= _MOST_VALUES:
        return {_ARRAY: [value.tolist(), value.dtype.str]}
    raise TypeError


_to_json = json.JSONEncoder(separators=(",", ":"), default=_plain).encode


def _restored(entries: dict[str, Any]) -> Any:
    return np.array(*entries[_ARRAY])[()] if _ARRAY in entries else entries


_from_json = json.JSONDecoder(object_hook=_restored).decode


def encode(info: Mapping[Any, Any]) -> bytes:
    """Keep the entries that are text, numbers, small arrays, or lists and dicts of those, and name the others."""
    texts, left_out, room = {}, [], MOST_BYTES
    for key in (key for key in info if isinstance(key, str)):
        try:
            texts[key] = _to_json({key: info[key]})[1:-1]
        except (TypeError, ValueError, RecursionError):
            left_out.append(key)
    for key in sorted(texts, key=lambda key: len(texts[key])):
        if (room := room - len(texts[key])) < 0:
            left_out.append(key)
            del texts[key]
    notice = [_to_json({_LEFT_OUT: left_out})[1:-1]] if left_out else []
    return ",".join([*texts.values(), *notice]).encode()


class _Partial(dict):
    """An `info` that lacks some entries. Asking for one of those is an error, even with a default."""

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self.left_out: list[str] = self.pop(_LEFT_OUT)

    def _refuse_if_left_out(self, key: Any) -> None:
        if key in self.left_out:
            raise UsageError(
                f"Its goals' reward or ending reads info[{key!r}], which replay=her cannot keep. It keeps text, "
                f"numbers and arrays of up to {_MOST_VALUES}, in {MOST_BYTES:,} bytes a step. Put less in info."
            )

    def __missing__(self, key: Any) -> NoReturn:
        self._refuse_if_left_out(key)
        raise KeyError(key)

    def __contains__(self, key: Any) -> bool:
        self._refuse_if_left_out(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def decode(encoded: bytes) -> dict[str, Any]:
    """The inverse of `encode`."""
    info = _from_json(f"{{{encoded.decode()}}}")
    return _Partial(info) if _LEFT_OUT in info else info


class InfoNeededError(BaseException):
    """A function looked into an `Unread`. It passes through the function's own `except`."""


class Unread(dict):
    """Stands in for an `info`, so that none is fetched for a function that never looks at it."""

    def _look(self, *_: Any) -> NoReturn:
        raise InfoNeededError

    __getitem__ = __contains__ = __iter__ = __len__ = get = keys = values = items = copy = pop = setdefault = _look
