"""A task's own metrics: the values of the last step, and their running sums on the device."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from noeira_cli.envs.hosted.instance import SUCCESS
from noeira_cli.envs.task import Task, is_built_in
from noeira_cli.errors import UsageError, describe_error
from noeira_cli.system.sums import NamedSums

SUCCESSES = "successes of episodes"
"""The name of the sum of `is_success` over episodes' last steps."""


class StepValues(nn.Module):
    """Named [num_envs] values that `step` writes and `metrics` returns. Each step replaces them, so none is saved."""

    values: Tensor

    def __init__(self, names: Sequence[str], num_envs: int) -> None:
        super().__init__()
        self.names = names
        self.register_buffer("values", torch.full((len(names), num_envs), torch.nan), persistent=False)

    def write(self, values: Mapping[str, Tensor]) -> None:
        """Store the entries of `values` that are in `names`."""
        for row, name in enumerate(self.names):
            self.values[row] = values[name]

    def read(self) -> dict[str, Tensor]:
        """The values of the last step, or NaN before the first."""
        return dict(zip(self.names, self.values.unbind(), strict=True))


class TaskMetrics(NamedSums):
    """The sums of the finite values that a task's `metrics` gives."""

    success: Tensor
    """For each environment whose episode the last step ended: 1, 0, or NaN if the task did not say."""

    def __init__(self, task: Task, num_envs: int) -> None:
        self.num_envs = num_envs
        self.only: Tensor | None = None
        """If set, the mask of the environments whose steps count. An evaluation leaves out its spare episodes so."""
        self.ignored_because: str | None = None
        """Why nothing is logged. It is no error, since a task may have a `metrics` of its own for another purpose."""
        try:
            self.given = list(self._checked(task))
        except Exception as error:
            self.given, self.ignored_because = (
                [],
                f"{type(task).__name__}.metrics() is not logged. {describe_error(error)}",
            )
        # A Gymnasium environment's `is_success` is always among the names, whether or not it ever gives one.
        each_step = [name for name in self.given if name != SUCCESS or not is_built_in(task)]
        super().__init__(each_step + [SUCCESSES] * (SUCCESS in self.given))
        self.register_buffer("success", torch.full((num_envs,), torch.nan), persistent=False)

    def _checked(self, task: Task) -> dict[str, Tensor]:
        metrics = task.metrics() if callable(task.metrics) else {}
        if not isinstance(metrics, dict) or not all(isinstance(name, str) for name in metrics):
            raise UsageError("A task's metrics must be a dict from names to tensors.")
        for name, value in metrics.items():
            if not isinstance(value, Tensor) or value.shape != (self.num_envs,):
                found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is not a tensor"
                raise UsageError(f"The task's metric {name!r} {found}. It must be [num_envs].")
        return metrics

    def read(self, task: Task) -> list[Tensor]:
        """The task's metrics for the step just taken, in the order of `given`."""
        metrics = {} if self.ignored_because else self._checked(task)
        if metrics.keys() != set(self.given):
            raise UsageError(
                f"{type(task).__name__}.metrics() gave {self.given} before the first step, and now {list(metrics)}. "
                "Return the same names every time, from buffers that __init__ registers."
            )
        return [metrics[name] for name in self.given]

    def count_step(self, task: Task, diverged: Tensor, done: Tensor) -> None:
        """Count the step just taken, except where it diverged."""
        if metrics := dict(zip(self.given, self.read(task), strict=True)):
            if SUCCESS in metrics:
                self.success.copy_(torch.where(done, metrics[SUCCESS].float(), torch.nan))
                metrics[SUCCESS] = metrics[SUCCESSES] = self.success  # an episode's, so only its last step counts
            values = torch.stack([metrics[name] for name in self.names]).double()
            counted = (values.abs() < torch.inf) & ~diverged  # as `isfinite`, in half the operators
            self.add(0, values, counted if self.only is None else counted & self.only)
