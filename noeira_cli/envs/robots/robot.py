"""A robot as a task sees it: which bodies it is, its home, its forward direction and the ground."""

import copy
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import mujoco
import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.physics.base import Physics
from noeira_cli.envs.physics.models import control_owners, quiet
from noeira_cli.envs.robots.ground import Ground, colliding_geoms, ground_geoms, in_contact
from noeira_cli.envs.robots.servos import Controls, held, measure_controls, set_controls
from noeira_cli.envs.robots.tree import FREE, HINGE, SLIDE, Tree, find_named, find_tree, name_of, names_of
from noeira_cli.errors import UsageError
from noeira_cli.settings import rule
from noeira_cli.spaces.batches import leading

_LEVEL = rule(lambda xyz: len(xyz) in (2, 3) and not any(xyz[2:]), "for x and y")
Direction = Literal["+x", "-x", "+y", "-y", "x", "y"] | Annotated[Sequence[float], _LEVEL]
_HOME_FIELDS = ("act", "ctrl", "history", "mocap_pos", "mocap_quat")
FALLEN_HEIGHT = 0.4
"""As a share of the main body's height at home."""
_LOOKS = 20
_BLOWN_UP = mujoco.mjtWarning.mjWARN_BADQACC.value
OWN_POSE = "qpos0"
"""The value of `env.keyframe` that stands for the model's own pose."""
DIRECTIONS = {"+x": (1, 0), "-x": (-1, 0), "+y": (0, 1), "-y": (0, -1), "x": (1, 0), "y": (0, 1)}
SETTLE_SECONDS = 2.0
_HOME_NAMES = ("home", "stand", "standing")
_SEARCH_STEP, _FARTHEST = 0.01, 20.0
_NEAR = 0.1
"""A pose within this share of its height from the ground starts where the model puts it."""


class Robot(nn.Module):
    """Makes the automatic choices. Each of `body`, `keyframe` and `forward` that is not None overrides one.

    `pose` moves joints from the keyframe's positions, by the control that is each one's servo.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        body: str | None,
        keyframe: str | None,
        forward: Direction | None,
        pose: Mapping[int, float] = {},
    ) -> None:
        super().__init__()
        with quiet():
            self.tree = find_tree(model, body)
            self.ground = Ground(model, self.tree.bodies)
            self.home = _find_home(model, self.tree, self.ground, keyframe, pose)
        self.body, self.body_name = self.tree.body, name_of(model, "body", self.tree.body)
        self.heading = _find_forward(self.tree, self.home.start, forward)
        """Forward at home, as a level unit vector in the world."""
        self.height = height_of(self.home.settled, self.tree, self.ground)
        """The main body's, above the ground, once it has settled."""
        for name in _HOME_FIELDS:
            self.register_buffer(name, torch.tensor(getattr(self.home.start, name)), persistent=False)
        self._fields = [name for name in _HOME_FIELDS if getattr(self.home.start, name).size]

    def axes(self) -> np.ndarray:
        """Forward, left and up at home, as the columns of a matrix, in the main body's own frame."""
        up = np.array([0.0, 0, 1])
        in_world = np.stack([self.heading, np.cross(up, self.heading), up], axis=1)
        return self.home.start.xmat[self.body].reshape(3, 3).T @ in_world

    def stands(self, model: mujoco.MjModel, min_uprightness: float, lift: float = 0.0) -> bool:
        """Whether it stays up under the home controls on `model`, an edited form of its own, from `lift` higher."""
        data, tree, up = mujoco.MjData(model), self.tree, self.axes()[:, 2]
        data.qpos[:], data.ctrl[:] = self.home.start.qpos, self.home.controls.home
        if tree.height_qpos is not None:
            data.qpos[tree.height_qpos] += lift / tree.height_sign
        for _ in range(_LOOKS):
            with quiet():
                mujoco.mj_step(model, data, max(1, round(SETTLE_SECONDS / _LOOKS / model.opt.timestep)))
            low = height_of(data, tree, self.ground) < FALLEN_HEIGHT * self.height
            # MuJoCo puts a simulation that blows up back on its feet, and only counts a warning.
            if low or data.xmat[self.body, 6:] @ up < min_uprightness or data.warning[_BLOWN_UP].number:
                return False
        return True

    def start_actuators(self, physics: Physics, mask: Tensor) -> None:
        """After a reset, put controls, activations, delayed controls and mocap bodies as they are at home."""
        for name in self._fields:
            field = physics.tensors[name]
            field.copy_(torch.where(leading(mask, field), getattr(self, name), field))

    def choices(self) -> list[str]:
        """Lines that say what was chosen, and which key changes it."""
        moved = self.home.lowered_by
        placed = f", {'lowered' if moved > 0 else 'raised'} {abs(moved):.3g} m to the ground" if moved else ""
        return [
            f"main body: {self.body_name} (env.body); forward: {_describe_direction(self.heading)} (env.forward)",
            f"home: {self.home.keyframe}{placed} (env.keyframe), {self.height:.3g} m high",
        ]


