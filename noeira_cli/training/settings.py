"""The loop's settings: the `trainer` group."""

from dataclasses import dataclass
from typing import Annotated, Literal

from noeira_cli.ranges import Count, Natural, Positive, Range

# `checkpoint_every: auto` saves at this interval, but waits while saving would exceed this share of the time.
AUTO_SAVE_STEPS, AUTO_SAVE_SHARE = 20_000, 0.015

Switch = bool | Literal["auto"]


@dataclass(frozen=True)
class Settings:
    """The `trainer` settings, which conf/trainer/default.yaml explains. Intervals are in environment steps."""

    updates_per_step: Count | None
    learning_starts: Natural
    log_every: Count
    eval_every: Natural
    eval_episodes: Count
    checkpoint_every: Natural | Literal["auto"]
    compile: Switch
    cuda_graph: Switch
    precision: Literal["float32", "tf32", "bfloat16"]
    deterministic: bool
    threads: Annotated[int, Range(1, 1024, open_high=False)] | None
    stop_at_return: float | None
    max_minutes: Positive | None
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    kernels: Literal["auto", "triton", "inductor"] = "auto"
    processes: Annotated[int, Range(1, 4096, open_high=False)] = 1
    overlap: Switch = "auto"
    best_by: str = "eval_return"
    action_masks: bool = True
    keep_every: Natural = 0
    video_every: Natural = 0
    eval_workers: Annotated[int, Range(0, 64, open_high=False)] | Literal["auto"] = "auto"

    @property
    def save_interval(self) -> int:
        """Steps between the moments at which a checkpoint may be due."""
        return AUTO_SAVE_STEPS if self.checkpoint_every == "auto" else self.checkpoint_every
