"""Edits a robot's model for a task: a servo on each driven joint, and cheaper physics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

from noeira_cli.envs.physics.models import compile_spec, part_names, quiet
from noeira_cli.envs.robots.ground import colliding_geoms, ground_geoms
from noeira_cli.envs.robots.servos import measure_controls
from noeira_cli.envs.robots.tree import HINGE, SLIDE
from noeira_cli.errors import UsageError, suggest

ByJoint = float | Mapping[str, float] | None
Edits = dict[str, Callable[[mujoco.MjSpec], None]]
"""Changes to a model, by their descriptions."""
_STIFFNESS_PER_TORQUE = 1.5
"""A motor's servo reaches its limit 0.67 rad from its target, as Go1's does with the usual gain of 35."""
_DAMPING_SECONDS = 0.02
_FEET_BIT = 1 << 30
"""The bit of the collision masks by which feet meet the ground. Models count theirs from the lowest."""
_IMPLICIT = mujoco.mjtIntegrator.mjINT_IMPLICITFAST


class Servos(NamedTuple):
    """What a robot's own controller must be told, for each driven joint."""

    joints: list[int]
    controls: list[int]
    """Their places in the edited model's `ctrl`."""
    kp: np.ndarray
    kd: np.ndarray
    limits: np.ndarray
    """Of the targets, [joints, 2]."""
    torque_limits: np.ndarray
    """[joints, 2]."""
    replaced: list[str]
    """The actuators that were not already position servos in their joint's own units, with no lag."""


def fit_servos(
    spec: mujoco.MjSpec,
    model: mujoco.MjModel,
    kp: ByJoint,
    kd: ByJoint,
    damping: ByJoint,
    only: Sequence[int] | None = None,
) -> Servos:
    """Make each actuator of `spec`, or `only` those, a servo of its joint's position. `spec` compiled to `model`."""
    own = np.arange(model.nactuator) if only is None else np.array(only)
    joints, joint_names = model.actuator_trnid[own, 0], part_names(model)["joints"]
    for count, (index, joint) in enumerate(zip(own, joints, strict=True)):
        on_joint = model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_JOINT
        if not on_joint or model.jnt_type[joint] not in (HINGE, SLIDE) or joint in joints[:count]:
            name = model.actuator(index).name or f"number {index}"
            raise UsageError(
                f"This task needs each actuator to drive a hinge or slide joint of its own, and {name} does not. "
                "Remove that actuator, or use env=locomotion."
            )
    names, first = [joint_names[joint] for joint in joints], model.actuator_ctrladr[own]
    gear, bias = model.actuator_gear[model.actuator_outadr[own], 0], model.actuator_biasprm[own]
    with quiet():
        controls = measure_controls(model, model.qpos0)
    is_servo = controls.is_servo[first]
    plain = is_servo & (model.actuator_gaintype[own] == mujoco.mjtGain.mjGAIN_FIXED) & (gear == 1) & (bias[:, 0] == 0)
    plain &= np.isclose(model.actuator_gainprm[own, 0], -bias[:, 1])
    plain &= (model.actuator_dyntype[own] == mujoco.mjtDyn.mjDYN_NONE) & (model.actuator_history[own, 0] == 0)

    torque = _torque_limits(model, own, is_servo, gear)
    for_motors = _STIFFNESS_PER_TORQUE * np.abs(torque).max(1)
    own_kp = np.where(is_servo, controls.stiffness[first] * gear**2, for_motors).round(6)
    stiffness = by_joint("kp", kp, names, own_kp)
    if (unknown := ~np.isfinite(stiffness)).any():
        name = names[unknown.argmax()]
        raise UsageError(f"The motor of {name} has no limit from which to choose a servo gain. Give env.kp=NUMBER.")
    viscosity = by_joint("kd", kd, names, np.where(is_servo, -bias[:, 2] * gear**2, _DAMPING_SECONDS * stiffness))
    own_damping = model.dof_damping[model.jnt_dofadr[joints]] + model.actuator_damping[own] * gear**2
    passive = by_joint("joint_damping", damping, names, own_damping)
    limits = _common(
        (model.jnt_range[joints], model.jnt_limited[joints]),
        (controls.reach[first] / gear[:, None], is_servo & model.actuator_ctrllimited[first]),
    )

    for index, actuator in enumerate(spec.actuators[number] for number in own):
        if not plain[index]:
            _make_plain(actuator, torque[index])
        actuator.gainprm[0], actuator.biasprm[1:3] = stiffness[index], (-stiffness[index], -viscosity[index])
        actuator.inheritrange, actuator.ctrllimited = 0, mujoco.mjtLimited.mjLIMITED_TRUE
        actuator.ctrlrange = np.nan_to_num(limits[index], neginf=-1e6, posinf=1e6)
        spec.joints[joints[index]].damping[0], actuator.damping[0] = passive[index], 0
    for key in spec.keys if not plain.all() else ():  # theirs are in the old actuators' units
        key.ctrl, key.act = [], []
    replaced = [name for name, kept in zip(names, plain, strict=True) if not kept]
    counts = np.where(np.isin(np.arange(model.nactuator), own), 1, model.actuator_ctrlnum)
    places = (counts.cumsum() - counts)[own].tolist()
    return Servos(joints.tolist(), places, stiffness, viscosity + 0.0, limits, torque, replaced)


