"""Finds a legged robot's feet, how high they are, and when in a gait each one swings."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.robots.ground import Ground, colliding_geoms, ground_geoms
from noeira_cli.envs.robots.robot import Robot
from noeira_cli.envs.robots.tree import ancestors, names_of
from noeira_cli.envs.task import constant
from noeira_cli.errors import UsageError, suggest

_NEAR_GROUND = 0.04
"""As a share of the robot's height."""
_RING = np.array([[np.cos(angle), np.sin(angle)] for angle in np.arange(16) * np.pi / 8])
_DOWNWARDS = np.array([[0, 0, -1], *([*(tilt * way), -1] for tilt in (0.3, 1) for way in _RING[1::2])])
"""A sole is known by its farthest points in these directions, so that it is still measured well when it tilts."""


class Foot(NamedTuple):
    """The geoms that one leg stands on, and its sole as a few spheres, of which a corner is one with no radius."""

    name: str
    geoms: list[int]
    bodies: np.ndarray
    """The body that each sphere moves with."""
    spheres: np.ndarray
    """[spheres, 4]: the centre in that body's frame, and the radius."""


def find_feet(model: mujoco.MjModel, robot: Robot, given: Sequence[str] | None) -> list[Foot]:
    """The geoms or bodies that `given` names, or else the limbs that touch the ground at home."""
    data, near = robot.home.settled, _NEAR_GROUND * robot.height
    own = np.flatnonzero(np.isin(model.geom_bodyid, robot.tree.bodies) & colliding_geoms(model)).tolist()
    if not own or not len(ground_geoms(model, robot.tree.bodies)):
        raise UsageError("The robot has no geom that collides with a floor. Give it feet, and its scene a plane.")
    outlines = {geom: _outline(model, data, geom) for geom in own}
    gaps = {geom: float(_gaps(robot, spheres).min()) for geom, spheres in outlines.items()}
    if given is None:
        limbs: dict[int, list[int]] = {}
        for geom in (geom for geom in own if gaps[geom] < np.clip(min(gaps.values()), 0, robot.height) + near):
            body = int(model.body_weldid[model.geom_bodyid[geom]])
            limb = next((other for other in limbs if other in ancestors(model, body)), body)  # a toe joins its foot
            limbs.setdefault(limb, []).append(geom)
        groups = {_label(model, geoms): geoms for geoms in limbs.values()}
        if model.body_weldid[robot.body] in limbs or len(groups) < 2:
            raise UsageError(
                f"At home the robot rests on {', '.join(groups) or 'nothing'}, and not on two or more feet. "
                "Choose a standing pose with env.keyframe=NAME, or name the feet with env.feet=[NAME,NAME]."
            )
    else:
        groups = {name: _named_geoms(model, name, own) for name in given}
        for one, other in itertools.combinations(groups, 2):
            if set(groups[one]) & set(groups[other]):
                raise UsageError(f"env.feet: {one} and {other} are the same foot. Name each foot once.")
        if len(groups) < 2:
            raise UsageError("env.feet must name two or more different feet.")
    feet = []
    for name, geoms in groups.items():
        touching = [geom for geom in geoms if gaps[geom] < max(min(map(gaps.__getitem__, geoms)), 0) + near]
        feet.append(Foot(name, touching, *_sole(model, robot, {geom: outlines[geom] for geom in touching})))
    return feet


