"""usage: noeira train [key=value ...] [flags]

Trains an agent. With no arguments: SAC on HalfCheetah, for 600,000 steps.

  noeira train env=hopper agent=sac seed=1 total_steps=1e6
  noeira train network.hidden=[64,64] agent.actor_lr=1e-3 env.num_envs=16
  noeira train resume=outputs/RUN                continue exactly where it stopped
  noeira train -m seed=0,1,2                     one run for each value
  noeira train -m seed=0,1,2,3 jobs=2            two at a time
  noeira train -m seed=0,1,2 hydra/launcher=submitit_slurm hydra.launcher.gpus_per_node=1

groups (noeira list shows the choices):
  env=  agent=  network=  replay=  trainer=  logger=  experiment= (a name, or FILE.yaml)

common keys (--cfg job shows them all):
  seed  device  total_steps  run_dir  env.num_envs  env.physics  replay.capacity
  trainer.updates_per_step  trainer.learning_starts  trainer.compile
  trainer.eval_every  trainer.stop_at_return  trainer.max_minutes  trainer.processes

flags:
  -m, --multirun        sweep over comma-separated values
  --cfg job             print the config and stop; add --resolve for final values
  --config-dir FOLDER   also take groups from FOLDER; a run's folder repeats that run
  --config-name NAME    use NAME.yaml as the main config
  --info [TOPIC]        Hydra's account of how the config is composed
"""

import argparse
import contextlib
from typing import TYPE_CHECKING

from noeira_cli.commands.flags import Parser, partition, take_jobs
from noeira_cli.errors import UsageError

if TYPE_CHECKING:
    from noeira_cli.config.sources import Sources


def main(argv: list[str]) -> int:
    """Run one job, or several."""
    parser = Parser()
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=topics)
    flags, sources = parser.read(argv)
    if flags.cfg or flags.info:
        _show(flags, sources)
        return 0
    jobs, arguments = take_jobs(flags.arguments)
    if flags.multirun or any(argument.startswith("hydra/launcher=") for argument in arguments):
        return _multirun(arguments, sources, jobs)
    if jobs is not None:
        raise UsageError("jobs= is how many of a multirun's jobs run at once. Add -m, as in: -m seed=0,1,2 jobs=3.")

    from noeira_cli.config.load import assemble
    from noeira_cli.distributed.ranks import is_follower
    from noeira_cli.train import train

    # Other ranks get their config from rank 0, so a run to resume need only be on rank 0's disk.
    signal = train({} if is_follower() else assemble(arguments, sources))["signal"]
    return 128 + signal if signal else 0


def _multirun(arguments: list[str], sources: "Sources", at_once: int | None) -> int:
    """Validate every job, then run them all. A job that fails is reported, and the rest continue."""
    from noeira_cli.commands.compare import compare
    from noeira_cli.distributed.ranks import under_torchrun
    from noeira_cli.jobs import cluster, multirun

    if under_torchrun():
        raise UsageError("torchrun starts the ranks of one job, so it cannot take -m. Use trainer.processes=N with -m.")
    launcher_arguments, job_arguments = partition(arguments, "hydra/launcher", "hydra.launcher")
    name = cluster.chosen(launcher_arguments)
    if name and at_once:
        raise UsageError("jobs= is for this machine. On Slurm, use hydra.launcher.array_parallelism=N.")
    launcher = cluster.Launcher(name, launcher_arguments, sources) if name else None
    planned, root = multirun.plan(job_arguments if launcher else arguments, sources, here=not launcher)
    tally = multirun.Tally(planned)
    signal = launcher.run(tally, root) if launcher else multirun.run_here(tally, at_once or 1)
    if runs := tally.runs():
        print()
        compare(runs)
    if signal:
        return 128 + signal
    tally.raise_if_any_failed()
    return 0


def _show(flags: argparse.Namespace, sources: "Sources") -> None:
    from omegaconf import OmegaConf

    from noeira_cli.config import compose
    from noeira_cli.config.arguments import MissingError
    from noeira_cli.config.load import assemble, load

    if flags.cfg == "job" and not flags.package:
        config = assemble(flags.arguments, sources)
        with contextlib.suppress(MissingError):  # print an incomplete config too, so the user sees what is missing
            config = load(flags.arguments, sources)
        print(OmegaConf.to_yaml(config, resolve=flags.resolve), end="")
        return
    hydra, lines = compose.make_hydra(sources), compose.tuned_overrides(flags.arguments, sources)[1]
    with compose.plain_errors(sources):
        if flags.cfg:
            hydra.show_cfg(sources.primary(), lines, flags.cfg, flags.package, flags.resolve)
        else:
            hydra.show_info(flags.info, sources.primary(), lines)
