"""Finds a legged robot's feet, and when in a gait each one swings."""

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from noeira_cli.envs.robots.ground import colliding_geoms, ground_geoms
from noeira_cli.envs.robots.robot import Robot
from noeira_cli.envs.robots.tree import names_of
from noeira_cli.errors import UsageError, suggest

_NEAR_GROUND = 0.04
"""As a share of the robot's height."""


class Foot(NamedTuple):
    """The geoms that one leg stands on."""

    name: str
    geoms: list[int]
    sole_depth: float
    """How far the mean of their centres is above the ground when it stands."""


def find_feet(model: mujoco.MjModel, robot: Robot, given: Sequence[str] | None) -> list[Foot]:
    """The geoms or bodies that `given` names, or else the limbs that touch the ground at home."""
    data, floors = robot.home.settled, ground_geoms(model)
    own = np.flatnonzero(np.isin(model.geom_bodyid, robot.tree.bodies) & colliding_geoms(model)).tolist()
    gaps = {
        geom: min(mujoco.mj_geomDistance(model, data, geom, floor, 10, None) for floor in floors)
        for geom in own
        if len(floors)
    }
    if not gaps:
        raise UsageError("The robot has no geom that collides with a floor. Give it feet, and its scene a plane.")
    near = _NEAR_GROUND * robot.height
    if given is None:
        limbs: dict[int, list[int]] = {}
        for geom in (geom for geom in own if gaps[geom] < np.clip(min(gaps.values()), 0, robot.height) + near):
            body = int(model.body_weldid[model.geom_bodyid[geom]])
            limb = next((other for other in limbs if other in _ancestors(model, body)), body)  # a toe joins its foot
            limbs.setdefault(limb, []).append(geom)
        groups = {_label(model, geoms, min(geoms, key=gaps.__getitem__)): geoms for geoms in limbs.values()}
        if model.body_weldid[robot.body] in limbs or len(groups) < 2:
            raise UsageError(
                f"At home the robot rests on {', '.join(groups) or 'nothing'}, and not on two or more feet. "
                "Choose a standing pose with env.keyframe=NAME, or name the feet with env.feet=[NAME,NAME]."
            )
    else:
        groups = {name: _named_geoms(model, name, own) for name in given}
        if len(groups) < 2:
            raise UsageError("env.feet must name two or more different feet.")
    feet = []
    for name, geoms in groups.items():
        lowest = min(gaps[geom] for geom in geoms)
        sole = [geom for geom in geoms if gaps[geom] < max(lowest, 0) + near]
        depths = [data.geom_xpos[geom, 2] - _ground_under(robot, data.geom_xpos[geom]) for geom in sole]
        feet.append(Foot(name, sole, float(np.mean(depths)) - lowest))
    return feet


def _label(model: mujoco.MjModel, geoms: list[int], lowest: int) -> str:
    body = int(model.geom_bodyid[lowest])
    return (model.geom(lowest).name if len(geoms) == 1 else "") or model.body(body).name or f"body {body}"


def _ground_under(robot: Robot, point: np.ndarray) -> float:
    return float(robot.ground(robot.ground.planes.new_tensor(point)))


def _ancestors(model: mujoco.MjModel, body: int) -> list[int]:
    """The body itself and all above it."""
    return [body, *_ancestors(model, int(model.body_parentid[body]))] if body else []


def _named_geoms(model: mujoco.MjModel, name: str, own: list[int]) -> list[int]:
    geom_names, body_names = names_of(model, "geom"), names_of(model, "body")
    found = [geom for geom in own if name and geom_names[geom] == name]
    found = found or [geom for geom in own if name and body_names[model.geom_bodyid[geom]] == name]
    if not found:
        known = {one for geom in own for one in (geom_names[geom], body_names[model.geom_bodyid[geom]]) if one}
        hint = suggest(name, sorted(known))
        raise UsageError(f"env.feet: the robot has no colliding geom, or body with one, named {name!r}. {hint}")
    return found


def gait_phases(robot: Robot, feet: Sequence[Foot]) -> list[float]:
    """Each foot's offset in the gait's cycle, 0 or 0.5. Neighbours alternate: two legs walk, and four trot."""
    places = np.array([robot.home.settled.geom_xpos[foot.geoms].mean(0) for foot in feet])
    ahead, left = places @ robot.heading, places @ np.cross([0, 0, 1], robot.heading)
    on_left = left > left.mean()
    ranks = [int(((on_left == side) & (ahead > own)).sum()) for own, side in zip(ahead, on_left, strict=True)]
    return [0.5 * ((rank + int(side)) % 2) for rank, side in zip(ranks, on_left, strict=True)]
