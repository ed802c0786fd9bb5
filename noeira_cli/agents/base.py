"""What the loop asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from noeira_cli.networks.factory import Network, Networks, on_first_columns
from noeira_cli.networks.norms import Normaliser, Unchanged
from noeira_cli.networks.optim import Optimiser
from noeira_cli.observations import Groups
from noeira_cli.replay.base import Layout


class Problem(NamedTuple):
    """What an agent is told of its task and its run."""

    observation_size: int
    action_size: int
    choices: tuple[int, ...] = ()
    """How many there are in each dimension of a discrete action. Empty for actions in [-1, 1]."""
    max_episode_steps: int = 1000
    total_steps: int = 1_000_000
    num_envs: int = 1
    agents: int = 1
    """How many in each environment this one acts for."""
    processes: int = 1
    """The ranks of a data-parallel run, each with `num_envs` of its own."""
    groups: Groups = ()
    """If observations come in groups, those that are joined, in this order, into the vector that the agent gets."""

    @property
    def actor_observation_size(self) -> int:
        """How much of an observation the actor may see. The critic-only groups follow that part."""
        return self.observation_size - sum(group.size for group in self.groups if group.critic_only)

    def actor_network(self, network: Network, outputs: int) -> nn.Module:
        """Build a network that is given whole observations, and reads only the actor's part."""
        return on_first_columns(network, self.actor_observation_size, self.observation_size, outputs)

    @property
    def stride(self) -> int:
        """The run's steps in one step of all environments."""
        return self.num_envs * self.processes


class Recurrent(nn.Module, ABC):
    """A policy that remembers. Its memory, [B, memory_size], is zero at the start of an episode."""

    memory_size: int

    @abstractmethod
    def forward(self, obs: Tensor, memory: Tensor, explore: bool = False) -> tuple[Tensor, Tensor]:
        """The actions and the next memory."""


class Agent(nn.Module, ABC):
    """An algorithm: no loop, no logging and no choice of device.

    Its constructor starts with `(problem, networks)`. Its methods run inside kernels, so they keep
    all state in parameters and buffers, change it in place, and never read a tensor's value. They
    get observations already normalised, and `step`, the run's count of environment steps, on the
    device. The module is in training mode during updates only.
    """

    actions: ClassVar[tuple[str, ...]] = ("continuous",)
    """The kinds that it can take: continuous, discrete or both."""
    replay_kind: ClassVar[str]
    learner_class: ClassVar[str]
    """The import path of the `AgentLearner` that runs it in the loop."""
    plans: ClassVar[bool] = False
    """Whether it acts by planning in a model, which it trains on the random steps before it first acts."""
    many_agents: ClassVar[bool] = False
    """Whether it can be a policy in a task with many agents. Its learner then takes `frozen` too."""
    privileged_critic: ClassVar[bool] = False
    """Whether it keeps critic-only observation groups from its actor. If not, it is never given them."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """The settings that shape its state, which a resumed run cannot change."""
    metrics: tuple[str, ...]
    """The names of the scalars that its updates return."""

    def __init__(self, problem: Problem, networks: Networks) -> None:
        super().__init__()
        self.problem = problem
        self.normaliser = Normaliser(problem.observation_size) if networks.normalize_obs else Unchanged()
        copies = problem.num_envs * problem.agents
        self.layout = Layout(copies, problem.observation_size, problem.action_size, groups=problem.groups)

    def weights(self) -> dict[str, Tensor]:
        """What it has learned: its state dict, with normalisers and target networks, but without its optimisers."""
        optimisers = tuple(f"{name}." for name, module in self.named_modules() if isinstance(module, Optimiser))
        return {name: tensor for name, tensor in self.state_dict().items() if not name.startswith(optimisers)}

    @abstractmethod
    def greedy(self) -> nn.Module:
        """The module, perhaps `Recurrent`, that acts without exploring. It shares the weights."""

    @abstractmethod
    def workloads(self) -> dict[str, int]:
        """How many rows pass through its networks at once, by the setting that decides it."""


class OffPolicyAgent(Agent):
    """One that learns from a replay, a batch at a time."""

    replay_kind = "transitions"
    learner_class = "noeira_cli.training.learners.off_policy.OffPolicyLearner"
    batch_size: int
    gamma: float
    actor_delay: int = 1
    """The updates for each of the actor's turns."""

    @abstractmethod
    def act(self, obs: Tensor, step: Tensor, memory: Tensor) -> Tensor:
        """Exploring actions. `memory`, [B, layout.memory_size], is its own to write, and is zeroed between episodes."""

    @abstractmethod
    def update(self, batch: Any, step: Tensor, actor_turn: bool = True) -> dict[str, Tensor]:
        """Learn from one batch. Returns scalars to log and, for transitions, each one's `td_error`."""

    def workloads(self) -> dict[str, int]:
        return {"agent.batch_size": self.batch_size}


@contextmanager
def mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Put `module` in training or evaluation mode for the block."""
    before = module.training
    module.train(training)
    try:
        yield
    finally:
        module.train(before)
