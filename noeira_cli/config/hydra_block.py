"""The `hydra:` block of a user's YAML, and `hydra.` arguments: the few keys that noeira honours."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from noeira_cli.errors import UsageError, warn_once
from noeira_cli.nesting import refuse_runaway_interpolations
from noeira_cli.paths import is_auto

_HONOURED = re.compile(
    r"hydra/(launcher|sweeper)|hydra\.(run\.dir|sweep\.dir|mode|searchpath|sweeper\.params(\..+)?|launcher\..+)"
)
_SUPPORTED = "Of Hydra's own settings, noeira takes run.dir, sweep.dir, mode, sweeper.params, launcher and searchpath."


def is_hydra_key(key: str) -> bool:
    """Whether a dotted key, or the name of a group, is Hydra's own."""
    return re.match(r"hydra($|[./])", key) is not None


def check_keys(in_files: Collection[str], typed: Collection[str], launcher: str) -> None:
    """Raise for a key in the user's files that would have no effect. One on the command line gets a warning."""
    for key in in_files:
        if not _HONOURED.fullmatch(key):
            hint = "Choose a launcher under defaults, as `override /hydra/launcher: NAME`."
            raise UsageError(f"{key} is not supported: remove it. {hint if key == 'hydra.launcher' else _SUPPORTED}")
    for key in typed:
        if not _HONOURED.fullmatch(key):
            warn_once(f"{key} has no effect. {_SUPPORTED}")
    for key in (*in_files, *typed) if launcher == "basic" else ():
        if key.startswith("hydra.launcher."):
            raise UsageError(
                f"{key} needs a launcher, which must be chosen on the command line, as hydra/launcher=submitit_slurm, "
                "or under defaults, as `override /hydra/launcher: submitit_slurm`."
            )


@dataclass(frozen=True)
class HydraBlock:
    """A composed config that still has its `hydra` node, and the keys in that node that the user set."""

    config: DictConfig
    settings: Mapping[str, Any]

    @property
    def launcher(self) -> str | None:
        """The name of the launcher's class, or None for the default one."""
        name = str(self.config.hydra.launcher._target_).rpartition(".")[2]
        return None if name == "BasicLauncher" else name

    @property
    def asks_for_multirun(self) -> bool:
        """Whether the mode is MULTIRUN, or there is a launcher and no mode."""
        mode = self.config.hydra.mode
        return self.launcher is not None if mode is None else mode.name == "MULTIRUN"

    @property
    def params(self) -> list[str]:
        """`sweeper.params`, as arguments."""
        node = self.config.hydra.sweeper.get("params")
        params: Any = OmegaConf.to_container(node) if node else {}
        return [f"{key}={value}" for key, value in params.items()]

    def folder(self, kind: str) -> str | None:
        """The resolved `run.dir` or `sweep.dir`, as `kind` is run or sweep. None unless the user set it."""
        if f"hydra.{kind}.dir" not in self.settings:
            return None
        if is_auto(self.config.get("resume")) and "${now:" in str(self.settings[f"hydra.{kind}.dir"]):
            raise UsageError(f"resume=auto needs a folder that every attempt finds, but hydra.{kind}.dir has the time.")
        refuse_runaway_interpolations(OmegaConf.to_container(self.config))
        return str(self.config.hydra[kind].dir or "") or None
