"""Where config files come from, and how Hydra reads them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import DictConfig, OmegaConf

from noeira_cli.errors import UsageError
from noeira_cli.runs.folder import CONFIG, is_run, read_config, without_location
from noeira_cli.system.files import CONF, read_text
from noeira_cli.system.yaml_files import literal, parse, read_literal

GROUPS = ("env", "agent", "network", "replay", "trainer", "logger", "experiment")
PRIMARY = "train"
STORED = "stored run"
"""The provider that Hydra reports for a run's config.yaml, which must pass the gate in `runs.trust`."""


@dataclass(frozen=True)
class SearchPath:
    """A user's config folder, which is searched before the built-in one, and the name of the main file."""

    folder: Path | None = None
    name: str | None = None

    def primary(self) -> str:
        """Name the main config file. In a run's folder it is config.yaml, so that pointing at one repeats the run."""
        return self.name or ("config" if self.folder and is_run(self.folder) else PRIMARY)

    @property
    def groups_folder(self) -> Path | None:
        """The folder, unless it is a run to repeat: that may be someone else's, so only its config.yaml is read."""
        repeats = self.folder and is_run(self.folder) and self.primary() in ("config", CONFIG)
        return None if repeats else self.folder

    def files(self, group: str) -> dict[str, Path]:
        """The group's YAML files, by the name that `group=` takes, in alphabetical order."""
        folders = filter(None, (CONF, self.groups_folder))
        return dict(sorted({file.stem: file for folder in folders for file in folder.glob(f"{group}/*.yaml")}.items()))


def is_stored(file: Path) -> bool:
    """Whether this file is a run's config.yaml."""
    return file.name == CONFIG and is_run(file.parent)


def read_stored(file: Path) -> DictConfig:
    """Read a run's config.yaml as data: its text is never interpolated, and it can give Hydra no instructions."""
    config = without_location(read_config(file.parent))
    known = {*read_literal(CONF / f"{PRIMARY}.yaml"), *GROUPS} - {"defaults", "experiment"}
    for key in config.keys() - known:
        raise UsageError(f"{file} is a run's config, which cannot hold {key!r}. Remove that, or use a copy elsewhere.")
    return OmegaConf.create(literal(config))


def with_group_choices(experiment: DictConfig) -> DictConfig:
    """Rewrite `env: hopper`, at the top level or in `defaults`, as the `override /env: hopper` that Hydra needs."""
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
    """Hydra's file source, with noeira's tolerant YAML reader. Hydra's own misses a header after a byte-order mark."""

    @staticmethod
    def scheme() -> str:
        return "noeira"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path) / self._normalize_file_name(config_path)
        if not path.is_file():
            raise ConfigLoadError(f"Config not found : {path}")
        if is_stored(path):
            return ConfigResult(STORED, f"{self.scheme()}://{self.path}", read_stored(path), {"package": "_global_"})
        text = read_text(path)
        config = parse(text, path)
        header = self._get_header_dict(re.sub(r"\A\s*---\s*\n", "", text))
        if config_path.startswith("experiment/"):  # its keys could only be meant for the top level
            header["package"] = header["package"] or "_global_"
            config = with_group_choices(config)
        return ConfigResult(config=config, path=f"{self.scheme()}://{self.path}", provider=self.provider, header=header)


class RunSource(TolerantSource):
    """A run's folder, of which Hydra sees only config.yaml."""

    @staticmethod
    def scheme() -> str:
        return "noeira-run"

    def available(self) -> bool:
        return True

    def is_config(self, config_path: str) -> bool:
        return self._normalize_file_name(config_path) == CONFIG

    def is_group(self, config_path: str) -> bool:
        return False
