"""The automatic choices that a run made for its kernels. A resume keeps them, since each one rounds differently."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from noeira_cli.training.settings import Switch


class Choices(NamedTuple):
    """Which of a run's kernels are compiled, and by what."""

    device: str | None
    """The type of the device that they were made for, if it is known."""
    compiled: dict[str, str | None]
    """Each compiled kernel, with its back end if it is compiled for a GPU."""
    decided_by: tuple[Switch, int] | None = None
    """For a checkpoint with no record of them: its `trainer.compile` and `total_steps`, from which they follow."""
    fell_back: tuple[str, ...] = ()
    """For such a checkpoint: the kernels that its run's summary lists as having failed to compile."""


def recorded(checkpoint: Mapping[str, Any], summary: Mapping[str, Any]) -> Choices:
    """Read the choices of the run that wrote `checkpoint`. `summary` is that run's, and may be empty."""
    if record := checkpoint.get("kernels"):
        return Choices(**record)
    config, place = checkpoint["config"], summary.get("devices", {}).get("learner")
    device = place and place.partition(":")[0]
    # A summary's `eager` proves nothing: it says so too after a start that had nothing left to train.
    compiled = [name for name, mode in summary.get("kernels", {}).items() if "compiled" in mode]
    fell_back = tuple(entry["kernel"] for entry in summary.get("fallbacks", ()) if "compiled" not in entry["ran"])
    backends: dict[str, str | None] = dict.fromkeys(compiled, "inductor" if device == "cuda" else None)
    return Choices(device, backends, (config["trainer"]["compile"], config["total_steps"]), fell_back)