class Home(NamedTuple):
    """The pose that episodes start from, and how the robot stands there. Both have their kinematics computed."""

    keyframe: str
    """What was chosen, in words."""
    start: mujoco.MjData
    settled: mujoco.MjData
    """Where the home controls leave it or, if it falls under those, the start pose just touching the ground."""
    controls: Controls
    lowered_by: float
    """How far the start was moved down to stand on the ground."""


def _find_home(
    model: mujoco.MjModel, tree: Tree, ground: Ground, keyframe: str | None, pose: Mapping[int, float]
) -> Home:
    """Choose the pose, put it on the ground, and let it settle."""
    falls = model.opt.gravity.any() and (model.jnt_type[tree.joints] == FREE).any()
    if falls and not len(ground_geoms(model, tree.bodies)):
        raise UsageError(
            "The model has no floor for the robot. Add a plane that it collides with, or give its scene.xml."
        )
    key, why = _choose_key(model, tree, ground, keyframe)
    start, touching = posed(model, key, pose), _touching(model, tree, posed(model, key, pose))
    gap = float(start.xpos[tree.body, 2] - touching.xpos[tree.body, 2])
    height = height_of(touching, tree, ground)
    lowered_by = gap if pose or abs(gap) > _NEAR * height else 0.0
    if lowered_by:
        start.qpos[:] = touching.qpos

    controls = measure_controls(model, start.qpos)
    if start.ctrl.any():  # the keyframe's own targets
        low, high = model.actuator_ctrlrange.T
        targets = np.where(low < high, start.ctrl.clip(low, high), start.ctrl)
        controls = controls._replace(home=np.where(controls.is_servo, targets, controls.home))
    controls.home[list(pose)] = list(pose.values())
    set_controls(model, start, controls.home)
    if not start.act.any():
        start.act[:] = held(model, start.qpos, controls.home).act
    mujoco.mj_forward(model, start)

    settled = copy.copy(start)
    mujoco.mj_step(model, settled, round(SETTLE_SECONDS / model.opt.timestep))
    mujoco.mj_forward(model, settled)
    upright = settled.xmat[tree.body, 6:] @ start.xmat[tree.body, 6:] > 0.9
    stands = upright and 0.6 * height < height_of(settled, tree, ground) < 1.5 * height
    name = "the model's own pose" if key is None else f"keyframe {name_of(model, 'key', key)}"
    return Home(
        name + why + ", with env.home" * bool(pose), start, settled if stands else touching, controls, lowered_by
    )


def height_of(data: mujoco.MjData, tree: Tree, ground: Ground) -> float:
    """The main body's height above the ground."""
    position = ground.planes.new_tensor(data.xpos[tree.body], dtype=torch.float64)
    return float(position[2] - ground(position))


