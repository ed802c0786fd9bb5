"""Kernels that run in a slower mode than the settings asked for."""

from collections.abc import Iterable
from typing import TypedDict


class Fallback(TypedDict):
    """One entry of summary.json's `fallbacks`."""

    kernel: str
    asked: str
    ran: str
    cause: str


def execution_mode(compiled: bool, graph: bool) -> str:
    """Name an execution mode: eager, compiled, CUDA graph, or compiled + CUDA graph."""
    parts = [name for name, used in (("compiled", compiled), ("CUDA graph", graph)) if used]
    return " + ".join(parts) or "eager"


def in_one_line(fallbacks: Iterable[Fallback]) -> str:
    """Summarise the fallbacks in one line, for the end of a run's output."""
    each = "; ".join(f"{entry['kernel']} ran as '{entry['ran']}', not '{entry['asked']}'" for entry in fallbacks)
    return f"This run fell back to slower kernels: {each}. The causes are under `fallbacks` in its summary.json."
