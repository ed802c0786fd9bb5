"""`Task`, the base class that defines an environment, the forms of what it gives, and the rules that it is held to."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space
from numpy.typing import ArrayLike
from torch import Tensor, nn

from noeira_cli.envs.physics.backends import Backend
from noeira_cli.errors import UsageError, describe_error
from noeira_cli.spaces.batches import leading
from noeira_cli.spaces.mirror import Symmetry
from noeira_cli.system import imports
from noeira_cli.system.fingerprints import Fingerprint
from noeira_cli.system.sums import NamedSums

if TYPE_CHECKING:
    import mujoco

Observation = Tensor | dict[str, "Observation"]
SUCCESS = "is_success"
SUCCESSES = "successes of episodes"
"""The name of the sum of `is_success` over episodes' last steps."""


class Scene(NamedTuple):
    """One moment of a task, to draw: a model, its joint positions, and the simulated seconds between two steps."""

    model: "mujoco.MjModel"
    qpos: np.ndarray
    seconds_per_step: float
    follow: int | None = None
    """The body that the camera follows. With None, the renderer chooses."""
    arrows: np.ndarray | None = None
    """A row for each arrow to draw: its start, its end and its RGBA colour. Every step must give as many."""


class Simulator:
    """What steps a task outside torch. Each default is right for a task that has none."""

    backend: Backend | None = None
    """Where `env.physics` applies, the back end that it is on."""
    needs_opengl = False
    """Whether the task's `render` needs MuJoCo's OpenGL to be chosen first."""
    restored = True
    """False after loading a checkpoint whose episodes could not be restored. They then start afresh."""
    inexact_because: str | None = None
    """After loading a checkpoint whose episodes go on, but not exactly as they would have: the reason."""

    def place_on(self, device: torch.device, backend: Backend) -> None:
        """Move the task to this back end. Raises UsageError if that would not simulate it rightly."""

    def before_reset(self, mask: Tensor) -> None:
        """Prepare the simulations that the task's `reset` is about to start."""

    def check(self) -> None:
        """Raise RunError if any step so far was not simulated in full. It may read the device."""

    def traced_tensors(self) -> list[dict[str, Any]]:
        """The dicts that hold its tensors, if its step is an `on_host` call that can be traced around."""
        return []

    def warm_up(self) -> None:
        """Let a back end compile its step, without changing the state."""

    def set_state(self, qpos: Tensor, qvel: Tensor) -> None:
        """Put every copy in these MuJoCo states."""
        raise UsageError("set_state needs a MuJoCo task, and this is not one.")

    def bytes_per_env(self) -> int:
        """The memory that it needs for one copy."""
        return 0

    def close(self) -> None:
        """Close what it has opened. It is not stepped again."""


