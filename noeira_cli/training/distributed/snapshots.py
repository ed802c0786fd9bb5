"""Moves a run's state between its ranks: the leader's first weights, and checkpoints. Replays go a piece at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from noeira_cli.errors import UsageError
from noeira_cli.networks import replicas
from noeira_cli.runs import upgrade
from noeira_cli.runs.checkpoints import PIECE_BYTES, ReplayBytes, on_cpu
from noeira_cli.training.collector import Collector
from noeira_cli.training.distributed.ranks import PATIENCE, Ranks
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


def gather_states(collector: Collector, ranks: Ranks) -> list[dict[str, Any]]:
    """Give the leader each follower's state, without the agents, which are the same on every rank."""
    state, shared = ({}, {}) if ranks.leads else (collector.state_dict(), collector.agent_state())
    return ranks.gather(on_cpu({name: value for name, value in state.items() if name not in shared}))[1:]


def gather_replays(tensors: Sequence[Tensor], ranks: Ranks) -> ReplayBytes:
    """Stream all ranks' replay tensors to the leader. Every rank must exhaust `pieces`: that sends a follower's."""
    own = list(_pieces(tensors))
    listed = ranks.gather(([list(tensor.shape) for tensor in tensors], [len(piece) for piece in own]))

    def pieces() -> Iterator[Tensor]:
        for piece in own:
            if ranks.leads:
                yield piece.cpu()
            else:
                dist.send(piece.cpu(), 0)
        for rank, (_, sizes) in enumerate(listed[1:], 1):
            yield from (_receive(size, rank) for size in sizes)

    return ReplayBytes([shape for shapes, _ in listed for shape in shapes], sum(sum(s) for _, s in listed), pieces())


def restore_states(collector: Collector, checkpoint: dict[str, Any] | None, ranks: Ranks) -> None:
    """Load the leader's checkpoint on every rank. A follower that has no state in it keeps its fresh environments."""
    states = None
    if checkpoint is not None:
        own = checkpoint["state"]
        learned = {name: value for name, value in own.items() if name.startswith("learner.")}
        states = [own, *(learned | theirs for theirs in checkpoint["ranks"] or [{}] * (ranks.size - 1))]
    collector.load_state_dict(upgrade.state(ranks.scatter(states), collector), strict=ranks.leads)
    collector.synchronise()


def restore_replays(tensors: Sequence[Tensor], source: tuple[Path, int] | None, ranks: Ranks) -> None:
    """Fill every rank's tensors. On the leader, `source` is the replay file and the bytes of data in it."""
    own = list(_pieces(tensors))
    listed = ranks.gather([len(piece) for piece in own])
    if source is None:
        for piece in own:
            piece.copy_(_receive(len(piece), 0))
        return
    path, stored_bytes = source
    if stored_bytes != sum(map(sum, listed)):
        raise UsageError(f"{path} does not fit this task. Use the files that the run was trained with.")
    with path.open("rb") as file:
        for rank, sizes in enumerate(listed):
            for index, size in enumerate(sizes):
                data = torch.empty(size, dtype=torch.uint8)
                file.readinto(data.numpy().data)
                if rank:
                    dist.send(data, rank)
                else:
                    own[index].copy_(data)


def _receive(size: int, rank: int) -> Tensor:
    data = torch.empty(size, dtype=torch.uint8)
    dist.recv(data, rank)
    return data


def _pieces(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        if tensor.numel():
            yield from tensor.view(-1).view(torch.uint8).split(PIECE_BYTES)
