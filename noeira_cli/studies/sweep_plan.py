"""A sweep's plan: its options, space and starting configs, saved in its folder so that it can be resumed."""

import itertools
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from noeira_cli.config import overrides
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import Config, class_of, validate
from noeira_cli.errors import UsageError
from noeira_cli.job.learner import try_agent_on_env
from noeira_cli.runs import upgrade
from noeira_cli.runs.folder import SWEEP, refuse_if_used, without_location
from noeira_cli.runs.trust import admit
from noeira_cli.settings import Count, Natural
from noeira_cli.studies.experiment import varied
from noeira_cli.studies.multirun import Request
from noeira_cli.studies.search_space import Dimension, default_space, find_space, parse_space, read_space
from noeira_cli.system import yaml_files
from noeira_cli.system.files import user_path, write_text

EVALUATIONS = 10
"""The minimum number of evaluations in a trial, so that pruning has a curve to judge."""


@dataclass(frozen=True)
class Options:
    """The `sweep.` keys."""

    trials: Count = 20
    method: Literal["random", "tpe", "pareto"] = "tpe"
    space: str | None = None
    prune: bool = True
    finalists: Natural = 3
    final_seeds: Count = 3


@dataclass(frozen=True)
class SweepPlan:
    """Trial 0 runs `start` as it is. The others change it within `space`.

    Where arguments have several values, a trial is run on each of the `cases`, and `start` is the first.
    """

    options: Options
    start: Config
    space: dict[str, Dimension]
    cases: dict[str, Config] = field(default_factory=dict)
    """By the arguments that tell them apart."""

    @property
    def starts(self) -> dict[str, Config]:
        """The `cases`, or `start` alone, with no label."""
        return self.cases or {"": self.start}

    @property
    def tasks(self) -> dict[str, list[str]]:
        """The cases that differ only in their seed, by what they have in common."""
        tasks: dict[str, list[str]] = {}
        for case in self.starts:
            tasks.setdefault(re.sub(r"(^| )\+*seed=\d+", "", case).strip(), []).append(case)
        return tasks

    @property
    def fresh_seeds(self) -> range:
        """Those of the final runs. No trial has them."""
        searched = self.space["seed"].extremes() if "seed" in self.space else []
        first = int(max([*searched, *(start["seed"] for start in self.starts.values())])) + 1
        return range(first, first + self.options.final_seeds)

    def config(self, settings: dict[str, Any], case: str | None = None) -> Config:
        """Return the starting config, or a case's, with these settings applied, validated."""
        return validate(without_location(varied(self.start if case is None else self.starts[case], settings)))

    def reachable(self) -> list[Config]:
        """Each start, as it is and with each end or choice of each dimension, none of them validated."""
        ends = [{key: value} for key, dimension in self.space.items() for value in dimension.extremes()]
        return [varied(start, settings) for start in (self.start, *self.cases.values()) for settings in ({}, *ends)]

    def holds(self, settings: dict[str, Any]) -> bool:
        """Whether the search could have chosen these settings, as far as their keys and their text go."""
        return all(
            key in self.space and (isinstance(value, int | float) or value in (self.space[key].values or ()))
            for key, value in settings.items()
        )

    def save(self, folder: Path) -> None:
        """Write sweep.yaml."""
        space = {key: dimension._asdict() for key, dimension in self.space.items()}
        saved = {"sweep": asdict(self.options), "space": space, "start": self.start, "cases": self.cases}
        write_text(folder / SWEEP, yaml_files.dump(saved))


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
        first = overrides.choices(arguments, sources.files)
        named["run_dir"] = resolve([one[0] for one in first if not one[0].startswith("resume=")], sources)["run_dir"]
    folder = user_path(place) if (place := named.get("resume") or named.get("run_dir") or request.sweep_dir) else None
    consent = ["trust=true"] if named.get("trust") == "true" else []
    if folder is None or not ("resume" in named or (folder / SWEEP).exists()):
        if folder is not None:
            refuse_if_used(folder)
        return new_plan(Options(**options), [*rest, *consent], sources), folder

    # A user who repeats the original arguments has named the code that the sweep runs, so it is trusted.
    again = new_plan(Options(**options), [*rest, *consent], sources) if rest or "resume" not in named else None
    saved = saved_plan(folder, trust=again is not None or bool(consent))
    changed = replace(saved.options, **options)
    differs = changed.space != saved.options.space
    if again is not None:
        differs = (_comparable(again, again), again.space) != (_comparable(saved, again), saved.space)
    if differs or changed.method != saved.options.method:
        raise UsageError(
            f"{folder} holds a sweep with other settings. To go on with it, give only resume= and, if you like, "
            "sweep.trials=, sweep.prune=, the finals' keys and jobs=. Or choose another run_dir."
        )
    return replace(saved, options=changed), folder


