"""The base class of tasks on an MJCF model, and how one is moved to a back end that is seen to simulate it rightly."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import mujoco
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from noeira_cli.envs.physics.backends import BACKENDS, NATIVE, Backend
from noeira_cli.envs.physics.base import STATE, Physics
from noeira_cli.envs.physics.models import NO_ACTUATORS, load_model, part_names, quiet
from noeira_cli.envs.physics.native import NativePhysics
from noeira_cli.envs.randomisation import Randomiser
from noeira_cli.envs.robots.tree import main_body
from noeira_cli.envs.task import Scene, Simulator, Task, constant
from noeira_cli.errors import UsageError, log

PROBES = 16
FREE_TOLERANCE, CONTACT_TOLERANCE = 0.02, 0.25
"""The largest median difference in a step, as a share of its median effect. Engines find contacts differently."""
_WANDERING_STEPS, _LIFT, _LEAST_PROBES = 12, 3.0, 3


class MujocoTask(Task):
    """A task written once for every physics back end.

    A subclass defines `observe` and `step`, which calls `simulate`. It reads `self.physics.qpos`,
    `.qvel` and the other MjData arrays that it lists in `fields`, as [num_envs, ...] tensors. The
    action space is the actuators' control ranges, and the observation space follows from `observe`.
    """

    external = True
    reserved_keys: ClassVar[tuple[str, ...]] = ("randomize", *(name for name, one in BACKENDS.items() if one.options))
    scales_its_space: ClassVar[bool] = False
    """Whether its argument `action_scale` sizes the action space, which a trained policy keeps."""
    varies_in_training: ClassVar[bool] = False
    """Whether its `env.randomize` may follow a schedule or a curriculum."""
    physics_backend = NATIVE

    def __init__(
        self,
        num_envs: int,
        model: str | Path | mujoco.MjModel,
        frame_skip: int = 1,
        fields: Sequence[str] = (),
        reset_noise_scale: float = 0.0,
    ) -> None:
        super().__init__()
        self.model = model if isinstance(model, mujoco.MjModel) else load_model(model)
        self.num_envs, self.frame_skip, self.reset_noise_scale = num_envs, frame_skip, reset_noise_scale
        self.dt = float(self.model.opt.timestep) * frame_skip
        self.action_space = _control_space(self.model)
        self.physics: Physics = NativePhysics(self.model, num_envs, fields, torch.device("cpu"))
        self.backend_options: dict[str, dict[str, Any]] = {}
        """By a back end's name, its keys in the `env` section."""
        self.init_qpos = constant(self.model.qpos0)
        self.init_qvel = constant(np.zeros(self.model.nv))

    def find_simulator(self) -> "MujocoSimulator":
        return MujocoSimulator(self)

    def simulate(self, ctrl: Tensor) -> None:
        """Advance the physics by `dt`."""
        self.physics.step(ctrl, self.frame_skip)

    def start_state(self) -> tuple[Tensor, Tensor]:
        """New qpos and qvel for every copy: by default the initial ones, with uniform noise."""
        return self.init_qpos + self.uniform(self.model.nq), self.init_qvel + self.uniform(self.model.nv)

    def uniform(self, width: int, scale: float | None = None) -> Tensor:
        """[num_envs, width] of noise within ±scale, which defaults to `reset_noise_scale`."""
        scale = self.reset_noise_scale if scale is None else scale
        return self.init_qpos.new_empty(self.num_envs, width).uniform_(-scale, scale)

    def normal(self, width: int) -> Tensor:
        """[num_envs, width] of Gaussian noise with deviation `reset_noise_scale`."""
        return self.init_qpos.new_empty(self.num_envs, width).normal_(0, self.reset_noise_scale)

    def reset(self, mask: Tensor) -> None:
        self.physics.set_state(mask, *self.start_state())

    def randomise_model(self, ranges: Mapping[str, float | Sequence[float]]) -> None:
        """From now on, draw each episode's model from these ranges of `env.randomize`."""
        root = getattr(self, "root", None)
        randomiser = Randomiser(self.model, root if isinstance(root, int) else main_body(self.model), ranges)
        everywhere = torch.ones_like(self.physics.diverged)
        self.reset(everywhere)  # to learn which arrays the task sets itself
        for field in randomiser.fields.keys() & self.physics.model_fields.keys():
            key = f"env.randomize.{randomiser.fields[field][0]}"
            raise UsageError(f"{key} would change {field}, which {type(self).__name__} sets itself. Set {key}=null.")
        self._randomiser = randomiser
        randomiser.draw(self.physics, everywhere, self.model_ranges())
        for name in randomiser.without_effect:
            log.warning(f"env.randomize.{name} has no effect: what it scales is 0 or switched off in this model.")

    def model_ranges(self) -> Mapping[str, Sequence[Any]]:
        """The present ranges of `env.randomize`."""
        return self._randomiser.ranges

    def diverged(self) -> Tensor:
        return self.physics.diverged

    def hardware(self) -> dict[str, Any]:
        return {"control_period": self.dt} | part_names(self.model)

    def scene(self) -> Scene:
        return Scene(self.model, self.physics.qpos[0].cpu().double().numpy().copy(), self.dt)

    def model_for(self, backend: Backend) -> mujoco.MjModel:
        """The model that a back end is given. Its steps are compared with those of `model` on native MuJoCo."""
        return self.model

    def get_extra_state(self) -> dict[str, Tensor]:
        return self.physics.state_dict()

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.physics.load_state_dict(state)


