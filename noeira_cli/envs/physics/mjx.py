"""The MJX back end: MuJoCo in JAX, with its known differences from the C engine mended or refused.

Importing this module starts JAX, so nothing else imports it until it is needed.
"""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import mujoco
import numpy as np
import torch
from mujoco import batch
from torch import Tensor

from noeira_cli.envs.physics.base import AFTER_CONSTRAINT, STATE, TOO_LARGE, Physics
from noeira_cli.errors import UsageError, first_line
from noeira_cli.system.files import cache_dir
from noeira_cli.system.graph_breaks import graph_break
from noeira_cli.system.threads import thread_count

# JAX would otherwise reserve three quarters of the memory that it shares with torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# On a CPU, a batched factorisation holds one of XLA's threads while it waits for the others. A step can have three at
# once, so it would deadlock with a thread for each of 2 cores.
os.environ.setdefault("PJRT_NPROC", str(max(8, os.cpu_count() or 1)))

import jax
import jax.numpy as jnp

with contextlib.redirect_stdout(io.StringIO()):  # it prints a notice about its optional Warp back end
    from mujoco import mjx
    from mujoco.mjx._src import collision_driver, derivative

_PLANE_AND_CAPSULE = mjx.GeomType.PLANE, mjx.GeomType.CAPSULE
_MJX_COLLIDE, _MJX_DERIVE = collision_driver._COLLISION_FUNC[_PLANE_AND_CAPSULE], derivative.deriv_smooth_vel
"""MJX's own functions, which `_as_native` replaces."""