def _outline(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> np.ndarray:
    """Spheres whose convex hull is the geom, or nearly: [spheres, 4], each a centre in the world and a radius."""
    kind, size = mujoco.mjtGeom(model.geom_type[geom]), model.geom_size[geom]
    turn, radius = data.geom_xmat[geom].reshape(3, 3), 0.0
    if kind in (mujoco.mjtGeom.mjGEOM_SPHERE, mujoco.mjtGeom.mjGEOM_CAPSULE):
        points, radius = np.outer([-1, 1], [0, 0, size[1] * (kind == mujoco.mjtGeom.mjGEOM_CAPSULE)]), size[0]
    elif kind == mujoco.mjtGeom.mjGEOM_CYLINDER:
        points = np.array([[*(size[0] * way), end * size[1]] for way in _RING for end in (-1, 1)])
    elif kind == mujoco.mjtGeom.mjGEOM_ELLIPSOID:
        stretched = _DOWNWARDS @ turn * size
        points = size * stretched / np.linalg.norm(stretched, axis=1, keepdims=True)
    elif kind == mujoco.mjtGeom.mjGEOM_BOX:
        points = size * np.array([*itertools.product((-1, 1), repeat=3)])
    else:
        mesh = model.geom_dataid[geom]
        points = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    return np.column_stack([data.geom_xpos[geom] + points @ turn.T, np.full(len(points), radius)])


def _gaps(robot: Robot, spheres: np.ndarray) -> np.ndarray:
    """Each sphere's height above the ground. MuJoCo's own distance function does not measure to height fields."""
    return spheres[:, 2] - spheres[:, 3] - robot.ground(robot.ground.planes.new_tensor(spheres[:, :3])).numpy()


def _sole(model: mujoco.MjModel, robot: Robot, outlines: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The outermost of the spheres that are lowest, as `Foot` holds them."""
    data, spheres = robot.home.settled, np.concatenate(list(outlines.values()))
    bodies, gaps = np.repeat(model.geom_bodyid[[*outlines]], [*map(len, outlines.values())]), _gaps(robot, spheres)
    reach = spheres[:, :3] @ _DOWNWARDS.T + spheres[:, 3:] * np.linalg.norm(_DOWNWARDS, axis=1)
    reach[gaps > gaps.min() + _NEAR_GROUND * robot.height] = -np.inf
    outermost = np.unique(reach.argmax(0))
    bodies, spheres = bodies[outermost], spheres[outermost]
    centres = np.einsum("sij,si->sj", data.xmat[bodies].reshape(-1, 3, 3), spheres[:, :3] - data.xpos[bodies])
    return bodies, np.column_stack([centres, spheres[:, 3]])


def _label(model: mujoco.MjModel, geoms: list[int]) -> str:
    body = int(model.geom_bodyid[geoms[0]])
    return (model.geom(geoms[0]).name if len(geoms) == 1 else "") or model.body(body).name or f"body {body}"


def _named_geoms(model: mujoco.MjModel, name: str, own: list[int]) -> list[int]:
    geom_names, body_names = names_of(model, "geom"), names_of(model, "body")
    found = [geom for geom in own if name and geom_names[geom] == name]
    found = found or [geom for geom in own if name and body_names[model.geom_bodyid[geom]] == name]
    if not found:
        known = {one for geom in own for one in (geom_names[geom], body_names[model.geom_bodyid[geom]]) if one}
        hint = suggest(name, sorted(known))
        raise UsageError(f"env.feet: the robot has no colliding geom, or body with one, named {name!r}. {hint}")
    return found


class Soles(nn.Module):
    """Follows the feet in a batch of simulations."""

    def __init__(self, feet: Sequence[Foot]) -> None:
        super().__init__()
        most = max(len(foot.bodies) for foot in feet)  # a foot with fewer spheres repeats its own
        self.bodies = constant(np.concatenate([np.resize(foot.bodies, most) for foot in feet]), torch.int64)
        self.spheres = constant([np.resize(foot.spheres, (most, 4)) for foot in feet], torch.float32)

    def forward(self, xpos: Tensor, xmat: Tensor, ground: Ground) -> tuple[Tensor, Tensor]:
        """Each sole's position, [num_envs, feet, 3], and the height of its lowest point above the ground."""
        shape = (len(xpos), *self.spheres.shape[:2], 3)
        turns = xmat.index_select(1, self.bodies).float().view(*shape, 3)
        centres = xpos.index_select(1, self.bodies).float().view(shape) + (turns * self.spheres[..., None, :3]).sum(4)
        return centres.mean(2), (centres[..., 2] - self.spheres[..., 3] - ground(centres)).amin(2)


def gait_phases(robot: Robot, feet: Sequence[Foot]) -> list[float]:
    """Each foot's offset in the gait's cycle, 0 or 0.5. Neighbours alternate: two legs walk, and four trot."""
    places = np.array([robot.home.settled.geom_xpos[foot.geoms].mean(0) for foot in feet])
    ahead, left = places @ robot.heading, places @ np.cross([0, 0, 1], robot.heading)
    on_left = left > left.mean()
    ranks = [int(((on_left == side) & (ahead > own)).sum()) for own, side in zip(ahead, on_left, strict=True)]
    return [0.5 * ((rank + int(side)) % 2) for rank, side in zip(ranks, on_left, strict=True)]


def geoms_of(feet: Sequence[Foot]) -> list[int]:
    """The geoms of all these feet."""
    return [geom for foot in feet for geom in foot.geoms]
