"""Records in a config the env and the network that were given to `train` as Python objects."""

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from torch import nn

from noeira_cli.config.validate import Config, to_plain
from noeira_cli.envs.env import Env
from noeira_cli.envs.hosted.task import HostedTask
from noeira_cli.errors import UsageError
from noeira_cli.networks.factory import Network
from noeira_cli.runs.trust import READY_MADE


def as_plain_config(given: Any) -> Config:
    """Copy the config that was passed to `train`."""
    if not isinstance(given, Mapping):
        raise UsageError('train takes a config, such as load_config(["env=hopper"]).')
    return to_plain(given)


def with_ready_made_parts(given: Any, env: Env | None, network: Network | None) -> Config:
    """Return the config as plain data, with its `env` and `network` sections describing the objects given."""
    config = as_plain_config(given)
    if env is not None:
        # Settings such as trainer.updates_per_step follow the number of environments.
        config = to_plain(OmegaConf.merge(given, {"env": {"num_envs": env.num_envs}}))  # type: ignore[arg-type]
        described: Config = {"name": type(env.task).__name__, "task": READY_MADE}
        if isinstance(task := env.task, HostedTask):
            described |= {"name": task.factory.name, "workers": task.workers, "info_keys": task.info_keys}
            described |= {"version": task.version} if task.version > 1 else {}
            described |= {"score_wrapped": True} if task.score_wrapped else {}
        config["env"] = (env.recipe or described) | {"num_envs": env.num_envs}
        # A limit in a recipe applies beneath its wrappers, where the default one does not.
        if not (isinstance(task, HostedTask) and task.version > 1 and env.recipe):
            config["env"]["max_episode_steps"] = env.max_episode_steps
    if network is not None:
        if isinstance(network, nn.Module) or not callable(network):
            raise UsageError("network must be a class or function that builds a module from (inputs, outputs).")
        normalize_obs = config["network"].get("normalize_obs", False)
        config["network"] = {"name": "custom", "_target_": READY_MADE, "normalize_obs": normalize_obs}
    return config
