"""Adds up an agent's metrics on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from noeira_cli.errors import RunError, UsageError

MOST_UNLISTED = 64
_FOR_THE_REPLAY = "td_error"
_TAKEN = ("step", "time", "updates", "steps_per_second", "mean_reward", "episode_return", "episode_length")


class Unlisted(nn.Module):
    """The sums and counts of the metrics that an agent returns without listing them. Each gets a row when first seen.

    They are saved by name and are optional in a checkpoint, so an agent may gain or lose some between resumes.
    """

    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.register_buffer("sums", torch.zeros(MOST_UNLISTED, 2, dtype=torch.float64), persistent=False)

    def _row(self, name: str) -> Tensor:
        if name not in self.names:
            if name in _TAKEN or name.startswith("eval_"):
                raise UsageError(
                    f"The agent returns a metric named {name}, which a run's rows already have. Rename it."
                )
            if len(self.names) == MOST_UNLISTED:
                raise UsageError(f"The agent returns over {MOST_UNLISTED} metrics. List the rest in its `metrics`.")
            self.names.append(name)
        return self.sums[self.names.index(name)]

    def add(self, name: str, value: Tensor | float) -> None:
        """Count a value, or the mean of many, if it is finite."""
        mean = value.detach().double().mean() if isinstance(value, Tensor) else self.sums.new_full((), value)
        finite = mean.isfinite()
        self._row(name).add_(torch.stack([torch.where(finite, mean, 0), finite.double()]))

    def take_means(self) -> dict[str, float]:
        """Return each one's mean since the last call, and reset the sums."""
        entries = dict(zip(self.names, self.sums.tolist() if self.names else (), strict=False))
        self.sums.zero_()
        return {name: total / count for name, (total, count) in entries.items() if count}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: self._row(name) for name in self.names})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        self.sums.zero_()
        for key in (key for key in state if key.startswith(prefix)):
            self._row(key.removeprefix(prefix)).copy_(state[key])


class Meter(nn.Module):
    """Holds each metric's sum and count, and the first step at which it was not finite."""

    sums: Tensor
    counts: Tensor
    first_bad_step: Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names, self.unlisted = names, Unlisted()
        self.register_buffer("sums", torch.zeros(len(names), dtype=torch.float64))
        self.register_buffer("counts", torch.zeros(len(names), dtype=torch.int64))
        self.register_buffer("first_bad_step", torch.full((len(names),), -1), persistent=False)

    def add(self, logged: dict[str, Tensor], step: Tensor) -> None:
        """Add the values in `logged` to the sums."""
        for name in logged:
            if name not in (*self.names, _FOR_THE_REPLAY):
                self.unlisted.add(name, logged[name])
        if not self.names:
            return
        zero, one = step.new_zeros(()), step.new_ones(())
        values = torch.stack([logged.get(name, zero).detach().float() for name in self.names])
        self.sums += values
        self.counts += torch.stack([one if name in logged else zero for name in self.names])
        fresh = ~values.isfinite() & (self.first_bad_step < 0)
        self.first_bad_step.copy_(torch.where(fresh, step, self.first_bad_step))

    def take_means(self) -> dict[str, float]:
        """Return each metric's mean since the last call, and reset the sums. It reads the device."""
        entries = zip(self.names, self.sums.tolist(), self.counts.tolist(), strict=True)
        self.sums.zero_()
        self.counts.zero_()
        return {name: total / count for name, total, count in entries if count} | self.unlisted.take_means()

    def check_finite(self) -> None:
        """Raise if a value was not finite. It reads the device."""
        steps = self.first_bad_step.tolist()
        first = min((step for step in steps if step >= 0), default=None)
        if first is not None:
            names = ", ".join(name for name, step in zip(self.names, steps, strict=True) if step == first)
            raise RunError(f"{names} became non-finite at step {first}. Try a lower learning rate or smaller rewards.")
