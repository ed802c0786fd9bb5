"""Finds a task's goals and their reward, for a replay that relabels them."""

from collections.abc import Callable

import torch
from torch import Tensor

from noeira_cli.envs.env import Env
from noeira_cli.envs.hosted.task import GoalFunction, HostedTask
from noeira_cli.errors import UsageError
from noeira_cli.replay.base import GoalReplay, Goals
from noeira_cli.spaces.observations import Observations
from noeira_cli.spaces.parts import Part, find_part, source_of
from noeira_cli.system import imports

_TRIAL_BATCH = 7


def find_goals(env: Env, replay: GoalReplay, choice: str, inputs: Observations, device: torch.device) -> Goals:
    """Describe the goals of an env for `replay=choice` on `device`, or raise if it has none that can be relabelled."""
    space = source_of(env.observation_space) or env.observation_space
    achieved, desired = find_part(space, "achieved_goal"), find_part(space, "desired_goal")
    if achieved is None or desired is None:
        raise UsageError(
            f"replay={choice} needs a Dict observation with an achieved_goal and a desired_goal, not {space}. "
            "Use replay=uniform."
        )
    images = {image.start for image in inputs.images}
    if achieved.space.shape != desired.space.shape or any(g.one_hot or g.start in images for g in (achieved, desired)):
        raise UsageError(f"replay={choice} needs both goals to be a Box or MultiBinary of one shape, and not images.")
    if replay.length < env.max_episode_steps:
        raise UsageError(
            f"replay={choice} must hold a whole episode of each environment. Raise replay.capacity to "
            f"{env.max_episode_steps * replay.copies:,}, or lower env.max_episode_steps."
        )
    if replay.reward_spec is not None:
        name, reward, on_device = "replay.reward", imports.locate_callable("replay.reward", replay.reward_spec), True
    elif callable(method := getattr(env.task, "compute_reward", None)):
        name, reward, on_device = "compute_reward", method, env.traceable and env.device == device
    else:
        raise UsageError(
            f"replay={choice} needs the reward for any goal. Give the environment a compute_reward method, "
            "or name a torch function with replay.reward=my_file.py:reward."
        )
    shape, columns = achieved.space.shape, (_column(achieved, inputs), _column(desired, inputs))
    goals = Goals(*columns, shape, reward, on_device, env.device)
    if device.type == "meta":  # it is built only to be measured
        return goals
    terminated = getattr(env.task, "compute_terminated", None) if replay.changes_endings else None
    if isinstance(reward, GoalFunction):
        assert isinstance(env.task, HostedTask)
        terminated = terminated if terminated and terminated.is_implemented() else None
        return goals._replace(terminated=terminated, send_infos_to=env.task.send_infos_to)
    where = device if on_device else env.device
    _try_on_tensors(name, reward, shape, where)
    if not callable(terminated) or (on_device and not (env.traceable and env.device == device)):
        return goals
    _try_on_tensors("compute_terminated", terminated, shape, where)
    return goals._replace(terminated=terminated)


def _column(part: Part, inputs: Observations) -> int:
    """A part's first column in a stored observation, which starts with the mask and two digits for each frame."""
    frame_numbers = 2 * inputs.frame_stack if inputs.images else 0
    return (
        inputs.mask_size + frame_numbers + part.start - sum(one.size for one in inputs.images if one.start < part.start)
    )


def _try_on_tensors(name: str, function: Callable[..., Tensor], shape: tuple[int, ...], device: torch.device) -> None:
    goals = torch.zeros(_TRIAL_BATCH, *shape, device=device)
    try:
        result = function(goals, goals)
    except Exception as error:  # a user's function may fail in any way
        raise UsageError(f"{name}(achieved, desired) failed on tensors. {imports.user_error(error)}") from None
    if not isinstance(result, Tensor) or result.shape != (_TRIAL_BATCH,):
        raise UsageError(
            f"{name}(achieved, desired) must map two batches of goals, {list(goals.shape)}, to a tensor [B]."
        )
