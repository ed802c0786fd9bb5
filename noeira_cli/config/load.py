"""From arguments to a validated config."""

from collections.abc import Sequence

from omegaconf import DictConfig, OmegaConf

from noeira_cli.config import overrides, stored
from noeira_cli.config.compose import Sources, compose
from noeira_cli.config.validate import Config, to_plain, validate
from noeira_cli.errors import UsageError
from noeira_cli.paths import user_path
from noeira_cli.yaml_files import flatten


def assemble(arguments: Sequence[str], sources: Sources) -> DictConfig:
    """Build the config for the arguments: composed from the YAML groups, or with `resume=` taken from a saved run."""
    if isinstance(arguments, str):
        raise UsageError('Give the settings as a list, like ["env=hopper", "seed=1"].')
    if (source := overrides.resumed_run(arguments)) is None:
        return compose(arguments, sources)
    if not source:
        raise UsageError("resume= needs a run folder or a checkpoint file.")
    return stored.for_resume(user_path(source), arguments, sources)


def resolve(arguments: Sequence[str], sources: Sources) -> Config:
    """Assemble and validate a config, and return it as plain data."""
    return validate(to_plain(assemble(arguments, sources)))


def load(arguments: Sequence[str], sources: Sources) -> DictConfig:
    """Assemble and validate a config, turning counts such as 1e6 into integers. Interpolations stay unresolved."""
    config = assemble(arguments, sources)
    raw = flatten(OmegaConf.to_container(config))  # type: ignore[arg-type]
    for key, value in flatten(validate(to_plain(config))).items():
        if isinstance(raw.get(key), float):
            OmegaConf.update(config, key, value)
    return config
