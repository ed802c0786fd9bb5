"""Several policies, each acting and learning for its own agents."""

from typing import Any

from torch import Tensor, nn

from noeira_cli.envs.multi_agent import Lineup
from noeira_cli.errors import RunError
from noeira_cli.evaluation.policies import TeamPolicy
from noeira_cli.spaces.batches import with_mask, without_mask
from noeira_cli.training.learners.base import AgentLearner, Learner, Outcome, Work


class TeamLearner(Learner):
    """A learner for each of the lineup's policies. Their kernels and metrics are named `tag/name`."""

    def __init__(self, lineup: Lineup, members: list[AgentLearner]) -> None:
        super().__init__()
        self.lineup, self.policies = lineup, nn.ModuleList(members)
        self._members = dict(zip(lineup.tags, members, strict=True))
        self.ratio = "; ".join(f"{tag}: {member.ratio}" for tag, member in self._members.items())
        self.unused_settings = members[0].unused_settings
        self.first_update = min(member.first_update for member in members)

    def member(self, tag: str) -> AgentLearner:
        """Return the learner of the policy `tag`."""
        return self._members[tag]

    def _seen_by(self, index: int, joint: Any) -> Any:
        obs, mask = without_mask(joint)
        return with_mask(self.lineup.observations(obs, index), self.lineup.masks(mask, index))

    def act(self, obs: Any, randomly: bool = False) -> Tensor:
        members = enumerate(self.agent_learners())
        return self.lineup.join([member.act(self._seen_by(index, obs)) for index, member in members])

    def store(self, outcome: Outcome) -> None:
        for index, member in enumerate(self.agent_learners()):
            obs, next_obs = (self._seen_by(index, part) for part in (outcome.obs, outcome.next_obs))
            flags = outcome.reward, outcome.terminated, outcome.done, outcome.valid
            reward, terminated, done, valid = (self.lineup.take(part, index) for part in flags)
            member.store(Outcome(obs, reward, next_obs, terminated, done, valid))

    def work(self) -> dict[str, Work]:
        return {f"{tag}/{name}": work for tag, member in self._members.items() for name, work in member.work().items()}

    def due_work(self, iteration: int, updates: int) -> tuple[list[str], int]:
        plans = {tag: member.due_work(iteration, updates) for tag, member in self._members.items()}
        names = [f"{tag}/{name}" for tag, (own, _) in plans.items() for name in own]
        return names, sum(count for _, count in plans.values())

    def agent_learners(self) -> list[AgentLearner]:
        return list(self._members.values())

    def policy(self) -> TeamPolicy:
        return TeamPolicy(self.lineup, [member.policy() for member in self._members.values()])

    def end_episodes(self) -> None:
        for member in self._members.values():
            member.end_episodes()

    def take_means(self) -> dict[str, float]:
        means = {tag: member.take_means() for tag, member in self._members.items()}
        return {f"{tag}/{name}": value for tag, own in means.items() for name, value in own.items()}

    def check_finite(self) -> None:
        for tag, member in self._members.items():
            try:
                member.check_finite()
            except RunError as error:
                raise RunError(f"In the policy {tag}, {error}") from None
