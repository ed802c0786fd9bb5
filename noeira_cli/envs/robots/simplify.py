"""`env.simplify`: edits that make a robot's physics cheaper. None is made that would make a standing robot fall."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from noeira_cli.envs.physics.models import compile_spec
from noeira_cli.envs.robots.ground import colliding_geoms, ground_geoms

_FEET_BIT = 1 << 30
"""The bit of the collision masks by which feet meet the ground. Models count theirs from the lowest."""
_IMPLICIT = mujoco.mjtIntegrator.mjINT_IMPLICITFAST


class Edit(NamedTuple):
    """One change to a model."""

    description: str
    make: Callable[[mujoco.MjSpec], None]


def edits_for(model: mujoco.MjModel, bodies: np.ndarray, feet: Sequence[int], converge: bool = True) -> list[Edit]:
    """List the edits that would change `model`, whose robot is `bodies`, and stands on the geoms `feet`.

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

    edits = [Edit("only the feet collide, with the ground", lambda spec: _keep_feet(spec, model, bodies, feet))]
    if model.dof_frictionloss[np.isin(model.dof_jntid, joints)].any():
        edits.append(Edit("joints have no dry friction", drop_dry_friction))
    if option.noslip_iterations:
        edits.append(Edit("there is no noslip solver", drop_noslip))
    if option.integrator != _IMPLICIT:
        own = mujoco.mjtIntegrator(option.integrator).name.removeprefix("mjINT_").lower()
        more = " and ".join(f"{name} {limit} (from {getattr(option, name)})" for name, limit in raised.items())
        more = more and f", with {more}"
        edits.append(Edit(f"the integrator is implicitfast, not {own}{more}", integrate_implicitly))
    return edits


def harmless(spec: mujoco.MjSpec, edits: Sequence[Edit], stands: Callable[[mujoco.MjModel], bool]) -> list[Edit]:
    """Those of `edits` after which the robot still stands. All of them, if it does not stand without them either."""

    def stands_after(some: Sequence[Edit]) -> bool:
        edited = spec.copy()
        for edit in some:
            edit.make(edited)
        return stands(compile_spec(edited))

    if stands_after(edits) or not stands_after([]):
        return list(edits)
    kept: list[Edit] = []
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
