"""From arguments to a validated config: composed from the YAML groups, or a saved run's with the arguments applied."""

import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from noeira_cli.config import overrides
from noeira_cli.config.compose import compose
from noeira_cli.config.sources import GROUPS, SearchPath
from noeira_cli.config.validate import Config, to_plain, validate
from noeira_cli.errors import UsageError, log
from noeira_cli.runs import checkpoints, trust, upgrade
from noeira_cli.runs.folder import read_config, run_of, without_location
from noeira_cli.system import yaml_files
from noeira_cli.system.files import user_path
from noeira_cli.system.yaml_files import flatten, leaves

MAY_CHANGE = re.compile(
    r"total_steps|device|run_dir|resume|trust|name|tags|note|dataset|logger\..*"
    r"|trainer\.(?!learning_starts|processes|action_masks|dataset_share).*"
    r"|env\.(physics|task|model|entry_point|workers|info_keys|warp\..*)|network\.(_target_|shift)|agent\.(?!name|_target_).*"
    r"|replay\.reward|policies\.[\w-]+\.(frozen|agent\..*)"
)

"""The settings that a resume may change."""


def apply(config: Config, arguments: Sequence[str]) -> Config:
    """Apply a user's `key=value` arguments to a stored config. The stored strings are never interpolated."""
    try:
        merged = OmegaConf.create(yaml_files.literal(config))
        for line in overrides.for_hydra(arguments, ()):
            override = OverridesParser.create().parse_override(line)
            if override.is_delete():
                raise UsageError(f"{line} cannot apply to a saved run: give the setting a value instead.")
            OmegaConf.update(merged, override.key_or_group, override.value())
    except OmegaConfBaseException as error:
        raise UsageError(f"These settings do not fit the saved run's: {str(error).splitlines()[0]}") from None
    return to_plain(merged)


def for_resume(path: Path, arguments: Sequence[str], sources: SearchPath) -> DictConfig:
    """The saved run's config, with the arguments applied."""
    folder = run_of(path)
    if folder is not None and not checkpoints.candidates(path):  # it was stopped before its first save
        saved = read_config(folder)
    else:
        saved = checkpoints.open_checkpoint(path).checkpoint["config"]
        if folder is not None:
            saved = _with_later_changes(saved, folder)
    saved = without_location(saved)

    named = dict(overrides.split(argument) for argument in arguments)
    for group in named.keys() & set(GROUPS) - {"logger"}:
        current = saved.get(group, {}).get("name", "default" if group == "trainer" else None)
        if named[group] != current:
            raise UsageError(f"{group}={named[group]} cannot apply to a resumed run. Drop it, or start a new run.")
    if "logger" in named:
        saved["logger"] = {}
    config = apply(saved, [a for a in arguments if not re.match(rf"[+~]*(({'|'.join(GROUPS)})=|logger\.)", a)])
    trust.admit(config, overrides.given(arguments), str(path))
    config = upgrade.versions(config)
    if "logger" in named:
        composed = compose([f"logger={named['logger']}"], SearchPath(sources.groups_folder))
        config["logger"] = to_plain(composed).get("logger")
    config = apply(config, [argument for argument in arguments if overrides.split(argument)[0].startswith("logger.")])
    return OmegaConf.create(yaml_files.literal(config))


def _with_later_changes(saved: Config, folder: Path) -> Config:
    """Apply the settings in config.yaml, which an earlier resume may have changed before it saved a checkpoint."""
    try:
        latest = read_config(folder)
    except UsageError as error:
        log.warning(f"{error} The checkpoint's own settings are used.")
        return saved
    for key, value in leaves(latest):
        section, _, name = key.partition(".")
        if not MAY_CHANGE.fullmatch(key) or "." in name:
            continue
        if not name:
            saved[key] = value
        elif isinstance(saved.get(section), dict):
            saved[section][name] = value
    return saved | {"logger": latest.get("logger", {}), "policies": latest.get("policies")}


def assemble(arguments: Sequence[str], sources: SearchPath) -> DictConfig:
    """Build the config for the arguments: composed from the YAML groups, or with `resume=` taken from a saved run."""
    if isinstance(arguments, str):
        raise UsageError('Give the settings as a list, like ["env=hopper", "seed=1"].')
    if (source := overrides.resumed_run(arguments)) is None:
        return compose(arguments, sources)
    if not source:
        raise UsageError("resume= needs a run folder or a checkpoint file.")
    return for_resume(user_path(source), arguments, sources)


def resolve(arguments: Sequence[str], sources: SearchPath) -> Config:
    """Assemble and validate a config, and return it as plain data."""
    return validate(to_plain(assemble(arguments, sources)))


def load(arguments: Sequence[str], sources: SearchPath) -> DictConfig:
    """Assemble and validate a config, turning counts such as 1e6 into integers. Interpolations stay unresolved."""
    config = assemble(arguments, sources)
    raw = flatten(OmegaConf.to_container(config))  # type: ignore[arg-type]
    for key, value in flatten(validate(to_plain(config))).items():
        if isinstance(raw.get(key), float):
            OmegaConf.update(config, key, value)
    return config
