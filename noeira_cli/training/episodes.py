"""Turns the training environments' totals for a log interval into logged metrics."""

import numpy as np

from noeira_cli.envs.env import Totals
from noeira_cli.envs.multi_agent import Lineup
from noeira_cli.envs.task import SUCCESSES
from noeira_cli.errors import RunError
from noeira_cli.runs.rows import Row

# A run fails when more than this share of its steps, and at least this many, diverge in one log interval.
DIVERGED_SHARE, DIVERGED_COUNT = 0.05, 10


def totals_row(totals: Totals, steps: int, lineup: Lineup | None) -> Row:
    """Compute the mean reward, episode return and length. With many agents, they average over each policy's agents."""
    row: Row = {"mean_reward": totals.reward / steps}
    if totals.episodes:
        row["episode_return"] = totals.episode_return / totals.episodes
        row["episode_length"] = totals.episode_length / totals.episodes
    if totals.by_agent is not None and lineup is not None:
        rewards, returns = totals.by_agent
        row["mean_reward"] = lineup.mean(rewards) / steps
        if totals.episodes:
            row["episode_return"] = lineup.mean(returns) / totals.episodes
            row |= {f"{tag}/episode_return": lineup.mean(returns, tag) / totals.episodes for tag in lineup.tags}
    if totals.diverged:
        row["diverged"] = int(totals.diverged)
    return row


def metrics_row(by_rank: list[dict[str, list[float]]], episodes: float) -> Row:
    """Average each of the task's metrics over all ranks, from their sums and counts. One with no values is omitted.

    Once any of the `episodes` has said whether it succeeded, those that did not say count as failures.
    """
    totals = {name: np.sum([own[name] for own in by_rank], axis=0).tolist() for name in by_rank[0]}
    successes, reported = totals.pop(SUCCESSES, (0, 0))
    row = {"success_rate": successes / episodes} if reported and episodes else {}
    return row | {f"task/{name}": total / count for name, (total, count) in totals.items() if count}


def fail_if_diverging(totals: Totals, steps: int, last_step: int) -> None:
    """Raise if the simulation diverged in too many of the interval's `steps`."""
    diverged = int(totals.diverged)
    if diverged >= DIVERGED_COUNT and diverged > DIVERGED_SHARE * steps:
        raise RunError(
            f"{diverged} of the {steps} steps up to step {last_step} diverged: the simulation blew up, "
            "or an observation or reward was non-finite. Check the task with noeira check-env, and try a "
            "smaller time step or weaker actuators."
        )
