"""Several runs from one command."""

import sys
from pathlib import Path
from typing import NamedTuple

from noeira_cli.build.env import reference_env
from noeira_cli.build.learner import refuse_misfit
from noeira_cli.config import overrides
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import Sources
from noeira_cli.config.validate import Config
from noeira_cli.errors import RunError
from noeira_cli.hardware import devices
from noeira_cli.jobs.pool import Pool
from noeira_cli.paths import user_path
from noeira_cli.report.display import write_line
from noeira_cli.runs.folder import is_run, new_folder, refuse_if_used, run_of, safe_name


class Planned(NamedTuple):
    """One job. Its label is the settings that tell it from the others."""

    label: str
    config: Config

    @property
    def folder(self) -> Path:
        """The job's run folder."""
        return Path(self.config["run_dir"])


def plan(arguments: list[str], sources: Sources, here: bool) -> tuple[list[Planned], Path]:
    """Return a validated job for each combination, and their parent folder. A resumed run keeps its own folder.

    Devices are checked only for jobs that run `here`.
    """
    jobs = overrides.expand(arguments)
    configs = [resolve(job, sources) for job in jobs]
    for config in {repr((c["env"], c["agent"]["_target_"])): c for c in configs}.values():
        refuse_misfit(config, reference_env(config, 1))
    for device in {config["device"] for config in configs} if here else ():
        devices.choose(device)
    asked = configs[0]["run_dir"]
    origins = [run_of(user_path(c["resume"])) if c["resume"] and not asked else None for c in configs]
    if len({origin.resolve() for origin in origins if origin}) < len(jobs):  # else two would share a folder
        origins = [None] * len(jobs)
    root = origins[0] or (user_path(asked) if asked else new_folder("multirun"))
    planned = []
    for index, (job, config, origin) in enumerate(zip(jobs, configs, origins, strict=True)):
        label = " ".join(part for part in job if any(part not in other for other in jobs))
        folder = origin or root / safe_name(f"{index}-{label}")
        if origin is None:
            refuse_if_used(folder)
        planned.append(Planned(label or "the only job", config | {"run_dir": str(folder)}))
    return planned, root


class Tally:
    """Reports each failure as it comes, and all of them at the end."""

    def __init__(self, jobs: list[Planned]) -> None:
        self.jobs = jobs
        self.failed: list[str] = []

    def fail(self, index: int, cause: str) -> None:
        """Record and report that the job at `index` failed."""
        self.failed.append(self.jobs[index].label)
        write_line(sys.stderr, f"Job {index + 1} ({self.jobs[index].label}) failed: {cause}")

    def runs(self) -> list[Path]:
        """Return the folders of the jobs that got far enough to create a run."""
        return [job.folder for job in self.jobs if is_run(job.folder)]

    def raise_if_any_failed(self) -> None:
        """Raise a RunError that lists the failed jobs, if there are any, so that the exit status is 1."""
        if self.failed:
            raise RunError(f"{len(self.failed)} of {len(self.jobs)} jobs failed: {'; '.join(self.failed)}")


def run_here(tally: Tally, at_once: int) -> int | None:
    """Run the jobs on this machine. Returns the signal that stopped them, if one did."""
    waiting, started = list(enumerate(tally.jobs)), {}
    with Pool(min(at_once, len(waiting))) as pool:
        while pool.running or (waiting and pool.has_room):
            if waiting and pool.has_room:
                index, job = waiting.pop(0)
                write_line(sys.stdout, f"Job {index + 1} of {len(tally.jobs)}: {job.label}")
                started[pool.start(job.config, job.label)] = index
            elif (child := pool.wait()).failure and not (pool.signal and child.process.returncode not in (1, 2)):
                tally.fail(started[child], child.failure)
    if waiting:
        write_line(sys.stdout, f"Not started: {'; '.join(job.label for _, job in waiting)}")
    return pool.signal
