"""The MuJoCo Warp back end. Importing this module starts Warp, so nothing else imports it until it is needed."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import torch
import warp as wp
from torch import Tensor

from noeira_cli.envs.physics import capacities
from noeira_cli.envs.physics.base import AFTER_CONSTRAINT, STATE, TOO_LARGE, Physics, has_hidden_state
from noeira_cli.errors import RunError, UsageError, log
from noeira_cli.spaces.batches import leading
from noeira_cli.system.files import cache_dir
from noeira_cli.system.processes import collector_paused

_FLAG = mjw.OverflowType
_FULL_BUFFERS = _FLAG.NEFC | _FLAG.NJMAX_NNZ | _FLAG.BROADPHASE | _FLAG.NARROWPHASE | _FLAG.CCD
_OTHER_LIMITS = {
    _FLAG.CONTACT_MATCH: "A sensor met more contacts than MuJoCo Warp has room for. In the model's <custom>, raise "
    '<numeric name="contact_sensor_maxmatch" data="64"/>, which is the default.',
    _FLAG.TACTILE: "A tactile sensor met more contacts than MuJoCo Warp can read. Use env.physics=mujoco.",
    _FLAG.EPA_HORIZON: "MuJoCo Warp ran out of room to find a contact between convex shapes, and dropped it. "
    "Use simpler meshes, or env.physics=mujoco.",
}

_MOST_DENSE = 60
"""Warp has a dense Jacobian up to so many degrees of freedom. A sparse one needs far more memory for determinism."""
_SWITCHED = """
    opt.wind opt.density opt.viscosity geom_surfacevel geom_adhesion pair_adhesion tendon_stiffness tendon_stiffnesspoly
    tendon_damping tendon_dampingpoly
"""
"""The model's arrays that Warp never reads if they were all zero as it started."""
_SWITCHED_BY_ENTRY = "geom_fluid actuator_armature actuator_damping actuator_dampingpoly sensor_delay sensor_interval"
"""And those of which it may never read an entry that was."""
_MATRICES = {"xmat": "xquat", "ximat": "xiquat", "geom_xmat": "geom_xquat", "site_xmat": "site_xquat"}
"""Warp keeps these orientations only as quaternions."""
_KINEMATIC = {"xpos", "xipos", "geom_xpos", "site_xpos", "subtree_com", "cinert", "cvel", *_MATRICES, "xquat"}
_CONSTANTS = """
    body_subtreemass geom_size geom_aabb geom_rbound geom_fluid wrap_prm dof_length tendon_length0 eq_data cam_pos0
    cam_poscom0 cam_mat0 light_pos0 light_poscom0 light_dir0 dof_invweight0 body_invweight0 tendon_invweight0
    actuator_acc0
"""
"""The model's arrays that `set_const` writes."""
_ONLY_SLIDES = 2
"""The `body_simple` of a body that only slides, along its axes. MuJoCo weights its constraints by its mass alone, and
`set_const` does not, which would make its contacts up to three times as stiff."""


