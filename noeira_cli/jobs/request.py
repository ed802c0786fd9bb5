"""What a `noeira train` command asks for, by its arguments and the `hydra:` blocks of its YAML files together."""

from collections.abc import Sequence
from dataclasses import dataclass

from noeira_cli.config import overrides
from noeira_cli.config.compose import plain_errors, read_hydra_block
from noeira_cli.config.hydra_block import HydraBlock, is_hydra_key
from noeira_cli.config.sources import Sources
from noeira_cli.errors import UsageError

AS_ONE_JOB = ("hydra.mode=RUN", "hydra.run.dir=''")
"""With these arguments, a config composes as one of a multirun's jobs, whatever its `hydra:` block says."""


@dataclass(frozen=True)
class Request:
    """`block` is None where only built-in files are involved, which have none."""

    arguments: Sequence[str]
    sources: Sources
    block: HydraBlock | None

    @classmethod
    def of(cls, arguments: Sequence[str], sources: Sources) -> "Request":
        """Read the `hydra:` block that these arguments lead to."""
        (own, rest), given = _hydra_and_rest(arguments), overrides.given(arguments)
        if overrides.resumed_run(arguments) is not None:  # a saved run takes nothing from the YAML groups
            return cls(arguments, sources, read_hydra_block(own, Sources(sources.groups_folder)) if own else None)
        if not (own or sources.folder or overrides.names_a_file("experiment", given.get("experiment", ""))):
            return cls(arguments, sources, None)
        choices = overrides.choices(rest, sources.files)
        first = [values[0] for values in choices]
        block = read_hydra_block([*first, *own], sources)
        for index, values in enumerate(choices):
            for other in values[1:] if overrides.split(values[0])[0] == "experiment" else ():
                theirs = read_hydra_block([*first[:index], other, *first[index + 1 :], *own], sources)
                if _shared_settings(theirs) != _shared_settings(block):
                    raise UsageError(f"{values[0]} and {other} have different hydra: blocks. Run them separately.")
        return cls(arguments, sources, block)

    @property
    def choices(self) -> list[list[str]]:
        """The values of each argument of a multirun. The command line's replace those of `sweeper.params`."""
        given = overrides.given(self.arguments)
        own, rest = _hydra_and_rest(self.arguments)
        params = [one for one in (self.block.params if self.block else ()) if overrides.split(one)[0] not in given]
        swept = overrides.choices([*params, *rest], self.sources.files)
        composed = self.block is not None and overrides.resumed_run(self.arguments) is None
        return swept + [[argument] for argument in ((*own, *AS_ONE_JOB) if composed else ())]

    @property
    def sweep_dir(self) -> str | None:
        """The folder that the block asks for."""
        with plain_errors(self.sources):
            return (
                self.block.folder("sweep") if self.block and "run_dir" not in overrides.given(self.arguments) else None
            )


def _hydra_and_rest(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    own = [argument for argument in arguments if is_hydra_key(overrides.split(argument)[0])]
    return own, [argument for argument in arguments if argument not in own]


def _shared_settings(block: HydraBlock) -> dict[str, object]:
    return {key: value for key, value in block.settings.items() if key != "hydra.run.dir"} | {"": block.launcher}
