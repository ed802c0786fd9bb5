"""Reading hand-edited YAML tolerantly, and writing YAML that reads back unchanged."""

import functools
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from noeira_cli.errors import UsageError
from noeira_cli.files import read_text
from noeira_cli.nesting import MAX_DEPTH, refuse_oversized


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


def dump(config: dict[str, Any]) -> str:
    """A resolved config as YAML."""
    return OmegaConf.to_yaml(OmegaConf.create(literal(config)))
