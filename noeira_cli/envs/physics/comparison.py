"""Compares a few steps of a back end with native MuJoCo's, to catch whatever it accepts and does not simulate."""

from typing import NamedTuple

import mujoco
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from noeira_cli.envs.physics.base import STATE, Physics
from noeira_cli.envs.physics.models import part_names, quiet
from noeira_cli.envs.physics.native import NativePhysics

PROBES = 16
FREE_TOLERANCE, CONTACT_TOLERANCE = 0.02, 0.25
"""The largest median difference in a step, as a share of its median effect. Engines find contacts differently."""
_WANDERING_STEPS, _LIFT, _LEAST_PROBES = 12, 3.0, 3


class Difference(NamedTuple):
    """The most by which one quantity differs from native MuJoCo's."""

    quantity: str
    share: float
    in_contact: bool

    @property
    def tolerances(self) -> float:
        """How many times what is tolerated."""
        return self.share / (CONTACT_TOLERANCE if self.in_contact else FREE_TOLERANCE)

    def __str__(self) -> str:
        return f"{self.quantity} differs by {self.share:.0%} in a step{' with contacts' * self.in_contact}"


def compare(physics: Physics, model: mujoco.MjModel, home: Tensor, actions: Space, substeps: int) -> list[Difference]:
    """Step `physics` and native MuJoCo's `model` from the same states, which random `actions` reach from qpos `home`.

    The steps are those that a run takes, so nothing more is compiled. `physics` is left as it was.
    """
    count = min(physics.num_envs, PROBES)
    rounds = -(-PROBES // count)
    native = NativePhysics(model, rounds * count, physics.derived, torch.device("cpu"))
    native.fields_are_current = physics.fields_are_current
    native.set_model_fields({k: _repeated(v[:count].cpu(), native.num_envs) for k, v in physics.model_fields.items()})
    start = _wander(native, home, actions, substeps)
    touching = _touching(model, start["qpos"])
    native.step(start["ctrl"], substeps)
    touching |= _touching(model, native.qpos)

    saved, results = physics.state_dict(), []
    for first in range(0, native.num_envs, count):
        for name in STATE:
            physics.tensors[name].copy_(_repeated(start[name][first : first + count], physics.num_envs))
        physics.step(physics.ctrl.clone(), substeps)
        results.append({name: field[:count].cpu().double().clone() for name, field in physics.tensors.items()})
    physics.load_state_dict(saved)

    differences, joints = [], part_names(model)["joints"]
    for in_contact in (False, True):
        rows = (touching == in_contact) & ~native.diverged
        for name in ("qvel", "act", *physics.derived) if rows.sum() >= _LEAST_PROBES else ():
            expected, found = native.tensors[name][rows], torch.cat([each[name] for each in results])[rows]
            if expected.numel() and (name in STATE or not in_contact):
                shares = _shares(found, expected, start[name][rows] if name in STATE else None)
                label = f"the speed of {joints[model.dof_jntid[int(shares.argmax())]]}" if name == "qvel" else name
                differences.append(Difference(label, float(shares.max()), in_contact))
    return differences


def _repeated(rows: Tensor, count: int) -> Tensor:
    return rows[torch.arange(count) % len(rows)]


def _wander(native: NativePhysics, home: Tensor, actions: Space, substeps: int) -> dict[str, Tensor]:
    """Act at random, lift the free bodies of every second simulation off the ground, and return the state."""
    model, count, random = native.model, native.num_envs, np.random.default_rng(0)
    low, high = model.actuator_ctrlrange.T
    if isinstance(actions, Box) and actions.shape == low.shape and actions.is_bounded():
        low, high = actions.low.clip(low, high), actions.high.clip(low, high)

    def controls() -> Tensor:
        return torch.from_numpy(random.uniform(low, high, (count, model.nu)))

    at_rest = torch.zeros(count, model.nv, dtype=torch.float64)
    native.set_state(torch.ones(count, dtype=torch.bool), home.cpu().double().expand(count, -1), at_rest)
    for _ in range(_WANDERING_STEPS):
        native.step(controls(), substeps)
    for address in model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]:
        native.qpos[::2, address + 2] += _LIFT
    native.ctrl.copy_(controls())
    return {name: native.tensors[name].clone() for name in STATE}


def _touching(model: mujoco.MjModel, qpos: Tensor) -> Tensor:
    data, contacts = mujoco.MjData(model), []
    for pose in qpos.numpy():
        data.qpos[:] = pose
        with quiet():
            mujoco.mj_kinematics(model, data)
            mujoco.mj_collision(model, data)
        contacts.append(data.ncon > 0)
    return torch.tensor(contacts)


def _shares(found: Tensor, expected: Tensor, before: Tensor | None) -> Tensor:
    """Each entry's median error, over its median change since `before`, or else over its median size."""

    def median(values: Tensor) -> Tensor:
        return values.reshape(len(values), -1).double().abs().nan_to_num(torch.inf).median(0).values

    effect = median(expected if before is None else expected - before)
    rounding = 1e-2 * effect.max() + 1e-4 * median(expected) + 1e-4
    return median(found - expected) / (effect + rounding)
