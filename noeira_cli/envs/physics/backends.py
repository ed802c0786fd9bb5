"""The physics back ends that `env.physics` can name. No code outside this package names one."""

import pkgutil
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from noeira_cli.envs.physics.base import Physics


class Backend(NamedTuple):
    """What is known of a back end without importing it."""

    name: str
    title: str
    """Its name in messages."""
    target: str
    """Its `Physics` class, as module:Class."""
    auto_from_envs: int | None = None
    """`auto` chooses it on a GPU from this many environments. None for a back end that only runs on the host."""
    compiles: bool = False
    """Whether its first step is slow because it compiles."""

    @property
    def on_device(self) -> bool:
        """Whether it runs on the learner's device, rather than always on the host."""
        return self.auto_from_envs is not None

    def load(self) -> "type[Physics]":
        """Import its class."""
        return pkgutil.resolve_name(self.target)


NATIVE = Backend("mujoco", "native MuJoCo", "noeira_cli.envs.physics.native:NativePhysics")
"""The reference, on which policies are scored."""

# An MJX step of HalfCheetah takes about 11 ms on a GPU however few the environments, and native MuJoCo's takes about
# 1 ms for 32. The crossover is an estimate, which `make gpu-check ARGS=sweep` measures.
MJX = Backend("mjx", "MJX", "noeira_cli.envs.physics.mjx:MjxPhysics", auto_from_envs=2_048, compiles=True)

BACKENDS = {backend.name: backend for backend in (NATIVE, MJX)}


def choose(setting: str, num_envs: float, device: torch.device) -> Backend:
    """Choose the back end for `env.physics`. On a GPU, `auto` takes the last one whose `auto_from_envs` is reached."""
    if setting != "auto":
        return BACKENDS[setting]
    fitting = [one for one in BACKENDS.values() if one.auto_from_envs is not None and num_envs >= one.auto_from_envs]
    return fitting[-1] if fitting and device.type == "cuda" else NATIVE


def why_chosen(chosen: Backend, num_envs: int) -> str:
    """The reason for `auto`'s choice on a GPU."""
    rival = chosen if chosen.on_device else next(backend for backend in BACKENDS.values() if backend.on_device)
    side, slower = ("from", NATIVE) if chosen.on_device else ("below", rival)
    threshold = f"{side} {rival.auto_from_envs:,} environments"
    return f"{threshold} it should be faster than {slower.title}, and this run has {num_envs:,}"
