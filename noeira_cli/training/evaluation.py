"""Policies as users get them, and how they are scored."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from noeira_cli.envs import spaces
from noeira_cli.envs.env import Env
from noeira_cli.errors import UsageError
from noeira_cli.randomness import derive_seed, stream

MAX_EVAL_ENVS = 64


class Policy(nn.Module):
    """Raw observations, [B, O] or a dict of [B, ...], to deterministic actions in the task's units."""

    def __init__(self, greedy: nn.Module, observation_space: Space, action_space: Space) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.observation_size = spaces.observation_size(observation_space)
        self.greedy = greedy
        self.actions = spaces.actions_for(action_space).to(self.device)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.greedy.parameters()).device

    def forward(self, obs: Any) -> Tensor:
        raw = self._tensors(obs)
        flat = spaces.flatten(self.observation_space, raw)
        if flat.shape[1] != self.observation_size:
            raise UsageError(f"The policy takes a batch of observations, [B, {self.observation_size}].")
        return self.actions(self.greedy(flat))

    def _tensors(self, obs: Any) -> Any:
        if isinstance(obs, Mapping):
            return {key: self._tensors(value) for key, value in obs.items()}
        return torch.as_tensor(obs, device=self.device)


@torch.no_grad()
def run_episodes(
    policy: nn.Module, env: Env, episodes: int, seed: int, watch: Callable[[], None] | None = None
) -> dict[str, Any]:
    """Score the policy. `watch` is called at every step of the first episode.

    Episodes are dealt to the environments beforehand: taking the first to finish would favour falls.
    """
    quota = [len(range(index, episodes, env.num_envs)) for index in range(env.num_envs)]
    finished: list[list[tuple[float, int]]] = [[] for _ in quota]
    returns, lengths = torch.zeros(env.num_envs, dtype=torch.float64), torch.zeros(env.num_envs, dtype=torch.int64)
    remaining = episodes
    obs = env.reset(derive_seed(seed, "evaluation"))
    with stream(seed, "evaluation policy"):
        while remaining:
            if watch is not None and not finished[0]:
                watch()
            step = env.step(policy(obs))
            obs = step.obs
            returns += step.reward.cpu()
            lengths += 1
            for index in (step.terminated | step.truncated).nonzero().flatten().tolist():
                if len(finished[index]) < quota[index]:
                    finished[index].append((float(returns[index]), int(lengths[index])))
                    remaining -= 1
                returns[index], lengths[index] = 0, 0
    results = [finished[episode % env.num_envs][episode // env.num_envs] for episode in range(episodes)]
    scores = [score for score, _ in results]
    return {
        "mean_return": statistics.fmean(scores),
        "std_return": statistics.pstdev(scores),
        "returns": scores,
        "lengths": [length for _, length in results],
    }
