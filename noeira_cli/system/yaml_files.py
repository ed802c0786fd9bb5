"""Reads hand-edited YAML tolerantly, within limits on its shape, and writes YAML that reads back unchanged."""

import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from noeira_cli.errors import UsageError
from noeira_cli.system.files import read_text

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


def parse(text: str, path: Path) -> DictConfig:
    """Parse the text of a YAML file into a mapping. Errors give the line number."""
    return OmegaConf.create(_load(text, path))


@functools.lru_cache(maxsize=256)  # composing one config reads each of its files several times
def _load(text: str, path: Path) -> Any:
    # Blanks at the end of a line mean nothing, but a tab among them would be an error.
    text = re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE)
    # Text pasted from a web page has no-break spaces in its indents and after its keys.
    text = re.sub(r"^[ \xa0]*(\w+:\xa0)?", lambda start: start[0].replace("\xa0", " "), text, flags=re.MULTILINE)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        refuse_oversized(root, str(path), _child_nodes)
        _refuse_repeats(root, path)
        config = OmegaConf.load(io.StringIO(text))
    except RecursionError:
        raise UsageError(f"{path} nests too deeply. The limit is {MAX_DEPTH} levels.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if "\t" in "".join(text.split("\n")[line : line + 1]):
            raise UsageError(f"{path}, line {line + 1}: YAML does not allow a tab here. Use spaces.") from None
        raise UsageError(f"{path}, line {line + 1}: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UsageError(f"{path} is not a valid config: {str(error).splitlines()[0]}") from None
    if not isinstance(config, DictConfig):
        raise UsageError(f"{path} must hold `key: value` lines, not a list.")
    return OmegaConf.to_container(config, resolve=False)


def _child_nodes(node: yaml.Node | None) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [
            part for pair in node.value for part in pair if part is pair[1] or not isinstance(part, yaml.ScalarNode)
        ]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _refuse_repeats(node: yaml.Node | None, path: Path) -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    seen: dict[str, int] = {}
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in seen:
            raise UsageError(f"{path}, line {line}: the key {name!r} is repeated from line {seen[name]}. Keep one.")
        seen[name] = line
        _refuse_repeats(value, path)


def _substitute(pattern: str, replacement: str, value: Any) -> Any:
    """Apply `re.sub` to every string value in nested dicts and lists."""
    if isinstance(value, dict):
        return {key: _substitute(pattern, replacement, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_substitute(pattern, replacement, item) for item in value]
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value


def literal(value: Any) -> Any:
    """Escape every `${`, so that OmegaConf takes strings as text and never as interpolations."""
    return _substitute(r"(\\*)\$\{", r"\1\1\\${", value)


def unescaped(value: Any) -> Any:
    """Undo `literal`."""
    return _substitute(r"(\\*)\1\\\$\{", r"\1${", value)


def read_literal(path: Path) -> dict[str, Any]:
    """Read a file that `dump` wrote. No interpolation is resolved, so the file need not be trusted."""
    return unescaped(_load(read_text(path), path))


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every entry that is not itself a mapping."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a nested config into a dict with dotted keys."""
    return dict(leaves(config))


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Nest a dict with dotted keys. A key that clashes with a plain value keeps its dots from there on."""
    nested: dict[str, Any] = {}
    for key, value in sorted(flat.items(), key=lambda item: item[0].count(".")):
        section = nested
        while "." in key and isinstance(inner := section.setdefault(key.partition(".")[0], {}), dict):
            section, key = inner, key.partition(".")[2]
        section[key] = value
    return nested


class Frozen(dict):
    """A config that cannot be edited, at any depth. A copy of it, or a pickled one, is an ordinary dict."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({key: Frozen(value) if isinstance(value, dict) else value for key, value in config.items()})

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("A job's config is frozen. Make a new one, as with `config | changes`.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def dump(config: dict[str, Any]) -> str:
    """A resolved config as YAML."""
    return OmegaConf.to_yaml(OmegaConf.create(literal(config)))


def typed(value: Any) -> str:
    """A setting's value as it is written on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def command_line(settings: Mapping[str, Any]) -> str:
    """Format settings as `key=value` arguments, separated by spaces."""
    return " ".join(f"{key}={typed(value)}" for key, value in settings.items())
