"""Any Gymnasium environment, through its vector API."""

import copy
import warnings
from typing import Any

import gymnasium
import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FlattenObservation
from torch import Tensor

from noeira_cli.envs.physics.models import part_names, quiet
from noeira_cli.envs.task import Task
from noeira_cli.envs.tasks.dmc import task as dmc
from noeira_cli.errors import UsageError, first_line


class GymnasiumTask(Task):
    """Runs on the host. Observations are flattened by Gymnasium, so discrete ones become one-hot.

    Gymnasium has no way to save an environment. So every episode gets a seed of its own, and a
    checkpoint holds that seed and the actions since: playing them again restores the environment.
    """

    external = True

    def __init__(self, num_envs: int, id: str, kwargs: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.num_envs, self.id, self.kwargs = num_envs, id, kwargs or {}
        self.vector = SyncVectorEnv([self._make] * num_envs, autoreset_mode=AutoresetMode.DISABLED)
        self.action_space = self.vector.single_action_space
        self.observation_space = Box(-np.inf, np.inf, self.vector.single_observation_space.shape)
        self._obs = torch.zeros(num_envs, *self.observation_space.shape)
        self._truncated = torch.zeros(num_envs, dtype=torch.bool)
        self._seeds = [0] * num_envs
        self._actions: list[list[Any]] = [[] for _ in range(num_envs)]
        self._render_env: gymnasium.Env | None = None
        self._rendered_up_to: tuple[int, int] = (-1, 0)

    def _make(self, **extra: Any) -> gymnasium.Env:
        try:
            with quiet(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*(settotalmass|out of date)")
                # The time limit is noeira's, so that env.max_episode_steps can raise it too.
                env = gymnasium.make(self.id, max_episode_steps=-1, **(self.kwargs | extra))
            assert env.unwrapped.spec is not None
            spec = gymnasium.spec(env.unwrapped.spec.id)
            self.max_episode_steps = spec.max_episode_steps or Task.max_episode_steps
            self.renders_with_mujoco = "mujoco" in str(spec.entry_point)
            self.render_fps = env.metadata.get("render_fps") or Task.render_fps
            return FlattenObservation(env)
        except (gymnasium.error.Error, ImportError, TypeError, NotImplementedError) as error:
            hint = " For DeepMind Control's task, add env=dmc." * (self.id in dmc.IDS)
            raise UsageError(f"Gymnasium cannot make env.id={self.id}. {first_line(error)}{hint}") from None

    def reset(self, mask: Tensor) -> None:
        drawn = torch.randint(2**62, (self.num_envs,)).tolist()
        for index in mask.nonzero().flatten().tolist():
            self._seeds[index], self._actions[index] = drawn[index], []
        obs, _ = self.vector.reset(seed=list(self._seeds), options={"reset_mask": mask.numpy()})
        self._obs[mask] = torch.as_tensor(obs).float()[mask]

    def hardware(self) -> dict[str, Any]:
        env = self.vector.envs[0].unwrapped
        period, model = getattr(env, "dt", None), getattr(env, "model", None)
        names = part_names(model) if isinstance(model, mujoco.MjModel) else {}
        return names | {"control_period": float(period) if isinstance(period, int | float) else None}

    def observe(self) -> Tensor:
        return self._obs

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        actions = action.numpy().astype(self.action_space.dtype)
        for history, one in zip(self._actions, actions.tolist(), strict=True):
            history.append(one)
        with quiet():
            obs, reward, terminated, truncated, _ = self.vector.step(actions)
        self._obs, self._truncated = torch.as_tensor(obs).float(), torch.as_tensor(truncated)
        return torch.as_tensor(reward), torch.as_tensor(terminated)

    def truncated(self) -> Tensor:
        return self._truncated

    def render(self) -> np.ndarray | None:
        # A second copy replays the first environment's actions, so that the others need no renderer.
        if self._render_env is None:
            self._render_env = self._make(render_mode="rgb_array")
        seed, played = self._rendered_up_to
        if seed != self._seeds[0]:
            self._render_env.reset(seed=self._seeds[0])
            played = 0
        for action in self._actions[0][played:]:
            self._render_env.step(self._typed(action))
        self._rendered_up_to = self._seeds[0], len(self._actions[0])
        frame: Any = self._render_env.render()
        return frame

    def get_extra_state(self) -> dict[str, Any]:
        return {"seeds": list(self._seeds), "actions": copy.deepcopy(self._actions), "obs": self._obs.clone()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._seeds, self._actions = list(state["seeds"]), copy.deepcopy(state["actions"])
        self.vector.reset(seed=list(self._seeds))
        for index, env in enumerate(self.vector.envs):
            obs, _ = env.reset(seed=self._seeds[index])
            for action in self._actions[index]:
                obs, *_ = env.step(self._typed(action))
            self._obs[index] = torch.as_tensor(obs)
        self.restored = torch.equal(self._obs, state["obs"])

    def _typed(self, action: Any) -> Any:
        return np.asarray(action, self.action_space.dtype)[()]
