"""What a setting may be: the ranges that constructors' arguments are annotated with, and the `trainer` group."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Final, Literal, NamedTuple, TypeAlias, TypeVar

from annotated_types import Interval, Predicate
from pydantic import AllowInfNan

COSINE: Final = "cosine"
CURRICULUM: Final = "curriculum"
_T = TypeVar("_T")


def is_schedule(entries: Sequence[Any]) -> bool:
    """Whether `entries` are [step, value] points in step order. A cosine schedule needs at least two."""
    cosine = len(entries) > 2 and entries[0] == COSINE
    points = entries[cosine:]
    return len(points) > 0 and COSINE not in points and all(a[0] <= b[0] for a, b in pairwise(points))


def varies(setting: Any) -> bool:
    """Whether a `Varying` setting is a schedule or a curriculum, rather than a number or a range."""
    return isinstance(setting, Sequence) and len(setting) > 0 and isinstance(setting[0], Sequence)


def values_of(setting: Any) -> list[Any]:
    """The numbers or ranges that a `Varying` setting moves between."""
    if not varies(setting):
        return [setting]
    return list(setting[1:]) if setting[0] == CURRICULUM else [point[1] for point in setting if point != COSINE]


class Called(NamedTuple):
    """For `Annotated`: the words by which errors describe the whole type."""

    words: str


def rule(holds: Callable[[Any], Any], wording: str) -> Predicate:
    """A constraint for `Annotated`. Errors describe it by `wording`, which follows the words for its type."""

    def check(value: Any) -> bool:
        return bool(holds(value))

    check.__doc__ = wording
    return Predicate(check)


ASCENDING = rule(lambda pair: pair[0] <= pair[1], "with the lower first")
_SCHEDULE = rule(is_schedule, "with rising steps, after the word cosine if it is to be one")

Count = Annotated[int, Interval(ge=1, lt=10**15)]
Natural = Annotated[int, Interval(ge=0, lt=10**15)]
Seed = Annotated[int, Interval(ge=0, lt=2**64)]
Positive = Annotated[float, Interval(gt=0)]
NonNegative = Annotated[float, Interval(ge=0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
Rate = Annotated[float, Interval(gt=0, le=1)]
BelowOne = Annotated[float, Interval(ge=0, lt=1)]
Bound = Annotated[float, AllowInfNan(), rule(lambda bound: not math.isnan(bound), "or ±inf")]
Limits = Annotated[tuple[Bound, Bound], rule(lambda pair: pair[0] < pair[1], "with the lower first")]
Span = Annotated[tuple[float, float], ASCENDING]
"""A finite range to draw from, whose ends may be equal."""
NonNegativeSpan = Annotated[tuple[NonNegative, NonNegative], ASCENDING]
Scheduled = float | Sequence[tuple[int, float] | Literal["cosine"]]
_Points = Annotated[Sequence[tuple[Natural, NonNegative] | Literal["cosine"]], _SCHEDULE]
LearningRate = Positive | _Points
Amount = NonNegative | _Points
Probability = Fraction | Annotated[Sequence[tuple[Natural, Fraction] | Literal["cosine"]], _SCHEDULE]
_MOVING = Called("a schedule of those, as [[STEP, VALUE], ...], or a curriculum, as [curriculum, EASY, HARD]")
Varying: TypeAlias = (
    _T
    | Annotated[
        Annotated[Sequence[tuple[Natural, _T] | Literal["cosine"]], _SCHEDULE] | tuple[Literal["curriculum"], _T, _T],
        _MOVING,
    ]
)
"""A robot task's weight or range, which may move with the run's step or with the robots' success."""
Device = Annotated[str, rule(re.compile(r"(auto|cpu|cuda(:\d+)?)\Z").match, "that is auto, cpu, cuda or cuda:N")]
Members = Annotated[int, Interval(ge=1, le=1000)]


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
    threads: Annotated[int, Interval(ge=1, le=1024)] | None
    stop_at_return: float | None
    max_minutes: Positive | None
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    kernels: Literal["auto", "triton", "inductor"] = "auto"
    processes: Annotated[int, Interval(ge=1, le=4096)] = 1
    overlap: Switch = "auto"
    best_by: str = "eval_return"
    action_masks: bool = True
    keep_every: Natural = 0
    video_every: Natural = 0
    eval_workers: Annotated[int, Interval(ge=0, le=64)] | Literal["auto"] = "auto"
    update_ratio: Annotated[float, Interval(gt=0, le=1000)] | None = None
    dataset_share: Rate | None = None

    @property
    def save_interval(self) -> int:
        """Steps between the moments at which a checkpoint may be due."""
        return AUTO_SAVE_STEPS if self.checkpoint_every == "auto" else self.checkpoint_every
