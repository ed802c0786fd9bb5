"""What a sweep searches, and from where. It is kept in the sweep's folder, so that the sweep can go on."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from noeira_cli import yaml_files
from noeira_cli.build.env import reference_env
from noeira_cli.build.learner import refuse_misfit
from noeira_cli.config import overrides
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import Sources
from noeira_cli.config.validate import Config, validate
from noeira_cli.errors import UsageError
from noeira_cli.files import write_text
from noeira_cli.ranges import Count
from noeira_cli.runs.trust import foreign_code
from noeira_cli.tuning import space as spaces
from noeira_cli.tuning.space import Dimension
from noeira_cli.tuning.variation import varied

FILE = "sweep.yaml"
EVALUATIONS = 10
"""In a trial, at least, so that there is a curve to prune by."""


@dataclass(frozen=True)
class Options:
    """The `sweep.` keys."""

    trials: Count = 20
    method: Literal["random", "tpe", "pareto"] = "tpe"
    space: str | None = None
    prune: bool = True


@dataclass(frozen=True)
class SweepPlan:
    """Trial 0 runs `start` as it is. The others change it within `space`."""

    options: Options
    start: Config
    space: dict[str, Dimension]

    def config(self, settings: dict[str, Any]) -> Config:
        """The start with these settings, validated."""
        return validate(varied(self.start, settings))

    def save(self, folder: Path) -> None:
        """Write sweep.yaml."""
        space = {key: dimension._asdict() for key, dimension in self.space.items()}
        write_text(folder / FILE, yaml_files.dump({"sweep": asdict(self.options), "space": space, "start": self.start}))


def new_plan(options: Options, arguments: list[str], sources: Sources) -> SweepPlan:
    """A key among the arguments is held fixed in an agent's own space, and is the start in the user's."""
    start = resolve(arguments, sources)
    refuse_misfit(start, reference_env(start, 1))
    named = {overrides.split(argument)[0] for argument in arguments}
    space = spaces.read(spaces.find(options.space or start["agent"]["name"], sources))
    if options.space is None:
        if options.method == "pareto":  # without a choice of length, every trial would cost about the same
            shortest = max(start["total_steps"] // 8, 2 * start["trainer"]["learning_starts"], 1)
            if shortest < start["total_steps"]:
                space["total_steps"] = Dimension("integer", shortest, start["total_steps"])
        space = {key: dimension for key, dimension in space.items() if key not in named - {"total_steps"}}
        if not space:
            raise UsageError("Every setting in the agent's search space is fixed. Drop some, or give sweep.space=FILE.")
    if options.prune and "trainer.eval_every" not in named:
        often = max(1, start["total_steps"] // EVALUATIONS)
        start["trainer"]["eval_every"] = min(start["trainer"]["eval_every"] or often, often)
    plan = SweepPlan(options, start | {"run_dir": None}, space)
    for key, dimension in space.items():
        if "." not in key and key not in ("total_steps", "seed"):
            raise UsageError(f"The search space cannot vary {key}. Name a setting, like agent.gamma.")
        for value in dimension.extremes():
            try:
                plan.config({key: value})
            except UsageError as error:
                raise UsageError(f"The search space reaches {key}={value}, which cannot run. {error}") from None
    return plan


def saved_plan(folder: Path, trust: bool) -> SweepPlan:
    """The plan in a sweep's folder. Like a checkpoint, it runs no code of its own unless it is trusted."""
    if not (folder / FILE).is_file():
        raise UsageError(f"There is no sweep in {folder}. Give the folder that holds {FILE}.")
    saved = yaml_files.read_literal(folder / FILE)
    try:
        plan = SweepPlan(Options(**saved["sweep"]), saved["start"], spaces.parse(saved["space"]))
    except (KeyError, TypeError):
        raise UsageError(f"{folder / FILE} is damaged. Restore it from a copy, or start a new sweep.") from None
    reachable = [{key: value} for key, dimension in plan.space.items() for value in dimension.extremes()]
    for config in () if trust else (plan.start, *reachable):
        for key, value in foreign_code(config).items():
            raise UsageError(f"This sweep reaches outside noeira, with {key}={value}. If you trust it, add trust=true.")
    return plan
