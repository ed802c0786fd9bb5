"""An adaptive search on Optuna. Each trial is an ordinary run, in a process of its own."""

import contextlib
import shlex
import signal
import statistics
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL

from noeira_cli.errors import RunError, UsageError, write_line
from noeira_cli.report.display import print_table, score_text
from noeira_cli.runs import trust
from noeira_cli.runs.folder import METRICS, is_run, locked, read_summary
from noeira_cli.runs.rows import last_score, read_rows, score_of
from noeira_cli.studies.experiment import write_experiment
from noeira_cli.studies.pool import Child, Pool
from noeira_cli.studies.sweep_plan import SweepPlan, nearest_point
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
    trial: optuna.Trial
    folder: Path
    pruned: bool = False
    seen_bytes: int = 0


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

    def _ended(self) -> list[FrozenTrial]:
        return self.study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))

    def _complete(self) -> list[FrozenTrial]:
        return self.study.get_trials(False, (TrialState.COMPLETE,))

    def run(self, at_once: int) -> int | None:
        """Run trials until there are enough. Returns the signal that stopped it, if one did."""
        for _ in self.study.get_trials(False, (TrialState.WAITING,)):  # queued just before a kill
            self.study.ask()
        for trial in self.study.get_trials(False, (TrialState.RUNNING,)):
            self.study.tell(trial.number, state=TrialState.FAIL)
        ended = {trial.user_attrs["label"] for trial in self._ended()}
        waiting = [label for label in range(self.plan.options.trials) if label not in ended]
        with Pool(at_once) as pool:
            while pool.running or (waiting and pool.has_room):
                if waiting and pool.has_room:
                    self._start(pool, waiting.pop(0))
                else:
                    child = pool.wait(self._prune_if_hopeless)
                    self._finish(self._running.pop(child), child.failure, interrupted=pool.signal is not None)
        return pool.signal

    def _start(self, pool: Pool, label: int) -> None:
        folder = self.folder / f"trial-{label:03}"
        earlier = [trial for trial in self.study.get_trials(False) if trial.user_attrs.get("label") == label]
        if earlier:  # an interrupted trial resumes from its own checkpoint, with the same settings
            _wait_until_free(folder)
        trial, settings = self._ask(label, earlier[-1].params if earlier else None)
        trial.set_user_attr("settings", settings)
        trial.set_user_attr("label", label)
        try:
            config = self.plan.config(settings) | {"run_dir": str(folder)}
        except UsageError as error:  # settings that are valid one by one, but not together
            self._finish(_Running(trial, folder), str(error), interrupted=False)
        else:
            self._running[pool.start(config, f"trial {label}", quiet=True)] = _Running(trial, folder)

    def _ask(self, label: int, params: dict[str, Any] | None) -> tuple[optuna.Trial, dict[str, Any]]:
        """Start an Optuna trial, with `params` if they are given, and return it with the settings to change."""
        space = self.plan.space
        if label == 0:  # it changes nothing, but TPE must know where in the space its score belongs
            params = nearest_point(space, flatten(self.plan.start))
        if params is not None:
            self.study.enqueue_trial(params)
        trial = self.study.ask()
        if label > 0:
            return trial, {key: dimension.suggest(trial, key) for key, dimension in space.items()}
        for key in params or ():
            space[key].parameter(trial, key)
        return trial, {}

    def _curve(self, folder: Path) -> Curve:
        """Read a trial's evaluation returns against steps or, in a Pareto sweep, seconds since its first row."""
        rows = list(read_rows(folder / METRICS))
        points = [(row["time"] - rows[0]["time"] if self.pareto else row["step"], row) for row in rows]
        return [(x, row["eval_return"]) for x, row in points if "eval_return" in row]

    def _prune_if_hopeless(self, child: Child) -> None:
        running = self._running[child]
        if not self.plan.options.prune or running.pruned or not (running.folder / METRICS).is_file():
            return
        if (size := (running.folder / METRICS).stat().st_size) != running.seen_bytes:
            running.seen_bytes = size
            if hopeless(self._curve(running.folder), [trial.user_attrs["curve"] for trial in self._complete()]):
                running.pruned = True
                child.process.send_signal(signal.SIGTERM)

    def _finish(self, running: _Running, failure: str | None, interrupted: bool) -> None:
        trial, summary, curve = running.trial, read_summary(running.folder), self._curve(running.folder)
        if failure and interrupted and not running.pruned:
            self.study.tell(trial, state=TrialState.FAIL)
            return
        score, diverged = score_of(summary)
        trial.set_user_attr("curve", curve or [(0, score)])
        if failure is None and score is None:
            failure = f"its last evaluation has no score ({diverged} diverged)."
        if failure is None and score is not None:
            seconds = summary["seconds"] - summary["compile_seconds"]
            trial.set_user_attr("diverged", diverged)
            trial.set_user_attr("seconds", seconds)
            outcome = f"return {score_text(score, diverged)} in {seconds:,.1f} s"
            self.study.tell(trial, [score, seconds] if self.pareto else [score])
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
        best = self._best()
        files = [("best.yaml", trial) for trial in best[:1]]
        files += [(f"pareto-{trial.user_attrs['label']:03}.yaml", trial) for trial in best if self.pareto]
        for name, trial in files:
            about = f"Trial {trial.user_attrs['label']} of a sweep, which had a return of {_score(trial)}."
            write_experiment(self.folder / name, self.plan.config(trial.user_attrs["settings"]), about)

    def _best(self) -> list[FrozenTrial]:
        """The Pareto front, or else the five best, with the highest return first."""
        trials = sorted(self.study.best_trials if self.pareto else self._complete(), key=lambda trial: -trial.values[0])
        return trials if self.pareto else trials[:5]

    def conclude(self, stopped: bool) -> None:
        """Show the best trials, and what to type next."""
        ended, best = self._ended(), self._best()
        failed = sum(trial.user_attrs.get("failed", False) for trial in ended)
        complete = len(self._complete())
        print(f"\n{complete} trials finished, {len(ended) - complete - failed} were pruned and {failed} failed.")
        if best:
            self._write_best()
            print("The Pareto front of return against time:" if self.pareto else "The best:")
            print_table(["trial", "return", "seconds", "settings"], [_cells(trial) for trial in best])
            print("Each return is from one seed, so the best is flattered. To run it again:")
            file = shlex.quote(str(self.folder / "best.yaml"))
            print(f"noeira train experiment={file} seed={self.plan.start['seed'] + 1}")
        if stopped:
            trusted = " trust=true" if any(map(trust.needing_consent, self.plan.reachable())) else ""
            print(f"To continue: noeira sweep resume={shlex.quote(str(self.folder))}{trusted}")
        elif not best:
            raise RunError("No trial finished. Their errors are above.")


def _score(trial: FrozenTrial) -> str:
    return score_text(trial.values[0], trial.user_attrs.get("diverged", 0))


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
