"""Where MJX differs from the C engine: what noeira mends, and what it refuses. Only `mjx.py` imports this."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from mujoco.mjx._src import collision_driver, derivative


@contextlib.contextmanager
def as_native() -> Iterator[None]:
    """MJX's functions that are traced within the block follow the C engine."""
    with _native_friction_axes(), _no_damping_at_force_limits():
        yield


@contextlib.contextmanager
def _no_damping_at_force_limits() -> Iterator[None]:
    """A force at its actuator's or joint's limit ignores speed. MJX's implicit integrator damps it all the same."""
    original = derivative.deriv_smooth_vel

    def within(forces: jax.Array, ranges: jax.Array, limited: Any) -> jax.Array:
        return ~limited.astype(bool) | ((forces > ranges[:, 0]) & (forces < ranges[:, 1]))

    def derive(model: Any, data: Any) -> Any:
        joints = model.dof_jntid
        actuators = within(data.actuator_force, model.actuator_forcerange, model.actuator_forcelimited)
        dofs = within(data.qfrc_actuator, model.jnt_actfrcrange[joints], model.jnt_actfrclimited[joints])
        moment = data._impl.actuator_moment * actuators[:, None] * dofs
        return original(model, data.tree_replace({"_impl.actuator_moment": moment}))

    derivative.deriv_smooth_vel = derive
    try:
        yield
    finally:
        derivative.deriv_smooth_vel = original


@contextlib.contextmanager
def _native_friction_axes() -> Iterator[None]:
    """While tracing, orient the friction pyramid of a capsule on a plane as the C engine does.

    C aligns it with the capsule. MJX uses the world's axes once the capsule is within 30° of upright,
    as Ant's shins often are, and a pyramid's grip depends on how it is turned.
    """
    table = getattr(collision_driver, "_COLLISION_FUNC", {})
    pair = (mujoco.mjtGeom.mjGEOM_PLANE, mujoco.mjtGeom.mjGEOM_CAPSULE)
    key = next((key for key in table if tuple(map(int, key)) == tuple(map(int, pair))), None)
    if key is None:
        yield
        return
    original = table[key]

    @functools.wraps(original)
    def collide(model: Any, data: Any, group: Any, geoms: jax.Array) -> tuple[jax.Array, ...]:
        distance, position, frame = original(model, data, group, geoms)
        normal, axis = frame[:, 0], jnp.repeat(data.geom_xmat[geoms[:, 1], :, 2], original.ncon, axis=0)
        along = axis - normal * (normal * axis).sum(1, keepdims=True)
        length = jnp.linalg.norm(along, axis=1, keepdims=True)
        along = jnp.where(length > 1e-4, along / jnp.maximum(length, 1e-4), frame[:, 1])
        return distance, position, jnp.stack([normal, along, jnp.cross(normal, along)], axis=1)

    table[key] = collide
    try:
        yield
    finally:
        table[key] = original


def refuse_what_it_would_ignore(model: mujoco.MjModel, fields: Sequence[str]) -> None:
    """Raise NotImplementedError for a feature that MJX is known to accept in a model, and then not to simulate.

    `comparison.compare` finds others, but only where they matter in the states that it tries.
    """
    polynomials = ("jnt_stiffness", "dof_damping", "tendon_stiffness", "tendon_damping", "actuator_damping")
    used = {
        "the PGS solver": model.opt.solver == mujoco.mjtSolver.mjSOL_PGS,
        "the noslip solver": model.opt.noslip_iterations,
        "actuator armature": model.actuator_armature.any(),
        "actuator damping": model.actuator_damping.any(),
        "polynomial damping or stiffness": any(getattr(model, f"{name}poly").any() for name in polynomials),
        "actuatorgroupdisable": any(
            model.opt.disableactuator >> g & 1 for g in model.actuator_group.tolist() if g >= 0
        ),
        "actearly": model.actuator_actearly.any(),
        "surfacevel": model.geom_surfacevel.any(),
        "adhesion of geoms": model.geom_adhesion.any() or model.pair_adhesion.any(),
        "the ellipsoid fluid model": model.geom_fluid[:, 0].any() and (model.opt.density or model.opt.viscosity),
        "actuator delays": model.actuator_delay.any(),
        "sensor delays": "sensordata" in fields and (model.sensor_delay.any() or model.sensor_interval.any()),
        "plugins": (model.actuator_plugin >= 0).any() or (model.body_plugin >= 0).any(),
        "actuators that do not have exactly one control": (model.actuator_ctrlnum != 1).any(),
    }
    for feature in filter(used.get, used):
        raise NotImplementedError(feature)
