"""An adaptive search on Optuna. Each trial is an ordinary run for each case, in a process of its own."""

import contextlib
import itertools
import shlex
import signal
import statistics
import sys
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL

from noeira_cli.config.validate import Config
from noeira_cli.errors import RunError, UsageError, write_line
from noeira_cli.report.display import number, print_table, score_text
from noeira_cli.runs import trust
from noeira_cli.runs.folder import METRICS, is_run, locked, read_summary, safe_name
from noeira_cli.runs.rows import last_score, read_rows, score_of
from noeira_cli.studies.experiment import write_experiment
from noeira_cli.studies.finals import Finals, merits
from noeira_cli.studies.pool import Child, Pool
from noeira_cli.studies.search_space import nearest_point
from noeira_cli.studies.sweep_plan import SweepPlan
from noeira_cli.system.randomness import derive_seed
from noeira_cli.system.yaml_files import command_line, flatten

RANDOM_TRIALS, PEERS_TO_PRUNE, SHARE_BEFORE_PRUNING = 6, 3, 0.5
Curve = list[tuple[float, float]]


def hopeless(curve: Curve, peers: list[Curve]) -> bool:
    """Whether to prune a trial: its best return so far is below the finished trials' median at the same point.

    Returns often dip before they climb, so a trial gets half of its time, and is spared while it rises.
    """
    if len(curve) < 2 or curve[-1][1] > curve[-2][1] or len(peers) < PEERS_TO_PRUNE:
        return False
    now = curve[-1][0]
    peer_bests = [max(seen) for peer in peers if (seen := [score for x, score in peer if x <= now])]
    early = now < SHARE_BEFORE_PRUNING * statistics.median(peer[-1][0] for peer in peers)
    best = max(score for _, score in curve)
    return not early and len(peer_bests) >= PEERS_TO_PRUNE and best < statistics.median(peer_bests)


@dataclass
class _Running:
    """A trial, with the folder of each of its cases."""

    trial: optuna.Trial
    folders: dict[str, Path]
    unstarted: list[Config] = field(default_factory=list)
    failure: str | None = None
    pruned: bool = False
    seen_bytes: int = 0

    @property
    def folder(self) -> Path:
        return next(iter(self.folders.values()))