class MujocoSimulator(Simulator):
    """Keeps no state of its own: that is all in the task and its `physics`."""

    def __init__(self, task: MujocoTask, substeps: int | None = None) -> None:
        """`substeps` are the time steps in each call to the physics, where that is not the task's `frame_skip`."""
        self.task, self.substeps = task, substeps or task.frame_skip
        self.backend, self.inexact_because = task.physics_backend, task.physics.inexact_because

    def place_on(self, device: torch.device, backend: Backend) -> None:
        """The builder calls this last, so a task's constructor may edit the model."""
        task = self.task
        task.dt = float(task.model.opt.timestep) * task.frame_skip
        if not hasattr(task, "observation_space"):
            obs = task.observe()
            if not isinstance(obs, Tensor):
                raise UsageError(f"{type(task).__name__} observes a dict, so it must set self.observation_space.")
            task.observation_space = Box(-np.inf, np.inf, tuple(obs.shape[1:]), np.float32)
        physics = self.build_physics(backend, device)
        if backend != NATIVE:
            self._refuse_other_dynamics(physics, backend)
        task.physics, task.physics_backend = physics, backend
        task.to(physics.device)

    def build_physics(self, backend: Backend, device: torch.device) -> Physics:
        """Build the simulations on a back end, without stepping them. Raises UsageError if that lacks a feature."""
        task = self.task
        options = task.backend_options.get(backend.name, {})
        physics = backend.load()(task.model_for(backend), task.num_envs, task.physics.derived, device, **options)
        physics.fields_are_current = task.physics.fields_are_current
        physics.set_model_fields(task.physics.model_fields)
        return physics

    def _refuse_other_dynamics(self, physics: Physics, backend: Backend) -> None:
        differences = compare(physics, self.task.model, self.task.init_qpos, self.task.action_space, self.substeps)
        physics.check()
        if too_large := [one for one in differences if one.tolerances > 1]:
            raise UsageError(
                f"{backend.title} does not simulate this model as {NATIVE.title} does: "
                f"{max(too_large, key=lambda one: one.tolerances)}. Use env.physics={NATIVE.name}."
            )

    def before_reset(self, mask: Tensor) -> None:
        if "_randomiser" in self.task._modules:
            self.task._randomiser.draw(self.task.physics, mask, self.task.model_ranges())

    def check(self) -> None:
        self.task.physics.check()

    def traced_tensors(self) -> list[dict[str, Any]]:
        return self.task.physics.traced_tensors()

    def warm_up(self) -> None:
        physics = self.task.physics
        state = physics.state_dict()
        physics.step(state["ctrl"], self.substeps)
        physics.load_state_dict(state)

    def set_state(self, qpos: Tensor, qvel: Tensor) -> None:
        physics = self.task.physics
        for name, given, field in (("qpos", qpos, physics.qpos), ("qvel", qvel, physics.qvel)):
            if given.shape != field.shape:
                raise UsageError(f"{name} must have shape {list(field.shape)}, not {list(given.shape)}.")
        physics.set_state(torch.ones_like(physics.diverged), qpos, qvel)

    def bytes_per_env(self) -> int:
        return self.task.physics.bytes_per_simulation()


def _control_space(model: mujoco.MjModel) -> Box:
    if model.nu == 0:
        raise UsageError(NO_ACTUATORS)
    low, high = model.actuator_ctrlrange.T.astype(np.float32)
    names = part_names(model)["actuators"]
    unbounded = [names[index] for index in np.flatnonzero(low >= high)]
    if unbounded:
        raise UsageError(
            f"These actuators have no control range: {', '.join(unbounded)}. "
            'Give each a ctrlrange="LOW HIGH", or a position servo inheritrange="1". '
            'A velocity input needs velrange="LOW HIGH".'
        )
    return Box(low, high, dtype=np.float32)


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

    This catches whatever a back end accepts and does not simulate. The steps are those that a run takes, so nothing
    more is compiled. `physics` is left as it was.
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
