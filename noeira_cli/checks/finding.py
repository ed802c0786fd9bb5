"""A fault in a task, and the line of its source to blame."""

import inspect
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from noeira_cli.envs.env import Env

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(np.__file__).parent), "<")


@dataclass(frozen=True)
class Finding:
    """One fault, where it is, and what to do."""

    where: str
    problem: str
    fix: str
    fatal: bool = False
    """The task cannot train at all."""
    gpu_only: bool = False
    """It does no harm on a CPU."""
    unsaved: bool = False
    """It is state that a checkpoint would miss."""

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}. {self.fix}"


def innermost(frames: Iterable[traceback.FrameSummary]) -> str | None:
    """Return the file and line of the task's code that made a call, or None if noeira made it, as for the physics."""
    for frame in frames:
        if not frame.filename.startswith(_LIBRARIES):
            ours = Path(frame.filename).is_relative_to(_PACKAGE) and Path(frame.filename).parent.name != "tasks"
            return None if ours else f"{frame.filename}:{frame.lineno}"
    return None


def line_with(env: Env, pattern: str) -> str:
    """Return the file and line where the task's source first matches `pattern`, or else the class's name."""
    for cls in type(env.task).__mro__:
        try:
            lines, first = inspect.getsourcelines(cls)
        except (OSError, TypeError):
            continue
        for offset, line in enumerate(lines):
            if re.search(pattern, line):
                return f"{inspect.getsourcefile(cls)}:{first + offset}"
    return type(env.task).__name__
