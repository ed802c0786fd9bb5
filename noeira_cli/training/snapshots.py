"""Moves a run's state between its ranks and the leader's checkpoint. The replays go a piece at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from noeira_cli.errors import UsageError
from noeira_cli.training import checkpoint as fmt
from noeira_cli.training.collector import Collector
from noeira_cli.training.ranks import Ranks


def own_states(collector: Collector, ranks: Ranks) -> list[dict[str, Any]]:
    """For the leader: what each follower holds besides the agents, which are the same everywhere."""
    state = {} if ranks.leads else collector.state_dict()
    return ranks.gather(fmt.on_cpu({name: value for name, value in state.items() if ".agent." not in name}))[1:]


def gather_bulk(tensors: Sequence[Tensor], ranks: Ranks) -> fmt.Bulk:
    """Every rank's tensors in turn. Each rank must read `pieces` to its end, which is what sends a follower's."""
    own = list(_pieces(tensors))
    listed = ranks.gather(([list(tensor.shape) for tensor in tensors], [len(piece) for piece in own]))

    def pieces() -> Iterator[Tensor]:
        for piece in own:
            if ranks.leads:
                yield piece.cpu()
            else:
                ranks.send(piece.cpu(), 0)
        for rank, (_, sizes) in enumerate(listed[1:], 1):
            yield from (ranks.receive(size, rank) for size in sizes)

    return fmt.Bulk([shape for shapes, _ in listed for shape in shapes], sum(sum(s) for _, s in listed), pieces())


def restore_state(collector: Collector, checkpoint: fmt.Checkpoint | None, ranks: Ranks) -> None:
    """Load the leader's checkpoint. A follower that has no part in it keeps its fresh environments."""
    states = None
    if checkpoint is not None:
        learned = {name: value for name, value in checkpoint["state"].items() if name.startswith("learner.")}
        followers = checkpoint.get("ranks") or [{}] * (ranks.size - 1)
        states = [checkpoint["state"], *(learned | own for own in followers)]
    state = ranks.deal(states)
    collector.load_state_dict(state, strict=ranks.leads)
    collector.synchronise()


def restore_bulk(tensors: Sequence[Tensor], path: Path | None, ranks: Ranks) -> None:
    """Fill every rank's tensors from the leader's file."""
    own = list(_pieces(tensors))
    listed = ranks.gather([len(piece) for piece in own])
    if path is None:
        for piece in own:
            piece.copy_(ranks.receive(len(piece), 0))
        return
    if path.stat().st_size != sum(map(sum, listed)) + fmt.CHECKSUM_BYTES:
        raise UsageError(f"{path} does not fit this task. Use the files that the run was trained with.")
    with path.open("rb") as file:
        for rank, sizes in enumerate(listed):
            for index, size in enumerate(sizes):
                data = torch.empty(size, dtype=torch.uint8)
                file.readinto(data.numpy().data)
                if rank:
                    ranks.send(data, rank)
                else:
                    own[index].copy_(data)


def _pieces(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        if tensor.numel():
            yield from tensor.view(-1).view(torch.uint8).split(fmt.PIECE_BYTES)
