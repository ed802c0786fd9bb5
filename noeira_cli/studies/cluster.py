"""Slurm: sends jobs through submitit, with the settings of Hydra's launcher, and refuses `srun`'s copies of one job."""

import contextlib
import hashlib
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf, open_dict

from noeira_cli.config.compose import plain_errors
from noeira_cli.config.hydra_block import HydraBlock
from noeira_cli.config.sources import SearchPath
from noeira_cli.errors import RunError, UsageError, first_line, log, write_line
from noeira_cli.report.display import Display
from noeira_cli.studies import pool
from noeira_cli.studies.multirun import Planned, Tally
from noeira_cli.system import yaml_files
from noeira_cli.system.files import cache_dir
from noeira_cli.system.signals import REQUEUE
from noeira_cli.training.distributed.ranks import under_torchrun

_CLUSTERS = {"SlurmLauncher": "slurm", "LocalLauncher": "local"}
_COMMON = {"timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes", "name"}
_COMMON |= {"stderr_to_stdout"}
TIMEOUTS = 20
"""The default for how often a job that reaches `timeout_min` is requeued. Hydra's own default is never."""
TERM_TO_WARNING_SECONDS = 60


class Requeueable:
    """The callable that submitit runs on the node. After a requeue, it resumes from its folder's checkpoint."""

    def __call__(self, job: Planned) -> str | None:
        """Returns why the run did not reach its end, or None."""
        import submitit

        try:
            number = pool.start_or_continue(job.config())["signal"]
        except (UsageError, RunError) as error:
            return str(error)
        # The run is saved and submitit's signal handlers are restored. Its warning signal requeues the job and exits.
        if number in REQUEUE:
            signal.raise_signal(submitit.JobEnvironment._usr_sig())
        if number == signal.SIGTERM and submitit.JobEnvironment().cluster == "slurm":
            time.sleep(TERM_TO_WARNING_SECONDS)  # a pre-emption's warning may yet follow, or else SIGKILL
        return f"It was stopped by {signal.Signals(number).name}." if number else None

    def checkpoint(self, job: Planned) -> Any:
        """Tell submitit what to run after a requeue."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, job)


class Launcher:
    """The launcher that a `hydra:` block or the arguments choose, with its settings checked."""

    def __init__(self, block: HydraBlock) -> None:
        if block.launcher not in _CLUSTERS:
            raise UsageError(f"The launcher {block.launcher} is not supported. Use submitit_slurm, or jobs=N here.")
        self.cluster, self.hydra = _CLUSTERS[block.launcher], block.config.hydra
        launcher = self.hydra.launcher
        with open_dict(launcher):  # a saved launcher file need not extend the plugin's own
            launcher.setdefault("submitit_folder", "${hydra.sweep.dir}/.submitit/%j")
            if self.cluster == "slurm" and "hydra.launcher.max_num_timeout" not in block.settings:
                launcher.max_num_timeout = launcher.get("max_num_timeout") or TIMEOUTS
        if launcher.get("nodes", 1) * launcher.get("tasks_per_node", 1) > 1:
            raise UsageError(
                "A job is one task on one node. For several GPUs there, add trainer.processes=N to "
                "hydra.launcher.gpus_per_node=N. Across nodes, use torchrun."
            )

    def executor(self, root: Path) -> Any:
        """Build the submitit executor, with its logs below `root`."""
        import submitit

        self.hydra.sweep.dir = yaml_files.literal(str(root.absolute()))
        with plain_errors(SearchPath()):
            settings: Any = OmegaConf.to_container(self.hydra.launcher, resolve=True)
        del settings["_target_"]
        _refuse_sbatch_syntax(settings, root)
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

        executor = self.executor(root)
        try:
            with Display().busy(f"submitting {len(tally.jobs):,} jobs"):
                jobs = executor.map_array(Requeueable(), tally.jobs)
        except FailedJobError as error:
            too_many = " An array may hold only MaxArraySize jobs, by default 1,001." if len(tally.jobs) > 1001 else ""
            raise UsageError(f"The jobs were not accepted: {str(error).strip()}{too_many}") from None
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


def _refuse_sbatch_syntax(settings: dict[str, Any], root: Path) -> None:
    """Raise for text that an #SBATCH line would read as syntax. Only a `%` that the user wrote there is meant so."""
    logs = str(Path(settings["submitit_folder"]).expanduser().absolute())
    for folder in (root.absolute(), Path.cwd(), Path.home()):
        if logs.startswith(str(folder)) and re.search(r"[%\\\n\r]", str(folder)):
            raise UsageError(
                f"The jobs' logs would go under {str(folder)!r}, and Slurm reads a %, a backslash or a line break in "
                "that name as syntax. Choose another run_dir, or set hydra.launcher.submitit_folder=/OTHER/FOLDER/%j."
            )
    for key, value in yaml_files.leaves(settings):
        if key != "setup" and re.search(r"[\n\r]", f"{key}{value}"):
            raise UsageError(f"hydra.launcher.{key} holds a line break, which would end its #SBATCH line. Remove it.")


_FIX = "Give each task its own seed, or use srun -n1 with trainer.processes=N or torchrun."


def refuse_copies(job: object) -> None:
    """Raise if another task of this `srun`, with the same cache folder, has begun the same job. Others are warned."""
    task = os.environ.get("SLURM_PROCID", "0")
    # A batch script has SLURM_NTASKS too, but it runs once, as task 0.
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or (os.environ.get("SLURM_NTASKS", "1") if task != "0" else "1")
    if tasks == "1" or under_torchrun():
        return
    step = [os.environ.get(f"SLURM_{name}") for name in ("CLUSTER_NAME", "JOB_ID", "STEP_ID", "RESTART_COUNT")]
    claim = cache_dir("srun") / hashlib.sha256(repr((step, os.getcwd(), job)).encode()).hexdigest()[:32]
    with tempfile.NamedTemporaryFile("w", dir=claim.parent) as own, contextlib.suppress(OSError):
        print(task, end="", file=own, flush=True)
        os.link(own.name, claim)  # atomic even on NFS, so that exactly one task succeeds
    if claim.exists() and (first := claim.read_text()) != task:
        raise UsageError(f"srun started {tasks} tasks, and task {first} is running this same job already. {_FIX}")
    log.warning(f"srun started {tasks} tasks. Each is a separate job, and they do not train together. {_FIX}")
