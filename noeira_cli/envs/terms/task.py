"""The base class of robot tasks, which are made of terms: small methods that the config chooses and weighs."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.task import SUCCESS, StepValues
from noeira_cli.envs.terms.curriculum import Curriculum
from noeira_cli.envs.terms.disturbances import ActionDelay, SensorNoise
from noeira_cli.errors import UsageError, log, suggest
from noeira_cli.settings import Count, NonNegative, NonNegativeSpan, Positive, Varying, values_of
from noeira_cli.spaces.parts import ObservationGroups
from noeira_cli.system import imports

PREFIXES = {"observations": "observe_", "rewards": "reward_", "endings": "ending_", "events": "event_"}
"""For each key of the `env` section that chooses terms, how their methods' names begin."""
_EXAMPLES = {"observations": "actor", "rewards": "NUMBER", "endings": "true", "events": "start"}


class RobotTask(MujocoTask):
    """`measure` describes the present state, and these terms read that description:

    - `observe_NAME(self, state)` gives [num_envs, width], for the actor or for the critic alone.
    - `reward_NAME(self, state)` gives [num_envs], which is weighted and summed.
    - `ending_NAME(self, state)` gives [num_envs] booleans, true where the episode ends.
    - `event_NAME(self, mask)` changes the simulations where `mask` is true.

    A subclass defines `measure` and `actuate`, and its constructor ends with `assemble`.
    conf/env/joystick.yaml explains the arguments.
    """

    scales_its_space = varies_in_training = True
    flat_observations: ClassVar[bool] = False
    """Whether its observations are joined into one Box, unless one is for the critic alone."""
    sensors: ClassVar[tuple[str, ...]] = ()
    """The observations that a real robot measures. Noise is drawn for them even at a scale of 0."""
    pushed_dofs: Sequence[int] = ()

    def __init__(
        self,
        num_envs: int,
        model: str | Path | mujoco.MjModel,
        frame_skip: int,
        fields: Sequence[str],
        /,
        observations: Mapping[str, Literal["actor", "critic", "auto"] | None] | None = None,
        rewards: Mapping[str, Varying[float] | None] | None = None,
        endings: Mapping[str, bool | None] | None = None,
        events: Mapping[str, Positive | Literal["start", "step"] | None] | None = None,
        noise: Mapping[str, Varying[NonNegative]] | None = None,
        action_delay: Varying[NonNegativeSpan] | None = None,
        push_speed: Varying[NonNegative] = 0.0,
        push_seconds: Varying[Positive] = 5.0,
        reset_noise_scale: Varying[NonNegative] = 0.0,
        reward_floor: float | None = None,
        curriculum_steps: Count = 500_000,
    ) -> None:
        super().__init__(num_envs, model, frame_skip, fields)
        self.curriculum = Curriculum(num_envs, curriculum_steps)
        self.reset_noise_scale = self.curriculum.add("reset_noise_scale", reset_noise_scale)
        self.curriculum.add("push_speed", push_speed)
        self.curriculum.add("push_seconds", push_seconds)
        self.reward_floor, self._delays, self._noise_scales = reward_floor, action_delay, dict(noise or {})
        self._given = {"observations": observations, "rewards": rewards, "endings": endings, "events": events}
        self.delay: ActionDelay | None = None
        self.noise: SensorNoise | None = None

    def measure(self) -> Any:
        """The truth about the present state, which the terms are given."""
        raise NotImplementedError

    def actuate(self, action: Tensor) -> None:
        """Pass the action through `delay`, and simulate one step."""
        raise NotImplementedError

    def judge(self, state: Any) -> dict[str, Tensor]:
        """Return the step's own metrics. It follows the terms, so it may also draw the next step's command."""
        return {}

    def start_episodes(self, mask: Tensor) -> None:
        """Draw what a new episode needs beyond its simulation, such as a command, where `mask` is true."""

    def prepare_terms(self) -> None:
        """For a subclass's own terms: register their buffers. The model is ready, and no term has run yet."""

    def assemble(self, metrics: Sequence[str], **usual: Mapping[str, Any]) -> None:
        """Choose the terms and build the observation space.

        `metrics` are the names that `judge` gives. `usual` has, by the keys of `PREFIXES`, the choices that hold
        unless the config makes another.
        """
        usual = {"events": {"push": "step"}} | usual
        chosen = {key: self._chosen(key, usual.get(key, {})) for key in PREFIXES}
        self.observed_terms, self.ending_terms = chosen["observations"], chosen["endings"]
        self.event_terms = chosen["events"]
        self.weighted_terms = list(chosen["rewards"])
        for name, weight in chosen["rewards"].items():
            self.curriculum.add(f"rewards.{name}", weight)
        if not self.weighted_terms:
            raise UsageError("Every weight in env.rewards is 0, so there is nothing to learn. Give one a value.")
        if "actor" not in self.observed_terms.values():
            raise UsageError("The actor would see nothing. Set one of env.observations to actor.")
        if self._delays is not None:
            self.curriculum.add("action_delay", self._delays, is_range=True)
            longest = max(most for _, most in values_of(self._delays))
            self.delay = ActionDelay(self.num_envs, int(np.prod(self.action_space.shape or ())), longest / self.dt)
        self.prepare_terms()

        seen = self._true_observations(self.measure())
        self._add_noise({name: part.shape[1] for name, part in seen.items()})
        hidden = [name for name, who in self.observed_terms.items() if who == "critic"]
        if self.flat_observations and not hidden:
            self.observation_space = Box(-np.inf, np.inf, (sum(part.shape[1] for part in seen.values()),))
        else:
            boxes = {name: Box(-np.inf, np.inf, tuple(part.shape[1:])) for name, part in seen.items()}
            self.observation_space = ObservationGroups(boxes, critic_only=hidden)
        paid = [f"reward_{name}" for name in (*self.weighted_terms, *["floor"] * (self.reward_floor is not None))]
        self._metrics = StepValues(list(dict.fromkeys([*metrics, *self.ending_terms, *paid])), self.num_envs)

    def _term_names(self, key: str) -> list[str]:
        methods = (name for name in dir(type(self)) if callable(getattr(type(self), name)))
        return [name.removeprefix(PREFIXES[key]) for name in methods if name.startswith(PREFIXES[key])]

    def _chosen(self, key: str, usual: Mapping[str, Any]) -> dict[str, Any]:
        """The terms of one kind that are in use, each with its setting."""
        given, known, prefix, task = self._given[key] or {}, self._term_names(key), PREFIXES[key], type(self).__name__
        for name in (name for name in given if name not in known):
            hint = suggest(name, known, f"env.{key}.")
            raise UsageError(f"env.{key}.{name}: {task} has no method {prefix}{name}. {hint}")
        for name in (name for name in known if name not in given and name not in usual):
            if not imports.is_noeiras(getattr(type(self), prefix + name).__module__):
                fix = f"Add env.{key}.{name}={_EXAMPLES[key]}."
                if key == "rewards":
                    raise UsageError(f"{task}.{prefix}{name} has no weight. {fix}")
                log.warning(f"{task}.{prefix}{name} is not used. {fix}")
        settings = {**usual, **{name: setting for name, setting in given.items() if setting != "auto"}}
        return {name: setting for name, setting in settings.items() if setting}

    def _add_noise(self, widths: Mapping[str, int]) -> None:
        known = self._term_names("observations")
        for name in (name for name in self._noise_scales if name not in known):
            raise UsageError(f"There is no setting env.noise.{name}. {suggest(name, known, 'env.noise.')}")
        noisy = {name: width for name, width in widths.items() if name in self.sensors or self._noise_scales.get(name)}
        for name in noisy:
            self.curriculum.add(f"noise.{name}", self._noise_scales.get(name, 0))
        self.noise = SensorNoise(self.num_envs, noisy) if noisy else None

    def term(self, key: str, name: str, state: Any) -> Tensor:
        """Call a term of the kind that `env.KEY` chooses, and raise if its value has the wrong shape."""
        value, method = getattr(self, PREFIXES[key] + name)(state), f"{type(self).__name__}.{PREFIXES[key]}{name}"
        wanted = f"[num_envs, width], here [{self.num_envs}, ...]" if key == "observations" else f"[{self.num_envs}]"
        if not isinstance(value, Tensor):
            raise UsageError(f"{method} must return a tensor of shape {wanted}, not {type(value).__name__}.")
        if value.dim() != 1 + (key == "observations") or len(value) != self.num_envs:
            raise UsageError(f"{method} returned shape {list(value.shape)}. It must be {wanted}.")
        if key == "endings" and value.dtype != torch.bool:
            raise UsageError(f"{method} returned {value.dtype}. It must return booleans, as a comparison does.")
        return value

    def _true_observations(self, state: Any) -> dict[str, Tensor]:
        return {name: self.term("observations", name, state) for name in self.observed_terms}

    def observe(self) -> Any:
        seen = self._true_observations(self.measure())
        for name, noise in self.noise().items() if self.noise is not None else ():
            seen[name] = seen[name] + self.curriculum[f"noise.{name}"] * noise
        return seen if isinstance(self.observation_space, ObservationGroups) else torch.cat([*seen.values()], dim=1)

    def reset(self, mask: Tensor) -> None:
        self.curriculum.end_episodes(mask)
        super().reset(mask)
        self.start_episodes(mask)
        if self.delay is not None:
            self.delay.reset(mask, *(seconds / self.dt for seconds in self.curriculum["action_delay"]))
        if self.noise is not None:
            self.noise.reset(mask)
        for name in (name for name, when in self.event_terms.items() if when == "start"):
            getattr(self, f"event_{name}")(mask)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        nowhere = action.new_zeros(self.num_envs, dtype=torch.bool)
        for name, when in self.event_terms.items():
            if when != "start":
                getattr(self, f"event_{name}")(~nowhere if when == "step" else self.by_chance(when))
        self.actuate(action)
        state = self.measure()
        paid = {
            f"reward_{name}": self.curriculum[f"rewards.{name}"] * self.term("rewards", name, state)
            for name in self.weighted_terms
        }
        total = torch.stack(list(paid.values())).sum(0)
        reward = total if self.reward_floor is None else total.clamp(min=self.reward_floor)
        endings = {name: self.term("endings", name, state) for name in self.ending_terms}
        terminated = torch.stack(list(endings.values())).any(0) if endings else nowhere
        values = self.judge(state)
        success = values.get(SUCCESS, ~nowhere) & ~terminated
        self._metrics.write(paid | endings | values | {SUCCESS: success, "reward_floor": reward - total})
        self.curriculum.count_step(success)
        if self.noise is not None:
            self.noise.advance()
        return reward, terminated

    def random(self, *width: int) -> Tensor:
        """[num_envs, *width] numbers, uniform from 0 to 1."""
        return torch.rand(self.num_envs, *width, device=self.init_qpos.device)

    def by_chance(self, seconds: Any) -> Tensor:
        """A mask of the environments in which something happens at this step, if it does once in so many seconds."""
        return self.random() < self.dt / seconds

    def uniform(self, width: int, scale: float | None = None) -> Tensor:
        if scale is None and isinstance(present := self.curriculum["reset_noise_scale"], Tensor):
            return present * super().uniform(width, 1)
        return super().uniform(width, scale)

    def event_push(self, mask: Tensor) -> None:
        """Once in `env.push_seconds`, add up to `env.push_speed` to the velocity of what can be pushed."""
        if self.curriculum.is_used("push_speed"):
            pushed = mask & self.by_chance(self.curriculum["push_seconds"])
            for dof in self.pushed_dofs:
                self.physics.qvel[:, dof] += pushed * self.curriculum["push_speed"] * (2 * self.random() - 1)

    def randomise_model(self, ranges: Mapping[str, Any]) -> None:
        self._randomised = list(ranges)
        super().randomise_model({n: self.curriculum.add(f"randomize.{n}", span, True) for n, span in ranges.items()})

    def model_ranges(self) -> Mapping[str, Sequence[Any]]:
        return {name: self.curriculum[f"randomize.{name}"] for name in self._randomised}

    def set_training_stride(self, stride: int | None) -> None:
        self.curriculum.begin(stride)

    def metrics(self) -> dict[str, Tensor]:
        """The task's own, each ending, each weighted term of the reward, and any curriculum's difficulty."""
        return self._metrics.read() | self.curriculum.metrics()

    def shared_state_names(self) -> Collection[str] | None:
        return ()
