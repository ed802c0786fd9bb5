"""The base class of tasks on an MJCF model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from noeira_cli.envs.physics.backends import NATIVE, Backend
from noeira_cli.envs.physics.base import Physics
from noeira_cli.envs.physics.comparison import compare
from noeira_cli.envs.physics.models import NO_ACTUATORS, load_model, part_names
from noeira_cli.envs.physics.native import NativePhysics
from noeira_cli.envs.randomisation import Randomiser
from noeira_cli.envs.robots.tree import main_body
from noeira_cli.envs.scene import Scene
from noeira_cli.envs.task import Simulator, Task
from noeira_cli.errors import UsageError, log


class MujocoTask(Task):
    """A task written once for every physics back end.

    A subclass defines `observe` and `step`, which calls `simulate`. It reads `self.physics.qpos`,
    `.qvel` and the other MjData arrays that it lists in `fields`, as [num_envs, ...] tensors. The
    action space is the actuators' control ranges, and the observation space follows from `observe`.
    """

    external = True
    reserved_keys: ClassVar[tuple[str, ...]] = ("randomize",)
    scales_its_space: ClassVar[bool] = False
    """Whether its argument `action_scale` sizes the action space, which a trained policy keeps."""
    physics_backend = NATIVE
    init_qpos: Tensor
    init_qvel: Tensor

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
        self.register_buffer("init_qpos", torch.tensor(self.model.qpos0), persistent=False)
        self.register_buffer("init_qvel", torch.zeros(self.model.nv, dtype=torch.float64), persistent=False)

    @property
    def simulator(self) -> "MujocoSimulator":
        """Its physics, as the rest of noeira handles it."""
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
        randomiser.draw(self.physics, everywhere)
        for name in randomiser.without_effect:
            log.warning(f"env.randomize.{name} has no effect: what it scales is 0 or switched off in this model.")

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
        physics = backend.load()(task.model_for(backend), task.num_envs, task.physics.derived, device)
        physics.fields_are_current = task.physics.fields_are_current
        physics.set_model_fields(task.physics.model_fields)
        return physics

    def _refuse_other_dynamics(self, physics: Physics, backend: Backend) -> None:
        differences = compare(physics, self.task.model, self.task.init_qpos, self.task.action_space, self.substeps)
        if too_large := [one for one in differences if one.tolerances > 1]:
            raise UsageError(
                f"{backend.title} does not simulate this model as {NATIVE.title} does: "
                f"{max(too_large, key=lambda one: one.tolerances)}. Use env.physics={NATIVE.name}."
            )

    def before_reset(self, mask: Tensor) -> None:
        if "_randomiser" in self.task._modules:
            self.task._randomiser.draw(self.task.physics, mask)

    def traced_tensors(self) -> list[dict[str, Any]]:
        return self.task.physics.traced_tensors()

    def warm_up(self) -> None:
        self.task.physics.warm_up(self.substeps)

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
