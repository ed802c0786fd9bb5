"""Learning from a dataset: alone, or beside the agent's own experience. The data is never overwritten or saved."""

from fractions import Fraction

from gymnasium import Space
from torch import Tensor, nn

from noeira_cli.agents.base import OffPolicyAgent
from noeira_cli.datasets.dataset import Dataset
from noeira_cli.errors import UsageError
from noeira_cli.replay.base import ExperienceStore
from noeira_cli.replay.experience import Experience
from noeira_cli.settings import Settings
from noeira_cli.training.learners.filling import fill
from noeira_cli.training.learners.off_policy import OffPolicyLearner


class DataLearner(OffPolicyLearner):
    """One that draws from `data`, which is filled again at each start."""

    data: Experience

    def load(self, dataset: Dataset) -> None:
        """Fill `data`, in place of whatever preparing the kernels left in it."""
        for store in self.data.stores():
            store.clear()
        fill(self.data, dataset, self)
        if self.data.links is not None:
            self.data.links.close()

    def replay_tensors(self) -> list[Tensor]:
        return [*super().replay_tensors(), *self.data.replay.learned_tensors()]


class OfflineLearner(DataLearner):
    """It never acts. A step of the run is one update."""

    collects = overlaps = False

    def __init__(
        self, agent: OffPolicyAgent, data: Experience, spaces: tuple[Space, Space], settings: Settings
    ) -> None:
        super().__init__(agent, data, spaces, settings)
        self.data, self.rate, self.most_updates = data, Fraction(1), 1
        self.first_update = self.learning_starts = self.pretraining = 0
        self.ratio = "offline, each step an update"

    def stores(self) -> list[ExperienceStore]:
        return []

    def update(self, actor_turn: bool = True) -> None:
        super().update(actor_turn)
        self.step += 1


class MixedLearner(DataLearner):
    """It collects as usual, and takes the `share` of each batch from the data."""

    def __init__(
        self,
        agent: OffPolicyAgent,
        own: Experience,
        spaces: tuple[Space, Space],
        settings: Settings,
        data: Experience,
        share: float,
    ) -> None:
        super().__init__(agent, own, spaces, settings)
        total = self.draws[own]
        if not 0 < (count := round(share * total)) < total:
            raise UsageError(f"A share of {share:g} cannot be taken of {total} draws. Raise agent.batch_size.")
        self.data, self.data_stores = data, nn.ModuleList(data.stores())
        self.draws = {own: total - count, data: count}
        self.ratio += f", {share:.0%} of each batch from the dataset"
