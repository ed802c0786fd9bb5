"""RLPD (Ball et al., 2023): REDQ with layer norm in its critics, and half of each batch from a dataset."""

from typing import Any

from noeira_cli.agents.base import Problem
from noeira_cli.agents.sac import SAC
from noeira_cli.networks.factory import Networks


class RLPD(SAC):
    """Its target entropy is by default half of SAC's."""

    needs_dataset, dataset_share = "to start", 0.5

    def __init__(self, problem: Problem, networks: Networks, target_entropy: float | None = None, **sac: Any) -> None:
        entropy = -problem.action_size / 2 if target_entropy is None else target_entropy
        super().__init__(problem, networks.with_layer_norm_critics(), target_entropy=entropy, **sac)
