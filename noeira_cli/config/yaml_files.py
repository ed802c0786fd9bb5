"""Reading YAML as people save it, and writing it so that it reads back the same."""

import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from noeira_cli.errors import UsageError
from noeira_cli.files import read_text

GROUPS = ("env", "agent", "network", "replay", "trainer", "logger", "experiment")


def parse(text: str, path: Path) -> DictConfig:
    """The mapping in a YAML file. A fault is named with its line."""
    # Blanks at the end of a line mean nothing, but a tab among them would be an error.
    text = re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE)
    # Text pasted from a web page has no-break spaces in its indents and after its keys.
    text = re.sub(r"^[ \xa0]*(\w+:\xa0)?", lambda start: start[0].replace("\xa0", " "), text, flags=re.MULTILINE)
    try:
        _refuse_repeats(yaml.compose(text, yaml.SafeLoader), path)
        config = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if "\t" in "".join(text.split("\n")[line : line + 1]):
            raise UsageError(f"{path}, line {line + 1}: YAML does not allow a tab here. Use spaces.") from None
        raise UsageError(f"{path}, line {line + 1}: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UsageError(f"{path} is not a valid config: {str(error).splitlines()[0]}") from None
    if not isinstance(config, DictConfig):
        raise UsageError(f"{path} must hold `key: value` lines, not a list.")
    return config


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


def literal(value: Any) -> Any:
    """Escape every `${`, so that OmegaConf takes strings as text and never as interpolations."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def read_literal(path: Path) -> dict[str, Any]:
    """The inverse of `dump`. It resolves nothing, so the file may be a stranger's."""

    def unescape(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: unescape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [unescape(item) for item in value]
        return re.sub(r"(\\*)\1\\\$\{", r"\1${", value) if isinstance(value, str) else value

    return unescape(OmegaConf.to_container(parse(read_text(path), path), resolve=False))


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is not a mapping, with its dotted key."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys and their values."""
    return dict(leaves(config))


def dump(config: dict[str, Any]) -> str:
    """A resolved config as YAML."""
    return OmegaConf.to_yaml(OmegaConf.create(literal(config)))


def with_group_choices(experiment: DictConfig) -> DictConfig:
    """Hydra wants `defaults: [override /env: hopper]`. People also write `env: hopper`, there or at the top."""
    plain: Any = OmegaConf.to_container(experiment)
    defaults = plain.pop("defaults", None) or []
    if not isinstance(defaults, list):
        return experiment
    defaults += [{group: plain.pop(group)} for group in GROUPS if isinstance(plain.get(group), str | list)]
    choices = [entry for entry in defaults if isinstance(entry, dict) and len(entry) == 1 and set(entry) <= set(GROUPS)]
    defaults = [entry for entry in defaults if entry not in choices]
    defaults += [{f"override /{group}": name} for entry in choices for group, name in entry.items()]
    return OmegaConf.create({"defaults": defaults} | plain) if choices else experiment


class TolerantSource(FileConfigSource):
    """Hydra's folder source, reading through this module. Hydra's own misses a header after a BOM."""

    @staticmethod
    def scheme() -> str:
        return "noeira"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path) / self._normalize_file_name(config_path)
        if not path.is_file():
            raise ConfigLoadError(f"Config not found : {path}")
        text = read_text(path)
        config = parse(text, path)
        header = self._get_header_dict(re.sub(r"\A\s*---\s*\n", "", text))
        if config_path.startswith("experiment/"):  # its keys could only be meant for the top level
            header["package"] = header["package"] or "_global_"
            config = with_group_choices(config)
        return ConfigResult(
            config=config,
            path=f"{self.scheme()}://{self.path}",
            provider=self.provider,
            header=header,
        )
