"""Spaces as plain data, for checkpoints and exports."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from noeira_cli.spaces.parts import ObservationGroups, made_from, source_of

_LISTED_BOUNDS = 1024
"""A larger Box whose bounds are all alike, such as an image, is stored with one number for each."""


def to_plain(space: Space) -> dict[str, Any]:
    """A space as plain data, for checkpoints."""
    if isinstance(space, spaces.Dict):
        plain = {"type": "Dict", "spaces": {key: to_plain(part) for key, part in space.items()}}
        return plain | {"critic_only": list(space.critic_only)} if isinstance(space, ObservationGroups) else plain
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [to_plain(part) for part in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, spaces.Box):
        low, high, more = space.low, space.high, {}
        if low.size > _LISTED_BOUNDS and low.min() == low.max() and high.min() == high.max():
            low, high, more = low.min(), high.max(), {"shape": list(space.shape)}
        return {"type": "Box", "low": low.tolist(), "high": high.tolist(), "dtype": str(space.dtype)} | more
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    assert isinstance(space, spaces.MultiDiscrete)
    return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}


def from_plain(plain: dict[str, Any]) -> Space:
    """The inverse of `to_plain`."""
    if plain["type"] == "Dict":
        parts = {key: from_plain(part) for key, part in plain["spaces"].items()}
        if "critic_only" in plain:
            return ObservationGroups(parts, plain["critic_only"])
        return spaces.Dict([*parts.items()])
    if plain["type"] == "Tuple":
        return spaces.Tuple([from_plain(part) for part in plain["spaces"]])
    if plain["type"] == "MultiBinary":
        return spaces.MultiBinary(plain["shape"])
    if plain["type"] == "Box":
        dtype, shape = np.dtype(plain["dtype"]).type, plain.get("shape", np.shape(plain["low"]))
        return spaces.Box(np.full(shape, plain["low"], dtype), np.full(shape, plain["high"], dtype), dtype=dtype)
    if plain["type"] == "Discrete":
        return spaces.Discrete(plain["n"], start=plain["start"])
    return spaces.MultiDiscrete(plain["nvec"], start=plain["start"])


def pair_to_plain(observation_space: Space, action_space: Space) -> dict[str, Any]:
    """Convert an observation space and an action space to plain data."""
    plain, source = (
        {"observation": to_plain(observation_space), "action": to_plain(action_space)},
        source_of(observation_space),
    )
    return plain if source is None else plain | {"own_observation": to_plain(source)}


def pair_from_plain(plain: dict[str, Any]) -> tuple[Space, Space]:
    """The inverse of `pair_to_plain`."""
    source = from_plain(plain["own_observation"]) if "own_observation" in plain else None
    return made_from(from_plain(plain["observation"]), source), from_plain(plain["action"])