def _common(*candidates: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """The range that all candidates allow, [joints, 2]. Each has ranges, and a mask of the joints that it limits."""
    ranges = np.array([np.where(applies[:, None], np.sort(own), [-np.inf, np.inf]) for own, applies in candidates])
    return np.stack([ranges[..., 0].max(0), ranges[..., 1].min(0)], axis=1)


def _torque_limits(model: mujoco.MjModel, own: np.ndarray, is_servo: np.ndarray, gear: np.ndarray) -> np.ndarray:
    joints, first, gain = model.actuator_trnid[own, 0], model.actuator_ctrladr[own], model.actuator_gainprm[own, :1]
    is_motor = ~is_servo & (model.actuator_biastype[own] == mujoco.mjtBias.mjBIAS_NONE)
    return _common(
        (gear[:, None] * gain * model.actuator_ctrlrange[first], is_motor & model.actuator_ctrllimited[first]),
        (gear[:, None] * model.actuator_forcerange[own], model.actuator_forcelimited[own]),
        (model.jnt_actfrcrange[joints], model.jnt_actfrclimited[joints]),
    )


def _make_plain(actuator: Any, torque: np.ndarray) -> None:
    actuator.delay, actuator.nsample = 0, 0
    actuator.gainprm[:] = actuator.biasprm[:] = actuator.dynprm[:] = 0
    actuator.gaintype, actuator.biastype = mujoco.mjtGain.mjGAIN_FIXED, mujoco.mjtBias.mjBIAS_AFFINE
    actuator.dyntype, actuator.actdim, actuator.ctrlspec = mujoco.mjtDyn.mjDYN_NONE, 0, 0
    actuator.actlimited, actuator.actrange = mujoco.mjtLimited.mjLIMITED_FALSE, (0, 0)
    actuator.armature *= actuator.gear[0] ** 2  # it acts through the gear
    actuator.gear[0], actuator.forcelimited = 1, mujoco.mjtLimited.mjLIMITED_AUTO
    actuator.forcerange = torque if np.isfinite(torque).all() else (0, 0)


def joints_named(key: str, part: str, names: Sequence[str]) -> list[bool]:
    """A mask of the `names` that contain `part`, which the setting `key` gives."""
    if not part or not any(matches := [part in name for name in names]):
        raise UsageError(f"{key}: {part!r} is part of no driven joint's name. {suggest(part, names)}")
    return matches


def by_joint(key: str, given: ByJoint, names: Sequence[str], own: np.ndarray) -> np.ndarray:
    """A setting for each joint. A mapping's keys are `default` or parts of joints' names, and the longest one wins."""
    if not isinstance(given, Mapping):
        return own if given is None else np.full(len(names), float(given))
    values = np.full(len(names), float(given["default"])) if "default" in given else own.copy()
    for part in sorted(given.keys() - {"default"}, key=lambda part: (len(part), part)):
        values[joints_named(f"env.{key}", part, names)] = given[part]
    return values


def home_overrides(model: mujoco.MjModel, servos: Servos, given: Mapping[str, float] | None) -> dict[int, float]:
    """The positions that `env.home` gives, by each servo's control."""
    names = [part_names(model)["joints"][joint] for joint in servos.joints]
    values = by_joint("home", given, names, np.full(len(names), np.nan))
    for name, value, (low, high) in zip(names, values, servos.limits, strict=True):
        if value < low or value > high:
            raise UsageError(f"env.home puts {name} at {value:g}, and it reaches only from {low:.3g} to {high:.3g}.")
    return {at: float(value) for at, value in zip(servos.controls, values, strict=True) if not np.isnan(value)}


def edits_for(model: mujoco.MjModel, bodies: np.ndarray, feet: Sequence[int], converge: bool, colliding: str) -> Edits:
    """The edits of `env.simplify` that would change `model`, whose robot is `bodies`.

    Only its geoms `feet` go on colliding, as the words `colliding` say.
    An implicit integrator reads the constraint forces, so it blows up unless the solver has converged. With `converge`,
    that edit therefore gives the solver at least MuJoCo's default iterations.
    """
    option, default = model.opt, mujoco.MjOption()
    limits = {name: getattr(default, name) for name in ("iterations", "ls_iterations") if converge}
    raised = {name: limit for name, limit in limits.items() if getattr(option, name) < limit}
    joints = np.flatnonzero(np.isin(model.jnt_bodyid, bodies))

    def integrate_implicitly(spec: mujoco.MjSpec) -> None:
        spec.option.integrator = _IMPLICIT
        for name, limit in raised.items():
            setattr(spec.option, name, limit)

    def drop_noslip(spec: mujoco.MjSpec) -> None:
        spec.option.noslip_iterations = 0

    def drop_dry_friction(spec: mujoco.MjSpec) -> None:
        for joint in joints:
            spec.joints[joint].frictionloss = 0

    edits: Edits = {colliding: lambda spec: _keep_feet(spec, model, bodies, feet)}
    if model.dof_frictionloss[np.isin(model.dof_jntid, joints)].any():
        edits["joints have no dry friction"] = drop_dry_friction
    if option.noslip_iterations:
        edits["there is no noslip solver"] = drop_noslip
    if option.integrator != _IMPLICIT:
        own = mujoco.mjtIntegrator(option.integrator).name.removeprefix("mjINT_").lower()
        more = " and ".join(f"{name} {limit} (from {getattr(option, name)})" for name, limit in raised.items())
        more = more and f", with {more}"
        edits[f"the integrator is implicitfast, not {own}{more}"] = integrate_implicitly
    return edits


def harmless(spec: mujoco.MjSpec, edits: Edits, stands: Callable[[mujoco.MjModel], bool]) -> list[str]:
    """Name the `edits` after which the robot still stands. All of them, if it does not stand without them either."""

    def stands_after(some: Iterable[str]) -> bool:
        edited = spec.copy()
        for edit in some:
            edits[edit](edited)
        return stands(compile_spec(edited))

    if stands_after(edits) or not stands_after([]):
        return list(edits)
    kept: list[str] = []
    for edit in edits:
        if stands_after([*kept, edit]):
            kept.append(edit)
    return kept


def _keep_feet(spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: np.ndarray, feet: Sequence[int]) -> None:
    """The feet's own contact settings stay: a policy that is trained without torsional friction turns too little."""
    geoms, floors = spec.geoms, ground_geoms(model, bodies).tolist()
    for geom in np.flatnonzero(np.isin(model.geom_bodyid, bodies) & colliding_geoms(model)):
        geoms[geom].contype, geoms[geom].conaffinity = (geoms[geom].contype | _FEET_BIT) * (geom in feet), 0
    for geom in floors:
        geoms[geom].conaffinity |= _FEET_BIT
    for pair in list(spec.pairs):
        if {model.geom(pair.geomname1).id, model.geom(pair.geomname2).id} - {*feet, *floors}:
            spec.delete(pair)