class MjxPhysics(Physics):
    """Simulates with MJX, in float32, on a GPU or the CPU.

    Torch owns all state, packed as one row per simulation. Each call lends JAX the rows, and copies the
    result over them once it is ready, so neither library writes memory that the other may still be reading.
    The calls are graph breaks: all other work in a step can be captured. A task that reads derived fields calls JAX
    again after resets, which adds a graph and a copy.
    """

    def __init__(self, model: mujoco.MjModel, num_envs: int, fields: Sequence[str], device: torch.device) -> None:
        super().__init__(model, num_envs, fields, device)
        if not jax.config.values["jax_compilation_cache_dir"]:
            jax.config.update("jax_compilation_cache_dir", str(cache_dir("jax")))
        self._jax_device = _jax_device(device)
        try:
            _refuse_what_it_would_ignore(model, self.derived)
            self._model = mjx.put_model(model, device=self._jax_device, impl="jax")
            self._blank = mjx.make_data(model, device=self._jax_device, impl="jax")
            for name in self.derived:
                _field(self._blank, name)
        except (NotImplementedError, AttributeError) as error:
            raise UsageError(f"MJX lacks a feature that this task uses ({error}). Use env.physics=mujoco.") from None

        ends = np.cumsum([value.size for value in self.initial.values()]).tolist()
        self._spans = dict(zip(self.initial, map(slice, [0, *ends], ends), strict=False))
        self._start = np.concatenate([value.ravel() for value in self.initial.values()]).astype(np.float32)
        self._rows = torch.tensor(self._start, device=device).repeat(num_envs, 1)
        self._fresh = self._rows.clone()
        self.tensors = {
            name: self._rows[:, span].view(num_envs, *self.initial[name].shape) for name, span in self._spans.items()
        }
        arrays = jax.tree.leaves_with_path(self._model)
        paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in arrays]
        self._paths = {path.replace("_impl.", ""): path for path in paths}
        """Maps the name of each MjModel array that MJX does not compile in as a constant to its path in MJX's model."""
        self._constants: dict[str, jax.Array] = {}
        """Each simulation's values of the constants that follow from `model_fields`."""
        self.jitted_step = jax.jit(self._step_all, static_argnums=1)
        self._jitted_refresh = jax.jit(self._refresh_all)

    def step(self, ctrl: Tensor, substeps: int) -> None:
        self.tensors["ctrl"].copy_(ctrl)
        graph_break(functools.partial(self._exchange, lambda rows, own: self.jitted_step(rows, substeps, own)))
        state = torch.cat([self.tensors[name] for name in ("qpos", "qvel", "qacc_warmstart")], dim=1)
        self.diverged.copy_(~(state.abs() < TOO_LARGE).all(dim=1))

    def set_state(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> None:
        self._fresh[:, self._spans["qpos"]] = qpos
        self._fresh[:, self._spans["qvel"]] = qvel
        self._rows.copy_(torch.where(mask[:, None], self._fresh, self._rows))
        if set(self.derived) - AFTER_CONSTRAINT:
            graph_break(functools.partial(self._exchange, self._jitted_refresh, mask.clone()))

    @classmethod
    def use_only(cls, device: torch.device) -> None:
        """Limit JAX to `device`, or it would take memory on every GPU. This has no effect once JAX has started."""
        jax.config.update("jax_cuda_visible_devices", str(device.index or 0))

    def _expand(self, name: str, nominal: np.ndarray) -> Tensor:
        if name not in self._paths:
            raise UsageError(f"MJX cannot give each simulation its own {name}. Use env.physics=mujoco.")
        return torch.tensor(np.stack([nominal] * self.num_envs), dtype=torch.float32, device=self.device)

    def _refresh_constants(self, mask: Tensor) -> None:
        graph_break(functools.partial(self._derive_constants, mask.clone()))

    def _derive_constants(self, mask: Tensor) -> None:
        """MJX has no `mj_setConst`, so the C engine runs it on the host. This waits for the device."""
        chosen = np.flatnonzero(mask.cpu().numpy()).astype(np.int32)
        if not len(chosen):
            return
        for name, field in self.model_fields.items():
            self._host_models.expand(name)[:] = field.cpu().numpy()
        self._host_models.set_const(chosen)
        for name in batch.MODEL_FIELDS:
            values = self._host_models.expanded(name)
            if values is not None and name not in self.model_fields and name in self._paths:
                self._constants[name] = jax.device_put(values.astype(np.float32), self._jax_device)

    @functools.cached_property
    def _host_models(self) -> batch.Batch:
        return batch.Batch(self.model, self.num_envs, min(thread_count(), self.num_envs))

    def _exchange(self, function: Callable[..., jax.Array], *more: Tensor) -> None:
        """Replace the rows with `function(rows, *more, own=each simulation's model arrays)`."""
        # Arrays, not capsules, so that DLPack orders the two libraries' streams. TF32 makes MJX diverge.
        with jax.default_matmul_precision("highest"), torch.cuda.device_of(self._rows):
            own = self._constants | {name: jax.dlpack.from_dlpack(field) for name, field in self.model_fields.items()}
            result = function(*(jax.dlpack.from_dlpack(tensor) for tensor in (self._rows, *more)), own=own)
            shared = torch.from_dlpack(result)
        self._rows.copy_(shared)
        # JAX reuses a buffer once it is dropped, without waiting for torch's stream. By the end of the
        # next exchange JAX has waited for that stream, so the buffer is held until then.
        self._held = shared

    def _model_with(self, own: dict[str, jax.Array]) -> Any:
        paths = {self._paths[name]: value for name, value in own.items()}
        reshaped = {path: value.reshape(attrgetter(path)(self._model).shape) for path, value in paths.items()}
        return self._model.tree_replace(reshaped)

    def _unpack(self, row: jax.Array) -> Any:
        parts = {name: row[self._spans[name]].reshape(self.initial[name].shape) for name in STATE}
        return self._blank.replace(**{name: x.astype(getattr(self._blank, name).dtype) for name, x in parts.items()})

    def _pack(self, data: Any) -> jax.Array:
        return jnp.concatenate([_field(data, name).ravel().astype(jnp.float32) for name in self._spans])

    def _step_all(self, rows: jax.Array, substeps: int, own: dict[str, jax.Array]) -> jax.Array:
        def one(row: jax.Array, own: dict[str, jax.Array]) -> jax.Array:
            model = self._model_with(own)
            data = jax.lax.fori_loop(0, substeps, lambda _, d: mjx.step(model, d), self._unpack(row))
            if AFTER_CONSTRAINT.intersection(self.derived):
                data = mjx.rne_postconstraint(model, data)
            if self.fields_are_current:
                for stage in (mjx.fwd_position, mjx.sensor_pos, mjx.fwd_velocity, mjx.sensor_vel):
                    data = stage(model, data)
            return self._pack(data)

        with _as_native():
            return jax.vmap(one)(rows, own)

    def _refresh_all(self, rows: jax.Array, mask: jax.Array, own: dict[str, jax.Array]) -> jax.Array:
        def one(row: jax.Array, own: dict[str, jax.Array]) -> jax.Array:
            fresh = self._pack(mjx.forward(self._model_with(own), self._unpack(row)))
            for name in sorted(set(self.derived) - AFTER_CONSTRAINT):
                row = row.at[self._spans[name]].set(fresh[self._spans[name]])
            return row

        def refreshed() -> jax.Array:
            return jnp.where(mask[:, None], jax.vmap(one)(rows, own), rows)

        with _as_native():
            return jax.lax.cond(mask.any(), refreshed, lambda: rows)


def _field(data: Any, name: str) -> jax.Array:
    public = name in type(data).__dataclass_fields__
    return getattr(data if public else data._impl, name)


@functools.cache
def _jax_device(device: torch.device) -> Any:
    if device.type == "cpu":
        return jax.devices("cpu")[0]
    try:
        return {gpu.local_hardware_id: gpu for gpu in jax.devices("cuda")}[device.index or 0]
    except (RuntimeError, KeyError) as error:
        major = (torch.version.cuda or "12").split(".")[0]
        raise UsageError(
            f"Torch sees {device} but JAX does not ({first_line(error)}). "
            f'Run pip install "jax[cuda{major}]", or use env.physics=mujoco.'
        ) from None


@contextlib.contextmanager
def _as_native() -> Iterator[None]:
    """MJX's functions that are traced within the block follow the C engine."""
    with (
        patch.dict(collision_driver._COLLISION_FUNC, {_PLANE_AND_CAPSULE: _collide_with_native_axes}),
        patch.object(derivative, "deriv_smooth_vel", _derive_within_force_limits),
    ):
        yield


@functools.wraps(_MJX_COLLIDE)
def _collide_with_native_axes(model: Any, data: Any, group: Any, geoms: jax.Array) -> tuple[jax.Array, ...]:
    """Orient the friction pyramid of a capsule on a plane as the C engine does.

    C aligns it with the capsule. MJX uses the world's axes once the capsule is within 30° of upright,
    as Ant's shins often are, and a pyramid's grip depends on how it is turned.
    """
    distance, position, frame = _MJX_COLLIDE(model, data, group, geoms)
    normal, axis = frame[:, 0], jnp.repeat(data.geom_xmat[geoms[:, 1], :, 2], _MJX_COLLIDE.ncon, axis=0)
    along = axis - normal * (normal * axis).sum(1, keepdims=True)
    length = jnp.linalg.norm(along, axis=1, keepdims=True)
    along = jnp.where(length > 1e-4, along / jnp.maximum(length, 1e-4), frame[:, 1])
    return distance, position, jnp.stack([normal, along, jnp.cross(normal, along)], axis=1)


def _derive_within_force_limits(model: Any, data: Any) -> Any:
    """A force at its actuator's or joint's limit ignores speed. MJX's implicit integrator damps it all the same."""

    def within(forces: jax.Array, ranges: jax.Array, limited: Any) -> jax.Array:
        return ~limited.astype(bool) | ((forces > ranges[:, 0]) & (forces < ranges[:, 1]))

    joints = model.dof_jntid
    actuators = within(data.actuator_force, model.actuator_forcerange, model.actuator_forcelimited)
    dofs = within(data.qfrc_actuator, model.jnt_actfrcrange[joints], model.jnt_actfrclimited[joints])
    moment = data._impl.actuator_moment * actuators[:, None] * dofs
    return _MJX_DERIVE(model, data.tree_replace({"_impl.actuator_moment": moment}))


def _refuse_what_it_would_ignore(model: mujoco.MjModel, fields: Sequence[str]) -> None:
    """Raise NotImplementedError for a feature that MJX is known to accept in a model, and then not to simulate.

    `mujoco_task.compare` finds others, but only where they matter in the states that it tries.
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
