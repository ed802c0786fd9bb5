"""Estimates a run's memory, so that what cannot fit is refused before it is allocated."""

import os
import re
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from noeira_cli.config.validate import Config
from noeira_cli.datasets.dataset import Dataset
from noeira_cli.envs.env import Env
from noeira_cli.errors import UsageError, log
from noeira_cli.job.choices import Job
from noeira_cli.job.env import stepping_device
from noeira_cli.job.learner import build_learner
from noeira_cli.networks.factory import Network
from noeira_cli.system.devices import CPU
from noeira_cli.system.memory import available
from noeira_cli.system.yaml_files import leaves


def refuse_if_too_large(job: Job, sample: Env, network: Network | None, cap: float, dataset: Dataset | None) -> None:
    """Raise if the run would exceed free memory or `cap` bytes. `sample` is a small env of the same task."""
    config = job.config | {"env": job.config["env"] | {"physics": job.backend.name}}
    for place, needs in estimate(config, sample, network, job.machine.device, dataset).items():
        _refuse(needs, place, cap)


def estimate(
    config: Config, sample: Env, network: Network | None, device: torch.device, dataset: Dataset | None = None
) -> dict[torch.device, dict[str, int]]:
    """Return the bytes that the run needs on the host and on `device`, by the setting that decides each part."""
    try:
        with torch.device("meta"):
            learner = build_learner(config, sample, network, torch.device("meta"), dataset)
    except (RuntimeError, NotImplementedError, TypeError) as error:
        if "overflow" in str(error).lower():
            key = _largest_network_setting(config)[0]
            raise UsageError(f"No machine has the memory for this run. Lower {key} or replay.capacity.") from None
        log.warning("The run's memory is not estimated, because its network cannot be sized without being built.")
        return {}

    num_envs = config["env"]["num_envs"]
    per_env = _bytes(sample.buffers()) // sample.num_envs + 64 * sample.observation_size
    per_env += sample.task.working_bytes + sample.simulator.bytes_per_env()
    needs: Counter[str] = Counter()
    size_key, size = _largest_network_setting(config)
    host: Counter[str] = Counter() if device.type == "cuda" else needs
    envs_on_host = stepping_device(sample, config["env"]["physics"], num_envs, device) == CPU
    (host if envs_on_host else needs)["env.num_envs"] += num_envs * per_env
    for part in learner.agent_learners():
        agent, replay = part.agent, part.replay
        units = sum(p.numel() // max(p.shape[-2], 1) for p in agent.parameters() if p.dim() > 1)
        units += sum(encoder.activations for encoder in agent.image_encoders()[:1])
        needs[replay.sized_by if part.collects else "the size of the dataset"] += _bytes(part.buffers()) - _bytes(
            agent.buffers()
        )
        host[replay.sized_by] += _bytes(replay.saved_tensors()[:1]) if agent.layout.offload else 0
        # Gradients, and a copy while saving, come on top of the weights and moments.
        needs[size_key] += 2 * _bytes(agent.state_dict().values())
        # Activations grow with both the rows and the network, so the larger of those two numbers gets the blame.
        needs["env.num_envs" if agent.layout.copies > size else size_key] += 8 * units * agent.layout.copies
        for key, rows in agent.workloads().items():
            needs[key if rows > size else size_key] += 8 * rows * units
            needs[key] += 16 * rows * agent.layout.observation_size
    local = int(os.environ.get("LOCAL_WORLD_SIZE", config["trainer"]["processes"]))  # ranks share the host's memory
    return {device: needs} | {CPU: {key: local * size for key, size in host.items()}}


def _largest_network_setting(config: Config) -> tuple[str, int]:
    """Find the setting that sizes the networks most, and its value: for a list of layers, the widest."""
    sizes = {"network.hidden": 0}
    for key, value in leaves(config):
        if re.search(r"(^|\.)(network\.\w+|agent\.(critics|rnn_size|num_bins))$", key):
            numbers = [one for one in (value if isinstance(value, list) else [value]) if type(one) is int]
            sizes[key] = max(numbers, default=0)
    return max(sizes.items(), key=lambda item: item[1])


def _refuse(needs: dict[str, int], device: torch.device, cap: float) -> None:
    total, free = sum(needs.values()), min(available(device), cap)
    if total > free:
        key = max(needs, key=lambda name: needs[name])
        raise UsageError(
            f"This run needs about {total / 1e9:,.1f} GB of memory on {device}, and {free / 1e9:,.1f} GB is free. "
            f"Lower {key}, which accounts for {needs[key] / 1e9:,.1f} GB."
        )


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
