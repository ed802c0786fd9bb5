"""Derives and checks PPO's batch and minibatch sizes. They count the steps of one policy's agents."""

from typing import Literal

from noeira_cli.errors import UsageError

Size = int | Literal["auto"]
AUTO_MINIBATCHES = 8


def rollout_sizes(copies: int, batch_size: Size, horizon: Size) -> tuple[int, int]:
    """Return the length in steps of a rollout and of a segment, for each of the `copies` that act in parallel."""
    if batch_size == "auto":
        if horizon == "auto":
            raise UsageError("agent.batch_size and agent.bptt_horizon cannot both be auto. Give one of them a number.")
        return horizon, horizon
    each = copies * (1 if horizon == "auto" else horizon)
    if batch_size % each:
        factors = f"the {copies:,} environments or agents" + ("" if horizon == "auto" else " × agent.bptt_horizon")
        other = "" if horizon == "auto" else ", or agent.bptt_horizon=auto"
        raise UsageError(
            f"agent.batch_size ({batch_size:,}) must be a multiple of {factors} ({each:,}). "
            f"Use agent.batch_size={max(1, round(batch_size / each)) * each}{other}."
        )
    return batch_size // copies, batch_size // copies if horizon == "auto" else horizon


def minibatch_sizes(batch: int, piece: int, minibatch: Size, most: int) -> tuple[int, int]:
    """Return how many pieces of `piece` steps form a minibatch, and how many chunks of at most `most` steps."""
    if most < piece:
        raise UsageError(f"agent.max_minibatch_size ({most:,}) must be at least agent.bptt_horizon ({piece:,}).")
    if minibatch == "auto":
        pieces = max(1, batch // piece // AUTO_MINIBATCHES)
        chunks = -(-pieces // (most // piece))
        return pieces // chunks * chunks, chunks
    if minibatch > batch:
        raise UsageError(
            f"agent.minibatch_size ({minibatch:,}) must be at most the batch ({batch:,}). "
            "Lower it, make it auto, or raise agent.batch_size, agent.bptt_horizon or env.num_envs."
        )
    key, chunk = ("minibatch_size", minibatch) if minibatch <= most else ("max_minibatch_size", most)
    if chunk % piece:
        raise UsageError(
            f"agent.{key} ({chunk:,}) must be a multiple of agent.bptt_horizon ({piece:,}), because an LSTM "
            f"and priorities draw whole segments. Use {max(1, chunk // piece) * piece}."
        )
    if minibatch % chunk:
        raise UsageError(
            f"agent.minibatch_size ({minibatch:,}) is above agent.max_minibatch_size ({most:,}), "
            f"so it must be a multiple of it. Use {minibatch // most * most}."
        )
    return minibatch // piece, minibatch // chunk
