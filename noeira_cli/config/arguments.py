"""Checks a section of the config against the annotated arguments of the class that it builds."""

import dataclasses
import inspect
import math
import sys
import types
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, Literal, Union

from noeira_cli.errors import UsageError, suggest
from noeira_cli.ranges import Range, Rule

MISSING = "???"


class MissingError(UsageError):
    """A setting that has no default was not given."""


class _Mismatch(Exception):
    pass


def check_arguments(
    section: str, given: dict[str, Any], target: Callable[..., Any], positional: int = 0, also: Collection[str] = ()
) -> dict[str, Any]:
    """`given`, with every value in its proper type. The builder passes the first `positional` arguments.

    `also` names the section's other keys, for suggestions.
    """
    prefix = f"{section}." if section else ""
    parameters = list(inspect.signature(target).parameters.values())[positional:]
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for key in given:
            if key not in named:
                hint = suggest(str(key), [*named, *also], prefix) if named or also else "It takes none."
                raise UsageError(f"There is no setting {prefix}{key}. {hint}")
    for name, parameter in named.items():
        if given.get(name, MISSING if parameter.default is parameter.empty else None) == MISSING:
            raise MissingError(f"{prefix}{name} has no value. Add {prefix}{name}=... to the command.")
    try:
        hints = typing.get_type_hints(target.__init__ if inspect.isclass(target) else target, include_extras=True)
    except (NameError, TypeError):  # a user's annotations need not resolve
        hints = {}
    return {key: check_value(f"{prefix}{key}", value, hints.get(key, Any)) for key, value in given.items()}


def check_value(key: str, value: Any, kind: Any) -> Any:
    """`value` as `kind`: 1e6 becomes a whole number where one is needed."""
    try:
        return _convert(value, kind)
    except _Mismatch:
        shown = "null" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)
        raise UsageError(f"{key} must be {describe(kind)}, not {shown}.") from None


def _convert(value: Any, kind: Any, any_size: bool = False) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        value = _convert(value, parts[0], any_size=any(isinstance(rule, Range) for rule in parts))
        _require(all(value in rule for rule in parts if isinstance(rule, Range)))
        _require(all(rule.holds(value) for rule in parts if isinstance(rule, Rule)))
    elif origin in (Union, types.UnionType):
        for part in parts:
            try:
                return _convert(value, part)
            except _Mismatch:
                continue
        raise _Mismatch
    elif origin is Literal:
        _require(value in parts)
    elif origin in (tuple, list, Sequence):
        _require(isinstance(value, list | tuple))
        if origin is not tuple or parts[-1:] in ((), (...,)):
            parts = (parts or (Any,))[:1] * len(value)
        _require(len(value) == len(parts))
        return [_convert(item, part) for item, part in zip(value, parts, strict=True)]
    elif kind in (int, float):
        _require(isinstance(value, int | float) and not isinstance(value, bool))
        _require(abs(value) <= sys.float_info.max or (any_size and kind is float and abs(value) == math.inf))
        _require(kind is float or value == int(value))
        return kind(value)
    elif (origin or kind) in (bool, str, dict, type(None)):
        _require(isinstance(value, origin or kind))
    else:
        _require(not dataclasses.is_dataclass(kind))
    return value


def _require(condition: bool) -> None:
    if not condition:
        raise _Mismatch


def describe(kind: Any) -> str:
    """What a setting takes, in words."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        rules = [
            rule.wording if isinstance(rule, Rule) else str(rule) for rule in parts if isinstance(rule, Range | Rule)
        ]
        return " ".join([describe(parts[0]), *rules])
    if origin in (Union, types.UnionType):
        return ", or ".join(describe(part) for part in parts)
    if origin is Literal:
        return " or ".join(map(str, parts))
    if origin is tuple and parts and parts[-1] is not ...:
        return f"a list of {len(parts)} numbers"
    if origin in (tuple, list, Sequence):
        if points := [
            part for part in typing.get_args(parts[0] if parts else None) if typing.get_origin(part) is tuple
        ]:
            return f"a list of [step, value] points, each value {describe(typing.get_args(points[0])[1])},"
        return f"a list, each entry {describe(parts[0])}" if parts else "a list"
    if dataclasses.is_dataclass(kind):
        return "left at its default (a config holds only plain values: make the dataclass's fields arguments)"
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}
    return "null" if kind is type(None) else words.get(origin or kind, "anything")