class WarpPhysics(Physics):
    """Simulates with MuJoCo Warp, in float32, on a GPU or the CPU.

    The state's tensors are views of Warp's memory. Derived fields are copies, since Warp can only refresh every
    simulation's at once. Nothing here reads the device but `check`, so a whole step can be one CUDA graph.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        num_envs: int,
        fields: Sequence[str],
        device: torch.device,
        max_contacts: int | None = None,
        deterministic: bool = True,
    ) -> None:
        super().__init__(model, num_envs, fields, device)
        self.options = {"max_contacts": max_contacts, "deterministic": deterministic}
        self._launcher, self._room = Launcher(device), capacities.for_model(model, num_envs, max_contacts)
        if deterministic and model.nv <= _MOST_DENSE:
            model = copy.copy(model)
            model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
        try:
            _refuse_what_it_would_ignore(model, self.derived)
            with self._launcher.in_order():
                self._model = mjw.put_model(model)
                self._data = mjw.make_data(model, num_envs, naconmax=self._room.pooled, njmax=self._room.rows)
        except (NotImplementedError, ValueError) as error:
            lacks = f"MuJoCo Warp lacks a feature that this task uses ({str(error).rstrip('.')})."
            raise UsageError(f"{lacks} Use env.physics=mujoco.") from None
        options = self._model.opt
        options.warn_overflow = 0
        options.deterministic = int(mjw.DeterminismType.ALL if deterministic else mjw.DeterminismType.NONE)

        for name, value in self.initial.items():
            if name in STATE and value.size:
                self.tensors[name] = self._field(name).view(num_envs, *value.shape)
            else:
                self.tensors[name] = torch.zeros(num_envs, *value.shape, device=device)
        self._blank = {name: self.tensors[name].new_tensor(self.initial[name]) for name in STATE}
        self._flags, self._seen = self._field("overflow"), torch.zeros(num_envs, dtype=torch.int32, device=device)
        self._expanded: dict[str, Tensor] = {}
        self._warned = False
        self._fixed_geoms = _FixedGeoms(model, device)
        sliding = np.flatnonzero(model.body_simple[model.dof_bodyid] == _ONLY_SLIDES)
        self._sliders = [
            torch.tensor(one, dtype=torch.int64, device=device) for one in (sliding, model.dof_bodyid[sliding])
        ]

    def step(self, ctrl: Tensor, substeps: int) -> None:
        self.tensors["ctrl"].copy_(ctrl)
        self._launcher.run(self._advance, substeps)
        for name in self.derived:
            self.tensors[name].copy_(self._derived(name))
        # Once a simulation has blown up, the solver's acceleration may be small, but the unconstrained one is not.
        state = torch.cat([self._field(name) for name in ("qpos", "qvel", "qacc_warmstart", "qacc_smooth")], dim=1)
        self.diverged.copy_(~(state.abs() < TOO_LARGE).all(dim=1) | (self._flags & _FLAG.BADQACC.value != 0))
        self._take_flags()

    def _advance(self, substeps: int) -> None:
        for _ in range(substeps):
            mjw.step(self._model, self._data)
        if AFTER_CONSTRAINT.intersection(self.derived):
            mjw.rne_postconstraint(self._model, self._data)
        if self.fields_are_current:
            self._refresh(mjw.step1)

    def _refresh(self, stages: Callable[[Any, Any], None]) -> None:
        """Run these stages or, if they are all that the derived fields need, only the kinematics."""
        if set(self.derived) <= _KINEMATIC | AFTER_CONSTRAINT:
            mjw.fwd_kinematics(self._model, self._data)
            mjw.com_vel(self._model, self._data)
        else:
            stages(self._model, self._data)

    def _take_flags(self) -> None:
        """Keep the overflows for `check`. Those of a simulation that has blown up are of no consequence."""
        self._seen |= self._flags.masked_fill(self.diverged, 0)
        self._flags.zero_()

    def set_state(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> None:
        for name, value in (self._blank | {"qpos": qpos, "qvel": qvel}).items():
            if (field := self.tensors[name]).numel():
                field.copy_(torch.where(leading(mask, field), value, field))
        if set(self.derived) - AFTER_CONSTRAINT:
            self._launcher.run(self._refresh, mjw.forward)
            self._take_flags()
        for name in self.derived:
            field = self.tensors[name]
            field.copy_(
                torch.where(leading(mask, field), 0 if name in AFTER_CONSTRAINT else self._derived(name), field)
            )

    def check(self) -> None:
        seen = _FLAG(int(np.bitwise_or.reduce(self._seen.cpu().numpy())))
        if seen & _FULL_BUFFERS:
            raise RunError(
                f"MuJoCo Warp ran out of room, at {self._room.contacts:,} contacts for each environment, and dropped "
                f"some. Raise env.warp.max_contacts, to {2 * self._room.contacts} say."
            )
        for message in (message for flag, message in _OTHER_LIMITS.items() if seen & flag):
            raise RunError(message)
        if seen & _FLAG.HFIELD and not self._warned:  # native MuJoCo has this limit too
            self._warned = True
            log.warning("A geom touched a height field at more points than MuJoCo keeps. Use a coarser field.")

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | {"warp": torch.empty(0)}  # which tells `backends.that_saved`

    def bytes_per_simulation(self) -> int:
        sorts = self.options["deterministic"] and self.device.type == "cuda"  # each sum has buffers of its own
        return super().bytes_per_simulation() + (80 if sorts else 16) * self._room.rows * self.model.nv

    def _field(self, name: str) -> Tensor:
        return self._launcher.view(getattr(self._data, name))

    def _derived(self, name: str) -> Tensor:
        values = _rotations(self._field(_MATRICES[name])) if name in _MATRICES else self._field(name)
        return values.reshape(self.tensors[name].shape)

    def _expand(self, name: str, nominal: np.ndarray) -> Tensor:
        holder, _, field = name.rpartition(".")
        kinds = {one.name: one.type for one in dataclasses.fields(mjw.Option if holder else mjw.Model)}
        batches = getattr(kinds.get(field), "shape", ())[:1] == ("*",) and name not in _SWITCHED_BY_ENTRY.split()
        if not batches or self._own(name)[0].numel() != nominal.size:
            raise UsageError(f"MuJoCo Warp cannot give each simulation its own {name}. Use env.physics=mujoco.")
        if name in _SWITCHED.split() and not nominal.any():
            raise UsageError(f"MuJoCo Warp would ignore {name}, which is 0 in the model. Give it another value there.")
        return self._own(name).view(self.num_envs, *nominal.shape)

    def _own(self, name: str) -> Tensor:
        """Give each simulation its own copy of one of the model's arrays, unless it has one."""
        if name not in self._expanded:
            holder, field = self._model.opt if name.startswith("opt.") else self._model, name.rpartition(".")[2]
            shared = getattr(holder, field)
            with self._launcher.in_order():
                own = wp.empty((self.num_envs, *shared.shape[1:]), dtype=shared.dtype)
            self._expanded[name] = self._launcher.view(own).copy_(self._launcher.view(shared))
            self._launcher.forget(keeping=shared)
            setattr(holder, field, own)
        return self._expanded[name]

    def _refresh_constants(self, mask: Tensor) -> None:
        """It refreshes every simulation's, which leaves those that have not changed as they were."""
        for name in (*_CONSTANTS.split(), "body_mass"):
            self._own(name)
        self._launcher.run(self._set_constants)
        dofs, bodies = self._sliders
        inverse_mass = 1 / self._own("body_mass")[:, bodies]
        self._own("dof_invweight0").index_copy_(1, dofs, inverse_mass)
        self._own("body_invweight0")[..., 0].index_copy_(1, bodies, inverse_mass)
        if self.model_fields.keys() & {"geom_pos", "geom_quat", "body_pos", "body_quat"}:
            self._fixed_geoms.place(self._field, self._own("geom_pos"), self._own("geom_quat"))

    def _set_constants(self) -> None:
        mjw.set_const(self._model, self._data, restore=False)