def _comparable(plan: SweepPlan, newer: SweepPlan) -> dict[str, Config]:
    """Its starts, with the settings that have been added since. `tuned` only says where the values came from."""
    return {
        case: validate(upgrade.agent_settings(start, newer.start) | {"tuned": None})
        for case, start in plan.starts.items()
    }


def _cases(arguments: list[str], sources: SearchPath) -> dict[str, Config]:
    """A checked config for each combination of the arguments' values."""
    choices = overrides.choices(arguments, sources.files)
    swept = [index for index, values in enumerate(choices) if len(values) > 1]
    for key, values in (overrides.split(arguments[index]) for index in swept):
        if key.partition(".")[0] not in ("seed", "env", "dataset"):
            raise UsageError(
                f"{key}={values}: a trial can be scored on several values of seed, env and dataset. To search "
                f"over {key}, put it in sweep.space=FILE. For one list, write {key}=[{values}]."
            )
    cases = {" ".join(one[index] for index in swept): resolve(one, sources) for one in itertools.product(*choices)}
    for start in {repr(start["env"]): start for start in cases.values()}.values():
        if not class_of("env", start).playable:
            raise UsageError("A sweep scores its trials on an environment. Name one, as in env=hopper.")
        try_agent_on_env(start)
    return {case: without_location(start) for case, start in cases.items()}


def new_plan(options: Options, arguments: list[str], sources: SearchPath) -> SweepPlan:
    """Plan a sweep. A key in `arguments` is fixed in the agent's own space, but is only the start in a user's."""
    cases = _cases(arguments, sources)
    start = next(iter(cases.values()))
    named = {overrides.split(argument)[0] for argument in arguments}
    space = read_space(find_space(options.space, sources)) if options.space else default_space(start, sources)
    if options.space is None:
        if options.method == "pareto":  # without a choice of length, every trial would cost about the same
            shortest = max(start["total_steps"] // 8, 2 * start["trainer"]["learning_starts"], 1)
            if shortest < start["total_steps"]:
                space["total_steps"] = Dimension("integer", shortest, start["total_steps"])
        space = {key: dimension for key, dimension in space.items() if key not in named - {"total_steps"}}
        if not space:
            raise UsageError("Every setting in the agent's search space is fixed. Drop some, or give sweep.space=FILE.")
    if len(cases) > 1 and "seed" in space:
        raise UsageError("The search space varies seed, which would replace each case's own. Drop it there.")
    if options.prune and len(cases) == 1 and "trainer.eval_every" not in named:
        interval = max(1, start["total_steps"] // EVALUATIONS)
        start["trainer"]["eval_every"] = min(start["trainer"]["eval_every"] or interval, interval)
    plan = SweepPlan(options, start, space, cases if len(cases) > 1 else {})
    for key, dimension in space.items():
        if "." not in key and key not in ("total_steps", "seed"):
            raise UsageError(f"The search space cannot vary {key}. Name a setting, like agent.gamma.")
        for value, (case, *_) in itertools.product(dimension.extremes(), plan.tasks.values()):
            try:
                plan.config({key: value}, case)
            except UsageError as error:
                raise UsageError(f"The search space reaches {key}={value}, which cannot run. {error}") from None
    return plan


def saved_plan(folder: Path, trust: bool) -> SweepPlan:
    """Load the plan in a sweep's folder. As with a checkpoint, one that names outside code needs `trust`."""
    if not (folder / SWEEP).is_file():
        raise UsageError(f"There is no sweep in {folder}. Give the folder that holds {SWEEP}.")
    saved = yaml_files.read_literal(folder / SWEEP)
    try:
        plan = SweepPlan(Options(**saved["sweep"]), saved["start"], parse_space(saved["space"]), saved.get("cases", {}))
        reachable = plan.reachable()
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{folder / SWEEP} is damaged. Restore it from a copy, or start a new sweep.") from None
    for config in reachable:
        admit(config, {"trust": str(trust)}, str(folder / SWEEP))
    return replace(plan, start=upgrade.versions(upgrade.config(plan.start)))
