"""The objects that `train` is given in Python, in place of the env and the network that its config names."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import gymnasium
from omegaconf import OmegaConf
from torch import nn

from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import Config, to_plain
from noeira_cli.envs.env import Env
from noeira_cli.envs.gymnasium_task import GymnasiumTask
from noeira_cli.envs.hosted.task import HostedTask
from noeira_cli.envs.task import Task
from noeira_cli.errors import UsageError, log
from noeira_cli.job.env import in_equal_rounds, users_code, wrap
from noeira_cli.networks.factory import Network
from noeira_cli.runs import upgrade
from noeira_cli.runs.folder import is_run, read_config
from noeira_cli.runs.rows import Row
from noeira_cli.runs.trust import READY_MADE
from noeira_cli.system import imports
from noeira_cli.system.files import user_path
from noeira_cli.system.randomness import stream
from noeira_cli.system.yaml_files import read_literal
from noeira_cli.training.loop import Callback


class Given(NamedTuple):
    """The arguments of `train` that are Python objects."""

    env: Env | None = None
    network: Network | None = None
    logger: Any = None
    should_stop: Callable[[Row], bool] | None = None
    callbacks: Sequence[Callback] = ()

    def needs_waiting(self) -> str | None:
        """Why training must wait for each evaluation, if one of these makes it."""
        if self.should_stop is not None or self.callbacks:
            return f"{'a callback' if self.callbacks else 'should_stop'} needs each score at once"
        return None if self.env is None else "a worker cannot build an env that was given in Python"


NOTHING_GIVEN = Given()


def _gymnasium_arguments(config: Config) -> dict[str, Any]:
    """The settings that apply to a Gymnasium environment that is given in Python. A stored run keeps its version."""
    settings, folder = config["env"], user_path(config.get("run_dir") or "")
    arguments = {key: settings[key] for key in ("workers", "info_keys", "score_wrapped") if key in settings}
    if config.get("resume") == "auto" and is_run(folder):
        settings = read_config(folder).get("env", {})
    is_hosted = settings.get("task") in (READY_MADE, *upgrade.HOSTED)
    return arguments | {"version": settings["version"]} if is_hosted and "version" in settings else arguments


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
            described["version"] = task.version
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


@contextmanager
def ready_made(env: Any, config: Config, episodes: int | None = None) -> Iterator[Env]:
    """Give the `env` argument of the Python API as an `Env`, for training or for evaluating so many `episodes`.

    A Gymnasium environment or factory is batched as the config's `env` section says, and closed afterwards.
    """
    if isinstance(env, Env | Task):
        yield env if isinstance(env, Env) else _wrap_task(env)
        return
    settings = config["env"]
    if episodes is None and (settings.get("kwargs") or settings.get("wrappers")):
        raise UsageError("env.kwargs and env.wrappers do not apply to an env that is given in Python. Build them in.")
    count = settings["num_envs"] if episodes is None else in_equal_rounds(episodes, settings["num_envs"])
    arguments = _gymnasium_arguments(config)
    with stream(config["seed"], "task"):
        task = GymnasiumTask(count, entry_point=_factory(env), images=settings.get("images", True), **arguments)
    with closing(wrap(task, count, _chosen_time_limit(settings))) as wrapped:
        yield wrapped


def _chosen_time_limit(settings: Config) -> int | None:
    """The `env` section's time limit, unless that only comes from a built-in task that is not being used."""
    file, limit = SearchPath().files("env").get(settings.get("name", "")), settings.get("max_episode_steps")
    return None if file and read_literal(file).get("max_episode_steps") == limit else limit


def _factory(env: Any) -> Any:
    """Return a function that builds the environment. One that is already built is copied, and never stepped."""
    if not isinstance(env, gymnasium.Env):
        if callable(env) and not (isinstance(env, type) and issubclass(env, Task)):
            return env
        raise UsageError("env must be a Gymnasium environment or a function that builds one, a Task, or from make_env.")
    name = env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__
    if isinstance(env.unwrapped, gymnasium.utils.EzPickle):
        log.warning(f"{name} is copied by building it again, without any later change. For those, pass a function.")

    def build() -> gymnasium.Env:
        try:
            return copy.deepcopy(env)
        except Exception as error:
            cause = imports.user_error(error)
            raise UsageError(f"It cannot be copied ({cause}). Pass a function that builds it.") from None

    build.__name__ = name
    build.original = env  # type: ignore[attr-defined]
    return build


def _wrap_task(env: Task) -> Env:
    with users_code(type(env)):
        count, obs = getattr(env, "num_envs", None), env.observe()
        while isinstance(obs, dict):
            obs = next(iter(obs.values()))
    return wrap(env, count or len(obs), None)
