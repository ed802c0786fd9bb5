"""Estimates a run's memory, so that what cannot fit is refused before it is allocated."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from noeira_cli.agents.base import Agent
from noeira_cli.envs.env import Env
from noeira_cli.errors import UsageError

_GYMNASIUM_ENV_BYTES = 50_000


def refuse_if_too_large(
    sample: Env, num_envs: int, agent: Agent, replay: nn.Module, device: torch.device, on_host: bool
) -> None:
    """`sample` is a small env of the same task; `agent` and `replay` are on the meta device."""
    units = sum(
        parameter.numel() // max(parameter.shape[-2], 1) for parameter in agent.parameters() if parameter.dim() > 1
    )
    per_env = _bytes(sample.buffers()) // sample.num_envs + 64 * sample.observation_size + 8 * units
    if physics := getattr(sample.task, "physics", None):
        per_env += physics.bytes_per_simulation()
    elif sample.task.external:
        per_env += _GYMNASIUM_ENV_BYTES
    needs = {
        "replay.capacity": _bytes(replay.buffers()),
        # Gradients, and a copy while saving, come on top of the weights and moments.
        "network.hidden": 2 * _bytes(agent.state_dict().values()),
        "agent.batch_size": 4 * agent.batch_size * (2 * units + 4 * sample.observation_size),
    }
    envs = {"env.num_envs": num_envs * per_env}
    if device.type == "cuda" and on_host:
        _refuse(envs, torch.device("cpu"))
        envs = {}
    _refuse(needs | envs, device)


def _refuse(needs: dict[str, int], device: torch.device) -> None:
    total, free = sum(needs.values()), available(device)
    if total > free:
        key = max(needs, key=lambda name: needs[name])
        raise UsageError(
            f"This run needs about {total / 1e9:,.1f} GB of memory on {device}, and {free / 1e9:,.1f} GB is free. "
            f"Lower {key}, which accounts for {needs[key] / 1e9:,.1f} GB."
        )


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def available(device: torch.device) -> int:
    """Free bytes on the device. In a container, its limit counts too."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file, pattern, unit in (
        ("/proc/meminfo", r"MemAvailable:\s*(\d+)", 1024),
        ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),
        ("/sys/fs/cgroup/memory/memory.limit_in_bytes", r"(\d+)", 1),
    ):
        if os.access(file, os.R_OK) and (found := re.search(pattern, Path(file).read_text())):
            limits.append(int(found[1]) * unit)
    return min(limits)
