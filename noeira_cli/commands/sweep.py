"""usage: noeira sweep [train's arguments] [sweep.KEY=VALUE ...]

Searches for the settings that learn best, and writes them as best.yaml.

  noeira sweep env=pendulum agent=sac sweep.trials=20
  noeira sweep resume=outputs/SWEEP             go on after a stop or a kill
  noeira train experiment=outputs/SWEEP/best.yaml

  sweep.trials=20     how many in all. The first runs the settings as they are given
  sweep.method=tpe    or random, or pareto: the best trade-offs of return against time
  sweep.space=FILE    a YAML search space. By default it is the agent's own, less the keys that you set
  sweep.prune=true    stop trials that are below the median, and not rising
  jobs=1              trials at once
  run_dir=FOLDER      the sweep's folder. If it holds this sweep already, the sweep goes on
"""

import dataclasses
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noeira_cli.commands.flags import Parser, take_jobs, take_options
from noeira_cli.errors import UsageError
from noeira_cli.paths import user_path

if TYPE_CHECKING:
    from noeira_cli.config.sources import Sources
    from noeira_cli.tuning.sweep_plan import SweepPlan


def main(argv: list[str]) -> int:
    """Start a sweep, or go on with one."""
    flags, sources = Parser().read(argv)
    if importlib.util.find_spec("optuna") is None:
        raise UsageError("noeira sweep needs the `sweep` extra. Run: pip install optuna")

    from noeira_cli.runs.folder import locked, new_folder
    from noeira_cli.tuning.sweep import Sweep
    from noeira_cli.tuning.sweep_plan import Options

    jobs, arguments = take_jobs(flags.arguments)
    options, arguments = take_options(arguments, Options, "sweep.")
    plan, folder = _plan(options, arguments, sources)
    folder = folder or new_folder(f"sweep-{plan.start['env']['name']}-{plan.start['agent']['name']}")
    with locked(folder):
        plan.save(folder)
        print(f"{plan.options.trials} trials by {plan.options.method}, over {', '.join(plan.space)}")
        print(f"folder: {folder}", flush=True)
        sweep = Sweep(plan, folder)
        signal = sweep.run(jobs or 1)
        sweep.conclude(stopped=signal is not None)
    return 128 + signal if signal else 0


def _plan(options: dict[str, Any], arguments: list[str], sources: "Sources") -> "tuple[SweepPlan, Path | None]":
    from noeira_cli.config import overrides
    from noeira_cli.runs.folder import refuse_if_used
    from noeira_cli.tuning.sweep_plan import FILE, Options, new_plan, saved_plan

    named = {key: overrides.unquote(value) for key, value in map(overrides.split, arguments)}
    if named.get("resume") == "":
        raise UsageError("resume= needs a sweep's folder.")
    rest = [argument for argument in arguments if overrides.split(argument)[0] not in ("resume", "run_dir", "trust")]
    folder = user_path(place) if (place := named.get("resume") or named.get("run_dir")) else None
    if folder is None or not ("resume" in named or (folder / FILE).exists()):
        if folder is not None:
            refuse_if_used(folder)
        return new_plan(Options(**options), rest, sources), folder

    # With the first command's arguments again, the user has named whatever code it runs.
    again = new_plan(Options(**options), rest, sources) if rest or "resume" not in named else None
    saved = saved_plan(folder, trust=again is not None or named.get("trust") == "true")
    changed = dataclasses.replace(saved.options, **options)
    differs = changed.space != saved.options.space
    if again is not None:  # a plan from before the tuned entry was recorded has none
        differs = (again.start, again.space) != ({"tuned": again.start["tuned"]} | saved.start, saved.space)
    if differs or changed.method != saved.options.method:
        raise UsageError(
            f"{folder} holds a sweep with other settings. To go on with it, give only resume= and, if you like, "
            "sweep.trials=, sweep.prune= and jobs=. Or choose another run_dir."
        )
    return dataclasses.replace(saved, options=changed), folder
