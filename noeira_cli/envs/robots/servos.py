"""Finds which controls are position servos, by measuring what they do to a robot that is held still."""

import copy
from typing import NamedTuple

import mujoco
import numpy as np

from noeira_cli.envs.physics.models import control_inputs, control_owners
from noeira_cli.envs.robots.tree import HINGE, SLIDE

_HOLD_SECONDS = 1.0
"""Long enough for an actuator's other states, such as a motor's current, to settle."""
_MOST_STEPS = 2_000
_NUDGE = 0.01


class Controls(NamedTuple):
    """Each entry of `ctrl`, as measured at one pose."""

    is_servo: np.ndarray
    """Whether it sets a position, towards which its actuator pushes."""
    home: np.ndarray
    """For a servo, the value that holds the pose. For any other, the value nearest to off."""
    stiffness: np.ndarray
    """A servo's force for each unit that it is displaced."""
    reach: np.ndarray
    """[controls, 2]: the actuator's lengths that the ends of a servo's control range hold."""


def measure_controls(model: mujoco.MjModel, qpos: np.ndarray) -> Controls:
    """A servo is a control whose force changes with it, and opposes a displacement. Its element and units are free."""
    owners = control_owners(model)
    outputs, inputs = model.actuator_outadr[owners], np.array(control_inputs(model))
    integrates = model.actuator_dyntype[owners] == mujoco.mjtDyn.mjDYN_INTEGRATOR  # its control is a speed
    muscle = model.actuator_gaintype[owners] == mujoco.mjtGain.mjGAIN_MUSCLE
    candidates = np.isin(inputs, ("", "pos")) & ~integrates & ~muscle
    unclamped = copy.copy(model)
    unclamped.actuator_forcelimited[:] = unclamped.actuator_ctrllimited[:] = unclamped.actuator_actlimited[:] = 0

    moved, scalar = qpos.copy(), model.jnt_qposadr[np.isin(model.jnt_type, (HINGE, SLIDE))]
    moved[scalar] += _NUDGE * np.sqrt(np.arange(1, len(scalar) + 1) / max(len(scalar), 1))  # uneven, for tendons
    length = _at_rest(model, qpos).actuator_length[outputs]
    guess = np.where(candidates, length, 0)
    force = held(unclamped, qpos, guess).actuator_force[outputs]
    gain = (held(unclamped, qpos, guess + _NUDGE * candidates).actuator_force[outputs] - force) / _NUDGE
    displaced = held(unclamped, moved, guess)
    with np.errstate(divide="ignore", invalid="ignore"):
        stiffness = (force - displaced.actuator_force[outputs]) / (displaced.actuator_length[outputs] - length)
        is_servo = candidates & np.isfinite(stiffness) & (stiffness > 1e-9) & (np.abs(gain) > 1e-9)
        home = np.where(is_servo, guess - force / gain, 0).round(9)
        reach = length[:, None] + (model.actuator_ctrlrange - home[:, None]) * (gain / stiffness)[:, None]
    low, high = model.actuator_ctrlrange.T
    home = np.where(low < high, home.clip(low, high), home)
    return Controls(is_servo, home, np.where(is_servo, stiffness, 0), reach.round(9))


def held(model: mujoco.MjModel, qpos: np.ndarray, ctrl: np.ndarray) -> mujoco.MjData:
    """The state after `ctrl` has been applied for a while to a robot that is held at `qpos`."""
    model = copy.copy(model)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
    data = _at_rest(model, qpos)
    integrators = np.flatnonzero(model.actuator_dyntype == mujoco.mjtDyn.mjDYN_INTEGRATOR)
    integrators = integrators[model.actuator_biasprm[integrators, 1] < 0]  # these hold their target in `act`
    data.act[model.actuator_actadr[integrators]] = data.actuator_length[model.actuator_outadr[integrators]]
    filters = np.isin(model.actuator_dyntype, (mujoco.mjtDyn.mjDYN_FILTER, mujoco.mjtDyn.mjDYN_FILTEREXACT))
    data.act[(model.actuator_actadr + model.actuator_actnum - 1)[filters]] = ctrl[model.actuator_ctrladr[filters]]
    set_controls(model, data, ctrl)
    has_memory = model.na > filters.sum() + len(integrators)
    for _ in range(min(round(_HOLD_SECONDS / model.opt.timestep), _MOST_STEPS) if has_memory else 0):
        mujoco.mj_step(model, data)
        data.qpos[:], data.qvel[:] = qpos, 0
    mujoco.mj_forward(model, data)
    return data


def set_controls(model: mujoco.MjModel, data: mujoco.MjData, ctrl: np.ndarray) -> None:
    """Set the controls as if they had always been so. A delay would otherwise begin by passing on zeros."""
    data.ctrl[:] = ctrl
    for actuator in np.flatnonzero(model.actuator_history[:, 0]):
        own = ctrl[model.actuator_ctrladr[actuator] :][: model.actuator_ctrlnum[actuator]]
        mujoco.mj_initCtrlHistory(model, data, actuator, None, np.tile(own, (model.actuator_history[actuator, 0], 1)))


def _at_rest(model: mujoco.MjModel, qpos: np.ndarray) -> mujoco.MjData:
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    mujoco.mj_fwdPosition(model, data)
    return data
