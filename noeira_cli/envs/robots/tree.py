"""Finds the robot among a model's bodies, and the joints that carry it over the ground."""

from typing import NamedTuple

import mujoco
import numpy as np

from noeira_cli.errors import UsageError, suggest

FREE, BALL, SLIDE, HINGE = range(4)
"""MuJoCo's joint types."""
_LIGHT = 0.1
"""A body with less than this share of its only child's mass is there just to hold a joint."""


class Tree(NamedTuple):
    """The kinematic tree that is the robot."""

    body: int
    """Its main body."""
    bodies: np.ndarray
    joints: np.ndarray
    floor_qpos: list[int]
    """The entries of qpos that only say where it is on the floor."""
    floor_dofs: list[int]
    floor_axes: np.ndarray
    """The direction in the world that each of those moves it in."""
    height_qpos: int | None
    """The entry of qpos that lifts it, if it can rise."""
    height_sign: float
    """How far it rises for each unit of that entry."""


def main_body(model: mujoco.MjModel) -> int:
    """The main body of the model's robot, whether or not that can travel."""
    return _choose(model, None).body


def find_tree(model: mujoco.MjModel, body_name: str | None) -> Tree:
    """Choose the tree of the body `body_name`. With none, it is the travelling tree that has the most actuators."""
    tree = _choose(model, body_name)
    if not tree.floor_qpos:
        name = name_of(model, "body", tree.body)
        raise UsageError(f"The robot cannot travel: give its main body ({name}) a <freejoint/> or a slide joint.")
    return tree


def _choose(model: mujoco.MjModel, body_name: str | None) -> Tree:
    data = mujoco.MjData(model)
    mujoco.mj_fwdPosition(model, data)
    if body_name is not None:
        body = find_named(model, "body", body_name, "env.body")
        if model.body_treeid[body] < 0:
            raise UsageError(f"env.body={body_name} is fixed to the world. Name the robot's main body.")
        return _describe(model, data, int(model.body_treeid[body]))._replace(body=body)
    if not model.ntree:
        raise UsageError("The robot cannot travel: the model has no joints. Give its main body a <freejoint/>.")
    driven = np.bincount(model.dof_treeid[data.moment_colind[: data.moment_rownnz.sum()]], minlength=model.ntree)
    trees = [_describe(model, data, index) for index in range(model.ntree)]
    ranks = [(n > 0, bool(one.floor_qpos), n, len(one.joints)) for n, one in zip(driven, trees, strict=True)]
    return trees[ranks.index(max(ranks))]


def _describe(model: mujoco.MjModel, data: mujoco.MjData, tree: int) -> Tree:
    bodies = np.flatnonzero(model.body_treeid == tree)
    chain = [int(bodies[0])]
    while (child := _carried_child(model, chain)) is not None:
        chain.append(child)
    qpos, dofs, axes, height, sign = [], [], [], None, 1.0
    for joint in np.flatnonzero(np.isin(model.jnt_bodyid, chain)):
        address, dof, axis = int(model.jnt_qposadr[joint]), int(model.jnt_dofadr[joint]), data.xaxis[joint]
        if model.jnt_type[joint] == FREE:
            qpos, dofs, axes, height = [address, address + 1], [dof, dof + 1], [*np.eye(3)[:2]], address + 2
        elif model.jnt_type[joint] == SLIDE and abs(axis[2]) < 0.5:
            qpos, dofs, axes = [*qpos, address], [*dofs, dof], [*axes, axis]
        elif model.jnt_type[joint] == SLIDE and height is None:
            height, sign = address, float(axis[2])
    joints = np.flatnonzero(np.isin(model.jnt_bodyid, bodies))
    return Tree(chain[-1], bodies, joints, qpos, dofs, np.array(axes), height, sign)


def _carried_child(model: mujoco.MjModel, chain: list[int]) -> int | None:
    """The only child of the chain's last body, if that body just holds root joints for it."""
    children = np.flatnonzero(model.body_parentid == chain[-1])
    if len(children) != 1:
        return None
    child = int(children[0])
    joints = model.jnt_type[model.jnt_bodyid == child]
    if len(joints) and (model.jnt_type[np.isin(model.jnt_bodyid, chain)] == FREE).any():
        return None
    is_frame = not model.body_geomnum[chain[-1]] or model.body_mass[chain[-1]] < _LIGHT * model.body_mass[child]
    unlimited_slide = ((joints == SLIDE) & ~model.jnt_limited[model.jnt_bodyid == child].astype(bool)).any()
    return child if is_frame or unlimited_slide else None


def ancestors(model: mujoco.MjModel, body: int) -> list[int]:
    """The body itself and all above it."""
    return [body, *ancestors(model, int(model.body_parentid[body]))] if body else []


def names_of(model: mujoco.MjModel, kind: str) -> list[str]:
    """The name of each `body`, `geom` or `key`. An unnamed one's is empty."""
    return [getattr(model, kind)(index).name for index in range(getattr(model, f"n{kind}"))]


def name_of(model: mujoco.MjModel, kind: str, index: int) -> str:
    """The name of one `body`, `geom` or `key`, for messages."""
    return getattr(model, kind)(index).name or f"number {index}"


def find_named(model: mujoco.MjModel, kind: str, name: str, setting: str) -> int:
    """The index of the `body` or `key` that a setting names."""
    names = names_of(model, kind)
    if not name or name not in names:
        hint = suggest(name, [*filter(None, names)]) if any(names) else "It has none with a name."
        raise UsageError(f"{setting}: the model has no {'keyframe' if kind == 'key' else kind} named {name!r}. {hint}")
    return names.index(name)
