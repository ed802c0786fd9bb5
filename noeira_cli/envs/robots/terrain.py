"""Generates rough ground on a scene's floor: rows of tiles that rise in difficulty, or one square of bumps.

Stairs and blocks are boxes, so that their edges are upright. Slopes and bumps are height fields.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import mujoco
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from noeira_cli.envs.robots.ground import Ground, ground_geoms
from noeira_cli.envs.task import constant
from noeira_cli.errors import UsageError

Kind = Literal["stairs", "slopes", "boxes", "bumps"]
CELL, TILE_CELLS, ROUGH_WIDTH = 0.1, 80, 24.0
TILE_WIDTH = CELL * TILE_CELLS
"""In metres. A tile's middle and its edges are at the floor's level."""
_HALF, _CLEARING, _BUMP_CELLS = TILE_CELLS // 2, 7, 4
_STEPS, _TREADS = 5, (3,) * 6 + (4,) * 3
_BLOCKS, _BLOCK_CELLS = 30, (4, 13)
_COLOURS = ((0.55, 0.5, 0.42, 1), (0.66, 0.61, 0.52, 1))


class Tile(NamedTuple):
    """Places are in cells from its corner."""

    boxes: Sequence[tuple[int, int, int, int, float]] = ()
    """Each one's first and last x, first and last y, and height."""
    field: np.ndarray | None = None
    """The height at each corner of a cell, [x, y]."""


def _stairs(rise: float, random: np.random.Generator) -> Tile:
    """A square ridge around the middle: five steps up and five down, with treads of 30 and 40 cm."""
    edges, boxes = _CLEARING + np.cumsum([0, *random.permutation(_TREADS)]), []
    for step in range(_STEPS):
        (a, b), (c, d) = ((_HALF - edge, _HALF + edge) for edge in (int(edges[-1 - step]), int(edges[step])))
        boxes += [(*place, rise * (step + 1)) for place in ((a, c, a, b), (d, b, a, b), (c, d, a, c), (c, d, d, b))]
    return Tile(boxes)


def _rings() -> np.ndarray:
    """How many cells each corner is from the middle, along the axis on which it is farther."""
    return np.abs(np.indices((TILE_CELLS + 1,) * 2) - _HALF).max(0)


def _slopes(degrees: float, random: np.random.Generator) -> Tile:
    """A square ridge around the middle, with a narrow level top."""
    cells = np.minimum(_rings() - _CLEARING, _HALF - 2 - _rings()).clip(0, random.integers(12, 16))
    return Tile(field=CELL * cells * np.tan(np.radians(degrees)))


def _boxes(height: float, random: np.random.Generator) -> Tile:
    """Scattered blocks, from half of that height to all of it."""
    boxes: list[tuple[int, int, int, int, float]] = []
    while len(boxes) < _BLOCKS:
        size = random.integers(*_BLOCK_CELLS, 2)
        first = random.integers(0, TILE_CELLS - size)
        if (np.abs(first + size / 2 - _HALF) >= _CLEARING + size / 2).any():
            (x, y), (x_end, y_end) = first.tolist(), (first + size).tolist()
            boxes.append((x, x_end, y, y_end, height * random.uniform(0.5, 1)))
    return Tile(boxes)


