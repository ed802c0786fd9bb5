"""How policies are scored."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from noeira_cli.datasets.recording import Recorder
from noeira_cli.envs.env import Env
from noeira_cli.envs.task import SUCCESSES
from noeira_cli.evaluation.policies import Acting, GpuPlanner, TeamPolicy
from noeira_cli.system.progress import Countdown
from noeira_cli.system.randomness import derive_seed, stream

MAX_EVAL_ENVS = 64
UNSEEN_SEED = 2**64
"""No run can have this seed, so its episodes have picked no best.pt, stopped no run and won no sweep."""


@torch.no_grad()
def run_episodes(
    policy: nn.Module,
    env: Env,
    episodes: int,
    seed: int,
    watch: Callable[[], None] | None = None,
    check: Callable[[], None] | None = None,
    report: Callable[[str], None] | None = None,
    recorder: Recorder | None = None,
) -> dict[str, Any]:
    """Score the policy. `watch` is called at every step of the first episode, and `check` at every step.

    Each environment gets its quota of episodes in advance: taking the first to finish would favour short ones.
    While a long evaluation runs, `report` is given a line about its progress every few seconds.
    """
    quota = [len(range(index, episodes, env.num_envs)) for index in range(env.num_envs)]
    finished: list[list[tuple[list[float], int, bool, float]]] = [[] for _ in quota]
    returns = torch.zeros(env.reward_shape, dtype=torch.float64).view(env.num_envs, -1)
    lengths, remaining = torch.zeros(env.num_envs, dtype=torch.int64), episodes
    reset_memory = policy.reset if isinstance(policy, Acting | GpuPlanner) else lambda mask=None: None
    reset_memory()
    obs, device = env.reset(derive_seed(seed, "evaluation")), getattr(policy, "device", None)
    countdown = Countdown("evaluating", episodes, "episodes", report)
    counting = torch.tensor(quota, device=env.device) > 0
    with (
        _counting_only(env, counting),
        stream(seed, "evaluation policy", device=device if isinstance(device, torch.device) else None),
    ):
        while remaining:
            if watch is not None and not finished[0]:
                watch()
            if check is not None:
                check()
            countdown.update(episodes - remaining)
            mask = env.action_masks()
            mask = mask if mask is None or recorder is None else mask.clone()
            action = policy(obs, mask) if env.masked and isinstance(policy, Acting) else policy(obs)
            step = env.step(action)
            if recorder is not None:
                recorder.add(obs, mask, action, step, counting)
            obs = step.obs
            reset_memory(step.endings()[1])
            returns += env.scored(step.reward, step.diverged).cpu().view_as(returns)
            lengths += 1
            for index in (step.terminated | step.truncated).nonzero().flatten().tolist():
                if len(finished[index]) < quota[index]:
                    ending = bool(step.diverged[index]), float(env.metric_sums.success[index])
                    finished[index].append((returns[index].tolist(), int(lengths[index]), *ending))
                    remaining -= 1
                    counting[index] = len(finished[index]) < quota[index]
                returns[index], lengths[index] = 0, 0
    reset_memory()
    results = [finished[episode % env.num_envs][episode // env.num_envs] for episode in range(episodes)]
    by_agent, steps, diverged, successes = zip(*results, strict=True)
    sums = env.metric_sums.take()
    means = {name: total / count for name, (total, count) in sums.items() if count and name != SUCCESSES}
    counts = {"lengths": list(steps), "diverged": sum(diverged), "metrics": means}
    if any(map(math.isfinite, successes)):  # an episode that did not say, or that diverged, has failed
        won = [value for value, broke in zip(successes, diverged, strict=True) if math.isfinite(value) and not broke]
        counts["success_rate"] = sum(won) / episodes
    if not isinstance(policy, TeamPolicy):
        return _statistics([statistics.fmean(row) for row in by_agent], diverged) | counts
    lineup = policy.lineup
    each = {tag: _statistics([lineup.mean(row, tag) for row in by_agent], diverged) for tag in lineup.tags}
    return _statistics([lineup.mean(row) for row in by_agent], diverged) | counts | {"policies": each}


@contextmanager
def _counting_only(env: Env, mask: torch.Tensor) -> Iterator[None]:
    env.metric_sums.only = mask
    try:
        yield
    finally:
        env.metric_sums.only = None


def _statistics(returns: list[float], diverged: Sequence[bool]) -> dict[str, Any]:
    """Sum up the episodes. One that diverged counts as its return so far or the worst whole one, whichever is lower.

    Its own return would flatter it where rewards are costs, and leaving it out would flatter it where they are not.
    With no whole episode, every figure is None.
    """
    whole = [value for value, broke in zip(returns, diverged, strict=True) if not broke]
    if not whole:
        return {"mean_return": None, "std_return": None, "returns": [None] * len(returns)}
    worst = min(whole)
    scores = [min(value, worst) if broke else value for value, broke in zip(returns, diverged, strict=True)]
    return {"mean_return": statistics.fmean(scores), "std_return": statistics.pstdev(scores), "returns": scores}


def describe_divergence(diverged: int, episodes: int) -> str:
    """Say how many of an evaluation's episodes diverged, and what that did to its score."""
    effect = "Each counts as no better than the worst whole one." if diverged < episodes else "There is no score."
    cause = "the simulation blew up, or an observation or reward was non-finite"
    return f"{diverged:,} of the {episodes:,} evaluation episodes diverged: {cause}. {effect}"
