"""The arguments of a Gymnasium or PettingZoo task that do not come straight from the `env` section."""

import inspect
from typing import Any

from noeira_cli.config.validate import Config, built_in_class
from noeira_cli.envs.gymnasium_task import GymnasiumTask
from noeira_cli.envs.hosted.task import HostedTask
from noeira_cli.paths import is_auto, user_path
from noeira_cli.runs.folder import is_run, read_config
from noeira_cli.runs.trust import READY_MADE


def time_limit_argument(task_class: type, config: Config) -> dict[str, Any]:
    """`env.max_episode_steps`, for a task that applies it beneath its wrappers."""
    takes = issubclass(task_class, HostedTask) and "max_episode_steps" in inspect.signature(task_class).parameters
    return {"max_episode_steps": config["env"]["max_episode_steps"]} if takes else {}


def version_argument(config: Config, evaluating: bool) -> dict[str, Any]:
    """The `env.version` for an environment that is given in Python: that of the stored run, or else the config's."""
    settings, stored = config["env"], evaluating or bool(config.get("resume"))
    if is_auto(config.get("resume")):
        stored = bool(config.get("run_dir")) and is_run(user_path(config["run_dir"]))
        settings = read_config(user_path(config["run_dir"])).get("env", {}) if stored else settings
    hosted = [READY_MADE, *(built_in_class("env", name) for name in ("gymnasium", "pettingzoo"))]
    if settings.get("task") not in hosted or not (stored or "version" in settings):
        return {}
    return {"version": settings.get("version", 1)}


def given_task_arguments(config: Config, evaluating: bool) -> dict[str, Any]:
    """The settings that apply to a Gymnasium environment that is given in Python."""
    settings = config["env"]
    arguments = {key: settings[key] for key in ("workers", "info_keys", "score_wrapped") if key in settings}
    arguments |= version_argument(config, evaluating)
    return {key: value for key, value in arguments.items() if key in inspect.signature(GymnasiumTask).parameters}