class Task(nn.Module):
    """Many copies of one problem, stepped together. All state is buffers, with copies on axis 0.

    A subclass takes `num_envs` as its first argument, sets both spaces (for one copy), and defines
    `reset`, `observe` and `step`. Time limits and automatic resets are added around it. The rest is optional.
    """

    observation_space: Space
    action_space: Space
    action_masks: Callable[[], Any]
    """With discrete actions: returns [num_envs, choices], true where a choice is legal."""
    compute_reward: Callable[..., Tensor]
    """For hindsight goals: maps batches of achieved and desired goals, of any size, to rewards."""
    compute_terminated: Callable[..., Tensor]
    """As `compute_reward`, to whether an episode ends there."""
    max_episode_steps: int = 1000
    """The time limit, unless `env.max_episode_steps` gives another."""
    render_fps: float = 30
    """How many steps a second a video shows, for a task that has `render`."""
    working_bytes: int = 0
    """The memory that stepping one copy needs beyond its buffers, if that is enough to matter to the estimate."""
    external: bool = False
    """Whether stepping calls out of torch. If so it never joins the learner's kernels."""
    playable: ClassVar[bool] = True
    """False for what stands in for a task where there is only data."""
    reserved_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of the `env` section that noeira applies for it, and does not pass to its constructor."""
    versioned: ClassVar[bool] = False
    """Whether its argument `version` selects among its own earlier forms, of which the default is the newest."""
    state_root: ClassVar[str] = "task"
    """What messages about its Python state call it."""
    constructed_with: dict[str, str]
    """A description of its constructor's arguments, by which runs that were given tasks in Python are told apart."""

    def __new__(cls, *arguments: Any, **named: Any) -> Self:
        task, given = super().__new__(cls), Fingerprint()
        for name, value in (*enumerate(arguments), *named.items()):
            given.add(f"env.{name}", value)
        vars(task)["constructed_with"] = given.values
        return task

    def reset(self, mask: Tensor) -> None:
        """Draw new start states where `mask` is true, and leave the others alone."""
        raise NotImplementedError

    def observe(self) -> Observation:
        """The current observations: [num_envs, ...], or a dict of those for a Dict space.

        It may write buffers that have the copies on axis 0, such as a history, and no other state.
        """
        raise NotImplementedError

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Apply actions, in the action space's units. Returns reward and terminated: [num_envs]."""
        raise NotImplementedError

    def truncated(self) -> Tensor | None:
        """Optional: a mask of the copies whose episode the last step truncated, rather than terminated."""
        return None

    def unwrapped_reward(self) -> Tensor | None:
        """Optional: the last step's reward before wrappers reshaped it for learning. Scores add up this one."""
        return None

    def diverged(self) -> Tensor | None:
        """Optional: a mask of the copies whose simulation just diverged. Non-finite values are found without this."""
        return None

    def metrics(self) -> dict[str, Tensor]:
        """Optional: named [num_envs] values for the step just taken, whose means are logged as `task/NAME`.

        NaN stands for no value. It is also called once before any step, to learn the names. The value of
        `is_success` at an episode's last step gives the success rate.
        """
        return {}

    def shared_state_names(self) -> Collection[str] | None:
        """Optional: the names of the buffers and parameters that evaluation takes from the trained task, such as a map.

        With None, it takes all those that have the same shape in both tasks.
        """
        return None

    def hardware(self) -> dict[str, Any]:
        """Optional: the `control_period` in seconds and, for exports, the names of the `actuators` and `joints`."""
        return {}

    def scene(self) -> Scene | None:
        """Optional: a MuJoCo model that shows the task, and the first copy's pose in it."""
        return None

    def render(self) -> np.ndarray | None:
        """Optional, for a task with no scene: the first copy as [height, width, 3] bytes."""
        return None

    def set_training_stride(self, stride: int | None) -> None:
        """Optional: told as training begins how many of the run's steps each of its own is, and None as it ends."""

    def find_symmetry(self) -> Symmetry | None:
        """Optional: a mirror symmetry of its observation groups and actions, on which agents then train too."""
        return None

    def find_simulator(self) -> Simulator:
        """Optional, for a task that steps outside torch: its `simulator`. Anything else of that name is passed over."""
        own = getattr(self, "simulator", None)
        return own if isinstance(own, Simulator) else Simulator()


def is_built_in(task: Task) -> bool:
    """Whether its class is one of noeira's own. A user's subclass of one is not."""
    return imports.is_noeiras(type(task).__module__)


def constant(values: ArrayLike, dtype: torch.dtype | None = None) -> Tensor:
    """A buffer that follows from the settings, so no checkpoint holds it. Its dtype is NumPy's unless one is given."""
    return nn.Buffer(torch.tensor(np.array(values), dtype=dtype), persistent=False)


class StepValues(nn.Module):
    """Named [num_envs] values that `step` writes and `metrics` returns. Each step replaces them, so none is saved."""

    def __init__(self, names: Sequence[str], num_envs: int) -> None:
        super().__init__()
        self.names = names
        self.values = nn.Buffer(torch.full((len(names), num_envs), torch.nan), persistent=False)

    def write(self, values: Mapping[str, Tensor]) -> None:
        """Store the entries of `values` that are in `names`."""
        for row, name in enumerate(self.names):
            self.values[row] = values[name]

    def read(self) -> dict[str, Tensor]:
        """The values of the last step, or NaN before the first."""
        return dict(zip(self.names, self.values.unbind(), strict=True))


