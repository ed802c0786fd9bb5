"""The base classes that every algorithm implements, and the functions that several share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from noeira_cli.networks.cnn import CNN
from noeira_cli.networks.factory import Network, Networks, on_first_columns
from noeira_cli.networks.norms import Normaliser, TailNormaliser, Unchanged
from noeira_cli.networks.optim import Optimiser
from noeira_cli.replay.base import Layout
from noeira_cli.replay.rollout import Chunk, Record, Sampling
from noeira_cli.spaces.observations import Observations


class Problem(NamedTuple):
    """The sizes of the task and of the run, from which an agent is built."""

    observation_size: int
    action_size: int
    choices: tuple[int, ...] = ()
    """The number of choices in each dimension of a discrete action. Empty for continuous actions, in [-1, 1]."""
    max_episode_steps: int = 1000
    total_steps: int = 1_000_000
    num_envs: int = 1
    agents: int = 1
    """The number of agents in each environment that this policy controls."""
    processes: int = 1
    """The ranks of a data-parallel run, each with `num_envs` of its own."""
    observations: Observations = Observations()
    """How the agent's input is laid out. `observation_size` counts any action mask, stacked frames and history."""
    control_period: float | None = None
    """The seconds of simulated time that an action lasts, if the task says."""

    @property
    def actor_observation_size(self) -> int:
        """The width of the part of an observation that the actor may see. The critic-only groups follow it."""
        return self.observation_size - sum(group.size for group in self.observations.groups if group.critic_only)

    def actor_network(self, network: Network, outputs: int) -> nn.Module:
        """Build a network that is given whole observations, and reads only the actor's part."""
        return on_first_columns(network, self.actor_observation_size, self.observation_size, outputs)

    @property
    def stride(self) -> int:
        """The environment steps that one step of all environments counts for, over all ranks."""
        return self.num_envs * self.processes


class Recurrent(nn.Module, ABC):
    """A policy with a recurrent state. This `memory`, [B, memory_size], is zero at the start of an episode."""

    memory_size: int

    @abstractmethod
    def forward(self, obs: Tensor, memory: Tensor, explore: bool = False) -> tuple[Tensor, Tensor]:
        """Return the actions and the next memory."""

    def without_search(self) -> nn.Module | None:
        """For a policy that plans: a plain network that can stand in for it in an export."""
        return None


class Agent(nn.Module, ABC):
    """An algorithm: no loop, no logging and no choice of device.

    Its constructor starts with `(problem, networks)`. Its methods run inside kernels, so they keep
    all state in parameters and buffers, change it in place, and never read a tensor's value. They
    get observations already normalised, and `step`, the run's count of environment steps, on the
    device. The module is in training mode during updates only.
    """

    actions: ClassVar[tuple[str, ...]] = ("continuous",)
    """The kinds of action space that it supports: continuous, discrete or both."""
    replay_kind: ClassVar[str]
    """What it learns from: transitions, sequences or rollouts. That also decides which learner runs it."""
    network_kinds: ClassVar[tuple[str, ...]] = ("layers",)
    """The networks that it fits, by their class's `network_kind`. A class that has none is `layers`."""
    uses_planner: ClassVar[bool] = False
    """Whether it acts by planning in a model, which it trains on the random steps before it first acts."""
    many_agents: ClassVar[bool] = False
    """Whether it can be a policy in a task with many agents. Its learner then takes `frozen` too."""
    privileged_critic: ClassVar[bool] = False
    """Whether it keeps critic-only observation groups from its actor. If not, it is never given them."""
    masks_actions: ClassVar[bool] = False
    """Whether it keeps to the action mask at the start of its input. If not, it is never given one."""
    reads_images: ClassVar[bool] = False
    """Whether it puts `networks.cnn` before its other networks."""
    needs_dataset: ClassVar[Literal["no", "to start", "always"]] = "no"
    """Whether it is refused without `dataset=`. With `to start`, it may go on from trained weights without one."""
    dataset_share: ClassVar[float] = 1.0
    """The share of each batch that a dataset gives, unless `trainer.dataset_share` is set. At 1 it never acts."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """The settings that shape its state, which a resumed run cannot change."""
    state_root: ClassVar[str] = "agent"
    """What messages about its Python state call it."""
    metrics: tuple[str, ...] = ()
    """The scalars, among those that its updates return, that end the run if they are not finite. All are logged."""

    def __init__(self, problem: Problem, networks: Networks) -> None:
        super().__init__()
        self.problem = problem
        size, raw = problem.observation_size, problem.observations.prefix_size
        self.normaliser: Normaliser | Unchanged = Unchanged()
        if networks.normalize_obs and size > raw:
            self.normaliser = TailNormaliser(raw, size - raw) if raw else Normaliser(size)
        is_rearranged = raw or problem.observations.earlier_size
        copies, groups = problem.num_envs * problem.agents, () if is_rearranged else problem.observations.groups
        self.layout = Layout(copies, size, problem.action_size, groups=groups, observations=problem.observations)

    def image_encoders(self) -> list[CNN]:
        """The encoder of `networks.cnn`, wherever the agent keeps it, and then any copies, such as a target's."""
        return [module for module in self.modules() if isinstance(module, CNN)]

    def learned_state(self) -> dict[str, Tensor]:
        """Return the state dict without the optimisers' state. Normalisers and target networks are included."""
        optimisers = tuple(f"{name}." for name, module in self.named_modules() if isinstance(module, Optimiser))
        return {name: tensor for name, tensor in self.state_dict().items() if not name.startswith(optimisers)}

    def adopt_actor(self) -> None:
        """Called when only the weights of `greedy()` were loaded, so that any copy of them can follow."""

    @abstractmethod
    def greedy(self) -> nn.Module:
        """Return the module, perhaps `Recurrent`, that acts without exploring. It shares the weights."""

    @abstractmethod
    def workloads(self) -> dict[str, int]:
        """For the memory estimate: return the rows in its largest forward passes, by the setting that decides each."""


