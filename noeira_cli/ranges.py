"""Ranges for constructor arguments. The config is checked against these annotations."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Final, Literal


@dataclass(frozen=True)
class Range:
    """The values a number may take. An infinite end is allowed only if it is closed."""

    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False
    open_high: bool = True

    def __contains__(self, value: float) -> bool:
        above = value > self.low if self.open_low else value >= self.low
        below = value < self.high if self.open_high else value <= self.high
        return above and below

    def check(self, value: float) -> float:
        """Return the value, or raise ValueError if it is out of range."""
        return Rule(self.__contains__, str(self)).check(value)

    def __str__(self) -> str:
        parts = []
        if math.isfinite(self.low):
            parts.append(f"{'above' if self.open_low else 'at least'} {self.low:,.15g}")
        if math.isfinite(self.high):
            parts.append(f"{'below' if self.open_high else 'at most'} {self.high:,.12g}")
        return " and ".join(parts) or ("that is finite" if self.open_high else "or ±inf")


@dataclass(frozen=True)
class Rule:
    """A condition that a value must meet, and how error messages describe it."""

    holds: Callable[[Any], object]
    wording: str

    def check(self, value: Any) -> Any:
        """Return the value, or raise ValueError if it breaks the rule."""
        if not self.holds(value):
            raise ValueError(self.wording)
        return value

    def __str__(self) -> str:
        return self.wording


COSINE: Final = "cosine"


def is_schedule(entries: Sequence[Any]) -> bool:
    """Whether `entries` are [step, value] points in step order. A cosine schedule needs at least two."""
    cosine = len(entries) > 2 and entries[0] == COSINE
    points = entries[cosine:]
    return len(points) > 0 and COSINE not in points and all(a[0] <= b[0] for a, b in pairwise(points))


_ORDERED = Rule(lambda pair: pair[0] < pair[1], "with the lower first")
ASCENDING = Rule(lambda pair: pair[0] <= pair[1], "with the lower first")
_SCHEDULE = Rule(is_schedule, "with rising steps, after the word cosine if it is to be one")

Count = Annotated[int, Range(1, 10**15)]
Natural = Annotated[int, Range(0, 10**15)]
Seed = Annotated[int, Range(0, 2**64)]
Positive = Annotated[float, Range(0, open_low=True)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1, open_high=False)]
Rate = Annotated[float, Range(0, 1, open_low=True, open_high=False)]
Bound = Annotated[float, Range(open_high=False)]
Interval = Annotated[tuple[Bound, Bound], _ORDERED]
Span = Annotated[tuple[float, float], ASCENDING]
"""A finite range to draw from, whose ends may be equal."""
NonNegativeSpan = Annotated[tuple[NonNegative, NonNegative], ASCENDING]
Beta = Annotated[float, Range(0, 1)]
Scheduled = float | Sequence[tuple[int, float] | Literal["cosine"]]
_Points = Annotated[Sequence[tuple[Natural, NonNegative] | Literal["cosine"]], _SCHEDULE]
LearningRate = Positive | _Points
Amount = NonNegative | _Points
Probability = Fraction | Annotated[Sequence[tuple[Natural, Fraction] | Literal["cosine"]], _SCHEDULE]
Device = Annotated[str, Rule(re.compile(r"(auto|cpu|cuda(:\d+)?)\Z").match, "that is auto, cpu, cuda or cuda:N")]
Members = Annotated[int, Range(1, 1000, open_high=False)]
