"""usage: noeira eval checkpoint=RUN [key=value ...]

Scores a policy with no exploration, on native MuJoCo.

  checkpoint=PATH   a run's folder (its last.pt), or a checkpoint file
  episodes=10
  seed=0
  video=gait.mp4    film the first episode, as .mp4 or .gif; it needs no display
  render=true       play the first episode in MuJoCo's viewer
  json=true         print one JSON object, and nothing else
  trust=true        let the checkpoint import the task or network file that it names
  env.KEY=VALUE     change the task, or name it: env.task=my_task.py:MyTask
  env.randomize=false          score it on the nominal model
  env.randomize.NAME=NUMBER    fix one value, as in env.randomize.trunk_mass=1.3
"""

import contextlib
import functools
import json
import sys
from dataclasses import dataclass
from typing import Any

from noeira_cli.commands.flags import partition, read_options
from noeira_cli.errors import RunError, UsageError, warn
from noeira_cli.paths import user_path
from noeira_cli.ranges import Count, Device, Seed

LISTED_EPISODES = 1_000


@dataclass(frozen=True)
class Options:
    """The command's own keys."""

    checkpoint: str
    episodes: Count = 10
    seed: Seed = 0
    video: str | None = None
    render: bool = False
    json: bool = False
    trust: bool = False
    device: Device = "cpu"


def main(argv: list[str]) -> int:
    """Score the checkpoint. The scores are printed even if filming fails. With no score, the status is 1."""
    changes, rest = partition(argv, "env.", "network.", "agent.")
    groups = ("env=custom", "env=gymnasium", "env=pettingzoo", "env=joystick")
    # `env=custom env.task=...` is how the task was named for training, so it is accepted here too.
    options = Options(**read_options([argument for argument in rest if argument not in groups], Options))
    if not options.checkpoint:
        raise UsageError("checkpoint= needs a run folder or a checkpoint file.")

    from noeira_cli.build.policy import LoadedCheckpoint, refuse_misfit
    from noeira_cli.config.validate import class_of
    from noeira_cli.hardware import devices
    from noeira_cli.report import video
    from noeira_cli.report.display import env_label, write_line
    from noeira_cli.training.evaluation import describe_divergence, run_episodes

    target = None if options.video is None else video.check_target(user_path(options.video))
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:  # a user's task may print
        trained = LoadedCheckpoint(options.checkpoint, changes, options.trust, warn)
        policy = trained.policy().to(devices.choose(options.device)[0])
        env = stack.enter_context(contextlib.closing(trained.env(options.episodes, warn)))
        refuse_misfit(policy, env)
        film = video.Film(env.task, target.suffix if target else None) if target or options.render else None
        watch = film.capture if film and (target or env.task.scene()) else None
        report = functools.partial(write_line, sys.stderr)
        result = run_episodes(policy, env, options.episodes, options.seed, watch, report=report)

    steps = trained.checkpoint["progress"]["steps"]
    actions = "planned" if class_of("agent", trained.config).plans else "deterministic"
    if options.json:
        about = {"checkpoint": str(trained.path), "steps": steps, "actions": actions, "overrides": trained.overridden()}
        print(json.dumps(result | about))
    else:
        print(f"{trained.config['agent']['name']} on {env_label(trained.config)}, step {steps:,} ({trained.path})")
        if changes:
            print("with", *changes)
        if result["mean_return"] is not None:
            _print_scores(result, options, actions)
    sys.stdout.flush()
    try:
        if film and target:
            print(f"filming {result['lengths'][0]:,} steps ...", file=sys.stderr, flush=True)
            film.save(target)
            print(f"video: {target}", file=sys.stderr if options.json else sys.stdout)
        if film and options.render:
            film.show()
    except video.RenderError as error:
        warn(str(error))
    if result["mean_return"] is None:
        raise RunError(describe_divergence(result["diverged"], options.episodes))
    if result["diverged"]:
        warn(describe_divergence(result["diverged"], options.episodes))
    return 0


def _print_scores(result: dict[str, Any], options: Options, actions: str) -> None:
    episodes = f"{options.episodes} episodes" + (f" ({result['diverged']} diverged)" if result["diverged"] else "")
    print(f"mean return {result['mean_return']:.1f} ± {result['std_return']:.1f} over {episodes}")
    if "success_rate" in result:
        print(f"success rate {result['success_rate']:.0%}")
    print(f"with {actions} actions and seed {options.seed}")
    if result["metrics"]:
        print("means:", "  ".join(f"{name} {mean:.4g}" for name, mean in result["metrics"].items()))
    for tag, own in result.get("policies", {}).items():
        print(f"{tag}: mean return {own['mean_return']:.2f} ± {own['std_return']:.2f} for each of its agents")
    more = ["... (json=true prints them all)"] if options.episodes > LISTED_EPISODES else []
    print("returns:", *(f"{score:.1f}" for score in result["returns"][:LISTED_EPISODES]), *more)
    print("lengths:", *result["lengths"][:LISTED_EPISODES], *more)