class OffPolicyAgent(Agent):
    """An agent that learns from batches sampled from a replay buffer."""

    replay_kind = "transitions"
    batch_size: int
    gamma: float
    actor_delay: int = 1
    """The actor is trained once in this many updates."""

    @abstractmethod
    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        """Return actions with exploration. It may write `memory`, [B, layout.memory_size], zeroed between episodes."""

    def observe(self, reward: Tensor, valid: Tensor, memory: Tensor) -> None:
        """See a step's rewards, [B], before `memory` is zeroed for the episodes that it ended. Most agents need not."""

    def see_dataset(self, returns: Tensor, longest_episode: int) -> None:
        """See the return of each of a dataset's whole episodes, as it is built. Keep what follows in buffers."""

    @abstractmethod
    def update(self, batch: Any, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        """Learn from one batch. Returns scalars to log and, for transitions, each one's `td_error`."""

    def workloads(self) -> dict[str, int]:
        return {"agent.batch_size": self.batch_size}


class OnPolicyAgent(Agent):
    """An agent that learns from rollouts of its present policy, in the minibatches that `sampling` describes."""

    replay_kind = "rollouts"
    sampling: Sampling
    policy: Recurrent
    """Holds every parameter that `loss` trains."""

    @abstractmethod
    def act(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Sample an action. Returns it, its log-probability, the observation's value, and the next memory."""

    @abstractmethod
    def value(self, obs: Tensor, memory: Tensor) -> Tensor:
        """The value of an observation, to bootstrap from. The memory is not advanced."""

    @abstractmethod
    def scale_reward(self, reward: Tensor, returns: Tensor, done: Tensor, counted: Tensor | None) -> Tensor:
        """Divide rewards, [B, 1], by the running standard deviation of the discounted `returns`, updated in place.

        Only the rows where `counted` is true update that statistic. If `counted` is None, none do.
        """

    @abstractmethod
    def advantages(self, record: Record, value: Tensor, ratio: Tensor) -> Tensor:
        """Estimate a rollout's advantages, [copies, steps], from the newest values and ratios π/π_old of its steps."""

    @abstractmethod
    def explained_variance(self, advantage: Tensor, value: Tensor, valid: Tensor) -> Tensor:
        """The share of the returns' variance that the values account for."""

    @abstractmethod
    def draw_by_priority(self, advantage: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """Draw segments, [segments, steps], by the size of their advantages. Returns indices and importance weights."""

    @abstractmethod
    def minibatch_targets(
        self, value: Tensor, advantage: Tensor, valid: Tensor, weight: Tensor | float
    ) -> list[Tensor]:
        """Return each step's old value, value target, standardised advantage, and weight in the loss."""

    @abstractmethod
    def loss(self, chunk: Chunk, step: Tensor) -> tuple[Tensor, dict[str, Tensor], Tensor, Tensor]:
        """Return the chunk's contribution to the minibatch's loss and metrics, and its new ratios and values."""

    @abstractmethod
    def descend(self, gradients: Sequence[Tensor], step: Tensor) -> dict[str, Tensor]:
        """Clip a whole minibatch's gradients, and take one optimiser step at the annealed learning rate."""


@contextmanager
def mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Put `module` in training or evaluation mode for the block."""
    before = module.training
    module.train(training)
    try:
        yield
    finally:
        module.train(before)


def q_values(critics: nn.Module, obs: Tensor, action: Tensor, members: Tensor | None = None) -> Tensor:
    """Return each critic's Q-values, [critics, B], or only those of `members`."""
    return critics(torch.cat([obs, action], dim=-1), members).squeeze(-1)


def regression(q: Tensor, target: Tensor, weight: Tensor | float) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the critic loss, half the sum of the critics' mean squared errors, and the metrics to log."""
    error = q - target
    loss = 0.5 * (weight * error.square()).mean(1).sum()
    return loss, {"critic_loss": loss * (2 / len(q)), "mean_q": q.mean(), "td_error": error.abs().mean(0)}
