"""Reads and writes Minari's data sets, through its library. It never downloads one."""

import shlex
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from noeira_cli.datasets.files import Arrays, library
from noeira_cli.errors import UsageError, first_line
from noeira_cli.spaces.parts import groups_in, observation_size, parts_of
from noeira_cli.system.files import MINARI


def episodes(name: str) -> Iterator[Arrays]:
    """Yield each episode under our names. A nested observation's arrays become groups, with choices one-hot."""
    minari = library("minari")
    try:
        dataset = minari.load_dataset(name)
        parts = parts_of(dataset.observation_space)
        for episode in dataset.iterate_episodes():
            arrays = {"action": episode.actions, "reward": episode.rewards, "terminated": episode.terminations}
            arrays = {key: np.asarray(array) for key, array in arrays.items()}
            arrays["truncated"] = np.arange(len(episode)) == len(episode) - 1
            for part in parts:
                seen, group = np.asarray(part.pick(episode.observations)), f"/{part.name}" if part.path else ""
                seen = part.encode(seen) if part.one_hot else seen
                arrays |= {f"obs{group}": seen[:-1], f"next_obs{group}": seen[1:]}
            yield arrays
    except FileNotFoundError:
        raise UsageError(f"it is not on this machine. Run: minari download {shlex.quote(name)}") from None
    except UsageError:
        raise
    except Exception as error:  # damage can surface as nearly any error
        raise UsageError(f"Minari cannot read it ({first_line(error)}).") from None


def action_space(name: str) -> Space:
    """That of a data set which `episodes` has read."""
    return library("minari").load_dataset(name).action_space


def refuse_unless_new(name: str) -> None:
    """Raise unless a data set of this name can be made."""
    try:
        library("minari.dataset.minari_dataset").parse_dataset_id(name)
    except UsageError as error:
        raise UsageError(f"record={MINARI}{name}: {error}") from None
    except (ValueError, TypeError):
        raise UsageError(f"record={MINARI}{name} needs a name and a version, as in {MINARI}robot/walk-v0.") from None
    if library("minari.storage").get_dataset_path(name).exists():
        raise UsageError(f"Minari has a data set named {name} already. Raise its version.")


def write(name: str, arrays: Arrays, observation_space: Space, action_space: Space, algorithm: str) -> None:
    """Save a recording as a new data set, without loss. It has no place for action masks."""
    minari, buffer_class = library("minari"), library("minari.data_collector").EpisodeBuffer
    groups = groups_in(observation_space)
    if groups:
        observation_space = spaces.Dict([(group.name, group.space) for group in groups])
    elif not isinstance(observation_space, spaces.Box):
        observation_space = spaces.Box(-np.inf, np.inf, (observation_size(observation_space),))

    def observed(rows: slice, group: str, space: Any) -> np.ndarray:
        both = [arrays[f"obs{group}"][rows], arrays[f"next_obs{group}"][rows][-1:]]
        return np.concatenate(both).reshape(-1, *space.shape).astype(space.dtype)

    ends, buffers = np.flatnonzero(arrays["terminated"] | arrays["truncated"]) + 1, []
    for rows in map(slice, [0, *ends[:-1]], ends):
        seen = {group.name: observed(rows, f"/{group.name}", group.space) for group in groups}
        buffers.append(
            buffer_class(
                observations=seen or observed(rows, "", observation_space),
                actions=arrays["action"][rows],
                rewards=arrays["reward"][rows],
                terminations=arrays["terminated"][rows],
                truncations=arrays["truncated"][rows],
            )
        )
    with warnings.catch_warnings(action="ignore"):  # it asks for an author, and for a Gymnasium id
        about = {"observation_space": observation_space, "action_space": action_space, "algorithm_name": algorithm}
        minari.create_dataset_from_buffers(name, buffers, **about, jpeg_encoding=False)
