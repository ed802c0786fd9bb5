"""The settings that a sweep varies, and their ranges: read from a file, or an agent's own."""

import inspect
import json
import math
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from noeira_cli.config.arguments import check_arguments, keys_read
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import Config, choices_where, class_of
from noeira_cli.errors import UsageError, suggest
from noeira_cli.system import yaml_files
from noeira_cli.system.files import user_path

_PUFFERLIB = {"int_uniform": "integer", "uniform_pow2": "pow2", "log_normal": "log", "logit_normal": "logit"}


class Dimension(NamedTuple):
    """One setting's range. `logit` is uniform in log(x / (1 − x)), so it resolves values near 0 and near 1."""

    distribution: Literal["uniform", "integer", "pow2", "log", "logit", "choice"]
    min: float | None = None
    max: float | None = None
    values: list[Any] | None = None

    def extremes(self) -> list[Any]:
        """Return the values to validate for this range: every choice, or else the two bounds."""
        return list(self.values or [self.min, self.max])

    def parameter(self, trial: Any, key: str) -> Any:
        """Have an Optuna trial draw this dimension's parameter: a choice as JSON, an exponent, odds, or the value."""
        if self.values is not None:
            return trial.suggest_categorical(key, [json.dumps(value) for value in self.values])
        low, high = self.nearest(self.min), self.nearest(self.max)
        if self.distribution in ("integer", "pow2"):
            return trial.suggest_int(key, low, high)
        return trial.suggest_float(key, low, high, log=self.distribution != "uniform")

    def suggest(self, trial: Any, key: str) -> Any:
        """Draw a value with an Optuna trial."""
        drawn = self.parameter(trial, key)
        if self.values is not None:
            return json.loads(drawn)
        assert self.min is not None and self.max is not None
        if self.distribution in ("integer", "pow2"):
            return 2**drawn if self.distribution == "pow2" else drawn
        if self.distribution == "logit":
            value = 1 - _rounded(1 / (1 + drawn)) if drawn > 1 else _rounded(drawn / (1 + drawn))
        else:
            value = _rounded(drawn)
        return min(max(float(f"{value:.15g}"), self.min), self.max)

    def nearest(self, value: Any) -> Any:
        """Return Optuna's parameter for the point of this range that is nearest to `value`, or None if none is."""
        if self.values is not None:
            near = [one for one in self.values if one == value]
            if not near and all(map(_is_number, [value, *self.values])):
                near = sorted(self.values, key=lambda one: abs(one - value))
            return json.dumps(near[0]) if near else None
        assert self.min is not None and self.max is not None
        if not _is_number(value):  # a schedule, `auto` or null
            return None
        inside = min(max(value, self.min), self.max)
        if self.distribution in ("integer", "pow2"):
            return round(math.log2(inside) if self.distribution == "pow2" else inside)
        return inside / (1 - inside) if self.distribution == "logit" else float(inside)


def nearest_point(space: dict[str, Dimension], settings: dict[str, Any]) -> dict[str, Any]:
    """Return Optuna's parameters for the point nearest to these settings, without the keys that have none."""
    point = {key: dimension.nearest(settings.get(key)) for key, dimension in space.items()}
    return {key: value for key, value in point.items() if value is not None}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def find_space(name: str, sources: SearchPath) -> Path:
    """Find a search space's YAML file, by its path or by its name in a `search` folder."""
    known, path = sources.files("search"), user_path(name)
    if path.is_file() or name in known:
        return path if path.is_file() else known[name]
    raise UsageError(f"There is no search space {name!r}. Give a YAML file as sweep.space=FILE. {suggest(name, known)}")


def read_space(file: Path) -> dict[str, Dimension]:
    """Read the search space in a file. Its keys may be dotted or nested."""
    try:
        space = parse_space(yaml_files.read_literal(file))
    except UsageError as error:
        raise UsageError(str(error) if str(error).startswith(str(file)) else f"{file}: {error}") from None
    if not space:
        raise UsageError(
            f"{file} names no setting. Add one, like agent.gamma: {{distribution: logit, min: 0.9, max: 0.99}}"
        )
    return space


def parse_space(tree: dict[str, Any], prefix: str = "") -> dict[str, Dimension]:
    """Validate a search space, and return its dimensions by dotted key. A bare list is a choice."""
    space: dict[str, Dimension] = {}
    for name, entry in tree.items():
        key = f"{prefix}{name}"
        entry = {"distribution": "choice", "values": entry} if isinstance(entry, list) else entry
        if not isinstance(entry, dict):
            raise UsageError(f"{key} needs a distribution with its min and max, or a list of values, not {entry!r}.")
        space |= (
            {key: _dimension(key, entry)} if entry.keys() & set(Dimension._fields) else parse_space(entry, f"{key}.")
        )
    return space


def _dimension(key: str, entry: dict[str, Any]) -> Dimension:
    if (name := str(entry.get("distribution"))) in _PUFFERLIB:
        entry = entry | {"distribution": _PUFFERLIB[name]}
    dimension = Dimension(**check_arguments(key, entry, Dimension))
    kind, low, high, values = dimension
    if kind == "choice":
        if not values or (low, high) != (None, None):
            raise UsageError(f"{key} is a choice, so it needs a list of values, and no min or max.")
        return dimension
    if low is None or high is None or values is not None or low >= high:
        raise UsageError(f"{key} needs a min, a larger max, and no values.")
    holds, needs = {
        "uniform": (True, ""),
        "integer": (low.is_integer() and high.is_integer(), "whole numbers"),
        "pow2": (low >= 1 and math.log2(low).is_integer() and math.log2(high).is_integer(), "powers of two"),
        "log": (low > 0, "above 0"),
        "logit": (low > 0 and high < 1, "above 0 and below 1"),
    }[kind]
    if not holds:
        raise UsageError(f"{key} has the distribution {kind}, so its min and max must be {needs}.")
    return dimension


def default_space(start: Config, sources: SearchPath) -> dict[str, Dimension]:
    """The space of the agent's name. A user's agent that has none gets what it reads of the one that it started from.

    To that are added its own learning rates, each from a tenth of its value to ten times it.
    """
    name, own = start["agent"]["name"], class_of("agent", start)
    if name in sources.files("search"):
        return read_space(find_space(name, sources))
    parents, tuned = choices_where("agent", lambda parent: issubclass(own, parent)), str(start["tuned"]).split("/")[0]
    base = tuned if tuned in parents or not parents else parents[-1]
    space = read_space(find_space(base, sources)) if base in sources.files("search") else {}
    read = keys_read(own)
    space = {key: one for key, one in space.items() if read is None or key.removeprefix("agent.") in read}
    for key, parameter in inspect.signature(own).parameters.items():
        value = start["agent"].get(key, parameter.default)
        if re.search(r"(^|_)(lr|learning_rate)$", key) and _is_number(value) and value > 0:
            space.setdefault(f"agent.{key}", Dimension("log", _rounded(value / 10), _rounded(value * 10)))
    if not space:
        raise UsageError(f"No search space is known for agent={name}. Give a YAML file as sweep.space=FILE.")
    return space
