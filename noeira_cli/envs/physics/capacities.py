"""How many contacts and constraints to make room for, on a back end whose buffers cannot grow."""

from typing import NamedTuple

import mujoco
import numpy as np

_GEOM = mujoco.mjtGeom
_ON_FLAT_GROUND = {_GEOM.mjGEOM_SPHERE: 1, _GEOM.mjGEOM_ELLIPSOID: 1, _GEOM.mjGEOM_CAPSULE: 2}
"""The contacts of a geom that lies there. Any other kind has 4."""
_ROOM, _ON_A_HEIGHT_FIELD, _LEAST, _LEAST_POOLED = 2, 2, 16, 1024


class Capacities(NamedTuple):
    """The sizes of the buffers."""

    contacts: int
    """For each simulation."""
    rows: int
    """Its constraints: all that the model has, and those of so many contacts."""
    pooled: int
    """The contacts of all simulations, which share one buffer. So do the pairs of geoms that might touch."""


def for_model(model: mujoco.MjModel, num_envs: int, contacts: int | None = None) -> Capacities:
    """Unless `contacts` is given, there is room for twice those of every moving geom lying on the ground at once."""
    paired = np.isin(np.arange(model.ngeom), [model.pair_geom1, model.pair_geom2])
    colliding = (model.geom_contype | model.geom_conaffinity).astype(bool) | paired
    if contacts is None:
        moving = model.geom_type[colliding & (model.body_treeid[model.geom_bodyid] >= 0)]
        lying = sum(_ON_FLAT_GROUND.get(_GEOM(kind), 4) for kind in moving)
        contacts = max(_LEAST, _ROOM * lying * (_ON_A_HEIGHT_FIELD if model.nhfield else 1), model.nconmax)
    dimensions = max([1, *model.geom_condim[colliding], *model.pair_dim])
    each = dimensions if model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC else max(1, 2 * (dimensions - 1))
    others = 6 * model.neq + model.nv + 2 * model.njnt + 3 * model.ntendon + model.nwrap
    return Capacities(contacts, int(others + each * contacts), max(contacts * num_envs, contacts + _LEAST_POOLED))
