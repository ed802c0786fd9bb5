"""Settings against the annotations that users put on their own classes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, PositiveFloat, PositiveInt, conint, constr

from noeira_cli import UsageError
from noeira_cli.config.arguments import check_arguments, check_value
from noeira_cli.settings import Count, Limits


def checked(kind, value):
    def target(x): ...

    target.__annotations__["x"] = kind
    return check_arguments("env", {"x": value}, target)["x"]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (int, 1e3, 1000),
        (float, 3, 3.0),
        ("int", 1e3, 1000),
        (Optional["int"], 1e3, 1000),
        (Annotated[float, "kg"], 2, 2.0),
        (tuple[int, float], (1.0, 2), [1, 2.0]),
        (Sequence[int] | None, [2.0], [2]),
        (Limits, [0, math.inf], [0.0, math.inf]),
        (dict[str, int], {1: "a"}, {1: "a"}),
        (Path, "a/b", "a/b"),
        ([int], [1], [1]),
        ("NotImported", 1.0, 1.0),
        (Any, 1.0, 1.0),
    ],
)
def test_values_take_their_annotated_type_and_stay_plain_data(kind, value, expected):
    assert repr(checked(kind, value)) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *((int, value) for value in (True, "3", 2.5, math.inf, None)),
        *((float, value) for value in (True, "3", math.nan, math.inf, 10**400)),
        (bool, 1),
        (str, 1),
        (Sequence[str], "ab"),
        (tuple[int, int], [1]),
        (Literal["a"], "b"),
        (Limits, [0, math.nan]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_nothing_is_coerced_that_could_hide_a_mistake(kind, value):
    with pytest.raises(UsageError, match=r"env\.x must be"):
        checked(kind, value)


@given(st.floats())
def test_a_count_is_any_whole_number_in_range(value):
    if 1 <= value < 10**15 and value == int(value):
        assert repr(check_value("n", value, Count)) == repr(int(value))
    else:
        with pytest.raises(UsageError, match="whole number at least 1"):
            check_value("n", value, Count)


class Gains(BaseModel):
    kp: PositiveFloat


@pytest.mark.parametrize(
    ("kind", "good", "bad", "cause"),
    [
        (PositiveFloat, 0.5, -1, "greater than 0"),
        (Annotated[float, Field(le=1)], 1.0, 7, "less than or equal to 1"),
        (Annotated[int | None, Field(gt=0)], None, 0, "greater than 0"),
        (Count | PositiveFloat | None, 0.5, -1, "greater than 0"),
        (conint(multiple_of=8), 16, 12, "multiple of 8"),
        (constr(pattern="^a", to_upper=True), "ab", "b", "match pattern"),
        (list[PositiveInt], [1], [1, 0], "greater than 0"),
        (tuple[PositiveInt, float], [1, -1.0], [0, 1], "greater than 0"),
        (dict[str, PositiveInt], {"a": 1}, {"a": 0}, "greater than 0"),
        (Annotated[list[int], Field(min_length=2)], [1, 2], [1], "at least 2 items"),
        (Annotated[str, AfterValidator(int)], "3", "x", "invalid literal"),
        (Gains, {"kp": 1}, {"kp": -1}, "greater than 0"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_pydantics_constraints_hold_and_change_no_value(kind, good, bad, cause):
    assert repr(checked(kind, good)) == repr(good)
    with pytest.raises(UsageError, match=rf"env\.x must be .*{cause}"):
        checked(kind, bad)


def test_an_annotation_that_does_not_resolve_leaves_the_others_checked():
    def target(problem: "NotImported", heat: "PositiveFloat" = 1.0): ...  # noqa: F821

    with pytest.raises(UsageError, match="greater than 0"):
        check_arguments("agent", {"heat": -1}, target, 1)
