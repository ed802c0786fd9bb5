"""Finds an arm in a model: its joints, its hand, the point between its fingers, and how they open and close."""

import copy
import re
from typing import NamedTuple

import mujoco
import numpy as np

from noeira_cli.envs.physics.models import quiet
from noeira_cli.envs.robots.ground import colliding_geoms
from noeira_cli.envs.robots.tree import ancestors, main_body, name_of, names_of
from noeira_cli.errors import UsageError, suggest

_JAW, _TOOL_SITE = (
    re.compile("grip|finger|jaw", re.IGNORECASE),
    re.compile("grip|grasp|pinch|tcp|attach|^ee", re.IGNORECASE),
)
_TIP = 0.85
"""A finger's tip is its geoms that are beyond this share of the farthest one's distance."""
_CLOSING_SECONDS = 1.0


class Arm(NamedTuple):
    """A chain of joints from a fixed base to a hand."""

    hand: int
    """The last body that the arm's own joints turn."""
    site: int | None
    """The site that marks the point to move, if there is one."""
    joints: list[int]
    actuators: list[int]
    fingers: list[list[int]]
    """The bodies of each. A single moving jaw's partner is the hand."""
    finger_joints: list[int]
    finger_actuators: list[int]


def find_arm(model: mujoco.MjModel, given: str | None) -> Arm:
    """`given` names the hand, or a site on it. By default the hand is where the chain of joints forks, or ends."""
    sites, bodies = names_of(model, "site"), names_of(model, "body")
    if given is not None and (not given or given not in (*sites, *bodies)):
        hint = suggest(given, filter(None, (*sites, *bodies)))
        raise UsageError(f"env.gripper: the model has no site or body named {given!r}. {hint}")
    if not model.ntree:
        raise UsageError("The model has no joints, so it has no arm.")
    site = sites.index(given) if given in sites else None
    if given is None:
        hand = _end_of_chain(model, int(np.argmax(model.body_treeid == model.body_treeid[main_body(model)])))
        on_hand = np.flatnonzero(model.body_weldid[model.site_bodyid] == hand).tolist()
        site = next((one for one in on_hand if _TOOL_SITE.search(sites[one])), None)
    else:
        hand = int(model.body_weldid[bodies.index(given) if site is None else model.site_bodyid[site]])
    joints = np.flatnonzero(np.isin(model.jnt_bodyid, ancestors(model, hand)))
    if (model.jnt_type[joints] == mujoco.mjtJoint.mjJNT_FREE).any():
        raise UsageError("The robot has a free joint, and an arm needs a fixed base. For legs, use env=joystick.")
    fingers = [_subtree(model, child) for child in _jointed_children(model, hand)]
    finger_joints = np.flatnonzero(np.isin(model.jnt_bodyid, [body for finger in fingers for body in finger]))
    data, moments = mujoco.MjData(model), np.zeros((len(model.actuator_gear), model.nv))
    mujoco.mj_fwdPosition(model, data)
    mujoco.mju_sparse2dense(moments, data.actuator_moment, data.moment_rownnz, data.moment_rowadr, data.moment_colind)
    moved = moments[model.actuator_outadr] != 0
    actuators, on_fingers = (
        np.flatnonzero(moved[:, np.isin(model.dof_jntid, own)].any(1)) for own in (joints, finger_joints)
    )
    if len(actuators) < 2:
        raise UsageError(
            f"Fewer than two actuators move {name_of(model, 'body', hand)}, so it is not an arm's hand. "
            "Name the hand, or a site on it, with env.gripper=NAME."
        )
    fingers += [np.flatnonzero(model.body_weldid == hand).tolist()] * (len(fingers) == 1)
    return Arm(hand, site, joints.tolist(), actuators.tolist(), fingers, finger_joints.tolist(), on_fingers.tolist())


def _jointed_children(model: mujoco.MjModel, body: int) -> list[int]:
    """The bodies with joints that hang from this one, or from those that are welded to it."""
    return np.flatnonzero((model.body_weldid[model.body_parentid] == body) & (model.body_jntnum > 0)).tolist()


def _subtree(model: mujoco.MjModel, root: int) -> list[int]:
    return [body for body in range(model.nbody) if root in ancestors(model, body)]


def _end_of_chain(model: mujoco.MjModel, body: int) -> int:
    children = _jointed_children(model, body)
    if len(children) != 1:
        return body
    names = model.body(children[0]).name, model.joint(model.body_jntadr[children[0]]).name
    is_jaw = not _jointed_children(model, children[0]) and any(map(_JAW.search, names))
    return body if is_jaw else _end_of_chain(model, children[0])


class Grip(NamedTuple):
    """Where a hand grips. Vectors are in the hand's frame."""

    point: np.ndarray
    approach: np.ndarray
    """The direction in which the fingers point."""
    across: np.ndarray
    """That in which they close."""
    ctrl: np.ndarray
    """[2, finger actuators]: closed, and open."""
    qpos: np.ndarray
    """[2, finger joints]: closed, and open."""
    width: float
    """How much farther apart the tips are when open."""


