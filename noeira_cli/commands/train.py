"""usage: noeira train [key=value ...] [flags]

Trains an agent. With no arguments: SAC on HalfCheetah, for 600,000 steps.

  noeira train env=hopper agent=sac seed=1 total_steps=1e6
  noeira train network.hidden=[64,64] agent.actor_lr=1e-3 env.num_envs=16
  noeira train resume=outputs/RUN                continue exactly where it stopped
  noeira train -m seed=0,1,2                     one run for each value

groups (noeira list shows the choices):
  env=  agent=  network=  replay=  trainer=  logger=  experiment=

common keys (--cfg job shows them all):
  seed  device  total_steps  run_dir  env.num_envs  env.physics  replay.capacity
  trainer.updates_per_step  trainer.learning_starts  trainer.compile
  trainer.eval_every  trainer.stop_at_return  trainer.max_minutes

flags:
  -m, --multirun        sweep over comma-separated values
  --cfg job             print the config and stop; add --resolve for final values
  --config-dir FOLDER   also take groups from FOLDER; a run's folder repeats that run
  --config-name NAME    use NAME.yaml as the main config
  --info [TOPIC]        Hydra's account of how the config is composed
"""

import argparse
import contextlib
import gc
import sys
import traceback
from typing import TYPE_CHECKING

from noeira_cli.commands.flags import Parser
from noeira_cli.errors import RunError, UsageError
from noeira_cli.paths import user_path

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from noeira_cli.config.compose import Sources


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
    if flags.multirun:
        return _multirun(flags.arguments, sources)

    from noeira_cli.config.load import assemble

    return _run(assemble(flags.arguments, sources))


def _run(config: "DictConfig") -> int:
    from noeira_cli import train

    signal = train(config)["signal"]
    return 128 + signal if signal else 0


def _multirun(arguments: list[str], sources: "Sources") -> int:
    """Every job is validated before the first starts. One that fails is reported, and the rest go on."""
    from noeira_cli.config import overrides, yaml_files
    from noeira_cli.config.load import load
    from noeira_cli.training import run_folder

    jobs = overrides.expand(arguments)
    labels = [" ".join(part for part in job if any(part not in other for other in jobs)) for job in jobs]
    configs = [load(job, sources) for job in jobs]
    if not all(config.get("resume") and not config.get("run_dir") for config in configs):
        asked = configs[0].get("run_dir")
        root = user_path(asked) if asked else run_folder.new_folder("multirun")
        for index, (config, label) in enumerate(zip(configs, labels, strict=True)):
            folder = root / run_folder.safe_name(f"{index}-{label}")
            run_folder.refuse_if_used(folder)
            config.run_dir = yaml_files.literal(str(folder))

    failures = []
    for index, (config, label) in enumerate(zip(configs, labels, strict=True)):
        print(f"Job {index + 1} of {len(jobs)}: {label}", flush=True)
        try:
            if stopped := _run(config):
                return stopped
        except (UsageError, RunError) as error:
            print(f"error: {error}", file=sys.stderr)
            failures.append(label)
        except Exception:
            traceback.print_exc()
            failures.append(label)
        gc.collect()
    if failures:
        raise RunError(f"{len(failures)} of {len(jobs)} jobs failed: {'; '.join(failures)}")
    return 0


def _show(flags: argparse.Namespace, sources: "Sources") -> None:
    from omegaconf import OmegaConf

    from noeira_cli.config import compose
    from noeira_cli.config.arguments import MissingError
    from noeira_cli.config.load import assemble, load

    if flags.cfg == "job" and not flags.package:
        config = assemble(flags.arguments, sources)
        with contextlib.suppress(MissingError):  # printing it is how one learns what is missing
            config = load(flags.arguments, sources)
        print(OmegaConf.to_yaml(config, resolve=flags.resolve), end="")
        return
    hydra, lines = compose.make_hydra(sources), compose.hydra_overrides(flags.arguments, sources)
    with compose.plain_errors(sources):
        if flags.cfg:
            hydra.show_cfg(sources.primary(), lines, flags.cfg, flags.package, flags.resolve)
        else:
            hydra.show_info(flags.info, sources.primary(), lines)
