"""usage: noeira autotune [train's arguments] [autotune.KEY=VALUE ...]

Measures a job on each device, physics back end and thread count, finds the largest
env.num_envs and batch that fit, and writes the fastest settings as an experiment.
Each trial is a child process, so running out of memory or time is only a result.

  autotune.seconds=60        a trial's time limit, starting up included
  autotune.memory_gb=N       a trial's memory cap; by default 80% of what is free
  autotune.max_envs=N        look no further than this
  autotune.max_batch=N
  out=FILE.yaml              by default, a new folder under outputs/

Setting device, env.physics or trainer.threads holds it fixed. Trials are not compiled
unless you add trainer.compile=true, which costs each of them half a minute.
"""

import shlex

from noeira_cli.cli.flags import Parser, take_options, take_out
from noeira_cli.system.yaml_files import command_line

_EFFECTS = {
    "env.num_envs": "changes the learning: episodes end later in the run, and PPO's batch grows with it",
    "agent.batch_size": "changes the learning, so it is left as it is",
    "agent.bptt_horizon": "changes the learning, so it is left as it is",
    "env.physics": "changes it a little: on a GPU it is float32, and its contacts differ slightly",
}


def main(argv: list[str]) -> int:
    """Run the trials, and print each as it ends."""
    flags, sources = Parser().read(argv)

    from noeira_cli.config import overrides
    from noeira_cli.config.load import resolve
    from noeira_cli.job.learner import try_agent_on_env
    from noeira_cli.report.display import print_table
    from noeira_cli.studies.autotune import Autotune, Options, cells
    from noeira_cli.studies.experiment import write_experiment
    from noeira_cli.system import devices

    options, arguments = take_options(flags.arguments, Options, "autotune.")
    place_out, arguments = take_out(arguments, "autotune", "autotuned.yaml")
    start = resolve(arguments, sources)
    devices.choose(start["device"])
    try_agent_on_env(start)
    out, named = place_out(), {overrides.split(argument)[0] for argument in arguments}
    tuner = Autotune(start, Options(**options), named, lambda *trial: print(*cells(*trial), sep="  ", flush=True))
    best, limits = tuner.run()

    print()
    marked = [["*" if settings == best else "", *cells(settings, reading)] for settings, reading in tuner.trials]
    print_table(["", "settings", "speed", "memory"], marked)
    print(f"\nThe largest that fit, each alone and to within an eighth: {command_line(limits)}")
    print(f"The fastest (*) that leaves total_steps room to learn in, give or take 10%: {command_line(best)}")
    for key in dict.fromkeys([*limits, *best]):
        if key in _EFFECTS:
            print(f"  {key} {_EFFECTS[key]}.")
    print("  The device and the threads change only the speed and the rounding.")
    write_experiment(out, tuner.config(best), "The fastest settings that noeira autotune found on one machine.")
    print(f"To use them: noeira train experiment={shlex.quote(str(out))}")
    return 0
