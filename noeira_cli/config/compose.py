"""Composes a config from the YAML groups, with Hydra."""

import copy
import functools
import hashlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from noeira_cli.config import hydra_block, overrides
from noeira_cli.config.hydra_block import HydraBlock, fill_in_hydras_values, folder_name, referred_to
from noeira_cli.config.sources import (
    GROUPS,
    PRIMARY,
    STORED,
    RunSource,
    SearchPath,
    TolerantSource,
    is_stored,
    read_stored,
    with_group_choices,
)
from noeira_cli.config.tuned import Layer, default_agent, tune
from noeira_cli.config.validate import TOP_LEVEL_KEYS, agent_name
from noeira_cli.errors import UsageError, suggest
from noeira_cli.runs import trust
from noeira_cli.system.files import CONF, read_text, user_path
from noeira_cli.system.yaml_files import leaves, literal, parse, unescaped

_IMPLIED_ENVS = {"env.task": "custom", "env.id": "gymnasium", "env.entry_point": "gymnasium", "env.model": "locomotion"}
IMAGE_KEYS = ("frame_stack", "convolutions", "features", "channels", "shift")
_IMPLIED_NETWORKS = {"network._target_": "custom"} | {f"network.{key}": "cnn" for key in IMAGE_KEYS}
_ALTERNATIVES = {
    ("logger", "neptune"): "Neptune's service closed in March 2026. Use logger=wandb, logger=tensorboard, "
    "or logger=mlflow, which you can host yourself.",
    ("hydra/sweeper", "optuna"): "Hydra's plugin needs an old Optuna. Use noeira sweep.",
    ("network", "lstm"): "An LSTM follows whichever network you choose. Use agent.use_rnn=true.",
}

OmegaConf.register_new_resolver("noeira.times", lambda ratio, count: max(1, round(ratio * count)), replace=True)


class _Loader(ConfigLoaderImpl):
    """Hydra's loader, reading each file only once. Composing goes through the files twice: to tune, and to merge."""

    @functools.cached_property
    def _files(self) -> CachingConfigRepository:
        return CachingConfigRepository(self.repository)

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        parsed = OverridesParser.create().parse_overrides(overrides)
        self._process_config_searchpath(config_name, parsed, self._files)
        return parsed, self._files


def make_hydra(sources: SearchPath) -> Hydra:
    """Create a private Hydra instance, leaving the calling program's global one untouched."""
    Plugins.instance().register(TolerantSource)
    Plugins.instance().register(RunSource)
    search_path = create_config_search_path(f"noeira://{CONF}")
    if sources.folder is not None:
        if not sources.folder.is_dir():
            raise UsageError(f"The config folder {sources.folder} does not exist.")
        path = f"{(TolerantSource if sources.groups_folder else RunSource).scheme()}://{sources.folder.absolute()}"
        search_path.prepend("command-line", path, SearchPathQuery(provider="main"))
    return Hydra(task_name="noeira", config_loader=_Loader(search_path))


def hydra_overrides(arguments: Sequence[str], sources: SearchPath) -> list[str]:
    """Translate command-line arguments into Hydra overrides, adding the choices of groups that they imply."""
    keys = {overrides.split(argument)[0] for argument in arguments}
    if {"experiment=fast", "experiment=paper"} & {*arguments}:  # they choose no env, and size whichever network it is
        keys.remove("experiment")
    arguments = [_register_experiment_file(argument) for argument in arguments]
    if sources.primary() == PRIMARY and not keys & {"env", "experiment"}:
        implied = [f"env={env}" for key, env in _IMPLIED_ENVS.items() if key in keys]
        has_data = overrides.given(arguments).get("dataset", "null") != "null"
        arguments = [*(implied[:1] or ["env=none"] * has_data), *arguments]
    if sources.primary() == PRIMARY and not keys & {"agent", "agent._target_", "experiment"}:
        agent = default_agent(overrides.given(arguments))
        arguments = [f"agent={agent}", *arguments] if agent else arguments
    if sources.primary() == PRIMARY and not keys & {"network", "experiment"}:
        arguments = [*[f"network={name}" for key, name in _IMPLIED_NETWORKS.items() if key in keys][:1], *arguments]
    loader = make_hydra(sources).config_loader
    own_groups = set(loader.list_groups("")) - {*GROUPS, "hydra", "tuned", "preset", "search"}
    lines = overrides.for_hydra(arguments, {*GROUPS, *loader.list_groups("")} - {"preset"})
    return [
        "+" * (line.partition("=")[0] in own_groups and not _is_listed(line, loader, sources)) + line for line in lines
    ]


