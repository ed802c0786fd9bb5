"""usage: noeira eval checkpoint=RUN [key=value ...]

Scores a policy with no exploration, on native MuJoCo.

  checkpoint=PATH   a run's folder (its last.pt), or a checkpoint file
  episodes=10
  seed=N            the episodes that a run of this seed is scored on; by default, others that no run has seen
  video=gait.mp4    film the first episode, as .mp4 or .gif; it needs no display
  render=true       play the first episode in MuJoCo's viewer
  record=FILE.npz   write the episodes' transitions, which dataset= reads; or record=minari:ID
  sample=true       explore as in training, rather than take the most likely action
  kept=true         score each of the run's trainer.keep_every checkpoints; a glob such as step-*.pt does too
  json=true         print one JSON object, and nothing else
  trust=true        let the checkpoint import the task or network file that it names
  env.KEY=VALUE     change the task, or name it: env.task=my_task.py:MyTask
  env=NAME          the task, for a run that had only a dataset
  env.randomize=false          score it on the nominal model
  env.randomize.NAME=NUMBER    fix one value, as in env.randomize.trunk_mass=1.3
"""

import contextlib
import functools
import glob
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noeira_cli.cli.flags import partition, read_options
from noeira_cli.errors import RunError, UsageError, log
from noeira_cli.settings import Count, Device, Seed
from noeira_cli.system.files import CONF, user_path
from noeira_cli.system.processes import importing_torch

LISTED_EPISODES = 1_000


@dataclass(frozen=True)
class Options:
    """The command's own keys."""

    checkpoint: str
    episodes: Count = 10
    seed: Seed | None = None
    video: str | None = None
    record: str | None = None
    sample: bool = False
    kept: bool = False
    render: bool = False
    json: bool = False
    trust: bool = False
    device: Device = "cpu"


def main(argv: list[str]) -> int:
    """Score the checkpoint. The scores are printed even if filming fails. With no score, the status is 1."""
    changes, rest = partition(argv, "env=", "env.", "network.", "agent.")
    options = Options(**read_options(rest, Options))
    if not options.checkpoint:
        raise UsageError("checkpoint= needs a run folder or a checkpoint file.")
    if several := _several(options):
        return _score_all(several, changes, options)
    _score_one(options.checkpoint, changes, options)
    return 0


def _is_open_env(argument: str) -> bool:
    """Whether it chooses an `env=` that leaves the task, or its model, to another key."""
    from noeira_cli.system.yaml_files import read_literal

    file = CONF / f"{argument.replace('=', '/', 1)}.yaml"
    settings = read_literal(file) if argument.startswith("env=") and file.is_file() else {}
    return settings.get("task") == "???" or bool(settings.keys() & {"entry_point", "preset"})


def _several(options: Options) -> list[Path]:
    """The checkpoints that `kept=true` or a glob stands for, oldest first. Empty for one checkpoint."""
    from noeira_cli.runs.folder import find_runs, kept_checkpoints

    path = user_path(options.checkpoint)
    if options.kept:
        found = [file for run in find_runs(path) for file in kept_checkpoints(run)]
        if not found:
            raise UsageError(f"{path} has no kept checkpoints. Train with trainer.keep_every=STEPS.")
    else:
        matches = [] if path.exists() else glob.glob(str(path))
        found = sorted(map(Path, matches), key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))
    if found and (options.video or options.record or options.render):
        raise UsageError("video=, record= and render= take one checkpoint. Name its file.")
    return found


def _score_all(files: list[Path], changes: list[str], options: Options) -> int:
    from noeira_cli.report.display import print_table, score_text

    results = [_score_one(file, changes, options, quiet=True) for file in files]
    if options.json:
        print(json.dumps({"checkpoints": results}))
    else:
        rated = any("success_rate" in result for result in results)
        rows = []
        for one in results:
            scores = [score_text(one["mean_return"], one["diverged"]), score_text(one["std_return"], 0)]
            success = [f"{one.get('success_rate', 0):.0%}"] if rated else []
            rows.append([f"{one['steps']:,}", *scores, *success, one["checkpoint"]])
        print_table(["step", "mean return", "deviation", *["success"] * rated, "checkpoint"], rows)
        print(
            f"{options.episodes} episodes each, with {results[0]['actions']} actions, {_which_episodes(options)}",
            *changes,
        )
    if unscored := [result["checkpoint"] for result in results if result["mean_return"] is None]:
        raise RunError(f"Every episode diverged for {', '.join(unscored)}, so there is no score.")
    return 0