class Launcher:
    """Runs Warp's functions in order with torch's work. Each becomes a graph, or part of torch's."""

    def __init__(self, device: torch.device) -> None:
        _start_warp()
        if device.type == "cuda" and (device.index or 0) >= wp.get_cuda_device_count():
            raise UsageError(
                f"Torch sees {device} but Warp does not, as with a driver from before CUDA 13. "
                "Upgrade the driver, or use env.physics=mjx."
            )
        self._torch_device, self._device = device, wp.device_from_torch(device)
        self._own_stream = self._device.stream if self._device.is_cuda else None
        self._graphs: dict[tuple[Any, ...], Any] = {}
        self._held: list[Any] = []
        """What the graphs that torch has captured may still use."""

    def view(self, array: Any) -> Tensor:
        """One of Warp's arrays, as a tensor on the same memory."""
        return wp.to_torch(array)

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """Within the block, Warp works on the device, and there on torch's present stream."""
        if self._device.is_cpu:
            scope = wp.ScopedDevice(self._device)
        else:
            scope = wp.ScopedStream(_as_warps(torch.cuda.current_stream(self._torch_device)), sync_enter=False)
        with scope:
            yield

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call it. The first call is direct, so that Warp compiles and allocates outside any graph.

        The solver's loop pauses a capture and resumes it. The capture keeps its id, by which torch knows it.
        """
        key = function.__name__, *arguments
        if self._device.is_cuda and torch.cuda.is_current_stream_capturing():
            with self.in_order(), wp.ScopedCapture(external=True) as capture:
                function(*arguments)
            self._held.append(capture.graph)
        elif key not in self._graphs:
            self._call_directly(function, *arguments)
            self._graphs[key] = None
        else:
            if self._graphs[key] is None:  # on Warp's own stream, since torch's default one cannot be captured
                with collector_paused(), wp.ScopedDevice(self._device), wp.ScopedCapture() as capture:
                    function(*arguments)
                self._graphs[key] = capture.graph
            with self.in_order():
                wp.capture_launch(self._graphs[key])

    def _call_directly(self, function: Callable[..., None], *arguments: Any) -> None:
        """On Warp's own stream, since it frees its temporaries without waiting for torch's."""
        with self.in_order(), wp.ScopedStream(self._own_stream, sync_enter=True, sync_exit=True):
            function(*arguments)

    def forget(self, keeping: Any) -> None:
        """Drop its own graphs, because the array `keeping`, which they read, has been replaced."""
        self._held += [keeping, *self._graphs.values()]
        self._graphs.clear()


@functools.cache
def _start_warp() -> None:
    wp.config.kernel_cache_dir, wp.config.log_level = str(cache_dir("warp")), wp.LOG_ERROR
    wp.init()


_as_warps = functools.cache(wp.stream_from_torch)


class _FixedGeoms:
    """Warp places the geoms that are fixed to the world only once, so those that are moved are placed here."""

    def __init__(self, model: mujoco.MjModel, device: torch.device) -> None:
        bodies = model.geom_bodyid
        geoms = np.flatnonzero((model.body_weldid[bodies] == 0) & (model.body_mocapid[model.body_rootid[bodies]] < 0))
        self.geoms, self.bodies = (
            torch.tensor(one, dtype=torch.int64, device=device) for one in (geoms, bodies[geoms])
        )

    def place(self, field: Callable[[str], Tensor], position: Tensor, turn: Tensor) -> None:
        frame = field("xquat")[:, self.bodies]
        offset = (_rotations(frame) * position[:, self.geoms, None]).sum(-1)
        field("geom_xpos").index_copy_(1, self.geoms, field("xpos")[:, self.bodies] + offset)
        (w, axis), (own_w, own_axis) = (one.split([1, 3], dim=-1) for one in (frame, turn[:, self.geoms]))
        parts = w * own_w - (axis * own_axis).sum(-1, True), w * own_axis + own_w * axis + axis.cross(own_axis, dim=-1)
        field("geom_xquat").index_copy_(1, self.geoms, torch.cat(parts, dim=-1))


def _rotations(quaternions: Tensor) -> Tensor:
    """[..., 4] -> [..., 3, 3]."""
    w, x, y, z = quaternions.unbind(-1)
    rows = [
        [w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z],
    ]
    return torch.stack([entry for row in rows for entry in row], dim=-1).unflatten(-1, (3, 3))


def _refuse_what_it_would_ignore(model: mujoco.MjModel, fields: Sequence[str]) -> None:
    """Raise NotImplementedError for what Warp accepts, but could not give a task or save. It refuses the rest."""
    if has_hidden_state(model) or model.nflex:
        raise NotImplementedError("sleeping, plugins or flexes, whose state cannot be saved")
    known = {one.name for one in dataclasses.fields(mjw.Data)} | _MATRICES.keys()
    for name in (name for name in fields if name not in known):
        raise NotImplementedError(f"the field {name}")
