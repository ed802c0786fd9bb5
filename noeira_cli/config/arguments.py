"""Checks a section of the config against the class that it builds: its annotations, and the keys that it reads."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import textwrap
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Union

from annotated_types import Interval, Predicate
from pydantic import AllowInfNan, PydanticUserError, TypeAdapter, ValidationError

from noeira_cli.config.sources import SearchPath
from noeira_cli.errors import MissingError, UsageError, suggest
from noeira_cli.settings import Called
from noeira_cli.system.imports import is_noeiras
from noeira_cli.system.yaml_files import read_literal

MISSING = "???"
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_TYPES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a mapping"}


def check_arguments(
    section: str, given: dict[str, Any], target: Callable[..., Any], positional: int = 0, also: Collection[str] = ()
) -> dict[str, Any]:
    """Check `given` against the arguments of `target` after the first `positional`, and return it in their types.

    `also` names the section's other keys, for suggestions.
    """
    prefix = f"{section}." if section else ""
    parameters = list(inspect.signature(target).parameters.values())[positional:]
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    known: Collection[str] | None = named
    if any(p.kind is p.VAR_KEYWORD for p in parameters):  # noeira's own classes pass those on to a parent
        read = keys_read(target) if is_noeiras(target.__module__) else None
        known = read and read - {"self", *list(inspect.signature(target).parameters)[:positional]}
    for key in (key for key in given if known is not None and key not in known):
        hint = suggest(str(key), [*(known or ()), *also], prefix) if known or also else "It takes none."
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
    """Return `value` as plain data of the type `kind`: 1e6 becomes a whole number where one is needed."""
    constrained, cause = _has_users_constraint(kind), ""
    try:
        adapter = _adapter(dict if typing.get_origin(kind) is dict and not constrained else kind)
    except (TypeError, PydanticUserError):  # a user's annotation need not be a type
        return value
    try:
        with contextlib.suppress(TypeError):
            return _as_given(value, adapter.validate_python([value])[0])
        adapter.validate_python([value], strict=True)  # it passes if a user's own validator made that change
        return value
    except ValidationError as error:
        if any(map(_wants_an_object, error.errors())):
            return value
        if constrained:
            cause = "".join(f" {text}." for text in dict.fromkeys(one["msg"] for one in error.errors()))
    wanted = "what its annotation allows" if constrained else describe(kind)
    shown = "null" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)
    raise UsageError(f"{key} must be {wanted}, not {shown}.{cause}")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter:
    """It takes a list of one value, because a pydantic model alone would refuse the config."""
    return TypeAdapter(list[kind], config={"arbitrary_types_allowed": True, "allow_inf_nan": False})


def _as_given(given: Any, checked: Any) -> Any:
    """Keep only pydantic's conversions between numbers. Raises TypeError where it read text or a switch as one."""
    if isinstance(given, list | tuple) and isinstance(checked, list | tuple) and len(given) == len(checked):
        return [*map(_as_given, given, checked)]
    if isinstance(given, dict) and isinstance(checked, dict):
        return {name: _as_given(value, checked.get(name, value)) for name, value in given.items()}
    is_number = type(checked) in (int, float, bool)
    is_misread = isinstance(given, str) or isinstance(given, bool) != isinstance(checked, bool)
    if dataclasses.is_dataclass(checked) or (is_number and is_misread):
        raise TypeError
    return checked if is_number and checked == given else given


def _wants_an_object(error: Any) -> bool:
    """A config cannot hold an instance of any other class, so such an argument gets the value as it was written."""
    wanted = error.get("ctx", {}).get("class")
    return error["type"] in ("is_instance_of", "is_subclass_of", "is_type", "callable_type") and wanted != "Sequence"


def _has_users_constraint(kind: Any) -> bool:
    """Whether an annotation holds one of pydantic's constraints, validators or models that `describe` cannot word."""
    own = type(kind).__module__.startswith(("pydantic", "annotated_types")) and not isinstance(kind, AllowInfNan)
    return (own and not _wording(kind)) or any(map(_has_users_constraint, typing.get_args(kind)))


def _wording(constraint: Any) -> str:
    if isinstance(constraint, Interval):
        bounds = ((words, getattr(constraint, name)) for name, words in _BOUNDS.items())
        return " and ".join(f"{words} {bound:,.12g}" for words, bound in bounds if bound is not None)
    return constraint.func.__doc__ or "" if isinstance(constraint, Predicate) else ""


