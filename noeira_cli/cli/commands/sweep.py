"""usage: noeira sweep [train's arguments] [sweep.KEY=VALUE ...]

Searches for the settings that learn best, and writes them as best.yaml.

  noeira sweep env=pendulum agent=sac sweep.trials=20
  noeira sweep env=hopper,walker2d seed=0,1     score each trial on all four
  noeira sweep resume=outputs/SWEEP             go on after a stop or a kill
  noeira train experiment=outputs/SWEEP/best.yaml

  sweep.trials=20     how many in all. The first runs the settings as they are given
  sweep.method=tpe    or random, or pareto: the best trade-offs of return against time
  sweep.space=FILE    a YAML search space. By default it is the agent's own, less the keys that you set
  sweep.prune=true    stop trials that are below the median, and not rising. Only with one seed and task
  sweep.finalists=3   how many of the best trials are run again at the end, which picks the winner; 0: none
  sweep.final_seeds=3 on so many fresh seeds each
  jobs=1              trials at once
  run_dir=FOLDER      the sweep's folder. If it holds this sweep already, the sweep goes on
"""

import importlib.util
from pathlib import Path

from noeira_cli.cli.flags import Parser, take_jobs, take_options
from noeira_cli.errors import UsageError


def main(argv: list[str]) -> int:
    """Start a sweep, or resume one."""
    flags, sources = Parser().read(argv)
    if importlib.util.find_spec("optuna") is None:
        raise UsageError("noeira sweep needs the `sweep` extra. Run: pip install optuna")

    from noeira_cli.runs.folder import locked, new_folder
    from noeira_cli.runs.provenance import invoked_as
    from noeira_cli.studies import cluster
    from noeira_cli.studies.sweep import Sweep
    from noeira_cli.studies.sweep_plan import Options, choose_plan
    from noeira_cli.system.files import remembering

    jobs, arguments = take_jobs(flags.arguments)
    options, arguments = take_options(arguments, Options, "sweep.")
    read: dict[Path, str] = {}
    with remembering(read):
        plan, folder = choose_plan(options, arguments, sources)
    cluster.refuse_copies(plan)
    folder = folder or new_folder(f"sweep-{plan.start['env']['name']}-{plan.start['agent']['name']}")
    with locked(folder), invoked_as(["sweep", *argv], read):
        plan.save(folder)
        print(f"{plan.options.trials} trials by {plan.options.method}, over {', '.join(plan.space)}")
        print(f"folder: {folder}", flush=True)
        sweep = Sweep(plan, folder)
        signal = sweep.run(jobs or 1)
        sweep.conclude(stopped=signal is not None)
    return 128 + signal if signal else 0
