"""Sends jobs to Slurm through submitit, with the settings of Hydra's submitit launcher."""

import importlib.util
import signal
import sys
import time
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from noeira_cli import yaml_files
from noeira_cli.config import compose, overrides
from noeira_cli.config.sources import Sources
from noeira_cli.errors import RunError, UsageError, first_line
from noeira_cli.jobs import worker
from noeira_cli.jobs.multirun import Tally
from noeira_cli.report.display import write_line
from noeira_cli.training.signals import REQUEUE

_CLUSTERS = {"submitit_slurm": "slurm", "submitit_local": "local"}
_COMMON = {"timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes", "name"}
_COMMON |= {"stderr_to_stdout"}
TIMEOUTS = 20
"""The default for how often a job that reaches `timeout_min` is requeued. Hydra's own default is never."""
TERM_TO_WARNING_SECONDS = 60


class Requeueable:
    """The callable that submitit runs on the node. After a requeue, it resumes from its folder's checkpoint."""

    def __call__(self, config: dict[str, Any]) -> str | None:
        """Returns why the run did not reach its end, or None."""
        import submitit

        try:
            number = worker.start_or_continue(config)["signal"]
        except (UsageError, RunError) as error:
            return str(error)
        # The run is saved and submitit's signal handlers are restored. Its warning signal requeues the job and exits.
        if number in REQUEUE:
            signal.raise_signal(submitit.JobEnvironment._usr_sig())
        if number == signal.SIGTERM and submitit.JobEnvironment().cluster == "slurm":
            time.sleep(TERM_TO_WARNING_SECONDS)  # a pre-emption's warning may yet follow, or else SIGKILL
        return f"It was stopped by {signal.Signals(number).name}." if number else None

    def checkpoint(self, config: dict[str, Any]) -> Any:
        """Tell submitit what to run after a requeue."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, config)


class Launcher:
    """The `hydra/launcher` that the arguments choose, with its `hydra.launcher.` settings checked."""

    def __init__(self, name: str, arguments: list[str], sources: Sources) -> None:
        if name not in _CLUSTERS:
            raise UsageError(f"hydra/launcher={name} is not supported. Use {' or '.join(_CLUSTERS)}, or jobs=N here.")
        if not all(importlib.util.find_spec(module) for module in ("submitit", "hydra_plugins")):
            raise UsageError(f"hydra/launcher={name} needs the `slurm` extra. Run: pip install hydra-submitit-launcher")
        self.cluster = _CLUSTERS[name]
        if self.cluster == "slurm":
            arguments = [f"hydra.launcher.max_num_timeout={TIMEOUTS}", *arguments]
        lines = compose.hydra_overrides(arguments, sources)
        with compose.plain_errors(sources):
            loader = compose.make_hydra(sources).config_loader
            self.hydra = loader.load_configuration(sources.primary(), lines, RunMode.RUN).hydra
        if self.hydra.launcher.nodes * self.hydra.launcher.tasks_per_node > 1:
            raise UsageError(
                "A job is one task on one node. For several GPUs there, add trainer.processes=N to "
                "hydra.launcher.gpus_per_node=N. Across nodes, use torchrun."
            )

    def executor(self, root: Path) -> Any:
        """Build the submitit executor, with its logs below `root`."""
        import submitit

        self.hydra.sweep.dir = yaml_files.literal(str(root.absolute()))
        settings: Any = OmegaConf.to_container(self.hydra.launcher, resolve=True)
        del settings["_target_"]
        limit = {"slurm_max_num_timeout": settings.pop("max_num_timeout")} if self.cluster == "slurm" else {}
        try:
            executor = submitit.AutoExecutor(settings.pop("submitit_folder"), self.cluster, **limit)
        except RuntimeError as error:
            raise UsageError(f"Slurm cannot be used here ({first_line(error)}). Run this on a login node.") from None
        own = {key if key in _COMMON else f"{self.cluster}_{key}": value for key, value in settings.items()}
        executor.update_parameters(**{key: value for key, value in own.items() if value is not None})
        return executor

    def run(self, tally: Tally, root: Path) -> int | None:
        """Submit the jobs and wait for them. Ctrl-C stops only the waiting, and makes this return SIGINT."""
        from submitit.core.utils import FailedJobError, UncompletedJobError

        try:
            jobs = self.executor(root).map_array(Requeueable(), [job.config for job in tally.jobs])
        except FailedJobError as error:
            raise UsageError(f"The jobs were not accepted: {str(error).strip()}") from None
        for index, job in enumerate(jobs):
            write_line(sys.stdout, f"Job {index + 1} ({tally.jobs[index].label}) is {job.job_id}: {job.paths.stdout}")
        waiting = dict(enumerate(jobs))
        try:
            while waiting:
                time.sleep(0.2 if self.cluster == "local" else 2)
                for index in [index for index, job in waiting.items() if job.done()]:
                    job = waiting.pop(index)
                    try:
                        cause = job.result()
                    except UncompletedJobError as error:  # a crash, whose traceback ends with the real error
                        crash = str(error).partition("\n----------------------\nYou can check")[0].strip()
                        line = crash.splitlines()[-1 if isinstance(error, FailedJobError) else 0]
                        cause = f"{line} See {job.paths.stderr}"
                    if cause:
                        tally.fail(index, cause)
        except KeyboardInterrupt:
            if self.cluster == "slurm":
                ids = " ".join(job.job_id for job in waiting.values())
                write_line(sys.stdout, f"The jobs go on. To save and stop them: scancel {ids}")
            return signal.SIGINT
        return None


def chosen(arguments: list[str]) -> str | None:
    """Return the name given as `hydra/launcher=`, or None for the default launcher."""
    name = dict(map(overrides.split, arguments)).get("hydra/launcher", "basic")
    return None if name == "basic" else name
