"""Finds a task's goals and their reward, for `replay=her`."""

from collections.abc import Callable

import torch
from torch import Tensor

from noeira_cli import imports
from noeira_cli.envs.env import Env
from noeira_cli.envs.hosted.task import HostedTask
from noeira_cli.envs.leaves import Leaf, find_leaf
from noeira_cli.errors import UsageError
from noeira_cli.inputs import InputLayout
from noeira_cli.replay.hindsight import Goals, HindsightReplay

_TRIAL_BATCH = 7


def find_goals(env: Env, replay: HindsightReplay, inputs: InputLayout, device: torch.device) -> Goals:
    """Describe the goals of an env whose replay is on `device`, or raise if it has none that can be relabelled."""
    space = env.task.own_observation_space or env.observation_space
    achieved, desired = find_leaf(space, "achieved_goal"), find_leaf(space, "desired_goal")
    if achieved is None or desired is None:
        raise UsageError(
            f"replay=her needs a Dict observation with an achieved_goal and a desired_goal, not {space}. "
            "Use replay=uniform."
        )
    images = {image.start for image in inputs.images}
    if achieved.space.shape != desired.space.shape or any(g.one_hot or g.start in images for g in (achieved, desired)):
        raise UsageError("replay=her needs both goals to be a Box or MultiBinary of one shape, and not images.")
    if replay.length < env.max_episode_steps:
        raise UsageError(
            f"replay=her must hold a whole episode of each environment. Raise replay.capacity to "
            f"{env.max_episode_steps * replay.copies:,}, or lower env.max_episode_steps."
        )
    if replay.reward_spec is not None:
        name, reward, on_device = "replay.reward", imports.locate_callable("replay.reward", replay.reward_spec), True
    elif callable(method := getattr(env.task, "compute_reward", None)):
        name, reward, on_device = "compute_reward", method, env.traceable and env.device == device
    else:
        raise UsageError(
            "replay=her needs the reward for any goal. Give the environment a compute_reward method, "
            "or name a torch function with replay.reward=my_file.py:reward."
        )
    if replay.reward_spec is not None or not isinstance(env.task, HostedTask):
        _try_reward(name, reward, achieved.space.shape, device if on_device else env.device)
    return Goals(
        _column(achieved, inputs), _column(desired, inputs), achieved.space.shape, reward, on_device, env.device
    )


def _column(leaf: Leaf, inputs: InputLayout) -> int:
    """A leaf's first column in a stored observation, which starts with the mask and two digits for each frame."""
    frame_numbers = 2 * inputs.frame_stack if inputs.images else 0
    return (
        inputs.mask_size + frame_numbers + leaf.start - sum(one.size for one in inputs.images if one.start < leaf.start)
    )


def _try_reward(name: str, reward: Callable[..., Tensor], shape: tuple[int, ...], device: torch.device) -> None:
    if device.type == "meta":
        return
    goals = torch.zeros(_TRIAL_BATCH, *shape, device=device)
    try:
        result = reward(goals, goals)
    except Exception as error:  # a user's function may fail in any way
        raise UsageError(f"{name}(achieved, desired) failed on tensors. {imports.user_error(error)}") from None
    if not isinstance(result, Tensor) or result.shape != (_TRIAL_BATCH,):
        raise UsageError(
            f"{name}(achieved, desired) must map two batches of goals, {list(goals.shape)}, to a tensor [B]."
        )
