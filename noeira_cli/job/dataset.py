"""Opens the data that `dataset=` or `replay.preload` names: a file, a Minari data set or a run's replay."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from noeira_cli.config.validate import Config, class_arguments, class_of
from noeira_cli.datasets.dataset import Dataset
from noeira_cli.datasets.files import MASKS, Arrays
from noeira_cli.datasets.source import Source
from noeira_cli.envs.actions import actions_for
from noeira_cli.envs.env import Env
from noeira_cli.errors import UsageError, log
from noeira_cli.job.env import wrap
from noeira_cli.job.trained import LoadedCheckpoint
from noeira_cli.runs import checkpoints
from noeira_cli.training.distributed.ranks import Ranks
from noeira_cli.training.distributed.snapshots import restore_replays
from noeira_cli.training.learners.base import Learner
from noeira_cli.training.learners.off_policy import OffPolicyLearner

_RECORD = "Record episodes instead, with noeira eval checkpoint=RUN record=FILE.npz sample=true."


def source_for(key: str, place: str, trust: bool) -> Source:
    """The data at `place`, which the setting `key` names. With `trust`, a run may import its own agent."""
    if Path(place).is_dir() or Path(place).suffix == ".pt":
        chunks = functools.partial(_replay_of, Path(place), trust)
        return Source(f"{key}={place}", chunks, lambda: LoadedCheckpoint(place, (), trust).spaces_of(None)[1])
    return Source.of(key, place)


def env_of_data(config: Config, source: Source) -> Env:
    """For an env that cannot be played: one with the spaces that the data suggests."""
    task = class_of("env", config)(1, **class_arguments("env", config))
    task.observation_space, task.action_space = source.guess_spaces(task.action_bounds)
    return wrap(task, 1, config["env"]["max_episode_steps"])


def demonstrations(config: Config, env: Env, learner: Learner) -> Dataset | None:
    """What `replay.preload` puts into a new run's replay."""
    if config["resume"] or not (place := config["replay"].get("preload")):
        return None
    if not isinstance(learner, OffPolicyLearner):
        raise UsageError("replay.preload needs an agent that learns from a replay, such as agent=sac or agent=dqn.")
    data = Dataset(source_for("replay.preload", place, config["trust"]), env)
    if data.count > learner.replay.capacity:
        raise UsageError(f"{data.source.where} has {data.count:,} transitions. Raise replay.capacity to at least that.")
    return data


def refuse_other_data(dataset: Dataset | None, resumed: checkpoints.Opened) -> None:
    """Raise unless a resumed run has the data that it had."""
    if resumed.checkpoint["dataset"] != (dataset and dataset.digest):
        earlier = resumed.checkpoint["config"]["dataset"]
        fix = f"If {earlier} has moved, add dataset=NEW_PLACE." if earlier else "It had none: start a new run."
        raise UsageError(f"{resumed.path} was trained on other data, and cannot go on with this. {fix}")


def _replay_of(path: Path, trust: bool) -> Iterator[Arrays]:
    """Yield the transitions in a run's replay, each environment's in turn."""
    trained = LoadedCheckpoint(path, (), trust, with_replay=True)
    trained.check_sections("replay")
    config, replay_class = trained.config, class_of("replay", trained.config)
    if not getattr(replay_class, "gives_steps", False) or config["trainer"]["processes"] > 1:
        ranks = " on several ranks" * (config["trainer"]["processes"] > 1)
        raise UsageError(f"replay={config['replay']['name']}{ranks} cannot be read as transitions. {_RECORD}")
    if trained.replay is None or not trained.checkpoint["replay"]["bytes"]:
        raise UsageError(f"it has no replay of its own beside {trained.path.name}. {_RECORD}")
    layout = trained.agent().layout
    if layout.observations.images or layout.observations.earlier_size:
        raise UsageError(f"a replay of images or with env.history cannot be read as transitions. {_RECORD}")
    replay = replay_class(layout, **class_arguments("replay", config))
    if replay.span > 1 and (trained.checkpoint["progress"]["diverged"] or config["replay"].get("preload")):
        raise UsageError(f"its {replay.span}-step transitions have gaps, so they cannot be taken apart. {_RECORD}")
    replay.load_state_dict(trained.state("learner.replay."))
    tensors = replay.saved_tensors()  # they come first in its file
    restore_replays(tensors, (trained.replay, sum(tensor.nbytes for tensor in tensors)), Ranks())

    actions, mask_size, given = actions_for(trained.spaces_of(None)[1]), layout.observations.mask_size, 0
    for steps in replay.single_steps(layout.copies):
        fields: dict[str, Any] = {"action": actions(steps.action), "reward": steps.reward}
        fields |= {"terminated": steps.terminated, "truncated": steps.done}
        for kind, mask, obs in zip(("obs", "next_obs"), MASKS, (steps.obs, steps.next_obs), strict=True):
            if not isinstance(obs, torch.Tensor):
                fields |= {f"{kind}/{name}": group for name, group in obs.items()}
            else:
                fields |= {kind: obs[:, mask_size:]} | ({mask: obs[:, :mask_size]} if mask_size else {})
        given += len(steps.reward)
        yield {name: field.numpy() for name, field in fields.items()}
    if left_out := len(tensors[0]) - given:
        log.info(f"{path}: {left_out:,} of its {replay.span}-step transitions cannot be taken apart, and are left out")