class Sweep:
    """Runs a plan's trials. A trial's `label` names its folder and, unlike Optuna's number, survives a resume."""

    def __init__(self, plan: SweepPlan, folder: Path) -> None:
        self.plan, self.folder, self.pareto = plan, folder, plan.options.method == "pareto"
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        url = URL.create("sqlite", database=(folder / "study.db").absolute().as_uri(), query={"uri": "true"})
        storage = url.render_as_string()
        goals: Any = ["maximize", "minimize"] if self.pareto else ["maximize"]
        self.study = optuna.create_study(storage=storage, study_name="sweep", directions=goals, load_if_exists=True)
        for trial in self.study.trials:  # the plan passed the gate, and each stored trial must fit it
            about = trial.user_attrs
            if not (isinstance(about.get("label", 0), int) and plan.holds(about.get("settings", {}))):
                raise UsageError(f"{folder / 'study.db'} holds trials from another sweep. Restore it from a copy.")
        # The seed depends on the trial count, so that a resumed sweep does not repeat its first draws.
        seed = derive_seed(plan.start["seed"], f"sweep from trial {len(self.study.trials)}") % 2**32
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            tpe = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed, multivariate=True, group=True)
        self.study.sampler = optuna.samplers.RandomSampler(seed) if plan.options.method == "random" else tpe
        self._running: dict[Child, _Running] = {}
        self.finals = Finals(plan, folder / "final")

    def _ended(self) -> list[FrozenTrial]:
        return self.study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))

    def _complete(self) -> list[FrozenTrial]:
        return self.study.get_trials(False, (TrialState.COMPLETE,))

    def run(self, at_once: int) -> int | None:
        """Run trials until there are enough, and then the finals. Returns the signal that stopped it, if one did."""
        for _ in self.study.get_trials(False, (TrialState.WAITING,)):  # queued just before a kill
            self.study.ask()
        for trial in self.study.get_trials(False, (TrialState.RUNNING,)):
            self.study.tell(trial.number, state=TrialState.FAIL)
        ended = {trial.user_attrs["label"] for trial in self._ended()}
        waiting = [label for label in range(self.plan.options.trials) if label not in ended]
        latest: _Running | None = None
        with Pool(at_once) as pool:
            while pool.running or (pool.has_room and (waiting or (latest and latest.unstarted))):
                if pool.has_room and latest and latest.unstarted:
                    label = f"trial {latest.trial.user_attrs['label']}"
                    self._running[pool.start(latest.unstarted.pop(0), label, quiet=True)] = latest
                elif pool.has_room and waiting:
                    latest = self._begin(waiting.pop(0))
                else:
                    child = pool.wait(self._prune_if_hopeless)
                    running = self._running.pop(child)
                    if child.failure:
                        running.failure, running.unstarted = running.failure or child.failure, []
                    if not running.unstarted and all(other is not running for other in self._running.values()):
                        self._finish(running, interrupted=pool.signal is not None)
            finalists = self._ranked()[: self.plan.options.finalists]
            self.finals.run(pool, {one.user_attrs["label"]: one.user_attrs["settings"] for one in finalists})
        return pool.signal

    def _begin(self, label: int) -> _Running:
        folder, cases = self.folder / f"trial-{label:03}", enumerate(self.plan.starts)
        folders = {case: folder / safe_name(f"{index}-{case}") if case else folder for index, case in cases}
        earlier = [trial for trial in self.study.get_trials(False) if trial.user_attrs.get("label") == label]
        for own in folders.values() if earlier else ():  # it resumes from its own checkpoints, with the same settings
            _wait_until_free(own)
        trial, settings = self._ask(label, earlier[-1].params if earlier else None)
        trial.set_user_attr("settings", settings)
        trial.set_user_attr("label", label)
        running = _Running(trial, folders)
        try:
            running.unstarted = [self.plan.config(settings, case) | {"run_dir": str(folders[case])} for case in folders]
        except UsageError as error:  # settings that are valid one by one, but not together
            running.failure = str(error)
            self._finish(running, interrupted=False)
        return running

    def _ask(self, label: int, params: dict[str, Any] | None) -> tuple[optuna.Trial, dict[str, Any]]:
        """Start an Optuna trial, with `params` if they are given, and return it with the settings to change."""
        space = self.plan.space
        if label == 0:  # it changes nothing, but TPE must know where in the space its score belongs
            params = nearest_point(space, flatten(self.plan.start))
        elif params is None and len(self.plan.tasks) > 1:
            params = self._suggested_by_merit()
        if params is not None:
            self.study.enqueue_trial(params)
        trial = self.study.ask()
        if label > 0:
            return trial, {key: dimension.suggest(trial, key) for key, dimension in space.items()}
        for key in params or ():
            space[key].parameter(trial, key)
        return trial, {}

    def _suggested_by_merit(self) -> dict[str, Any]:
        """A merit over several tasks changes with each trial that ends, so ask a study that has today's."""
        study = optuna.create_study(directions=self.study.directions, sampler=self.study.sampler)
        values = self._values()
        for one in self._ended():
            known: Any = {"params": one.params, "distributions": one.distributions, "values": values.get(one.number)}
            study.add_trial(optuna.trial.create_trial(state=one.state, **known))
        trial = study.ask()
        return {key: dimension.parameter(trial, key) for key, dimension in self.plan.space.items()}

    def _values(self) -> dict[int, list[float]]:
        """By each finished trial's number: its merit and, in a Pareto sweep, its seconds."""
        trials = self._complete()
        scores = merits([_by_task(trial) for trial in trials])
        return {trial.number: [score, *trial.values[1:]] for trial, score in zip(trials, scores, strict=True)}

    def _curve(self, folder: Path) -> Curve:
        """Read a trial's evaluation returns against steps or, in a Pareto sweep, seconds since its first row."""
        rows = list(read_rows(folder / METRICS))
        points = [(row["time"] - rows[0]["time"] if self.pareto else row["step"], row) for row in rows]
        return [(x, row["eval_return"]) for x, row in points if "eval_return" in row]

    def _prune_if_hopeless(self, child: Child) -> None:
        running = self._running[child]
        if not self.plan.options.prune or self.plan.cases or running.pruned or not (running.folder / METRICS).is_file():
            return
        if (size := (running.folder / METRICS).stat().st_size) != running.seen_bytes:
            running.seen_bytes = size
            if hopeless(self._curve(running.folder), [trial.user_attrs["curve"] for trial in self._complete()]):
                running.pruned = True
                child.process.send_signal(signal.SIGTERM)

    def _finish(self, running: _Running, interrupted: bool) -> None:
        trial, failure, curve = running.trial, running.failure, self._curve(running.folder)
        if failure and interrupted and not running.pruned:
            self.study.tell(trial, state=TrialState.FAIL)
            return
        summaries = {case: read_summary(folder) for case, folder in running.folders.items()}
        scores: dict[str, Any] = {case: score_of(summary)[0] for case, summary in summaries.items()}
        diverged = sum(score_of(summary)[1] for summary in summaries.values())
        trial.set_user_attr("curve", curve or [(0, next(iter(scores.values())))])
        if failure is None and None in scores.values():
            failure = f"its last evaluation has no score ({diverged} diverged)."
        if failure is None:
            by_task = [statistics.fmean(scores[case] for case in cases) for cases in self.plan.tasks.values()]
            seconds = statistics.fmean(one["seconds"] - one["compile_seconds"] for one in summaries.values())
            for name, value in {"diverged": diverged, "seconds": seconds, "returns": by_task}.items():
                trial.set_user_attr(name, value)
            outcome = f"return {_returns_text(by_task, diverged)} in {seconds:,.1f} s"
            self.study.tell(trial, [statistics.fmean(by_task), *[seconds] * self.pareto])
        else:
            # TPE ignores a failed trial, but steers away from a pruned one.
            for step, score in curve if running.pruned and not self.pareto else ():
                trial.report(score, int(step))
            if running.pruned:
                outcome = f"pruned at a return of {score_text(*last_score(list(read_rows(running.folder / METRICS))))}"
            else:
                outcome = f"failed: {failure}"
            trial.set_user_attr("failed", not running.pruned)
            self.study.tell(trial, state=TrialState.PRUNED)
        label, settings = trial.user_attrs["label"], _settings_text(trial.user_attrs["settings"])
        progress = f"{len(self._ended())} of {self.plan.options.trials}"
        write_line(sys.stdout, f"trial {label} ({progress}): {outcome}  {settings}")
        self._write_best()

    def _write_best(self) -> None:
        for stale in self.folder.glob("pareto-*.yaml"):
            stale.unlink()
        ranked, winner = self._ranked(), self.finals.winner()
        best = [trial for trial in ranked if trial.user_attrs["label"] == winner] or ranked[:1]
        files = [("best", trial) for trial in best]
        files += [(f"pareto-{trial.user_attrs['label']:03}", trial) for trial in ranked if self.pareto]
        for (stem, trial), (task, cases) in itertools.product(files, self.plan.tasks.items()):
            about = f"Trial {trial.user_attrs['label']} of a sweep, which had a return of {_score(trial)}."
            write_experiment(self._file(stem, task), self.plan.config(trial.user_attrs["settings"], cases[0]), about)

    def _file(self, stem: str, task: str) -> Path:
        return self.folder / f"{safe_name(f'{stem} {task[-80:]}')}.yaml"

    def _ranked(self) -> list[FrozenTrial]:
        """The finished trials, or only their Pareto front, with the highest merit first."""
        values, ranked = self._values(), list[FrozenTrial]()
        for trial in sorted(self._complete(), key=lambda one: (-values[one.number][0], values[one.number][1:])):
            if not (self.pareto and ranked) or trial.values[1] < ranked[-1].values[1]:
                ranked.append(trial)
        return ranked

    def conclude(self, stopped: bool) -> None:
        """Show the best trials, and what to type next."""
        ended, best = self._ended(), self._ranked()[: None if self.pareto else 5]
        failed = sum(trial.user_attrs.get("failed", False) for trial in ended)
        complete = len(self._complete())
        print(f"\n{complete} trials finished, {len(ended) - complete - failed} were pruned and {failed} failed.")
        if best:
            self._write_best()
            print("The Pareto front of return against time:" if self.pareto else "The best:")
            tasks = f" on {', '.join(self.plan.tasks)}" * (len(self.plan.tasks) > 1)
            print_table(["trial", f"return{tasks}", "seconds", "settings"], [_cells(trial) for trial in best])
            print("These returns chose the trials, so they flatter them.")
            self.finals.report()
            print("To run it again:")
            for task in self.plan.tasks:
                file = shlex.quote(str(self._file("best", task)))
                print(f"noeira train experiment={file} seed={self.plan.fresh_seeds.stop}")
        if stopped:
            trusted = " trust=true" if any(map(trust.needing_consent, self.plan.reachable())) else ""
            print(f"To continue: noeira sweep resume={shlex.quote(str(self.folder))}{trusted}")
        elif not best:
            raise RunError("No trial finished. Their errors are above.")
        elif self.plan.options.finalists and self.finals.winner() is None:
            raise RunError("No finalist finished on the fresh seeds. Their errors are above.")


def _by_task(trial: FrozenTrial) -> list[float]:
    return trial.user_attrs.get("returns", trial.values[:1])


def _returns_text(by_task: list[float], diverged: int) -> str:
    return " / ".join([*map(number, by_task[:-1]), score_text(by_task[-1], diverged)])


def _score(trial: FrozenTrial) -> str:
    return _returns_text(_by_task(trial), trial.user_attrs.get("diverged", 0))


def _cells(trial: FrozenTrial) -> list[str]:
    about = trial.user_attrs
    return [str(about["label"]), _score(trial), f"{about['seconds']:,.1f}", _settings_text(about["settings"])]


def _settings_text(settings: dict[str, Any]) -> str:
    return command_line(settings) or "(the starting settings)"


def _wait_until_free(folder: Path, seconds: float = 60) -> None:
    """Wait for the folder's lock: a trial whose sweep was killed takes a moment to save and exit."""
    deadline = time.monotonic() + seconds
    while is_run(folder) and time.monotonic() < deadline:
        with contextlib.suppress(UsageError), locked(folder):
            return
        time.sleep(0.1)