def describe(kind: Any) -> str:
    """Describe in words the values that the annotation `kind` accepts."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated and isinstance(parts[-1], Called):
        return parts[-1].words
    if origin is Annotated:
        return " ".join([describe(parts[0]), *filter(None, map(_wording, parts[1:]))])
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
    return "null" if kind is type(None) else _TYPES.get(origin or kind, "anything")


@functools.cache
def keys_read(target: type) -> frozenset[str] | None:
    """The keyword arguments that a class's constructor reads, or passes to a parent's that does. None if any may be."""
    keys: set[str] = set()
    for function in (vars(one)["__init__"] for one in target.__mro__ if "__init__" in vars(one)):
        parameters = inspect.signature(function).parameters.values()
        keys |= {one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)}
        rest = next((one.name for one in parameters if one.kind is one.VAR_KEYWORD), None)
        uses = set(_uses(function, rest)) if rest else set()
        if None in uses:
            return None
        keys |= {use for use in uses if isinstance(use, str)}
        if super not in uses:
            break
    return frozenset(keys)


def _uses(function: Any, rest: str) -> Iterator[str | type | None]:
    """Each use of a constructor's `**rest`: the key that it looks up, `super` if it is passed on, and else None."""
    try:
        tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        yield None
        return
    if not isinstance(tree, ast.FunctionDef) or tree.decorator_list:
        yield None
    understood: list[ast.AST] = []
    for node in ast.walk(tree):  # it comes to a node before that node's parts
        use: str | type
        match node:
            case (
                ast.Subscript(ast.Name() as name, ast.Constant(str(key)))
                | ast.Call(ast.Attribute(ast.Name() as name, "get" | "pop"), [ast.Constant(str(key)), *_])
                | ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [ast.Name() as name])
            ):
                use = key
            case ast.Call(
                ast.Attribute(ast.Call(ast.Name("super")), "__init__"), _, [*_, ast.keyword(None, ast.Name() as name)]
            ):
                use = super
            case ast.Name(word, ast.Load()) if word in (rest, "locals", "vars") and node not in understood:
                yield None
                continue
            case _:
                continue
        if name.id == rest:
            understood.append(name)
            yield use


def is_inherited(section: str, key: str, config: dict[str, Any]) -> bool:
    """Whether a key's value is the one that noeira's own files give, for the built-in choice that it started from."""
    given, sources = config[section], SearchPath()
    agent, _, task = str(config.get("tuned")).partition("/")
    started = _starting_choices(section, agent if section == "agent" else given.get("name"), given)
    # A config does not name its experiment, but has most of that one's values.
    experiments = [read_literal(file).get(section) or {} for file in sources.files("experiment").values()]
    layers = started + [own for own in experiments if 2 * sum(given.get(k) == v for k, v in own.items()) > len(own)]
    values = [layer[key] for layer in layers if key in layer]
    if table := sources.files("tuned").get(agent):
        entries = [read_literal(table).get(name, {}) for name in ("default", task)]
        values += [entry[f"{section}.{key}"] for entry in entries if f"{section}.{key}" in entry]
    return any(value == given[key] or "${" in str(value) for value in values)


def _starting_choices(section: str, name: Any, given: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings of the choice `name`, or of one that extends it and is nearer. Else of all that may be it."""
    files = SearchPath().files(section)
    if name not in files:
        return [own for other in files if (own := built_in_settings(section, other)).keys() <= given.keys()]
    family = [name, *(other for other, file in files.items() if name in read_literal(file).get("defaults", ()))]
    choices = [built_in_settings(section, one) for one in family]
    return [min(choices, key=lambda own: sum(given.get(key) != value for key, value in own.items()))]


def built_in_settings(section: str, name: str) -> dict[str, Any]:
    """The settings of a built-in choice, with those of the choices that it extends."""
    files = SearchPath().files(section)
    own = dict(read_literal(files[name]))
    parents = [
        built_in_settings(section, one) for one in own.pop("defaults", ()) if isinstance(one, str) and one in files
    ]
    return {key: value for layer in (*parents, own) for key, value in layer.items()}
