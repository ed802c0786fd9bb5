"""What Hydra's users write and noeira resolves itself: helper keys, `${hydra:...}`, and folders' names."""

import re
import time
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from noeira_cli.errors import UsageError
from noeira_cli.nesting import refuse_runaway_interpolations
from noeira_cli.yaml_files import leaves, literal

_HYDRAS = re.compile(r"(?<!\\)\$\{hydra:\s*([^{}]*?)\s*\}")
_KNOWN = re.compile(r"runtime\.cwd|runtime\.choices\.[\w/]+|job\.name")
_NOW = re.compile(r"\$\{now:([^{}]*)\}")


def referred_to(values: Iterable[Any]) -> set[str]:
    """The top-level keys that the interpolations among these values may read."""
    return set(re.findall(r"\$\{(?:oc\.select:)?\s*\.*([\w-]+)\s*[.\[,}]", repr(list(values))))


def fill_in_hydras_values(config: DictConfig) -> None:
    """Replace each `${hydra:KEY}`. Hydra's own resolver reads a global that only `@hydra.main` sets."""

    def value_of(match: re.Match[str]) -> str:
        value = OmegaConf.select(config.hydra, match[1]) if _KNOWN.fullmatch(match[1]) else None
        if value is None:
            raise UsageError(
                f"{match[0]} is not supported. noeira has runtime.cwd, runtime.choices.GROUP and job.name."
            )
        return literal(str(value))

    def filled(value: Any) -> Any:
        if isinstance(value, list | dict):
            return [*map(filled, value)] if isinstance(value, list) else {k: filled(v) for k, v in value.items()}
        return _HYDRAS.sub(value_of, value) if isinstance(value, str) else value

    raw: Any = OmegaConf.to_container(config)
    for key, value in leaves(raw):
        if "${hydra:" in repr(value) and not key.startswith(("hydra.help", "hydra.hydra_help", "hydra.overrides")):
            OmegaConf.update(config, key, filled(value), merge=False)


def at_this_moment(text: str) -> str:
    """Replace each `${now:FORMAT}`, so that all of a multirun's jobs agree on the time."""
    now = time.localtime()
    return _NOW.sub(lambda match: time.strftime(match[1], now), text)


def folder_name(text: str, config: DictConfig) -> str:
    """Fill in `${now:...}`, `${hydra:runtime.cwd}` and `${SETTING}` in a `run_dir=`. Any other text stays as it is."""

    def value_of(match: re.Match[str]) -> str:
        try:
            refuse_runaway_interpolations(OmegaConf.to_container(config))
            value = OmegaConf.select(config, match[1].replace("hydra:", "hydra."), default=match[0])
        except OmegaConfBaseException:
            return match[0]
        return match[0] if OmegaConf.is_dict(value) else str(value)

    return re.sub(r"\$\{((?!run_dir\})[\w.]+|hydra:runtime\.cwd)\}", value_of, at_this_moment(text))