def _choose_key(model: mujoco.MjModel, tree: Tree, ground: Ground, given: str | None) -> tuple[int | None, str]:
    """Return the keyframe, or None for the model's own pose, and the reason if there was a choice to make.

    With none given or named as a home, a model's only keyframe is taken unless it crouches, and else the tallest pose.
    """
    if (named := named_key(model, given)) is not None or given is not None or not model.nkey:
        return named, ""
    keys: list[int | None] = [*range(model.nkey), None]
    heights = [round(height_of(_touching(model, tree, posed(model, key)), tree, ground), 3) for key in keys]
    if model.nkey == 1 and heights[0] >= 0.55 * heights[1]:
        return 0, ""
    return keys[heights.index(max(heights))], ", which stands tallest"


def named_key(model: mujoco.MjModel, given: str | None) -> int | None:
    """The keyframe that `env.keyframe` gives, or else one that is named as a home."""
    names = names_of(model, "key")
    if given is not None:
        return None if given == OWN_POSE and given not in names else find_named(model, "key", given, "env.keyframe")
    lower = [name.lower() for name in names]
    return next((lower.index(name) for name in _HOME_NAMES if name in lower), None)


def posed(model: mujoco.MjModel, key: int | None, pose: Mapping[int, float] = {}) -> mujoco.MjData:
    """A keyframe or the model's own pose, at rest, with its joints inside their limits. `pose` is as `Robot`'s."""
    data = mujoco.MjData(model)
    if key is not None:
        mujoco.mj_resetDataKeyframe(model, data, key)
    for control, position in pose.items():
        data.qpos[model.jnt_qposadr[model.actuator_trnid[control_owners(model)[control], 0]]] = position
    limited = model.jnt_limited.astype(bool) & np.isin(model.jnt_type, (HINGE, SLIDE))
    entries = model.jnt_qposadr[limited]
    data.qpos[entries] = data.qpos[entries].clip(*model.jnt_range[limited].T)
    data.qvel[:], data.time = 0, 0
    mujoco.mj_fwdPosition(model, data)
    return data


def _touching(model: mujoco.MjModel, tree: Tree, data: mujoco.MjData) -> mujoco.MjData:
    """Move the robot straight down or up, in place, until it just touches the ground. With none there, leave it."""
    if tree.height_qpos is None or not model.opt.gravity.any():
        return data
    own = np.isin(model.geom_bodyid, tree.bodies) & colliding_geoms(model)
    fixed = np.isin(np.arange(model.ngeom), ground_geoms(model, tree.bodies))
    before = float(data.qpos[tree.height_qpos])

    def touches(lift: float) -> bool:
        data.qpos[tree.height_qpos] = before + lift / tree.height_sign
        mujoco.mj_fwdPosition(model, data)
        return in_contact(data, own, fixed)

    sunk = touches(0)
    step = _SEARCH_STEP if sunk else -_SEARCH_STEP
    changed = next((lift for lift in np.arange(step, np.sign(step) * _FARTHEST, step) if touches(lift) != sunk), None)
    low, high = (0.0, 0.0) if changed is None else sorted((changed - step, changed))
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if touches(middle) else (low, middle)
    touches(high)
    return data


def _find_forward(tree: Tree, start: mujoco.MjData, given: str | Sequence[float] | None) -> np.ndarray:
    """The level direction in the world that is forward at home: by default the one that the body's x axis points in."""
    if given is None:
        own = start.xmat[tree.body, [0, 3]]
        along = own if np.linalg.norm(own) > 0.7 else np.array([1.0, 0])
        if len(tree.floor_axes) == 1:  # it can move only on one line
            along = tree.floor_axes[0, :2] * (-1 if tree.floor_axes[0, :2] @ along < -1e-6 else 1)
    else:
        along = np.array(DIRECTIONS[given] if isinstance(given, str) else given[:2], dtype=float)
        if np.abs(tree.floor_axes[:, :2] @ along).max() < 1e-6:
            raise UsageError(f"env.forward={given} is not a level direction that this robot can travel in.")
    return np.append(along / np.linalg.norm(along), 0).round(12)


def _describe_direction(direction: np.ndarray) -> str:
    """A level direction as `env.forward` would take it."""
    named = (name for name, along in DIRECTIONS.items() if np.allclose(direction[:2], along, atol=1e-3))
    return next(named, f"[{direction[0]:.3f},{direction[1]:.3f}]")
