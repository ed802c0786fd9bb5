"""Checks a section of the config against the annotated arguments of the class that it builds."""

import dataclasses
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Union

from pydantic import (
    AfterValidator,
    AllowInfNan,
    BeforeValidator,
    InstanceOf,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
)

from noeira_cli.errors import MissingError, UsageError, suggest
from noeira_cli.ranges import Range, Rule

MISSING = "???"
_WHOLE = Annotated[StrictInt, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
_FINITE = Annotated[StrictFloat, AllowInfNan(False)]
_SCALARS = {int: _WHOLE, float: _FINITE, bool: StrictBool, str: StrictStr, dict: dict, type(None): None}
_adapter = functools.cache(TypeAdapter)


def check_arguments(
    section: str, given: dict[str, Any], target: Callable[..., Any], positional: int = 0, also: Collection[str] = ()
) -> dict[str, Any]:
    """Check `given` against the arguments of `target` after the first `positional`, and return it in their types.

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
    kinds = _annotations(target)
    return {key: check_value(f"{prefix}{key}", value, kinds.get(key, Any)) for key, value in given.items()}


def _annotations(target: Callable[..., Any]) -> dict[str, Any]:
    """The types of its arguments. A constructor that takes **kwargs is taken to pass them on to its parent's."""
    constructs = inspect.isclass(target) and not issubclass(target, tuple)  # a NamedTuple annotates its class
    chain = [vars(one)["__init__"] for one in target.__mro__ if "__init__" in vars(one)] if constructs else [target]  # type: ignore[attr-defined]
    kinds: dict[str, Any] = {}
    for function in chain:
        parameters = inspect.signature(function).parameters
        kinds = {name: _resolved(function, name) for name in parameters} | kinds
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            break
    return kinds


def _resolved(function: Any, name: str) -> Any:
    """One argument's type. A user's annotation need not resolve, and one that does not must not hide the others."""
    function = inspect.unwrap(function)
    alone: Any = types.SimpleNamespace(__annotations__={name: getattr(function, "__annotations__", {}).get(name, Any)})
    try:
        scope = getattr(function, "__globals__", None) or vars(sys.modules[function.__module__])
        return typing.get_type_hints(alone, scope, include_extras=True)[name]
    except (NameError, TypeError, AttributeError, KeyError):
        return Any


def explain_unknown_argument(section: str, target: type, error: TypeError) -> None:
    """Raise UsageError if a constructor failed because its **kwargs passed on a key that no parent takes."""
    if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
        hint = suggest(unknown[1], _annotations(target), f"{section}.")
        raise UsageError(f"There is no setting {section}.{unknown[1]}: {error}. {hint}") from None


def check_value(key: str, value: Any, kind: Any) -> Any:
    """Return `value` as the type `kind`: 1e6 becomes a whole number where one is needed."""
    try:
        return _adapter(_strict(kind)).validate_python(value)
    except ValidationError as error:
        shown = "null" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)
        causes = (one.get("ctx", {}).get("error") for one in error.errors())
        if broken := next((cause for cause in causes if isinstance(cause, _BrokenConstraint)), None):
            raise UsageError(f"{key} must be what its annotation allows, not {shown}. {broken}.") from None
        raise UsageError(f"{key} must be {describe(kind)}, not {shown}.") from None


class _BrokenConstraint(ValueError):
    """A value breaks one of pydantic's own constraints. The message is pydantic's."""


def _is_pydantics(part: Any) -> bool:
    """Whether a part of an annotation is one of pydantic's constraints, validators or models, or holds one."""
    own = type(part).__module__.startswith(("pydantic", "annotated_types"))
    return own or hasattr(part, "__get_pydantic_core_schema__") or any(map(_is_pydantics, typing.get_args(part)))


def _strict(kind: Any) -> Any:
    """Translate an annotation into a strict pydantic type that yields plain data, and keeps pydantic's constraints."""
    if typing.get_origin(kind) in (Union, types.UnionType) or not _is_pydantics(kind):
        return _plain(kind)
    judge: TypeAdapter = TypeAdapter(
        list[kind], config={"arbitrary_types_allowed": True}
    )  # a model alone takes no config

    def check(value: Any) -> Any:  # what pydantic would turn the value into cannot be stored in a config
        try:
            judge.validate_python([value])
        except ValidationError as error:
            raise _BrokenConstraint(error.errors()[0]["msg"]) from None
        return value

    return Annotated[_plain(kind), AfterValidator(check)]


def _plain(kind: Any) -> Any:
    """The type, with noeira's own ranges and rules. An unknown class accepts anything."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        rules = [rule for rule in parts if isinstance(rule, Range | Rule)]
        ranged = parts[0] is float and any(isinstance(rule, Range) for rule in rules)  # it may allow ±inf
        inner = StrictFloat if ranged else _strict(parts[0])
        return Annotated[inner, *(AfterValidator(rule.check) for rule in rules)] if rules else inner
    if origin in (Union, types.UnionType):
        return Union[*map(_strict, parts)]
    if origin is tuple and parts and parts[-1] is not ...:
        return Annotated[tuple[*map(_strict, parts)], AfterValidator(list)]  # type: ignore[misc]
    if origin in (tuple, list, Sequence):
        return list[_strict(parts[0] if parts else Any)]  # type: ignore[misc]
    if origin is Mapping and parts[:1] == (str,):
        return dict[StrictStr, _strict(parts[1])]  # type: ignore[misc]
    if dataclasses.is_dataclass(kind):
        return InstanceOf[kind]  # type: ignore[misc]
    if origin is Literal:
        return kind
    return next((strict for plain, strict in _SCALARS.items() if plain is (origin or kind)), Any)


def describe(kind: Any) -> str:
    """Describe in words the values that the annotation `kind` accepts."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        wordings = [str(rule) for rule in parts if isinstance(rule, Range | Rule)]
        return " ".join([describe(parts[0]), *wordings])
    if origin in (Union, types.UnionType):
        return ", or ".join(describe(part) for part in parts)
    if origin is Literal:
        return " or ".join(map(str, parts))
    if origin is tuple and parts and parts[-1] is not ...:
        return f"a list of {len(parts)} numbers"
    if origin in (tuple, list, Sequence):
        entry_kinds = typing.get_args(parts[0]) if parts else ()
        if points := [part for part in entry_kinds if typing.get_origin(part) is tuple]:
            return f"a list of [step, value] points, each value {describe(typing.get_args(points[0])[1])},"
        return f"a list, each entry {describe(parts[0])}" if parts else "a list"
    if origin is Mapping and parts:
        return f"a mapping, each entry {describe(parts[1])}"
    if dataclasses.is_dataclass(kind):
        return "left at its default (a config holds only plain values: make the dataclass's fields arguments)"
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}
    return "null" if kind is type(None) else words.get(origin or kind, "anything")
