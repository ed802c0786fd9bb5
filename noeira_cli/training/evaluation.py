"""How policies are scored."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from noeira_cli.envs.env import Env
from noeira_cli.randomness import derive_seed, stream
from noeira_cli.training.gpu_evaluation import GpuPlanner
from noeira_cli.training.policies import Acting, TeamPolicy

MAX_EVAL_ENVS = 64


@torch.no_grad()
def run_episodes(
    policy: nn.Module,
    env: Env,
    episodes: int,
    seed: int,
    watch: Callable[[], None] | None = None,
    check: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Score the policy. `watch` is called at every step of the first episode, and `check` at every step.

    Each environment gets its quota of episodes in advance: taking the first to finish would favour short ones.
    """
    quota = [len(range(index, episodes, env.num_envs)) for index in range(env.num_envs)]
    finished: list[list[tuple[list[float], int]]] = [[] for _ in quota]
    returns = torch.zeros(env.reward_shape, dtype=torch.float64).view(env.num_envs, -1)
    lengths, remaining = torch.zeros(env.num_envs, dtype=torch.int64), episodes
    reset_memory = policy.reset if isinstance(policy, Acting | GpuPlanner) else lambda mask=None: None
    reset_memory()
    obs, device = env.reset(derive_seed(seed, "evaluation")), getattr(policy, "device", None)
    with stream(seed, "evaluation policy", device=device if isinstance(device, torch.device) else None):
        while remaining:
            if watch is not None and not finished[0]:
                watch()
            if check is not None:
                check()
            step = env.step(policy(obs))
            obs = step.obs
            reset_memory(step.endings()[1])
            returns += step.reward.cpu().view_as(returns)
            lengths += 1
            for index in (step.terminated | step.truncated).nonzero().flatten().tolist():
                if len(finished[index]) < quota[index]:
                    finished[index].append((returns[index].tolist(), int(lengths[index])))
                    remaining -= 1
                returns[index], lengths[index] = 0, 0
    reset_memory()
    results = [finished[episode % env.num_envs][episode // env.num_envs] for episode in range(episodes)]
    by_agent, steps = zip(*results, strict=True)
    if not isinstance(policy, TeamPolicy):
        return _statistics([statistics.fmean(row) for row in by_agent]) | {"lengths": list(steps)}
    lineup = policy.lineup
    each = {tag: _statistics([lineup.mean(row, tag) for row in by_agent]) for tag in lineup.tags}
    return _statistics([lineup.mean(row) for row in by_agent]) | {"lengths": list(steps), "policies": each}


def _statistics(scores: list[float]) -> dict[str, Any]:
    return {"mean_return": statistics.fmean(scores), "std_return": statistics.pstdev(scores), "returns": scores}
