"""noeira: a fast command-line runner for deep reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

from noeira_cli.errors import RunError, UsageError

if TYPE_CHECKING:
    from noeira_cli.api import *  # noqa: F403

__version__ = "0.1.0"
__all__ = [  # noqa: F405
    "SAC",
    "Adam",
    "Batch",
    "Group",
    "Joystick",
    "Lift",
    "Locomotion",
    "MujocoTask",
    "MultiAgentTask",
    "ObservationGroups",
    "OffPolicyAgent",
    "Reach",
    "RunError",
    "Task",
    "UsageError",
    "compute_advantage",
    "ensemble",
    "evaluate",
    "frozen_copy",
    "load_agent",
    "load_config",
    "load_policy",
    "make_env",
    "polyak",
    "train",
    "trainable",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `noeira --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.api"), name)
