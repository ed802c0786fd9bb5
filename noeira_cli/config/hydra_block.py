"""What Hydra's users write and noeira honours: the `hydra:` block, helper keys, `${hydra:...}` and folders' names."""

import re
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from noeira_cli.errors import UsageError, log
from noeira_cli.system.yaml_files import leaves, literal, refuse_runaway_interpolations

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
            log.warning(f"{key} has no effect. {_SUPPORTED}")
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
        if self.config.get("resume") == "auto" and "${now:" in str(self.settings[f"hydra.{kind}.dir"]):
            raise UsageError(f"resume=auto needs a folder that every attempt finds, but hydra.{kind}.dir has the time.")
        refuse_runaway_interpolations(OmegaConf.to_container(self.config))
        return str(self.config.hydra[kind].dir or "") or None


_KNOWN = re.compile(r"runtime\.cwd|runtime\.choices\.[\w/]+|job\.name")
_NOW = re.compile(r"\$\{now:([^{}]*)\}")


def referred_to(values: Iterable[Any]) -> set[str]:
    """The top-level keys that the interpolations among these values may read."""
    return set(re.findall(r"\$\{(?:oc\.select:)?\s*\.*([\w-]+)\s*[.\[,}]", repr(list(values))))


def fill_in_hydras_values(config: DictConfig) -> None:
    """Resolve the settings that hold a `${hydra:KEY}`, while the config still has its `hydra` node."""
    OmegaConf.register_new_resolver("hydra", _hydras_value, replace=True)  # Hydra registers its own at every load
    raw: Any = OmegaConf.to_container(config)
    for key in (key for key, value in leaves(raw) if "${hydra:" in repr(value) and not is_hydra_key(key)):
        refuse_runaway_interpolations(raw)
        value = OmegaConf.select(config, key)
        value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        OmegaConf.update(config, key, literal(value), merge=False)


def _hydras_value(key: str, *, _root_: DictConfig) -> Any:
    """Hydra's own resolver reads a global that only `@hydra.main` sets. A calling program's config still gets that."""
    if "hydra" not in _root_:
        return OmegaConf.select(HydraConfig.get(), key)  # type: ignore[arg-type]
    if not _KNOWN.fullmatch(key) or (value := OmegaConf.select(_root_.hydra, key)) is None:
        raise InterpolationResolutionError(
            f"${{hydra:{key}}} is not supported. noeira has runtime.cwd, runtime.choices.GROUP and job.name."
        )
    return value


def at_this_moment(text: str) -> str:
    """Replace each `${now:FORMAT}`, so that all of a multirun's jobs agree on the time."""
    now = time.localtime()
    return _NOW.sub(lambda match: time.strftime(match[1], now), text)


def folder_name(text: str, config: DictConfig) -> str:
    """Fill in a typed path's `${SETTING}`, `${now:...}`, `${oc.env:...}` and `${hydra:...}`.

    Any other `${...}` may be part of a real name, so it stays, with a warning.
    """

    def value_of(match: re.Match[str]) -> str:
        refuse_runaway_interpolations(OmegaConf.to_container(config))
        try:
            is_setting = (
                re.fullmatch(r"(?!run_dir|init_from)[\w.]+", match[1])
                and OmegaConf.select(config, match[1]) is not None
            )
            if is_setting or match[1].startswith(("oc.env:", "hydra:")):
                value = OmegaConf.create({"value": match[0]}, parent=config).value
                if not OmegaConf.is_dict(value):
                    return str(value)
        except OmegaConfBaseException as error:
            raise UsageError(f"{match[0]} in {text} cannot be filled in: {str(error).splitlines()[0]}") from None
        log.warning(f"{match[0]} names no setting, so it stays as it is in {text}.")
        return match[0]

    return re.sub(r"\$\{([^{}]+)\}", value_of, at_this_moment(text))