def _is_listed(choice: str, loader: Any, sources: SearchPath) -> bool:
    """Whether the main file's defaults list has the group of `GROUP=OPTION`. If not, Hydra needs a + before it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            loader.compute_defaults_list(sources.primary(), [choice], RunMode.MULTIRUN)
    except HydraException as error:
        return "No match in the defaults list" not in str(error)
    return True


def _register_experiment_file(argument: str) -> str:
    """Register the file of `experiment=FILE.yaml` with Hydra, and return an argument that selects it by name."""
    key, value = overrides.split(argument)
    if not overrides.names_a_file(key, value):
        return argument
    file = user_path(overrides.unquote(value))
    text = read_text(file)
    name = f"file-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    if is_stored(file):
        ConfigStore.instance().store(name, read_stored(file), "experiment", "_global_", STORED)
    else:
        ConfigStore.instance().store(name, with_group_choices(parse(text, file)), "experiment", "_global_")
    return f"experiment={name}"


def tuned_overrides(
    arguments: Sequence[str], sources: SearchPath, mode: RunMode = RunMode.RUN, hydra: Hydra | None = None
) -> tuple[str | None, list[str], dict[str, Any]]:
    """Return the tuned entry that applies, Hydra overrides for it and the arguments, and the user's `hydra` keys."""
    lines = hydra_overrides([argument for argument in arguments if overrides.split(argument)[0] != "tuned"], sources)
    given = overrides.given(arguments)
    with plain_errors(sources):
        if (choices := _built_in_choices(lines, sources)) is None:
            layers, launcher = _read_layers(hydra or make_hydra(sources), lines, given, sources, mode)
        else:
            layers, launcher = _built_in(choices, mode)[0], "basic"
    in_files = {key: value for one in layers for key, value in (dict.fromkeys(one.choices) | one.settings).items()}
    in_files, typed = ({key: one[key] for key in filter(hydra_block.is_hydra_key, one)} for one in (in_files, given))
    hydra_block.check_keys(in_files, typed, launcher)
    entry, tuned_lines = tune(layers, [*lines, *(a for a in arguments if overrides.split(a)[0] == "tuned")])
    return entry, [*tuned_lines, *lines], in_files | typed


def _read_layers(
    hydra: Hydra, lines: list[str], given: dict[str, str], sources: SearchPath, mode: RunMode
) -> tuple[list[Layer], str]:
    """Return the files that the config is composed from, and the launcher's name. A run's file must pass the gate."""
    loader: Any = hydra.config_loader
    parsed, repository = loader._parse_overrides_and_create_caching_repo(sources.primary(), lines)
    layers, launcher = [], "basic"
    for default in create_defaults_list(repository, sources.primary(), parsed, True, mode == RunMode.MULTIRUN).defaults:
        group, _, name = str(default.config_path).rpartition("/")
        launcher = name if group == "hydra/launcher" else launcher
        if not group.startswith("hydra"):
            file = repository.load_config(default.config_path)
            content: Any = OmegaConf.to_container(file.config)
            if file.provider == STORED:
                trust.admit(unescaped(content), given, "The run's config.yaml")
            settings = dict(leaves(content, f"{default.package}." if default.package else ""))
            choices = [str(getattr(choice, "group", "")).strip("/") for choice in file.defaults_list]
            chosen = file.provider != "main" or default.override_key in ("experiment", "trainer")
            layers.append(Layer(group.partition("/")[0], name.removesuffix(".yaml"), settings, choices, chosen))
    return layers, launcher


def _built_in_choices(lines: list[str], sources: SearchPath) -> tuple[str, ...] | None:
    """The overrides that choose a file, if noeira's own files are the only ones involved and the rest set values."""
    choices = tuple(line for line in lines if not line.startswith("++"))
    pairs = (line.partition("=")[::2] for line in choices)
    is_own = sources == SearchPath() and all(group in GROUPS and name in sources.files(group) for group, name in pairs)
    return choices if is_own else None


@functools.lru_cache(maxsize=64)
def _built_in(choices: tuple[str, ...], mode: RunMode) -> tuple[list[Layer], DictConfig]:
    """Their files, and those composed. That is most of composing's time, and a multirun's jobs share it."""
    hydra = make_hydra(SearchPath())
    layers = _read_layers(hydra, list(choices), {}, SearchPath(), mode)[0]
    return layers, hydra.config_loader.load_configuration(PRIMARY, list(choices), mode)


def read_hydra_block(arguments: Sequence[str], sources: SearchPath) -> HydraBlock:
    """Compose a config for its `hydra` node alone. A group that a sweep will choose may still be missing."""
    return _compose(arguments, sources, RunMode.MULTIRUN)[1]


