"""A sweep's options, search space and starting config, saved in its folder so that it can be resumed."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from noeira_cli.config import overrides
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import Config, choices_where, class_of, validate
from noeira_cli.errors import UsageError
from noeira_cli.job.learner import try_agent_on_env
from noeira_cli.runs import upgrade
from noeira_cli.runs.folder import SWEEP, refuse_if_used, without_location
from noeira_cli.runs.trust import admit
from noeira_cli.settings import Count
from noeira_cli.studies import space as spaces
from noeira_cli.studies.experiment import varied
from noeira_cli.studies.multirun import Request
from noeira_cli.studies.space import Dimension
from noeira_cli.system import imports, yaml_files
from noeira_cli.system.files import write_text
from noeira_cli.system.paths import user_path

FILE = SWEEP
EVALUATIONS = 10
"""The minimum number of evaluations in a trial, so that pruning has a curve to judge."""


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
        """Return the starting config with these settings applied, validated."""
        return validate(without_location(varied(self.start, settings)))

    def reachable(self) -> list[Config]:
        """The start, and the start with each end or choice of each dimension, none of them validated."""
        ends = [{key: value} for key, dimension in self.space.items() for value in dimension.extremes()]
        return [self.start, *(varied(self.start, settings) for settings in ends)]

    def holds(self, settings: dict[str, Any]) -> bool:
        """Whether the search could have chosen these settings, as far as their keys and their text go."""
        return all(
            key in self.space and (isinstance(value, int | float) or value in (self.space[key].values or ()))
            for key, value in settings.items()
        )

    def save(self, folder: Path) -> None:
        """Write sweep.yaml."""
        space = {key: dimension._asdict() for key, dimension in self.space.items()}
        write_text(folder / FILE, yaml_files.dump({"sweep": asdict(self.options), "space": space, "start": self.start}))


def choose_plan(options: dict[str, Any], arguments: list[str], sources: SearchPath) -> tuple[SweepPlan, Path | None]:
    """Return the plan saved in `resume=` or `run_dir=`, or else a new one, and that folder if one was named."""
    if (named := overrides.given(arguments)).get("resume") == "auto":  # with a run_dir, a sweep continues anyway
        del named["resume"]
        if not named.get("run_dir"):
            raise UsageError("resume=auto needs run_dir=FOLDER, so that every attempt finds the same sweep.")
    if named.get("resume") == "":
        raise UsageError("resume= needs a sweep's folder.")
    rest = [argument for argument in arguments if overrides.split(argument)[0] not in ("resume", "run_dir", "trust")]
    request = Request.of([*rest, *(one for one in arguments if one.startswith("trust="))], sources)
    if request.block and request.block.params:
        raise UsageError("hydra.sweeper.params is for noeira train -m. A sweep's search space is sweep.space=FILE.")
    if "${" in named.get("run_dir", "") and "resume" not in named:
        named["run_dir"] = resolve([one for one in arguments if not one.startswith("resume=")], sources)["run_dir"]
    folder = user_path(place) if (place := named.get("resume") or named.get("run_dir") or request.sweep_dir) else None
    consent = ["trust=true"] if named.get("trust") == "true" else []
    if folder is None or not ("resume" in named or (folder / FILE).exists()):
        if folder is not None:
            refuse_if_used(folder)
        return new_plan(Options(**options), [*rest, *consent], sources), folder

    # A user who repeats the original arguments has named the code that the sweep runs, so it is trusted.
    again = new_plan(Options(**options), [*rest, *consent], sources) if rest or "resume" not in named else None
    saved = saved_plan(folder, trust=again is not None or bool(consent))
    changed = replace(saved.options, **options)
    differs = changed.space != saved.options.space
    if again is not None:  # `tuned` only says where the values came from
        differs = (again.start | {"tuned": None}, again.space) != (validate(saved.start | {"tuned": None}), saved.space)
    if differs or changed.method != saved.options.method:
        raise UsageError(
            f"{folder} holds a sweep with other settings. To go on with it, give only resume= and, if you like, "
            "sweep.trials=, sweep.prune= and jobs=. Or choose another run_dir."
        )
    return replace(saved, options=changed), folder


def new_plan(options: Options, arguments: list[str], sources: SearchPath) -> SweepPlan:
    """Plan a sweep. A key in `arguments` is fixed in the agent's own space, but is only the start in a user's."""
    start = resolve(arguments, sources)
    try_agent_on_env(start)
    named = {overrides.split(argument)[0] for argument in arguments}
    space = spaces.read(spaces.find(options.space or _default_space(start, sources), sources))
    if options.space is None:
        if options.method == "pareto":  # without a choice of length, every trial would cost about the same
            shortest = max(start["total_steps"] // 8, 2 * start["trainer"]["learning_starts"], 1)
            if shortest < start["total_steps"]:
                space["total_steps"] = Dimension("integer", shortest, start["total_steps"])
        space = {key: dimension for key, dimension in space.items() if key not in named - {"total_steps"}}
        if not space:
            raise UsageError("Every setting in the agent's search space is fixed. Drop some, or give sweep.space=FILE.")
    if options.prune and "trainer.eval_every" not in named:
        interval = max(1, start["total_steps"] // EVALUATIONS)
        start["trainer"]["eval_every"] = min(start["trainer"]["eval_every"] or interval, interval)
    plan = SweepPlan(options, without_location(start), space)
    for key, dimension in space.items():
        if "." not in key and key not in ("total_steps", "seed"):
            raise UsageError(f"The search space cannot vary {key}. Name a setting, like agent.gamma.")
        for value in dimension.extremes():
            try:
                plan.config({key: value})
            except UsageError as error:
                raise UsageError(f"The search space reaches {key}={value}, which cannot run. {error}") from None
    return plan


def _default_space(start: Config, sources: SearchPath) -> str:
    """The agent's name or, for a user's agent with no space of its own, that of the built-in one that it extends."""
    name, own = start["agent"]["name"], class_of("agent", start)
    parents = choices_where("agent", lambda parent: issubclass(own, parent))
    if name in sources.files("search") or not parents or imports.is_noeiras(start["agent"]["_target_"]):
        return name
    tuned = (start["tuned"] or "").partition("/")[0]
    return tuned if tuned in parents else parents[-1]


def saved_plan(folder: Path, trust: bool) -> SweepPlan:
    """Load the plan in a sweep's folder. As with a checkpoint, one that names outside code needs `trust`."""
    if not (folder / FILE).is_file():
        raise UsageError(f"There is no sweep in {folder}. Give the folder that holds {FILE}.")
    saved = yaml_files.read_literal(folder / FILE)
    try:
        plan = SweepPlan(Options(**saved["sweep"]), saved["start"], spaces.parse(saved["space"]))
        reachable = plan.reachable()
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{folder / FILE} is damaged. Restore it from a copy, or start a new sweep.") from None
    for config in reachable:
        admit(config, {"trust": str(trust)}, str(folder / FILE))
    return replace(plan, start=upgrade.versions(upgrade.config(plan.start)))
