"""Limits on the shape of a config, so that one that nests, loops or multiplies itself is refused at once."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from noeira_cli.errors import UsageError

MAX_DEPTH = 32
MAX_REPEATS = 10_000
"""How many values aliases or interpolations may add to those that are written out."""
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")


def _parts_of(value: Any) -> Iterable[Any]:
    """The entries of a mapping or a list, and nothing for any other value."""
    return value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()


def refuse_oversized(root: Any, what: str, parts: Callable[[Any], Iterable[Any]] = _parts_of) -> None:
    """Raise if the values that `parts` leads to from `root` are too deep, include themselves, or repeat too much."""
    above: list[int] = []
    seen: set[int] = set()
    repeats = 0

    def visit(value: Any) -> None:
        nonlocal repeats
        if id(value) in above:
            raise UsageError(f"{what} refers to itself. An alias or ${{...}} must not lead back to where it stands.")
        if not (inner := list(parts(value))):
            return
        if len(above) >= MAX_DEPTH:
            raise UsageError(f"{what} nests too deeply. The limit is {MAX_DEPTH} levels.")
        repeats += len(inner) if id(value) in seen else 0
        if repeats > MAX_REPEATS:
            raise UsageError(f"{what} repeats over {MAX_REPEATS:,} values through aliases or ${{...}}. Use fewer.")
        seen.add(id(value))
        above.append(id(value))
        for part in inner:
            visit(part)
        above.pop()

    visit(root)


def refuse_runaway_interpolations(config: Any) -> None:
    """Raise if resolving this plain, unresolved config would loop, or multiply its values past the limit."""
    containers: dict[int, tuple[Any, ...]] = {}

    def locate(value: Any, parents: tuple[Any, ...]) -> None:
        containers[id(value)] = parents
        for part in _parts_of(value):
            locate(part, (*parents, value))

    def parts(value: Any) -> Iterable[Any]:
        if not isinstance(value, str):
            return _parts_of(value)
        parents = containers[id(value)]  # each leading dot goes up one of them, and none means the root
        found = ((parents[-min(len(dots), len(parents))], key) for dots, key in _REFERENCE.findall(value))
        return [functools.reduce(_entry, re.findall(r"[\w-]+", key), start) for start, key in found]

    locate(config, ())
    refuse_oversized(config, "The config", parts)


def _entry(container: Any, key: str) -> Any:
    entries = dict(enumerate(container)) if isinstance(container, list) else container
    return entries.get(int(key) if key.isdecimal() else key) if isinstance(entries, dict) else None
