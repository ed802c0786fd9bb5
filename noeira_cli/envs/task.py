"""`Task`, the base class that defines an environment's dynamics, rewards and observations."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from noeira_cli.envs.physics.backends import Backend
from noeira_cli.errors import UsageError
from noeira_cli.fingerprints import Fingerprint

if TYPE_CHECKING:
    from noeira_cli.envs.scene import Scene

Observation = Tensor | dict[str, "Observation"]
_EXTERNAL_BYTES = 50_000
"""A guess at the memory of one environment that lives outside torch."""


class Task(nn.Module):
    """Many copies of one problem, stepped together. All state is buffers, with copies on axis 0.

    A subclass takes `num_envs` as its first argument, sets both spaces (for one copy), and defines
    `reset`, `observe` and `step`. Time limits and automatic resets are added around it.

    With discrete actions it may define `action_masks()`, which returns [num_envs, choices], true where a choice is
    legal. For `replay=her` it defines `compute_reward(achieved_goal, desired_goal)`, on batches of any size.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int = 1000
    """The time limit, unless `env.max_episode_steps` gives another."""
    render_fps: float = 30
    """How many steps a second a video shows, for a task that has `render`."""
    external: bool = False
    """Whether stepping calls out of torch, to a simulator. If so it never joins the learner's kernels."""
    working_bytes: int = 0
    """The memory that stepping one copy needs beyond its buffers, if that is enough to matter to the estimate."""
    restored: bool = True
    """False after loading a checkpoint whose episodes could not be restored. They then start afresh."""
    inexact_because: str | None = None
    """After loading a checkpoint whose episodes go on, but not exactly as they would have: the reason."""
    physics_backend: Backend | None = None
    """The back end that currently simulates it, for a task that `env.physics` applies to."""
    renders_with_mujoco: bool = False
    """Whether `render` needs MuJoCo's OpenGL to be chosen first."""
    own_observation_space: Space | None = None
    """For a task that flattens another library's observations: their space."""
    versioned: ClassVar[bool] = False
    """Whether its argument `version` selects among its own earlier forms, of which the default is the newest."""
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
        """Optional, for exports: the `control_period` in seconds, and the names of the `actuators` and `joints`."""
        return {}

    def automatic_choices(self) -> list[str]:
        """Optional: lines that say what it chose by itself, which `train` and `check-env` print."""
        return []

    def setup_warnings(self) -> list[str]:
        """Optional: what looks wrong in its settings, though it can be trained."""
        return []

    def scene(self) -> "Scene | None":
        """Optional: a MuJoCo model that shows the task, and the first copy's pose in it."""
        return None

    def render(self) -> np.ndarray | None:
        """Optional, for a task with no scene: the first copy as [height, width, 3] bytes."""
        return None

    # The rest is for tasks that wrap a simulator.

    def before_reset(self, mask: Tensor) -> None:
        """Prepare the simulations that `reset` is about to start."""

    def place_on(self, device: torch.device, backend: Backend) -> None:
        """Move to `device` and, if the task has physics, to that back end."""
        self.to(device)

    def simulator_tensors(self) -> list[dict[str, Any]]:
        """The dicts that hold a simulator's tensors, if its step is an `on_host` call that can be traced around."""
        return []

    def warm_up_physics(self) -> None:
        """Let a back end compile its step, without changing the state."""

    def release_simulator(self) -> None:
        """Close what it has opened. It is not stepped again."""

    def set_physics_state(self, qpos: Tensor, qvel: Tensor) -> None:
        """Put every copy in these MuJoCo states."""
        raise UsageError(f"set_state needs a MuJoCo task, and {type(self).__name__} is not one.")

    def bytes_per_env(self) -> int:
        """The memory that one copy needs beyond its buffers."""
        return self.working_bytes + (_EXTERNAL_BYTES if self.external else 0)


def is_built_in(task: Task) -> bool:
    """Whether its class is one of noeira's own. A user's subclass of one is not."""
    return type(task).__module__.startswith("noeira_cli.")