def measure_grip(model: mujoco.MjModel, arm: Arm, home: mujoco.MjData) -> Grip:
    """Send the fingers to each end of their controls' ranges, from `home`, and see where their tips go."""
    controls = model.actuator_ctrladr[arm.finger_actuators]
    ends = model.actuator_ctrlrange[controls].T
    if (ends[0] >= ends[1]).any():
        raise UsageError("The gripper's actuators need a ctrlrange, whose ends close and open it. Give each one.")
    model = copy.copy(model)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_GRAVITY)
    # Two actuators may close their fingers at opposite ends of their ranges.
    trials = [ends, np.stack([ends[:, 0], ends[::-1, 1]], axis=1)] if len(controls) == 2 else [ends]
    grips = [_grip_between(model, arm, home, controls, trial) for trial in trials]
    return max(grips, key=lambda grip: grip.width)


def _grip_between(model: mujoco.MjModel, arm: Arm, home: mujoco.MjData, controls: np.ndarray, ends: np.ndarray) -> Grip:
    states = [mujoco.MjData(model) for _ in ends]
    for data, ctrl in zip(states, ends, strict=True):
        data.qpos[:], data.ctrl[:] = home.qpos, home.ctrl
        data.ctrl[controls] = ctrl
        with quiet():
            mujoco.mj_step(model, data, round(_CLOSING_SECONDS / model.opt.timestep))
        mujoco.mj_kinematics(model, data)

    def local(data: mujoco.MjData, points: np.ndarray) -> np.ndarray:
        return (points - data.xpos[arm.hand]) @ data.xmat[arm.hand].reshape(3, 3)

    solid = colliding_geoms(model)
    fingers = [geoms for own in arm.fingers if len(geoms := np.flatnonzero(np.isin(model.geom_bodyid, own) & solid))]
    if len(fingers) < 2:
        on_hand = np.flatnonzero(model.body_weldid[model.geom_bodyid] == arm.hand)
        marks = states[0].geom_xpos[on_hand] if arm.site is None else states[0].site_xpos[[arm.site]]
        point = max(local(states[0], marks), key=np.linalg.norm, default=np.zeros(3))
        approach = _unit(point, np.array([0.0, 0, 1]))
        return Grip(point, approach, _unit(np.cross(approach, np.roll(approach, 1)), np.eye(3)[0]), ends, ends, 0.0)

    pointing = _unit(local(states[0], states[0].geom_xpos[np.concatenate(fingers)]).mean(0), np.array([0.0, 0, 1]))
    distances = [local(states[0], states[0].geom_xpos[geoms]) @ pointing for geoms in fingers]
    tips = [
        geoms[far >= far.max() - (1 - _TIP) * abs(far.max())] for geoms, far in zip(fingers, distances, strict=True)
    ]
    places = np.array([[local(data, data.geom_xpos[tip]).mean(0) for tip in tips] for data in states])
    gaps = np.linalg.norm(places[:, 0] - places[:, 1:].mean(1), axis=1)
    closed, opened = order = gaps.argsort()
    across = _unit(np.diff(places[opened] - places[closed], axis=0)[0], np.array([1.0, 0, 0]))
    point = places[closed].mean(0) if arm.site is None else local(states[0], states[0].site_xpos[arm.site])
    approach = _unit(pointing - across * (pointing @ across), pointing)
    qpos = np.array([data.qpos[model.jnt_qposadr[arm.finger_joints]] for data in states])
    return Grip(point, approach, across, ends[order], qpos[order], float(np.ptp(gaps)))


def _unit(vector: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    return vector / length if (length := np.linalg.norm(vector)) > 1e-6 else otherwise


def grip_place(data: mujoco.MjData, arm: Arm, grip: Grip) -> np.ndarray:
    """Where the point that grips is, in the world."""
    return data.xpos[arm.hand] + data.xmat[arm.hand].reshape(3, 3) @ grip.point


def reach_down_to(model: mujoco.MjModel, data: mujoco.MjData, arm: Arm, grip: Grip, place: np.ndarray) -> bool:
    """Move the arm's joints in `data` until it grips at `place` with its fingers down. Returns whether it can."""
    qpos, dofs = model.jnt_qposadr[arm.joints], model.jnt_dofadr[arm.joints]
    low, high = np.where(model.jnt_limited[arm.joints], model.jnt_range[arm.joints].T, [[-np.inf], [np.inf]])
    jacobian, down, lever = np.zeros((6, model.nv)), np.array([0.0, 0, -1]), 0.2
    for _ in range(100):  # damped least squares, in which a radian counts as `lever` metres
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        point, pointing = grip_place(data, arm, grip), data.xmat[arm.hand].reshape(3, 3) @ grip.approach
        if np.linalg.norm(place - point) < 1e-3 and pointing @ down > 0.99:
            return True
        mujoco.mj_jac(model, data, jacobian[:3], jacobian[3:], point, arm.hand)
        rows = np.concatenate([jacobian[:3], lever * np.cross(jacobian[3:].T, pointing).T])[:, dofs]
        error = np.concatenate([place - point, lever * (down - pointing)])
        change = rows.T @ np.linalg.solve(rows @ rows.T + 1e-4 * np.eye(6), error)
        data.qpos[qpos] = (data.qpos[qpos] + change / max(1, np.abs(change).max() / 0.3)).clip(low, high)
    return False
