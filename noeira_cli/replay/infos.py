"""The `info` of the latest steps of environments on the host, for `replay=her`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_WIDTH_STEP = 32


class InfoStore(nn.Module):
    """A ring of `length` steps, with a string of bytes for each environment. It widens to fit the longest."""

    def __init__(self, length: int, copies: int) -> None:
        super().__init__()
        self.table, self.steps = np.zeros((length, copies), "S1"), 0

    def add(self, encoded: np.ndarray) -> None:
        """Keep one step of every environment."""
        if encoded.itemsize > self.table.itemsize:
            self._resize(-(-encoded.itemsize // _WIDTH_STEP) * _WIDTH_STEP)
        self.table[self.steps % len(self.table)] = encoded
        self.steps += 1

    def _resize(self, width: int) -> None:
        wider = np.zeros(self.table.shape, f"S{width}")  # its memory is only touched as it fills
        wider[: self.steps] = self.table[: self.steps]
        self.table = wider

    def read(self, age: Tensor, env: Tensor) -> list[bytes]:
        """The entries from `age` steps before the newest. Older rows than it has, such as preloaded ones, get none."""
        time = self.steps - 1 - age.cpu().numpy()
        return np.where(time >= 0, self.table[time % len(self.table), env.cpu().numpy()], b"").tolist()

    def bulk(self) -> list[Tensor]:
        """The used part, as bytes that share its memory."""
        return [torch.from_numpy(self.table[: self.steps].view(np.uint8))]

    def clear(self) -> None:
        """Discard everything."""
        self.steps = 0

    def get_extra_state(self) -> dict[str, Any]:
        return {"steps": self.steps, "width": self.table.itemsize}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["width"] != self.table.itemsize:
            self._resize(state["width"])
        self.steps = state["steps"]
