"""Works out a legged robot's mirror symmetry from its model, and checks it against the physics and the task's terms."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from noeira_cli.envs.physics.models import part_names, quiet
from noeira_cli.envs.robots.robot import Robot
from noeira_cli.envs.robots.tree import HINGE
from noeira_cli.envs.terms.servo_task import ServoTask
from noeira_cli.errors import UsageError, log
from noeira_cli.spaces.mirror import Swap, Symmetry

_PROBES, _NUDGE = 32, 0.15
_NEAR = 0.03
"""How far a part may be from its partner's mirror image, as a share of the robot's height."""
TOLERANCE = 0.1
"""The largest difference between a step and its mirror image, as a share of the step's effect. Real robots' trunks
are a little lopsided."""


def refusal(problem: str) -> UsageError:
    """The error for a task that is not symmetric."""
    return UsageError(f"env.mirror: {problem}. Mend that, or set env.mirror=false.")


def _reflection(robot: Robot) -> np.ndarray:
    left = np.cross([0, 0, 1], robot.heading)
    return np.eye(3) - 2 * np.outer(left, left)


def partners(robot: Robot, places: np.ndarray, names: list[str], unlike: Any = 0) -> np.ndarray:
    """For each of these places at home, the one at its mirror image. Pairs where `unlike` is true cannot match."""
    places = places - robot.home.start.xpos[robot.body]
    gaps = np.linalg.norm((places @ _reflection(robot))[:, None] - places, axis=2) + 1e3 * unlike
    found = gaps.argmin(1)
    if (alone := (gaps.min(1) > _NEAR * robot.height) | (found[found] != np.arange(len(found)))).any():
        raise refusal(f"at home, {names[alone.argmax()]} has no partner at its mirror image")
    return found


def mirror_joints(task: ServoTask, robot: Robot) -> Swap:
    """That of the joints that the policy drives. Partners lie at each other's mirror images, on mirrored axes."""
    model, home, joints = task.model, robot.home.start, np.array(task.servos.joints)[task.driven]
    names = [part_names(model)["joints"][joint] for joint in joints]
    axes, kinds = home.xaxis[joints], model.jnt_type[joints]
    alignment = (axes @ _reflection(robot) * np.where(kinds == HINGE, -1, 1)[:, None]) @ axes.T
    depths = np.array([_depth(model, dof) for dof in model.jnt_dofadr[joints]])
    unlike = (np.abs(alignment) < 0.99) | (kinds[:, None] != kinds) | (depths[:, None] != depths)
    sources = partners(robot, home.xanchor[joints], names, unlike)
    swap = Swap(sources, np.sign(alignment[np.arange(len(joints)), sources]))

    bounds = np.array([task.action_space.low, task.action_space.high])  # type: ignore[attr-defined]
    bounds = bounds - (task.action_mode == "target") * task.home_targets.numpy()
    if (differs := ~np.isclose(np.sort(bounds[:, sources] * swap.signs, axis=0), bounds, atol=0.01).all(0)).any():
        joint = int(differs.argmax())
        raise refusal(f"the actions of {names[joint]} and {names[sources[joint]]} have other ranges")
    return swap


def _depth(model: mujoco.MjModel, dof: int) -> int:
    return 0 if dof < 0 else 1 + _depth(model, model.dof_parentid[dof])


