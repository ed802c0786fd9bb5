"""The height of the ground under any point, as tensor code that runs on every back end."""

import copy

import mujoco
import numpy as np
import torch
from mujoco import batch
from torch import Tensor, nn

from noeira_cli.envs.task import constant

_MOST_CELLS = 512
_FINEST_CELL = 0.02
_MOST_CROSSINGS = 8
_SINKING = 0.05
"""A point may be this far below a surface and still count as on it, as a foot in a soft contact is."""


def colliding_geoms(model: mujoco.MjModel) -> np.ndarray:
    """A mask of the geoms that take part in any collision."""
    paired = np.isin(np.arange(model.ngeom), [model.pair_geom1, model.pair_geom2])
    return (model.geom_contype | model.geom_conaffinity).astype(bool) | paired


def ground_geoms(model: mujoco.MjModel, bodies: np.ndarray) -> np.ndarray:
    """The geoms that are fixed to the world, and that a geom of the robot's `bodies` can collide with."""
    own, pairs = np.isin(model.geom_bodyid, bodies), np.stack([model.pair_geom1, model.pair_geom2], axis=1)
    types, affinities = (np.bitwise_or.reduce(masks[own]) for masks in (model.geom_contype, model.geom_conaffinity))
    meets = ((model.geom_contype & affinities) | (model.geom_conaffinity & types)).astype(bool)
    meets[pairs[own[pairs].any(1)]] = True
    return np.flatnonzero(meets & (model.body_treeid[model.geom_bodyid] < 0))


def in_contact(data: mujoco.MjData, some: np.ndarray, others: np.ndarray) -> bool:
    """Whether a geom of one of these masks has sunk into a geom of the other."""
    pairs = data.contact.geom[(data.contact.dist < 0) & (data.contact.geom >= 0).all(1)]
    return bool((some[pairs].any(1) & others[pairs].any(1)).any())


class Ground(nn.Module):
    """Planes are exact. All other fixed geoms are mapped once, on a grid, with a layer for each storey."""

    def __init__(self, model: mujoco.MjModel, bodies: np.ndarray) -> None:
        super().__init__()
        data, geoms = mujoco.MjData(model), ground_geoms(model, bodies)
        mujoco.mj_kinematics(model, data)
        is_plane = model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_PLANE
        floors = [(data.geom_xpos[g], data.geom_xmat[g, 2::3]) for g in geoms[is_plane] if data.geom_xmat[g, 8] > 0.1]
        planes = [np.array([point @ normal, -normal[0], -normal[1]]) / normal[2] for point, normal in floors]
        self.mapped = bool((~is_plane).any())
        layers, corner, self.cell = np.full((1, 1, 1), -np.inf), np.zeros(2), 1.0
        if self.mapped:
            layers, corner, self.cell = _map(model, data, geoms[~is_plane])
        if not planes:  # beyond the map's edge, the robot is then falling below the lowest ground
            planes = [np.array([min(layers[np.isfinite(layers)], default=0.0), 0, 0])]
        self.rows, self.columns = layers.shape[:2]
        self.planes = constant(planes, torch.float32)
        """Each plane's height at the origin, and its slopes along x and y."""
        self.layers = constant(layers.reshape(self.rows * self.columns, -1), torch.float32)
        self.corner = constant(corner, torch.float32)

    def forward(self, points: Tensor) -> Tensor:
        """The z of the highest surface under each of `points`, [..., 3]."""
        x, y, z = points.unbind(-1)
        level, along_x, along_y = self.planes.unbind(1)
        floor = (level + along_x * x[..., None] + along_y * y[..., None]).amax(-1)
        if not self.mapped:
            return floor
        row = ((x - self.corner[0]) / self.cell).nan_to_num(0).clamp(0, self.rows - 1).long()
        column = ((y - self.corner[1]) / self.cell).nan_to_num(0).clamp(0, self.columns - 1).long()
        surfaces = self.layers.index_select(0, (row * self.columns + column).flatten()).view(*x.shape, -1)
        below = torch.where(surfaces <= z[..., None] + _SINKING, surfaces, -torch.inf)
        return torch.maximum(floor, below.amax(-1))


def _map(model: mujoco.MjModel, data: mujoco.MjData, geoms: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Cast rays down through `geoms`. Returns the upward surfaces' z, [rows, columns, layers], the corner and cell."""
    turns, boxes = data.geom_xmat[geoms].reshape(-1, 3, 3), model.geom_aabb[geoms]
    centres = data.geom_xpos[geoms] + np.einsum("gij,gj->gi", turns, boxes[:, :3])
    reaches = np.einsum("gij,gj->gi", np.abs(turns), boxes[:, 3:])
    low, high = (centres - reaches).min(0), (centres + reaches).max(0)
    cell = max(float((high - low)[:2].max()) / _MOST_CELLS, _FINEST_CELL)
    corner = low[:2] - cell  # the outermost cells are empty, and stand for everything beyond
    xs, ys = (
        start + cell * (np.arange(np.ceil(size / cell) + 2) + 0.5)
        for start, size in zip(corner, (high - low)[:2], strict=True)
    )
    origins = np.stack(np.meshgrid(xs, ys, [high[2] + 1], indexing="ij"), axis=-1).reshape(-1, 3)

    seen = copy.copy(model)  # rays go by group, and pass through what is invisible
    seen.geom_group[:], seen.geom_rgba[:, 3], seen.geom_matid[:] = 1, 1, -1
    seen.geom_group[geoms] = 0
    caster, only_first = batch.Batch(seen, 1, 1), np.eye(mujoco.mjNGROUP, dtype=np.uint8)[0]
    layers, going = np.full((len(origins), _MOST_CROSSINGS), -np.inf), np.arange(len(origins))
    for crossing in range(_MOST_CROSSINGS):
        distance, _, normal = (part[0] for part in caster.ray(origins[going], (0, 0, -1), only_first, normal=True))
        origins[going, 2] -= distance
        layers[going, crossing] = np.where((distance >= 0) & (normal[:, 2] > 0), origins[going, 2], -np.inf)
        origins[going, 2] -= 1e-5
        if not len(going := going[distance >= 0]):
            break
    used = max(1, int(np.isfinite(layers).sum(1).max()))
    return np.sort(layers)[:, -used:].reshape(len(xs), len(ys), used), corner, cell
