"""What Hydra's users write and noeira resolves itself: helper keys, `${hydra:...}`, and folders' names."""

import re
import time
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from noeira_cli.errors import UsageError, warn_once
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

    def filled(value: Any) -> Any:
        if isinstance(value, list | dict):
            return [*map(filled, value)] if isinstance(value, list) else {k: filled(v) for k, v in value.items()}
        return (
            _HYDRAS.sub(lambda match: literal(_hydras_value(config, match[1])), value)
            if isinstance(value, str)
            else value
        )

    raw: Any = OmegaConf.to_container(config)
    for key, value in leaves(raw):
        if "${hydra:" in repr(value) and not key.startswith(("hydra.help", "hydra.hydra_help", "hydra.overrides")):
            OmegaConf.update(config, key, filled(value), merge=False)


def _hydras_value(config: DictConfig, key: str) -> str:
    value = OmegaConf.select(config.hydra, key) if _KNOWN.fullmatch(key) else None
    if value is None:
        raise UsageError(
            f"${{hydra:{key}}} is not supported. noeira has runtime.cwd, runtime.choices.GROUP and job.name."
        )
    return str(value)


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
            if match[1].startswith("oc.env:"):
                return str(OmegaConf.create({"value": match[0]}).value)
            if match[1].startswith("hydra:"):
                return _hydras_value(config, match[1].removeprefix("hydra:"))
            value = (
                OmegaConf.select(config, match[1]) if re.fullmatch(r"(?!run_dir|init_from)[\w.]+", match[1]) else None
            )
        except OmegaConfBaseException as error:
            raise UsageError(f"{match[0]} in {text} cannot be filled in: {str(error).splitlines()[0]}") from None
        if value is None or OmegaConf.is_dict(value):
            warn_once(f"{match[0]} names no setting, so it stays as it is in {text}.")
            return match[0]
        return str(value)

    return re.sub(r"\$\{([^{}]+)\}", value_of, at_this_moment(text))
