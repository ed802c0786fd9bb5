"""What `GymnasiumTask` and `PettingZooTask` share: seeds, endings, metrics, goals, video and checkpoints."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor
from torch.utils._pytree import tree_leaves

from noeira_cli.envs.hosted.block import Factory, absolute_wrapper
from noeira_cli.envs.hosted.instance import Instance
from noeira_cli.envs.hosted.pool import EnvWorkers
from noeira_cli.envs.task import SUCCESS, Task
from noeira_cli.errors import RunError, UsageError, log
from noeira_cli.system import imports

_SEEDS = 2**31
"""Seeds stay below this, so that they fit NumPy's `RandomState` and a C `int`."""
_OWN_SCORES = "The agent learns from that, and returns are the environment's own unless env.score_wrapped=true"


class HostedTask(Task):
    """A pool of environments on the host. `self.arrays` holds their latest records, stacked.

    Such an environment cannot be saved. So every episode gets a seed of its own, and a checkpoint holds that seed
    and the actions since: playing them again restores the environment.

    Agents learn from the reward that the wrappers give. Scores add up the innermost environment's own, unless
    `score_wrapped` is set. Version 1, which older runs have, scores the wrapped reward, applies time limits outside
    the wrappers, takes `ClipAction` for unbounded, and finds masks only at the first reset.
    """

    external = True
    adapter: ClassVar[type[Instance]]
    sibling: Callable[[int], "HostedTask"]
    """Builds another batch of the same environment, with so many copies."""

    def __init__(
        self, num_envs: int, factory: Factory, workers: int, info_keys: Sequence[str], score_wrapped: bool
    ) -> None:
        super().__init__()
        self.score_wrapped, self.version = score_wrapped, factory.version
        self.num_envs, self.factory, self.workers, self.info_keys = num_envs, factory, workers, list(info_keys)
        self._first_seed = int(torch.randint(_SEEDS - num_envs, ()))
        self._metric_names, self._unseen = list(dict.fromkeys([SUCCESS, *info_keys])), set(info_keys)
        self._open = functools.partial(EnvWorkers, factory, self.adapter, workers, self._metric_names)
        self.simulator = self.pool = self._open(range(self._first_seed, self._first_seed + num_envs))
        self.description = about = self.pool.description
        safeguard = max(Task.max_episode_steps, about.default_time_limit or 0)
        self.max_episode_steps = int(about.max_episode_steps or safeguard)
        self.default_time_limit = about.max_episode_steps is None
        """Whether the time limit is noeira's own, because neither the environment nor the user gave one."""
        self.render_fps, self.pool.needs_opengl = about.render_fps or Task.render_fps, about.renders_with_mujoco
        for text in about.warnings:
            log.warning(f"{factory.name}: {text}")

        self.arrays = self.pool.each("first_records", [None] * num_envs)
        self.arrays["metrics"] = np.full((num_envs, len(self._metric_names)), np.nan)
        self._seeds = [0] * num_envs
        self._actions: list[list[Any]] = [[] for _ in range(num_envs)]
        self._rendered_up_to: tuple[int, int] = (-1, 0)
        self._info_sink: Callable[[np.ndarray], None] | None = None
        self._announce()

    @staticmethod
    def checked_settings(settings: dict[str, Any]) -> dict[str, Any]:
        """Check the `env` section beyond its types, and make its paths absolute."""
        if settings.get("workers", 0) > settings["num_envs"]:
            raise UsageError(
                f"env.workers ({settings['workers']}) must be at most env.num_envs ({settings['num_envs']}). "
                "Change either."
            )
        if settings.get("id") and settings.get("entry_point"):
            raise UsageError("env.id and env.entry_point both name the environment. Drop one.")
        if settings.get("entry_point"):
            settings = settings | {"entry_point": imports.absolute(settings["entry_point"])}
        if settings.get("wrappers"):
            settings = settings | {"wrappers": [absolute_wrapper(entry) for entry in settings["wrappers"]]}
        return settings

    def _announce(self) -> None:
        if self.version == 1:
            log.info("env: wrappers and time limits apply as in older runs (env.version=1)")
        elif self.description.reward_wrappers and not self.score_wrapped:
            log.info(f"reward: changed by {' and '.join(self.description.reward_wrappers)}. {_OWN_SCORES}")
        asked, own, name = self.factory.max_episode_steps, self.description.ends_by, self.factory.name
        if asked and own and own < asked and not self.factory.wrappers:
            log.warning(f"{name} has a TimeLimit of {own:,} steps, which env.max_episode_steps cannot raise.")

    def send_infos_to(self, sink: Callable[[np.ndarray], None]) -> None:
        """From now on, call `sink` at each step with every environment's encoded `info`."""
        self._info_sink = sink
        self.pool.call("keep_infos")

    def reset(self, mask: Tensor) -> None:
        chosen, drawn = mask.numpy(), torch.randint(_SEEDS, (self.num_envs,)).tolist()
        if self._unseen and any(self._actions):
            missing, self._unseen = " or ".join(sorted(self._unseen)), set()
            log.warning(f"{self.factory.name}: up to its first episode's end, info held no number named {missing}.")
        for index in chosen.nonzero()[0]:
            self._seeds[index], self._actions[index] = drawn[index], []
        if chosen.any():
            seeds = [seed if reset else None for seed, reset in zip(drawn, chosen, strict=True)]
            for key, values in self.pool.each("reset_some", seeds).items():
                self.arrays[key] = self.arrays[key].copy()  # a Step's final observation shares the old one's memory
                self.arrays[key][chosen] = values

    def play(self, actions: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Step each environment with its action, in plain numbers. Returns reward and terminated."""
        self.arrays = arrays = self.pool.each("step_all", actions)
        for history, action, *endings in zip(
            self._actions, actions, arrays["terminated"], arrays["truncated"], strict=True
        ):
            history.append(action)
            if self.default_time_limit and len(history) == self.max_episode_steps and not any(endings):
                log.warning(
                    f"An episode of {self.factory.name} was cut at {self.max_episode_steps:,} steps, because it "
                    "declares no time limit. To let it go on, set env.max_episode_steps."
                )
        if self._info_sink is not None:
            self._info_sink(arrays["info"])
        unannounced = "score" in arrays and not (self.score_wrapped or self.description.reward_wrappers)
        if unannounced and (abs(arrays["score"] - arrays["reward"]) > 1e-4 * (1 + abs(arrays["score"]))).any():
            log.warning(f"A wrapper changes {self.factory.name}'s reward. {_OWN_SCORES}.")
        if self._unseen:
            given = np.isfinite(arrays["metrics"]).any(0)
            self._unseen -= {name for name, seen in zip(self._metric_names, given, strict=True) if seen}
        return torch.from_numpy(arrays["reward"]), torch.from_numpy(arrays["terminated"])

    def truncated(self) -> Tensor:
        return torch.from_numpy(self.arrays.get("truncated", np.zeros(self.num_envs, bool)))

    def unwrapped_reward(self) -> Tensor | None:
        return None if self.score_wrapped or "score" not in self.arrays else torch.from_numpy(self.arrays["score"])

    def metrics(self) -> dict[str, Tensor]:
        return dict(zip(self._metric_names, map(torch.from_numpy, self.arrays["metrics"].T), strict=True))

    def hardware(self) -> dict[str, Any]:
        return self.description.hardware

    def render(self) -> np.ndarray | None:
        if self.pool.renderer is None:
            self.pool.renderer = self._open([self._first_seed], render=True)
        seed, played = self._rendered_up_to
        if seed != self._seeds[0]:
            self.pool.renderer.each("reset_some", self._seeds[:1])
            played = 0
        for action in self._actions[0][played:]:
            self.pool.renderer.each("step_all", [action])
        self._rendered_up_to = self._seeds[0], len(self._actions[0])
        if (frame := self.pool.renderer.call("draw")) is None:
            raise UsageError(f'{self.factory.name} gives no image. It needs a render() for render_mode="rgb_array".')
        frame = np.asarray(frame)
        return frame * 255 if frame.dtype.kind == "f" and frame.max() <= 1 else frame

    def _flat_observations(self) -> Tensor:
        """Every environment's observation as one row of float32, to tell whether a checkpoint was restored."""
        return torch.cat([part.reshape(self.num_envs, -1).float() for part in tree_leaves(self.observe())], dim=1)

    def get_extra_state(self) -> dict[str, Any]:
        if self.pool.wait.abandoned is not None:  # in mid-step, and the same actions might hang it again
            return {"abandoned": True}
        return {"seeds": list(self._seeds), "actions": copy.deepcopy(self._actions), "obs": self._flat_observations()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if "abandoned" in state:
            self.pool.restored = False
            self.pool.inexact_because = "An environment had hung, and its episodes start afresh"
            return
        self._seeds, self._actions = list(state["seeds"]), copy.deepcopy(state["actions"])
        self.arrays |= self.pool.each("play_again", list(zip(self._seeds, self._actions, strict=True)))
        self.pool.restored = torch.equal(self._flat_observations(), state["obs"])


def inside(space: Space, actions: Tensor) -> list[Any]:
    """Convert a batch of actions to plain numbers that lie inside the space."""
    values = actions.detach().numpy()
    if not isinstance(space, Box):
        return values.tolist()
    values = np.clip(values.astype(np.float64), space.low, space.high)
    return (values if space.dtype.kind == "f" else values.round()).astype(space.dtype).tolist()


class GoalFunction:
    """An environment's `compute_reward` or `compute_terminated`, as a function of batches of tensors.

    Its calls show whether the environment's method can take a batch at once, and whether it reads `info`.
    """

    def __init__(self, pool: EnvWorkers, method: str, observation_space: Any) -> None:
        self.pool, self.method, self._space = pool, method, observation_space
        self._takes_batches: bool | None = None
        self._reads_info = False

    def is_implemented(self) -> bool:
        """Whether the method gives anything. An environment may define it only to satisfy its base class."""
        return self.pool.call("ask", "implements", self.method)

    def __call__(self, achieved: Tensor, desired: Tensor, infos: Callable[[], Sequence[bytes]] | None = None) -> Tensor:
        """`infos` fetches each pair's encoded `info`. Without it they are empty."""
        goals = (
            achieved.numpy().astype(self._space["achieved_goal"].dtype),
            desired.numpy().astype(self._space["desired_goal"].dtype),
        )
        values = None if self._reads_info else self._without_info(goals)
        if values is None:
            self._reads_info = True
            values = self._ask(goals, False, infos() if infos else [b""] * len(achieved))
        return torch.from_numpy(values).float()

    def _without_info(self, goals: tuple[np.ndarray, np.ndarray]) -> np.ndarray | None:
        """The values, or None if the method looks at `info`."""
        if self._takes_batches is not None or len(goals[0]) < 2:
            return self._ask(goals, bool(self._takes_batches))
        if (singly := self._ask(goals, False)) is None:
            return None
        try:
            together = self._ask(goals, True)
        except RunError:
            together = None
        self._takes_batches = (
            together is not None and together.shape == singly.shape and np.allclose(together, singly, atol=1e-5)
        )
        if not self._takes_batches and self.method == "compute_reward":  # few environments batch their endings
            log.warning(f"{self.pool.name}'s compute_reward takes no batch of goals, so it is called for each.")
        return together if self._takes_batches else singly

    def _ask(self, goals: tuple[np.ndarray, np.ndarray], batched: bool, infos: Sequence[bytes] | None = None) -> Any:
        return self.pool.call("ask", "judge_goals", self.method, *goals, batched, infos)
