"""Settings against the annotations that users put on their own classes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noeira_cli import UsageError
from noeira_cli.config.arguments import check_arguments, check_value
from noeira_cli.ranges import Count, Interval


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
        (Interval, [0, math.inf], [0.0, math.inf]),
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
        (Interval, [0, math.nan]),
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
