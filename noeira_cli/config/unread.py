"""Finds the keys that a user's class would take and never read, and tells the user's values from inherited ones."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from noeira_cli.config.sources import SearchPath
from noeira_cli.system.yaml_files import read_literal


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
