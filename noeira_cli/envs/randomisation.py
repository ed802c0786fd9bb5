"""`env.randomize`: each episode of a MuJoCo task gets its own masses, friction, gains and gravity."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

import mujoco
import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.physics.base import Physics
from noeira_cli.errors import UsageError
from noeira_cli.settings import ASCENDING, NonNegative, NonNegativeSpan, Positive, Span, Varying

_Scale = Positive | Annotated[tuple[Positive, Positive], ASCENDING]
_ScaleOrZero = NonNegative | NonNegativeSpan
_GAIN = mujoco.mjtGain


class Ranges(NamedTuple):
    """The keys of `env.randomize`. Each is a range, or one number to fix it. All but `com` scale the model's value."""

    mass: Varying[_Scale] | None = None
    trunk_mass: Varying[_Scale] | None = None
    com: Varying[float | Span] | None = None
    friction: Varying[_Scale] | None = None
    damping: Varying[_ScaleOrZero] | None = None
    armature: Varying[_ScaleOrZero] | None = None
    gains: Varying[_ScaleOrZero] | None = None
    gravity: Varying[_ScaleOrZero] | None = None


class _Effect(NamedTuple):
    """What one key does to the model."""

    draws: int
    """How many numbers an episode draws: one for each row of the arrays, or one for them all."""
    entries: dict[str, Any]
    """For each MjModel array, a mask of the entries that change."""


def _effects(model: mujoco.MjModel, trunk: int) -> dict[str, _Effect]:
    is_trunk, kinds = np.arange(model.nbody) == trunk, model.actuator_gaintype[:, None]
    column = np.arange(mujoco.mjNGAIN)
    linear = np.isin(kinds, (_GAIN.mjGAIN_FIXED, _GAIN.mjGAIN_AFFINE, _GAIN.mjGAIN_PID)) & (column < 3)
    force = linear | ((kinds == _GAIN.mjGAIN_MUSCLE) & np.isin(column, (2, 3)))
    return {
        "mass": _Effect(model.nbody, {"body_mass": True, "body_inertia": True}),
        "trunk_mass": _Effect(1, {"body_mass": is_trunk, "body_inertia": is_trunk[:, None]}),
        "com": _Effect(3, {"body_ipos": is_trunk[:, None]}),
        # All geoms and pairs change together, so it does not matter which of them a contact takes its friction from.
        "friction": _Effect(1, {"geom_friction": True, "pair_friction": True}),
        "damping": _Effect(model.nv, {"dof_damping": True}),
        "armature": _Effect(model.nv, {"dof_armature": True}),
        # Gain and bias change together, so a servo keeps its target.
        "gains": _Effect(model.nactuator, {"actuator_gainprm": force, "actuator_biasprm": force}),
        "gravity": _Effect(1, {"opt.gravity": True}),
    }


def _unused(model: mujoco.MjModel, key: str) -> bool:
    off, bits = model.opt.disableflags, mujoco.mjtDisableBit
    if key == "friction":
        collides = model.npair or (model.geom_contype & np.bitwise_or.reduce(model.geom_conaffinity)).any()
        return bool(off & (int(bits.mjDSBL_CONTACT) | int(bits.mjDSBL_CONSTRAINT))) or not collides
    return key == "gravity" and bool(off & int(bits.mjDSBL_GRAVITY))


class Randomiser(nn.Module):
    """Draws from the model's nominal values, so draws never compound. The physics keeps and saves the results."""

    def __init__(self, model: mujoco.MjModel, trunk: int, ranges: Mapping[str, float | Sequence[float]]) -> None:
        super().__init__()
        self.ranges = {name: tuple(np.broadcast_to(span, 2).tolist()) for name, span in ranges.items()}
        self.fields: dict[str, list[str]] = {}
        """For each MjModel array that changes, the keys that change it."""
        self.without_effect: list[str] = []
        """The keys that scale only zeros, or something that the model does not use."""
        effects = _effects(model, trunk)
        if "gains" in ranges and not effects["gains"].entries["actuator_gainprm"].any(1).all():
            raise UsageError("env.randomize.gains cannot scale this model's kind of actuator. Set it to null.")
        if "com" in ranges and model.body_simple[trunk]:
            raise UsageError(
                "env.randomize.com cannot move the centre of mass of a body that MuJoCo compiled as simple. "
                'Give that body simple="false".'
            )
        self._draws = {name: effects[name].draws for name in ranges}
        for name in ranges:
            for field, entries in effects[name].entries.items():
                nominal = np.array(attrgetter(field)(model))
                if name == "com" or (nominal * entries).any():
                    self.fields.setdefault(field, []).append(name)
                    chosen = torch.tensor(np.broadcast_to(entries, nominal.shape))
                    self.register_buffer(_buffer(field), torch.tensor(nominal), persistent=False)
                    self.register_buffer(_buffer(field, name), chosen, persistent=False)
            if _unused(model, name) or not any(name in names for names in self.fields.values()):
                self.without_effect.append(name)

    def draw(self, physics: Physics, mask: Tensor, ranges: Mapping[str, Sequence[Any]]) -> None:
        """Give the simulations where `mask` is true new values. The ends of `ranges` are numbers or tensors."""
        count, drawn, values = len(mask), {}, {}
        for name, (low, high) in ranges.items():
            is_fixed = not isinstance(low, Tensor) and low == high  # it then leaves the task's own draws as they are
            make = torch.zeros if is_fixed else torch.rand
            drawn[name] = low + (high - low) * make(count, self._draws[name], dtype=torch.float64, device=mask.device)
        for field, names in self.fields.items():
            value = nominal = self.get_buffer(_buffer(field))
            for name in names:
                entries = self.get_buffer(_buffer(field, name))
                if name == "com":
                    value = value + entries * drawn[name][:, None]
                else:
                    value = value * torch.where(entries, drawn[name].view(count, -1, *[1] * (nominal.dim() - 1)), 1)
            values[field] = value
        physics.set_model_fields(values, mask)


def _buffer(field: str, key: str = "nominal") -> str:
    return f"{key}_{field.replace('.', '_')}"