def _compose(arguments: Sequence[str], sources: SearchPath, mode: RunMode) -> tuple[str | None, HydraBlock]:
    hydra = make_hydra(sources)
    entry, lines, hydra_settings = tuned_overrides(arguments, sources, mode, hydra)
    with plain_errors(sources):
        if (choices := _built_in_choices(lines, sources)) is None:
            config = hydra.config_loader.load_configuration(sources.primary(), lines, mode)
        else:
            config = copy.deepcopy(_built_in(choices, mode)[1])
            config.hydra.runtime.cwd = os.getcwd()
            values = OverridesParser.create().parse_overrides([line for line in lines if line not in choices])
            _Loader._apply_overrides_to_config(values, config)
        fill_in_hydras_values(config)
    return entry, HydraBlock(config, hydra_settings)


def compose(arguments: Sequence[str], sources: SearchPath) -> DictConfig:
    """Compose one job's config, without validating it."""
    entry, block = _compose(arguments, sources, RunMode.RUN)
    if block.asks_for_multirun:
        raise UsageError(
            "This config asks for a multirun, by hydra.mode or a launcher, and only noeira train runs those. "
            "To use it as one job here, add hydra.mode=RUN."
        )
    config = block.config
    with open_dict(config), plain_errors(sources):
        if "agent" in config.hydra.runtime.choices or entry:  # a run's own config.yaml keeps the entry that it names
            config.tuned = entry
        names = [OmegaConf.select(config, f"agent.{key}") for key in ("name", "_target_")]
        if all(isinstance(one, str) for one in names) and agent_name(*names) != names[0]:
            config.agent.name = agent_name(*names)  # before the folder's name may use it
        given = overrides.given(arguments)
        if "${" in given.get("init_from", ""):
            config.init_from = literal(folder_name(given["init_from"], config))
        if "${" in given.get("run_dir", ""):
            config.run_dir = literal(folder_name(given["run_dir"], config))
        elif folder := "run_dir" not in given and block.folder("run"):
            config.run_dir = literal(folder)
        in_folder = referred_to([given.get("run_dir"), *block.settings.values()])
        del config["hydra"]
        _drop_idle_helpers(config, in_folder, given, arguments, sources)
    return config


def _drop_idle_helpers(
    config: DictConfig, in_folder: set[str], given: dict[str, str], arguments: Sequence[str], sources: SearchPath
) -> None:
    """Remove the helper keys that only name the folder, or whose every use an argument has replaced."""
    idle = set(map(str, config)) - TOP_LEVEL_KEYS - referred_to([OmegaConf.to_container(config)])
    if idle:
        lines = hydra_overrides([one for one in arguments if overrides.split(one)[0] != "tuned"], sources)
        layers = _read_layers(make_hydra(sources), lines, given, sources, RunMode.RUN)[0]
        replaced = referred_to(layer.settings for layer in layers) - {key.partition(".")[0] for key in given}
        for key in idle & (in_folder | replaced):
            del config[key]


@contextmanager
def plain_errors(sources: SearchPath) -> Iterator[None]:
    """Turn Hydra's errors into short ones."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            warnings.filterwarnings("ignore", message="(?s).*Support for .yml files")
            yield
    except RecursionError:
        raise UsageError("A defaults list or a ${...} in this config leads back to itself. Remove the loop.") from None
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if (group, name.lower()) in _ALTERNATIVES:
            raise UsageError(_ALTERNATIVES[group, name.lower()]) from None
        if group == "hydra/launcher":
            raise UsageError(_no_such_launcher(name)) from None
        if sources.folder and (sources.folder / group / f"{name}.yml").exists():
            raise UsageError(f"Rename {sources.folder / group / name}.yml to {name}.yaml, as Hydra needs.") from None
        hint = suggest(name, sources.files(group) or error.options or ())
        raise UsageError(f"There is no {group or 'config'} named {name!r}. {hint}") from None
    except (HydraException, OmegaConfBaseException) as error:
        if group_name := re.search(r"Could not override '(\w+)'. No match in the defaults list", str(error)):
            raise UsageError(
                f"{group_name[1]}= cannot be swapped, because {sources.primary()}.yaml does not compose that group. "
                f"Set its keys instead, as in {group_name[1]}.KEY=VALUE."
            ) from None
        cause = f" {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        raise UsageError(f"{str(error).strip().partition(chr(10))[0]}{cause}") from None


def _no_such_launcher(name: str) -> str:
    if name in ("submitit_slurm", "submitit_local"):
        return f"hydra/launcher={name} needs the `slurm` extra. Run: pip install hydra-submitit-launcher"
    return f"hydra/launcher={name} is not supported. Use submitit_slurm or submitit_local, or jobs=N here."
