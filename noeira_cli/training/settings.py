"""The loop's settings: the `trainer` group."""

from dataclasses import dataclass
from typing import Annotated, Literal

from noeira_cli.ranges import Count, Natural, Positive, Range

Switch = bool | Literal["auto"]


@dataclass(frozen=True)
class Settings:
    """conf/trainer/default.yaml explains each. Intervals are in environment steps."""

    updates_per_step: Count
    learning_starts: Natural
    log_every: Count
    eval_every: Natural
    eval_episodes: Count
    checkpoint_every: Natural
    compile: Switch
    cuda_graph: Switch
    precision: Literal["float32", "bfloat16"]
    deterministic: bool
    threads: Annotated[int, Range(1, 1024, open_high=False)] | None
    stop_at_return: float | None
    max_minutes: Positive | None