class TaskMetrics(NamedSums):
    """The sums of the finite values that a task's `metrics` gives."""

    def __init__(self, task: Task, num_envs: int) -> None:
        self.num_envs = num_envs
        self.only: Tensor | None = None
        """If set, the mask of the environments whose steps count. An evaluation leaves out its spare episodes so."""
        self.ignored_because: str | None = None
        """Why nothing is logged. It is no error, since a task may have a `metrics` of its own for another purpose."""
        try:
            self.given = list(self._checked(task))
        except Exception as error:
            self.given = []
            self.ignored_because = f"{type(task).__name__}.metrics() is not logged. {describe_error(error)}"
        # A Gymnasium environment's `is_success` is always among the names, whether or not it ever gives one.
        each_step = [name for name in self.given if name != SUCCESS or not is_built_in(task)]
        super().__init__(each_step + [SUCCESSES] * (SUCCESS in self.given))
        self.success = nn.Buffer(torch.full((num_envs,), torch.nan), persistent=False)
        """For each environment whose episode the last step ended: 1, 0, or NaN if the task did not say."""

    def _checked(self, task: Task) -> dict[str, Tensor]:
        metrics = task.metrics() if callable(task.metrics) else {}
        if not isinstance(metrics, dict) or not all(isinstance(name, str) for name in metrics):
            raise UsageError("A task's metrics must be a dict from names to tensors.")
        for name, value in metrics.items():
            if not isinstance(value, Tensor) or value.shape != (self.num_envs,):
                found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is not a tensor"
                raise UsageError(f"The task's metric {name!r} {found}. It must be [num_envs].")
        return metrics

    def read(self, task: Task) -> list[Tensor]:
        """The task's metrics for the step just taken, in the order of `given`."""
        metrics = {} if self.ignored_because else self._checked(task)
        if metrics.keys() != set(self.given):
            raise UsageError(
                f"{type(task).__name__}.metrics() gave {self.given} before the first step, and now {list(metrics)}. "
                "Return the same names every time, from buffers that __init__ registers."
            )
        return [metrics[name] for name in self.given]

    def count_step(self, task: Task, diverged: Tensor, done: Tensor) -> None:
        """Count the step just taken, except where it diverged."""
        if metrics := dict(zip(self.given, self.read(task), strict=True)):
            if SUCCESS in metrics:
                self.success.copy_(torch.where(done, metrics[SUCCESS].float(), torch.nan))
                metrics[SUCCESS] = metrics[SUCCESSES] = self.success  # an episode's, so only its last step counts
            values = torch.stack([metrics[name] for name in self.names]).double()
            counted = (values.abs() < torch.inf) & ~diverged  # as `isfinite`, in half the operators
            self.add(0, values, counted if self.only is None else counted & self.only)


@contextmanager
def fixed_buffers(task: Task) -> Iterator[None]:
    """Let a task write `self.x = new`: the value is copied into the original buffer, whose address kernels hold."""
    before = [(module._buffers, name, tensor) for module in task.modules() for name, tensor in module._buffers.items()]
    try:
        yield
    except BaseException:  # a run goes on after a failed capture, whose new tensors hold no values
        for buffers, name, old in before:
            buffers[name] = old
        raise
    rebound = [
        (buffers, name, old, new.clone())
        for buffers, name, old in before
        if old is not None and (new := buffers[name]) is not None and new is not old
    ]
    for buffers, name, old, new in rebound:
        if new.shape != old.shape or (new.is_floating_point() and not old.is_floating_point()):
            raise UsageError(
                f"{type(task).__name__} replaced its buffer {name!r} ({old.dtype}, shape {list(old.shape)}) with "
                f"{new.dtype}, shape {list(new.shape)}. Register it with the shape and dtype that it keeps."
            )
        buffers[name] = old.copy_(new)


@contextmanager
def changing_only(task: Task, mask: Tensor) -> Iterator[None]:
    """After the block, undo what it wrote to the rows outside `mask` of the buffers that have one for each copy."""
    own = [buffer for buffer in task.buffers() if buffer.shape[:1] == mask.shape]
    before = [(buffer, buffer.clone(), buffer.is_inference() or buffer._version) for buffer in own]
    with fixed_buffers(task):
        yield
    for buffer, old, writes in before:
        if buffer.is_inference() or buffer._version != writes:  # torch counts the writes to any other tensor
            buffer.copy_(torch.where(leading(mask, buffer), buffer, old))
