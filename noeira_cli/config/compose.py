"""Composes a config from the YAML groups, with Hydra."""

import hashlib
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from noeira_cli.config import overrides
from noeira_cli.config.sources import GROUPS, PRIMARY, Sources, TolerantSource, with_group_choices
from noeira_cli.config.tuned import Layer, tune
from noeira_cli.errors import UsageError, suggest
from noeira_cli.files import read_text
from noeira_cli.paths import CONF, user_path
from noeira_cli.yaml_files import leaves, parse

_IMPLIED_ENVS = {"env.task": "custom", "env.id": "gymnasium", "env.model": "locomotion"}
_LAUNCHER = (
    "Only noeira train uses a launcher, and it must be chosen on the command line: "
    "noeira train -m hydra/launcher=submitit_slurm hydra.launcher.KEY=VALUE ..."
)
_ALTERNATIVES = {
    ("logger", "neptune"): "Neptune's service closed in March 2026. Use logger=wandb, logger=tensorboard, "
    "or logger=mlflow, which you can host yourself.",
    ("hydra/sweeper", "optuna"): "Hydra's plugin needs an old Optuna. Use noeira sweep.",
    ("network", "lstm"): "An LSTM follows whichever network you choose. Use agent=ppo agent.use_rnn=true.",
}

OmegaConf.register_new_resolver("noeira.times", lambda ratio, count: max(1, round(ratio * count)), replace=True)


def make_hydra(sources: Sources) -> Hydra:
    """Create a private Hydra instance, leaving the calling program's global one untouched."""
    Plugins.instance().register(TolerantSource)
    search_path = create_config_search_path(f"noeira://{CONF}")
    if sources.folder is not None:
        if not sources.folder.is_dir():
            raise UsageError(f"The config folder {sources.folder} does not exist.")
        search_path.prepend("command-line", f"noeira://{sources.folder.absolute()}", SearchPathQuery(provider="main"))
    return Hydra(task_name="noeira", config_loader=ConfigLoaderImpl(search_path))


def hydra_overrides(arguments: Sequence[str], sources: Sources) -> list[str]:
    """Translate command-line arguments into Hydra overrides, adding the `env=` or `network=` that they imply."""
    keys = {overrides.split(argument)[0] for argument in arguments}
    arguments = [_register_experiment_file(argument) for argument in arguments]
    if sources.primary() == PRIMARY and not keys & {"env", "experiment"}:
        arguments = [*[f"env={env}" for key, env in _IMPLIED_ENVS.items() if key in keys][:1], *arguments]
    if sources.primary() == PRIMARY and "network._target_" in keys and not keys & {"network", "experiment"}:
        arguments = ["network=custom", *arguments]
    return overrides.for_hydra(arguments, {*GROUPS, *make_hydra(sources).config_loader.list_groups("")})


def _register_experiment_file(argument: str) -> str:
    """Register the file of `experiment=FILE.yaml` with Hydra, and return an argument that selects it by name."""
    key, value = overrides.split(argument)
    if not overrides.names_a_file(key, value):
        return argument
    file = user_path(overrides.unquote(value))
    text = read_text(file)
    name = f"file-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    ConfigStore.instance().store(name, with_group_choices(parse(text, file)), "experiment", "_global_")
    return f"experiment={name}"


def tuned_overrides(arguments: Sequence[str], sources: Sources) -> tuple[str | None, list[str]]:
    """Return the tuned entry that applies, and Hydra overrides for its settings followed by the arguments."""
    lines = hydra_overrides([argument for argument in arguments if overrides.split(argument)[0] != "tuned"], sources)
    loader: Any = make_hydra(sources).config_loader
    layers = []
    with plain_errors(sources):
        for default in loader.compute_defaults_list(sources.primary(), lines, RunMode.RUN).defaults:
            group, _, name = default.config_path.rpartition("/")
            if not group.startswith("hydra"):
                file = loader.repository.load_config(default.config_path)
                prefix = f"{default.package}." if default.package else ""
                settings = dict(leaves(OmegaConf.to_container(file.config), prefix))  # type: ignore[arg-type]
                choices = [str(getattr(choice, "group", "")).strip("/") for choice in file.defaults_list]
                chosen = file.provider != "main" or default.override_key in ("experiment", "trainer")
                layers.append(Layer(group.partition("/")[0], name.removesuffix(".yaml"), settings, choices, chosen))
    entry, tuned_lines = tune(layers, [*lines, *(a for a in arguments if overrides.split(a)[0] == "tuned")], sources)
    return entry, [*tuned_lines, *lines]


def compose(arguments: Sequence[str], sources: Sources) -> DictConfig:
    """Compose one job's config, without validating it."""
    if any(argument.lstrip("+").startswith("hydra.launcher.") for argument in arguments):
        raise UsageError(_LAUNCHER)
    entry, lines = tuned_overrides(arguments, sources)
    with plain_errors(sources):
        config = make_hydra(sources).config_loader.load_configuration(sources.primary(), lines, RunMode.RUN)
    if config.hydra.runtime.choices.get("hydra/launcher") not in ("basic", None):
        raise UsageError(_LAUNCHER)
    with open_dict(config):
        if "agent" in config.hydra.runtime.choices or entry:  # a run's own config.yaml keeps the entry that it names
            config.tuned = entry
        del config["hydra"]
    return config


@contextmanager
def plain_errors(sources: Sources) -> Iterator[None]:
    """Turn Hydra's errors into short ones."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            warnings.filterwarnings("ignore", message="(?s).*Support for .yml files")
            yield
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if (group, name.lower()) in _ALTERNATIVES:
            raise UsageError(_ALTERNATIVES[group, name.lower()]) from None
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
