"""Running sums of named values, kept on the device until a row is logged."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class NamedSums(nn.Module):
    """The sum and the count of each name's values, since they were last taken. It has `room` for further names.

    They are saved by name and are optional in a checkpoint, so a run may gain or lose some between resumes.
    """

    sums: Tensor
    """[2, names and room]: the sums, and then the counts."""

    def __init__(self, names: Sequence[str], room: int = 0) -> None:
        super().__init__()
        self.names = list(names)
        self.register_buffer("sums", torch.zeros(2, len(names) + room, dtype=torch.float64), persistent=False)

    def add(self, first: int, values: Tensor, counted: Tensor) -> None:
        """Add the `counted` among `values`, both [names, samples], to the names from the place `first` on."""
        added = torch.stack([torch.where(counted, values.double(), 0), counted]).sum(2)
        self.sums[:, first : first + len(values)] += added

    def take(self) -> dict[str, list[float]]:
        """Read each name's [sum, count] from the device, and reset them to zero."""
        taken = dict(zip(self.names, self.sums.T.tolist() if self.names else (), strict=False))
        self.sums.zero_()
        return taken

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: pair for name, pair in zip(self.names, self.sums.T, strict=False)})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        saved = {key.removeprefix(prefix): pair for key, pair in state.items() if key.startswith(prefix)}
        free = self.sums.shape[1] - len(self.names)
        self.names += [name for name in saved if name not in self.names][:free]
        self.sums.zero_()
        for name in saved.keys() & set(self.names):
            self.sums[:, self.names.index(name)] = saved[name]
