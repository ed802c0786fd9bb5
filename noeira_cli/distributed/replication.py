"""Keeps the ranks' agents identical: they start from the leader's weights, and then share their gradients."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from noeira_cli.distributed.ranks import Ranks
from noeira_cli.distributed.rendezvous import PATIENCE
from noeira_cli.errors import UsageError
from noeira_cli.networks import replicas
from noeira_cli.training.engine import Engine


@contextlib.contextmanager
def replicated(engine: Engine, ranks: Ranks) -> Iterator[None]:
    """Broadcast the leader's agents, and average gradients across ranks in the block. Every rank must enter it."""
    on_gpu = engine.device.type == "cuda"
    if ranks.highest(int(on_gpu)) != on_gpu:
        raise UsageError(f"Rank {ranks.rank} found no GPU, and others did. Run noeira doctor there, or use device=cpu.")
    group = dist.new_group(backend="nccl" if on_gpu else "gloo", timeout=PATIENCE)
    for tensor in engine.collector.agent_state().values():
        dist.broadcast(tensor, 0, group)
    try:
        with replicas.sharing(group):
            yield
        if on_gpu:  # not after an error: the device may be waiting for a rank that is dead
            torch.cuda.synchronize(engine.device)
    finally:
        engine.release()  # NCCL cannot end while a CUDA graph holds one of its calls