def _bumps(height: float, random: np.random.Generator) -> Tile:
    coarse = torch.from_numpy(random.random((1, 1, *[TILE_CELLS // _BUMP_CELLS + 1] * 2)))
    fading = (np.minimum(_rings() - _CLEARING, _HALF - _rings()) / _BUMP_CELLS).clip(0, 1)
    return Tile(field=height * fading * _smoothed(coarse, TILE_CELLS + 1))


def _smoothed(coarse: Tensor, corners: int) -> np.ndarray:
    return interpolate(coarse, (corners, corners), mode="bilinear", align_corners=True)[0, 0].numpy()


TILES: dict[str, Callable[[float, np.random.Generator], Tile]] = {
    "stairs": _stairs,
    "slopes": _slopes,
    "boxes": _boxes,
    "bumps": _bumps,
}


class _Floor:
    """A scene's plain floor, on which ground is laid that meets the robot as the floor does."""

    def __init__(self, spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: np.ndarray, key: str) -> None:
        floors = ground_geoms(model, bodies)
        is_plane = model.geom_type[floors].tolist() == [mujoco.mjtGeom.mjGEOM_PLANE]
        if not is_plane or model.geom_bodyid[floors[0]] or abs(model.geom_quat[floors[0], 1:3]).max() > 1e-6:
            raise UsageError(
                f"{key} lays its ground on a level plane in the worldbody, and starts robots all over it, so that "
                f"plane must be the scene's only ground. Use a scene with a plain floor, or drop {key}."
            )
        self.spec, self.plane = spec, spec.geoms[floors[0]]
        self.pairs = [pair for pair in spec.pairs if self.plane.name in (pair.geomname1, pair.geomname2)]

    def add(self, name: str, place: Sequence[float], **shape: Any) -> None:
        like_plane = ("friction", "condim", "priority", "solref", "solimp", "margin", "gap", "contype", "conaffinity")
        pos = np.add(place, (0, 0, self.plane.pos[2]))
        self.spec.worldbody.add_geom(
            name=name, pos=pos, group=0, **shape, **{n: getattr(self.plane, n) for n in like_plane}
        )
        for pair in self.pairs:
            like_pair = ("friction", "condim", "solref", "solreffriction", "solimp", "margin", "gap")
            other = min({pair.geomname1, pair.geomname2} - {self.plane.name})
            self.spec.add_pair(geomname1=name, geomname2=other, **{n: getattr(pair, n) for n in like_pair})

    def add_field(self, name: str, middle: Sequence[float], rows: np.ndarray, height: float) -> None:
        """MuJoCo scales `rows`, which run along x, to lie between 0 and `height`."""
        size = (*[CELL * (len(rows) - 1) / 2] * 2, height, 0.1)
        self.spec.add_hfield(name=name, size=size, nrow=len(rows), ncol=len(rows), userdata=rows.ravel().tolist())
        self.add(name, (*middle, 0), type=mujoco.mjtGeom.mjGEOM_HFIELD, hfieldname=name, rgba=_COLOURS[0])


def roughen(spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: np.ndarray, height: float) -> None:
    """Lay a square of smooth bumps, up to `height`, on the model's floor. They are the same in every run."""
    cells = round(ROUGH_WIDTH / CELL)
    coarse = torch.rand(1, 1, *[cells // _BUMP_CELLS + 1] * 2, generator=torch.Generator().manual_seed(0))
    _Floor(spec, model, bodies, "env.rough_height").add_field(
        "noeira_rough", (0, 0), _smoothed(coarse, cells + 1), height
    )


class Terrain(Ground):
    """Lays tiles on the floor of `spec`, which compiled to `model`, and knows the height anywhere on them.

    Each kind and size in `hardest` is a column of `rows` tiles along x, which rise evenly to it. The first tile's
    middle is at `origin`.
    """

    def __init__(
        self,
        spec: mujoco.MjSpec,
        model: mujoco.MjModel,
        bodies: np.ndarray,
        hardest: Sequence[tuple[str, float]],
        rows: int,
        seed: int,
        origin: np.ndarray,
    ) -> None:
        floor, random = _Floor(spec, model, bodies, "env.terrain"), np.random.default_rng(seed)
        super().__init__(model, bodies)
        self.middles = origin + TILE_WIDTH * np.moveaxis(np.indices((rows, len(hardest))), 0, -1)
        """[rows, kinds, 2]."""
        heights = np.zeros((rows * TILE_CELLS, len(hardest) * TILE_CELLS, 4))
        for (column, (kind, size)), row in itertools.product(enumerate(hardest), range(rows)):
            tile, name = TILES[kind](size * (row + 1) / rows, random), f"noeira_{kind}_{row}_{column}"
            cells = tuple(slice(at * TILE_CELLS, (at + 1) * TILE_CELLS) for at in (row, column))
            heights[cells] = self._lay(floor, name, tile, self.middles[row, column])
        heights = np.pad(heights, ((1, 1), (1, 1), (0, 0)))  # the outermost cells stand for everything beyond
        self.cells = heights.shape[:2]
        self.heights = constant(heights.reshape(-1, 4), torch.float32)
        self.first_corner = constant(origin - TILE_WIDTH / 2 - CELL, torch.float32)

    @staticmethod
    def _lay(floor: _Floor, name: str, tile: Tile, middle: np.ndarray) -> np.ndarray:
        """Add a tile to the model. Returns the heights at each cell's four corners, [x, y, 4]."""
        heights = np.zeros((TILE_CELLS, TILE_CELLS, 4))
        if (field := tile.field) is not None:
            floor.add_field(name, middle.tolist(), field.T, field.max())
            heights[:] = np.stack([field[:-1, :-1], field[:-1, 1:], field[1:, :-1], field[1:, 1:]], axis=2)
        for number, (x, x_end, y, y_end, height) in enumerate(tile.boxes):
            centre = middle + CELL * (np.array([x + x_end, y + y_end]) / 2 - _HALF)
            size = CELL * (x_end - x) / 2, CELL * (y_end - y) / 2, height / 2
            shape = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": size, "rgba": _COLOURS[number // 4 % 2]}
            floor.add(f"{name}_{number}", (*centre, height / 2), **shape)
            heights[x:x_end, y:y_end] = heights[x:x_end, y:y_end].clip(min=height)
        return heights

    def forward(self, points: Tensor) -> Tensor:
        x, y = (((points[..., axis] - self.first_corner[axis]) / CELL).nan_to_num(0) for axis in (0, 1))
        x, y = x.clamp(0, self.cells[0] - 1), y.clamp(0, self.cells[1] - 1)
        row, column = x.long(), y.long()
        a, b, c, d = self.heights.index_select(0, (row * self.cells[1] + column).flatten()).view(*x.shape, 4).unbind(-1)
        along_x, along_y = x - row, y - column
        near, far = a + along_y * (b - a), c + along_y * (d - c)
        return super().forward(points) + near + along_x * (far - near)
