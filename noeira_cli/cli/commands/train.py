"""usage: noeira train [key=value ...] [flags]

Trains an agent. With no arguments: SAC on HalfCheetah, for 600,000 steps.

  noeira train env=hopper agent=sac seed=1 total_steps=1e6
  noeira train network.hidden=[64,64] agent.actor_lr=1e-3 env.num_envs=16
  noeira train resume=outputs/RUN                continue exactly where it stopped
  noeira train resume=auto run_dir=DIR           start it, continue it, or find it done
  noeira train init_from=outputs/RUN seed=1      a new run from those weights
  noeira train agent=iql dataset=FILE env=hopper learn from data, and evaluate on the env
  noeira train -m seed=0,1,2                     one run for each value
  noeira train -m seed=0,1,2,3 jobs=2            two at a time
  noeira train -m seed=0,1,2 hydra/launcher=submitit_slurm hydra.launcher.gpus_per_node=1

groups (noeira list shows the choices):
  env=  agent=  network=  replay=  trainer=  logger=  experiment= (a name, or FILE.yaml)

common keys (--cfg job shows them all):
  seed  device  total_steps  run_dir  name  tags  note
  env.num_envs  env.physics  replay.capacity  replay.preload  dataset
  trainer.updates_per_step  trainer.learning_starts  trainer.compile
  trainer.eval_every  trainer.stop_at_return  trainer.max_minutes  trainer.processes
  trainer.keep_every  trainer.video_every  trainer.best_by

flags:
  -m, --multirun        sweep over comma-separated values
  --cfg job             print the config and stop; add --resolve for final values
  --config-dir FOLDER   also take groups from FOLDER; a run's folder repeats that run
  --config-name NAME    use NAME.yaml as the main config
  --info [TOPIC]        Hydra's account of how the config is composed
"""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noeira_cli.cli.flags import Parser, take_jobs
from noeira_cli.errors import MissingError, UsageError, log
from noeira_cli.system.processes import importing_torch

if TYPE_CHECKING:
    from noeira_cli.config.sources import SearchPath
    from noeira_cli.studies.multirun import Request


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

    with importing_torch():
        from noeira_cli.config.load import assemble
        from noeira_cli.config.overrides import resumed_run
        from noeira_cli.config.validate import to_plain
        from noeira_cli.job.train import train
        from noeira_cli.runs.folder import without_location
        from noeira_cli.runs.provenance import invoked_as
        from noeira_cli.studies import cluster
        from noeira_cli.studies.multirun import Request
        from noeira_cli.system import files
        from noeira_cli.training.distributed.ranks import is_follower

    # Other ranks get their config from rank 0, so a run to resume need only be on rank 0's disk.
    request = Request(arguments, sources, None) if is_follower() else Request.of(arguments, sources)
    if flags.multirun or (request.block and request.block.asks_for_multirun):
        return _multirun(request, jobs, argv)
    if jobs is not None:
        raise UsageError("jobs= is how many of a multirun's jobs run at once. Add -m, as in: -m seed=0,1,2 jobs=3.")
    if request.block and request.block.params:
        log.warning("hydra.sweeper.params applies only to a multirun, so this is one job. To sweep, add -m.")
    read: dict[Path, str] = {}
    with files.remembering(read):
        config: Any = {} if is_follower() else assemble(arguments, sources)
    cluster.refuse_copies((without_location(to_plain(config)), config.get("resume")))
    with invoked_as(["train", *argv], () if resumed_run(arguments) else read):
        signal = train(config, raise_on_interrupt=False)["signal"]
    return 128 + signal if signal else 0


def _multirun(request: "Request", at_once: int | None, argv: list[str]) -> int:
    """Check the jobs, then run them all. A job that fails is reported, and the rest continue."""
    from noeira_cli.cli.commands.compare import Options, print_comparison
    from noeira_cli.runs.provenance import invoked_as
    from noeira_cli.studies import cluster, multirun
    from noeira_cli.training.distributed.ranks import under_torchrun

    if under_torchrun():
        raise UsageError("torchrun starts the ranks of one job, so it cannot take -m. Use trainer.processes=N with -m.")
    launcher = cluster.Launcher(request.block) if request.block and request.block.launcher else None
    if launcher and at_once:
        raise UsageError("jobs= is for this machine. On Slurm, use hydra.launcher.array_parallelism=N.")
    planned = multirun.plan(request, here=not launcher)
    cluster.refuse_copies((request.arguments, planned[0].checked))
    root, tally = multirun.assign_folders(planned, request.sweep_dir), multirun.Tally(planned)
    with invoked_as(["train", *argv], () if planned[0].origin() else planned[0].texts):
        signal = launcher.run(tally, root) if launcher else multirun.run_here(tally, at_once or 1)
    if runs := tally.runs():
        print()
        print_comparison(runs, Options())
    if signal:
        return 128 + signal
    tally.raise_if_any_failed()
    return 0


def _show(flags: argparse.Namespace, sources: "SearchPath") -> None:
    from omegaconf import OmegaConf

    from noeira_cli.config import compose, overrides
    from noeira_cli.config.load import assemble, load

    if flags.cfg == "job" and not flags.package:
        one_job = [] if overrides.resumed_run(flags.arguments) else ["hydra.mode=RUN"]
        config = assemble([*flags.arguments, *one_job], sources)
        with contextlib.suppress(MissingError):  # print an incomplete config too, so the user sees what is missing
            config = load([*flags.arguments, *one_job], sources)
        print(OmegaConf.to_yaml(config, resolve=flags.resolve), end="")
        return
    hydra, lines = compose.make_hydra(sources), compose.tuned_overrides(flags.arguments, sources)[1]
    with compose.plain_errors(sources):
        if flags.cfg:
            hydra.show_cfg(sources.primary(), lines, flags.cfg, flags.package, flags.resolve)
        else:
            hydra.show_info(flags.info, sources.primary(), lines)