def _score_one(checkpoint: str | Path, changes: list[str], options: Options, quiet: bool = False) -> dict[str, Any]:
    """Play the episodes and, unless `quiet`, print the scores and write the files that were asked for."""
    with importing_torch():
        from noeira_cli.config.validate import class_of
        from noeira_cli.datasets.recording import Recorder, check_target
        from noeira_cli.envs.multi_agent import MultiAgentEnv
        from noeira_cli.errors import write_line
        from noeira_cli.evaluation import video
        from noeira_cli.evaluation.episodes import UNSEEN_SEED, describe_divergence, run_episodes
        from noeira_cli.job.trained import LoadedCheckpoint, refuse_misfit
        from noeira_cli.runs.folder import env_label
        from noeira_cli.system import devices

    target = None if options.video is None else video.check_target(user_path(options.video))
    record = None if options.record is None else check_target(options.record)
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:  # a user's task may print
        trained = LoadedCheckpoint(checkpoint, changes, options.trust)
        # `env=custom env.task=...` is how the task was named for training, so it is accepted here too.
        if not trained.had_no_env and any(one.startswith("env=") and not _is_open_env(one) for one in changes):
            raise UsageError("env= is for a run that had no environment. To change this one's, set env.KEY=VALUE.")
        policy = trained.policy(sample=options.sample).to(devices.choose(options.device)[0])
        env = stack.enter_context(contextlib.closing(trained.env(options.episodes)))
        refuse_misfit(policy, env)
        if record and isinstance(env, MultiAgentEnv):
            raise UsageError("record= is for tasks with one agent. Drop it.")
        recorder = Recorder(env) if record else None
        film = video.Film(env.task, target.suffix if target else None) if target or options.render else None
        watch = film.capture if film and (target or env.task.scene()) else None
        report = functools.partial(write_line, sys.stderr)
        seed = UNSEEN_SEED if options.seed is None else options.seed
        result = run_episodes(policy, env, options.episodes, seed, watch, report=report, recorder=recorder)

    steps = trained.checkpoint["progress"]["steps"]
    actions = "planned" if class_of("agent", trained.config).uses_planner else "deterministic"
    actions = "sampled" if options.sample else actions
    result |= {"checkpoint": str(trained.path), "steps": steps, "actions": actions, "overrides": trained.overridden()}
    if quiet:
        return result
    if options.json:
        print(json.dumps(result))
    else:
        print(f"{trained.config['agent']['name']} on {env_label(trained.config)}, step {steps:,} ({trained.path})")
        if changes:
            print("with", *changes)
        if result["mean_return"] is not None:
            _print_scores(result, options, actions)
    sys.stdout.flush()
    if record and recorder:
        count = recorder.save(record, trained.config["agent"]["name"])
        print(f"{count:,} transitions: {record}", file=sys.stderr if options.json else sys.stdout)
    try:
        if film and target:
            print(f"filming {result['lengths'][0]:,} steps ...", file=sys.stderr, flush=True)
            film.save(target)
            print(f"video: {target}", file=sys.stderr if options.json else sys.stdout)
        if film and options.render:
            film.show()
    except video.RenderError as error:
        log.warning(str(error))
    if result["mean_return"] is None:
        raise RunError(describe_divergence(result["diverged"], options.episodes))
    if result["diverged"]:
        log.warning(describe_divergence(result["diverged"], options.episodes))
    return result


def _which_episodes(options: Options) -> str:
    if options.seed is None:
        return "on episodes that no run selected on"
    return f"on the episodes of seed {options.seed}, which pick the best.pt of a run with that seed"


def _print_scores(result: dict[str, Any], options: Options, actions: str) -> None:
    episodes = f"{options.episodes} episodes" + (f" ({result['diverged']} diverged)" if result["diverged"] else "")
    print(f"mean return {result['mean_return']:.1f} ± {result['std_return']:.1f} over {episodes}")
    if "success_rate" in result:
        print(f"success rate {result['success_rate']:.0%}")
    print(f"with {actions} actions, {_which_episodes(options)}")
    if result["metrics"]:
        print("means:", "  ".join(f"{name} {mean:.4g}" for name, mean in result["metrics"].items()))
    for tag, own in result.get("policies", {}).items():
        print(f"{tag}: mean return {own['mean_return']:.2f} ± {own['std_return']:.2f} for each of its agents")
    more = ["... (json=true prints them all)"] if options.episodes > LISTED_EPISODES else []
    print("returns:", *(f"{score:.1f}" for score in result["returns"][:LISTED_EPISODES]), *more)
    print("lengths:", *result["lengths"][:LISTED_EPISODES], *more)