def physics_error(task: ServoTask, robot: Robot, swap: Swap) -> float:
    """Step random states and their mirror images in the air. Raises if they differ by over `TOLERANCE`."""
    model = copy.copy(task.model)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    data, random = mujoco.MjData(model), np.random.default_rng(0)
    qpos, dofs, controls = task.joint_qpos.numpy(), task.joint_dofs.numpy(), np.array(task.servos.controls)[task.driven]

    def effect(offsets: np.ndarray, speeds: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The change in the joints' speeds, and the trunk's angular velocity along forward, left and up."""
        mujoco.mj_resetData(model, data)
        data.qpos[:], data.qvel[dofs], data.ctrl[:] = robot.home.start.qpos, speeds, task.home_ctrl
        data.qpos[qpos] += offsets
        data.ctrl[controls] += targets
        with quiet():
            mujoco.mj_step(model, data, task.frame_skip)
        spin = data.cvel[robot.body, :3] @ data.xmat[robot.body].reshape(3, 3) @ robot.axes()
        return np.append(data.qvel[dofs] - speeds, spin)

    states = random.uniform(-_NUDGE, _NUDGE, (_PROBES, 3, len(dofs)))
    whole = Swap.joined([swap, Swap(np.arange(3), np.array([-1, 1, -1]))])
    expected = np.array([effect(*state)[whole.sources] * whole.signs for state in states])
    found = np.array([effect(*state[:, swap.sources] * swap.signs) for state in states])
    sizes = np.median(np.abs(expected), axis=0)
    shares = np.median(np.abs(found - expected), axis=0) / (sizes + 0.1 * sizes.mean())
    if not shares.max() <= TOLERANCE:
        name = [*(part_names(model)["joints"][joint] for joint in model.dof_jntid[dofs]), *[robot.body_name] * 3]
        raise refusal(
            f"in a mirrored step, the speed of {name[shares.argmax()]} differs by {shares.max():.0%}, so the two "
            "sides' masses, gains or limits differ"
        )
    return float(shares.max())


class _PhysicsWasReadError(Exception):
    pass


class _NoPhysics:
    def __getattr__(self, name: str) -> None:
        raise _PhysicsWasReadError


def mirror_terms(task: ServoTask, actions: Swap, mirrored: Callable[[Any], Any]) -> Symmetry:
    """Find how each observation is mirrored, and check that no reward or ending tells left from right.

    Each term is given random states, and their images under `mirrored`.
    """
    template, generator = task.measure(), torch.Generator().manual_seed(0)

    def like(field: Tensor) -> Tensor:
        drawn = torch.randn(field.shape, generator=generator)
        return drawn > 0 if field.dtype == torch.bool else _NUDGE * drawn

    def random_state() -> Any:
        return dataclasses.replace(template, **{name: like(field) for name, field in vars(template).items()})

    states = [random_state() for _ in range(-(-_PROBES // task.num_envs))]
    both = states, [mirrored(state) for state in states]

    def values(key: str, name: str) -> list[Tensor] | None:
        """None for a term that reads the simulation itself, which these states do not change."""
        physics, vars(task)["physics"] = task.physics, _NoPhysics()
        try:
            return [torch.cat([task.term(key, name, state) for state in side]).float() for side in both]
        except _PhysicsWasReadError:
            return None
        finally:
            task.physics = physics

    for key, names in (("rewards", task.weighted_terms), ("endings", task.ending_terms)):
        for name in names:
            if (pair := values(key, name)) is None:
                log.warning(
                    f"env.mirror takes env.{key}.{name} to be symmetric. It reads the physics, so is unchecked."
                )
            elif not torch.allclose(pair[0], pair[1], rtol=1e-3, atol=1e-6):
                raise refusal(f"env.{key}.{name} tells left from right")
    return Symmetry({name: _swap_of(task, name, values("observations", name)) for name in task.observed_terms}, actions)


def _swap_of(task: ServoTask, name: str, pair: list[Tensor] | None) -> Swap:
    """Match each column of a term's mirror image with the one column that it equals, or equals when negated."""
    own = getattr(task, f"mirror_{name}", None)
    width = task.observation_space[name].shape[0]  # type: ignore[index]
    if own is not None:
        plain = torch.randn(_PROBES, width, generator=torch.Generator().manual_seed(0))
        pair = [plain, own(plain)]
    if pair is not None and pair[0].shape == pair[1].shape:
        plain, image = (side[:_PROBES] for side in pair)
        matches = torch.isclose(image[:, :, None], torch.cat([plain, -plain], 1)[:, None], atol=1e-6).all(0)
        if (matches.sum(1) == 1).all() and (plain != plain[0]).any(0).all():
            found = matches.int().argmax(1).numpy()
            return Swap(found % width, np.where(found < width, 1, -1))
    raise refusal(
        f"the mirror image of the observation {name} cannot be worked out. It needs a method "
        f"mirror_{name}(self, values) that reorders and negates its columns"
    )
