"""The choices of `env=locomotion` at `env.version=1`. Stored runs were trained with them, so they must not change."""

from collections.abc import Sequence

import mujoco
import numpy as np

from noeira_cli.envs.physics.models import control_inputs, control_owners
from noeira_cli.errors import UsageError


def choose(
    model: mujoco.MjModel, action_scale: float | Sequence[float] | None, servo_scale: float
) -> tuple[int, mujoco.MjData, dict[str, np.ndarray]]:
    """Return the main body, the home pose, and the actions' `centre` and `radius` with the `observed` part of qpos."""
    root, floor_coordinates = _root(model)
    home = _home(model)
    centre, radius = _action_range(model, home, action_scale, servo_scale)
    observed = np.array([index for index in range(model.nq) if index not in floor_coordinates], dtype=np.int64)
    return root, home, {"centre": centre, "radius": radius, "observed": observed}


def _root(model: mujoco.MjModel) -> tuple[int, list[int]]:
    """Find the robot's main body, and the entries of qpos that only give its horizontal position."""
    trees = model.body_rootid[model.jnt_bodyid]
    body = int(model.jnt_bodyid[trees == np.bincount(trees).argmax()][0]) if model.njnt else 0
    coordinates: list[int] = []
    for joint in np.flatnonzero(model.jnt_bodyid == body):
        address = int(model.jnt_qposadr[joint])
        if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE:
            coordinates += [address, address + 1]
            if model.opt.gravity.any() and not (model.body_weldid[model.geom_bodyid] == 0).any():
                raise UsageError("The model has no floor. Add a plane to its worldbody, or give its scene.xml.")
        elif model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE and abs(model.jnt_axis[joint, 2]) < 0.5:
            coordinates.append(address)
    if not coordinates:
        name = model.body(body).name or f"number {body}"
        raise UsageError(f"The robot cannot travel: give its main body ({name}) a <freejoint/> or a slide joint.")
    return body, coordinates


def _home(model: mujoco.MjModel) -> mujoco.MjData:
    data = mujoco.MjData(model)
    if model.nkey:
        mujoco.mj_resetDataKeyframe(model, data, max(mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, "home"), 0))
    mujoco.mj_fwdPosition(model, data)
    return data


def _action_range(
    model: mujoco.MjModel, home: mujoco.MjData, scale: float | Sequence[float] | None, servo_scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the actions' centres and radii. Motors centre on mid-range, and position servos on the home pose."""
    low, high = model.actuator_ctrlrange.T
    gain, stiffness = model.actuator_gainprm[:, 0], -model.actuator_biasprm[:, 1]
    servo = (model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE) & (stiffness > 0) & np.isclose(gain, stiffness)
    servo &= model.actuator_dyntype != mujoco.mjtDyn.mjDYN_INTEGRATOR
    owners, is_pid = control_owners(model), model.actuator_gaintype == mujoco.mjtGain.mjGAIN_PID
    inputs = np.array(control_inputs(model))
    servo = np.where(inputs == "", servo[owners], is_pid[owners] & (inputs == "pos"))
    holding = home.ctrl if home.ctrl.any() else home.actuator_length[model.actuator_outadr[owners]]
    scales = np.where(servo, servo_scale, 1.0) if scale is None else np.asarray(scale)
    return np.where(servo, holding.clip(low, high), (low + high) / 2), scales * (high - low) / 2
