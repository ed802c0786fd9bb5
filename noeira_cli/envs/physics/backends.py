"""The physics back ends that `env.physics` can name. No code outside this package names one."""

import importlib.util
import math
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from noeira_cli.errors import UsageError
from noeira_cli.settings import Count

if TYPE_CHECKING:
    from noeira_cli.envs.physics.base import Physics

_LEAST_ON_DEVICE = 1_024
"""With fewer environments, `auto` keeps native physics on any cores: it is the reference, and it starts at once."""


class Backend(NamedTuple):
    """What is known of a back end without importing it."""

    name: str
    title: str
    """Its name in messages."""
    target: str
    """Its `Physics` class, as module:Class."""
    envs_per_core: int | None = None
    """How many environments one core steps natively within the fixed cost of its step. None if it runs on the host."""
    worth_cores: int = 0
    """How many cores native physics needs to match its rate on a GPU, once that fixed cost is spread."""
    compiles: bool = False
    """Whether its first step is slow because it compiles."""
    package: str | None = None
    """What it needs beyond noeira's own dependencies. The extra of its name installs that."""
    options: Any = None
    """A NamedTuple of its settings, which are the keys `env.NAME.*` and further arguments of its class."""

    @property
    def installed(self) -> bool:
        """Whether it can be loaded."""
        return self.package is None or importlib.util.find_spec(self.package) is not None

    @property
    def on_device(self) -> bool:
        """Whether it runs on the learner's device, rather than always on the host."""
        return self.envs_per_core is not None

    def auto_from_envs(self, cores: int) -> int | None:
        """From how many environments it should beat native physics on so many cores. None if it never does."""
        if self.envs_per_core is None or cores >= self.worth_cores:
            return None
        return max(_LEAST_ON_DEVICE, self.envs_per_core * cores * self.worth_cores // (self.worth_cores - cores))

    def load(self) -> "type[Physics]":
        """Import its class."""
        if not self.installed:
            raise UsageError(f"{self.title} needs the `{self.name}` extra. Run: pip install {self.package}")
        return pkgutil.resolve_name(self.target)


class WarpOptions(NamedTuple):
    """The keys of `env.warp`."""

    max_contacts: Count | None = None
    deterministic: bool = True


NATIVE = Backend("mujoco", "native MuJoCo", "noeira_cli.envs.physics.native:NativePhysics")
"""The reference, on which policies are scored."""

# An MJX step of HalfCheetah takes about 11 ms on a GPU however few the environments, in which a core steps about 128.
# Published rates for a humanoid put MJX at half of 64 cores. These are estimates: `make gpu-check ARGS=sweep` measures.
MJX = Backend("mjx", "MJX", "noeira_cli.envs.physics.mjx:MjxPhysics", envs_per_core=128, worth_cores=32, compiles=True)

# Its published rate is six times MJX's. Until a card has timed it, `auto` takes it only where it would take MJX.
WARP = MJX._replace(
    name="warp",
    title="MuJoCo Warp",
    target="noeira_cli.envs.physics.warp:WarpPhysics",
    package="mujoco_warp",
    options=WarpOptions,
)

BACKENDS = {backend.name: backend for backend in (NATIVE, MJX, WARP)}


def installed() -> list[Backend]:
    """Those that can be loaded."""
    return [backend for backend in BACKENDS.values() if backend.installed]


def candidates(num_envs: int, device: torch.device, cores: int) -> list[Backend]:
    """What `auto` tries, in order. On a GPU, that is each that should beat `cores` cores, the last row first."""
    faster = [
        one for one in installed() if device.type == "cuda" and num_envs >= (one.auto_from_envs(cores) or math.inf)
    ]
    return [*reversed(faster), NATIVE]


def choose(setting: str, num_envs: int, device: torch.device, cores: int) -> Backend:
    """Choose the back end for `env.physics`."""
    return candidates(num_envs, device, cores)[0] if setting == "auto" else BACKENDS[setting]


def why_chosen(chosen: Backend, num_envs: int, cores: int) -> str:
    """The reason for `auto`'s choice on a GPU."""
    rival = chosen if chosen.on_device else [backend for backend in installed() if backend.on_device][-1]
    side, slower = ("from", NATIVE) if chosen.on_device else ("below", rival)
    machine = f"with {cores} {'core' if cores == 1 else 'cores'}"
    if (threshold := rival.auto_from_envs(cores)) is None:
        return f"{machine} it should be faster than {slower.title} at any size"
    faster = f"{side} {threshold:,} environments it should be faster than {slower.title}"
    return f"{machine}, {faster}, and there are {num_envs:,}"


def that_saved(state: Mapping[str, Any]) -> Backend | None:
    """The back end that wrote a task's extra state, if it has physics. One may sign it with its name."""
    qpos = state.get("qpos")
    if not isinstance(qpos, torch.Tensor):
        return None
    unsigned = NATIVE if qpos.dtype == torch.float64 else MJX
    return next((backend for name, backend in BACKENDS.items() if name in state), unsigned)
