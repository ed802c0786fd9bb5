"""noeira: a fast command-line runner for deep reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from noeira_cli.api import evaluate, load_config, load_policy, make_env, train
    from noeira_cli.envs.mujoco_task import MujocoTask
    from noeira_cli.envs.multi_agent import Group, MultiAgentTask
    from noeira_cli.envs.task import Task
    from noeira_cli.errors import RunError, UsageError
    from noeira_cli.replay.advantage import compute_advantage

__version__ = "0.1.0"
__all__ = [
    "Group",
    "MujocoTask",
    "MultiAgentTask",
    "RunError",
    "Task",
    "UsageError",
    "compute_advantage",
    "evaluate",
    "load_config",
    "load_policy",
    "make_env",
    "train",
]

_HOMES = {
    "Group": "envs.multi_agent",
    "MultiAgentTask": "envs.multi_agent",
    "compute_advantage": "replay.advantage",
    "MujocoTask": "envs.mujoco_task",
    "Task": "envs.task",
    "RunError": "errors",
    "UsageError": "errors",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `noeira --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
