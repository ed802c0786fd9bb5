"""Reports the start and end of a run: its banner, summary.json, and the command to type next."""

import contextlib
import json
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from noeira_cli import __version__
from noeira_cli.errors import log
from noeira_cli.report.dashboard import SystemGauge
from noeira_cli.report.display import Banner, score_text, success_text
from noeira_cli.report.logger import RunInfo
from noeira_cli.runs import trust
from noeira_cli.runs.folder import SUMMARY, env_label
from noeira_cli.runs.rows import Score, score_of
from noeira_cli.runs.run import Run
from noeira_cli.system.files import write_text
from noeira_cli.system.yaml_files import flatten
from noeira_cli.training import preparation
from noeira_cli.training.loop import Loop


def announce(run: Run, loop: Loop) -> None:
    """Start the loggers and the display."""
    engine, display, config = loop.engine, loop.display, run.config

    def score() -> Score:
        return loop.progress.eval_return, loop.progress.eval_diverged

    info = RunInfo(run.path, run.identity, flatten(config), run.first_step, score)
    loop.logger.start(info)
    counts = [f"{loop.ranks.size} ranks"] * (loop.ranks.size > 1)
    counts += [f"{engine.collector.env.num_envs} envs"] * engine.learner.collects
    playable = loop.eval_env.task.playable
    gpu = f"GPU-{torch.cuda.get_device_properties(engine.device).uuid}" if engine.device.type == "cuda" else None
    gauges: dict[str, Callable[[], str | None]] = {"system": SystemGauge(gpu), "remote": loop.logger.status}
    banner = Banner(
        title=f"{config['agent']['name']} on {env_label(config) if playable else Path(config['dataset']).name}",
        folder=str(run.path),
        total_steps=loop.total_steps,
        ratio=", ".join(filter(None, [" of ".join(counts), engine.learner.ratio])),
        first_update=engine.learner.first_update,
        devices=engine.placement(),
        first_step=run.first_step,
        earlier_rows=list(run.metrics.rows),
        gauges=gauges,
    )
    display.begin(banner)


def conclude(run: Run, loop: Loop, status: str, reason: str) -> dict[str, Any]:
    """Write summary.json and return it, say how the run ended, and close the loggers."""
    loop.display.end()
    summary = _summarise(loop, status, reason, run.path)
    try:
        write_text(run.path / SUMMARY, json.dumps(summary, indent=2) + "\n")
    except OSError as error:
        log.warning(f"{run.path / SUMMARY} could not be written ({error.strerror}).")
    if held := loop.backlog.held():
        log.info(f"The evaluation of step {held[0]['row']['step']:,} is unfinished. A resume logs from there.")
    _report_ending(summary, loop.saved_at, run, loop.eval_env.task.playable)
    loop.logger.close(status, reason)
    if summary["fallbacks"]:
        log.info(preparation.in_one_line(summary["fallbacks"]))
    return summary


def _summarise(loop: Loop, status: str, reason: str, path: Path) -> dict[str, Any]:
    progress = loop.progress
    versions = {"noeira": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("mujoco", "mujoco-mjx", "mujoco-warp", "jax", "gymnasium", "numpy", "hydra-core"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "status": status,
        "reason": reason,
        "signal": loop.signals.number,
        "steps": progress.steps,
        "updates": progress.updates,
        "eval_return": progress.eval_return,
        "eval_diverged": progress.eval_diverged,
        "best_eval_return": progress.best_return,
        "best_eval_diverged": progress.best_diverged,
        "eval_success_rate": progress.eval_success_rate,
        "best_eval_success_rate": progress.best_success_rate,
        "steps_per_second": progress.learning_steps / progress.learning_seconds if progress.learning_steps else None,
        "seconds": progress.seconds,
        "compile_seconds": progress.compile_seconds,
        "phase_seconds": {} if status == "failed" else loop.engine.timer.seconds(),
        "diverged": progress.diverged,
        "devices": loop.engine.placement(),
        "kernels": loop.engine.execution_modes,
        "kernel_backends": loop.engine.backends,
        "fallbacks": loop.engine.preparer.fallbacks,
        "run_dir": str(path),
        "versions": versions,
    }


def _report_ending(summary: dict[str, Any], saved_at: int | None, run: Run, playable: bool) -> None:
    steps, newer = summary["steps"], run.store.weights_only_at
    if summary["status"] == "done":
        speed = summary["steps_per_second"]
        rate = f", {speed:,.0f} steps/s while learning" if speed else ""
        score = score_text(*score_of(summary)) + success_text(summary["eval_success_rate"])
        log.info(f"Done at step {steps:,}{f': evaluation return {score}' * playable}{rate}.")
        if "stop_at_return" in summary["reason"]:
            log.info("It reached trainer.stop_at_return. To go on, resume with that set to null.")
        command = trust.command("noeira eval", "checkpoint", run.path, run.config, ("env", "agent", "network"))
        log.info(f"To score it: {command}{' env=NAME' * (not playable)}")
    elif summary["status"] == "stopped" or saved_at is not None or newer is not None:
        why = f" ({summary['reason']})" if summary["status"] == "stopped" else ""
        saved = "No whole checkpoint was saved" if saved_at is None else f"Its checkpoint is from step {saved_at:,}"
        log.info(f"The run {summary['status']} at step {steps:,}{why}. {saved}.")
        if newer is not None:
            how = (
                "refills the replay" if saved_at is None else "sets them aside, and says how to go on from them instead"
            )
            log.info(f"last.pt has the weights of step {newer:,}, without their replay. A resume {how}.")
        log.info(f"To continue: {trust.command('noeira train', 'resume', run.path, run.config)}")
