"""Several runs from one command: what its arguments and `hydra:` blocks ask for, and each job's folder."""

import hashlib
import itertools
import math
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from noeira_cli.config import overrides
from noeira_cli.config.compose import plain_errors, read_hydra_block
from noeira_cli.config.hydra_block import HydraBlock, is_hydra_key
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import Config, choices_where
from noeira_cli.errors import RunError, UsageError, write_line
from noeira_cli.job.learner import try_agent_on_env
from noeira_cli.runs.folder import is_run, new_folder, refuse_if_used, run_of, safe_name
from noeira_cli.studies.pool import Pool
from noeira_cli.system import devices, files
from noeira_cli.system.files import user_path

AS_ONE_JOB = ("hydra.mode=RUN", "hydra.run.dir=''")
"""With these arguments, a config composes as one of a multirun's jobs, whatever its `hydra:` block says."""


@dataclass(frozen=True)
class Request:
    """`block` is None where only built-in files are involved, which have none."""

    arguments: Sequence[str]
    sources: SearchPath
    block: HydraBlock | None

    @classmethod
    def of(cls, arguments: Sequence[str], sources: SearchPath) -> "Request":
        """Read the `hydra:` block that these arguments lead to."""
        (own, rest), given = _hydra_and_rest(arguments), overrides.given(arguments)
        if overrides.resumed_run(arguments) is not None:  # a saved run takes nothing from the YAML groups
            return cls(arguments, sources, read_hydra_block(own, SearchPath(sources.groups_folder)) if own else None)
        if not (own or sources.folder or overrides.names_a_file("experiment", given.get("experiment", ""))):
            return cls(arguments, sources, None)
        choices = overrides.choices(rest, _globbed(sources, given))
        first = [values[0] for values in choices]
        block = read_hydra_block([*first, *own], sources)
        for index, values in enumerate(choices):
            for other in values[1:] if overrides.split(values[0])[0] == "experiment" else ():
                theirs = read_hydra_block([*first[:index], other, *first[index + 1 :], *own], sources)
                if _shared_settings(theirs) != _shared_settings(block):
                    raise UsageError(f"{values[0]} and {other} have different hydra: blocks. Run them separately.")
        return cls(arguments, sources, block)

    @property
    def choices(self) -> list[list[str]]:
        """The values of each argument of a multirun. The command line's replace those of `sweeper.params`."""
        given = overrides.given(self.arguments)
        own, rest = _hydra_and_rest(self.arguments)
        params = [one for one in (self.block.params if self.block else ()) if overrides.split(one)[0] not in given]
        swept = overrides.choices([*params, *rest], _globbed(self.sources, given))
        composed = self.block is not None and overrides.resumed_run(self.arguments) is None
        return swept + [[argument] for argument in ((*own, *AS_ONE_JOB) if composed else ())]

    @property
    def sweep_dir(self) -> str | None:
        """The folder that the block asks for."""
        with plain_errors(self.sources):
            return (
                self.block.folder("sweep") if self.block and "run_dir" not in overrides.given(self.arguments) else None
            )


def _globbed(sources: SearchPath, given: dict[str, str]) -> Callable[[str], list[str]]:
    """Lists a group's choices for `glob()`. Those that need a dataset count only where one is given."""

    def options(group: str) -> list[str]:
        needs = {"agent": lambda agent: agent.needs_dataset != "no", "env": lambda task: not task.playable}.get(group)
        left_out = choices_where(group, needs) if needs and "dataset" not in given else []
        return [name for name in sources.files(group) if name not in left_out]

    return options


def _hydra_and_rest(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    own = [argument for argument in arguments if is_hydra_key(overrides.split(argument)[0])]
    return own, [argument for argument in arguments if argument not in own]


def _shared_settings(block: HydraBlock) -> dict[str, object]:
    return {key: value for key, value in block.settings.items() if key != "hydra.run.dir"} | {"": block.launcher}


ALWAYS_CHECKED, CHECKING_SECONDS = 16, 5
"""Before the first job starts, this many are checked, and then more until these seconds are up."""
LISTED_JOBS = 20


@dataclass
class Planned:
    """One job. Its label is the settings that tell it from the others.

    `texts` holds the YAML files as they were first read, so that editing one cannot change a job that is waiting.
    """

    label: str
    arguments: Sequence[str]
    sources: SearchPath
    texts: dict[Path, str]
    folder: Path = Path()
    checked: Config | None = None

    def resolve(self) -> Config:
        """Compose and validate the job's config."""
        with files.remembering(self.texts):
            return resolve(self.arguments, self.sources)

    def config(self) -> Config:
        """The config to run, in the job's folder. Raises UsageError if it was not checked before, and is invalid."""
        return (self.checked or self.resolve()) | {"run_dir": str(self.folder)}

    def origin(self) -> Path | None:
        """The folder of the run that it resumes, if it resumes one."""
        source = self.checked["resume"] if self.checked else overrides.given(self.arguments).get("resume")
        return run_of(user_path(source)) if source and source != "auto" else None


def plan(request: Request, here: bool) -> list[Planned]:
    """Return a job for each combination, as many checked as time allows. Devices are checked if they run `here`."""
    choices = request.choices
    texts: dict[Path, str] = {}
    swept = [index for index, values in enumerate(choices) if len(set(values)) > 1]
    jobs = [
        Planned(" ".join(job[index] for index in swept), job, request.sources, texts)
        for job in itertools.product(*choices)
    ]
    deadline, fitting = time.monotonic() + CHECKING_SECONDS, set()
    for count, index in enumerate(_checking_order([len(values) for values in choices])):
        if count >= ALWAYS_CHECKED and time.monotonic() > deadline:
            write_line(sys.stdout, f"{count:,} of the {len(jobs):,} jobs are checked. The rest will be as they start.")
            break
        config = jobs[index].checked = jobs[index].resolve()
        if (parts := repr((config["env"], config["agent"]["_target_"], config["device"]))) not in fitting:
            fitting.add(parts)
            try_agent_on_env(config)
            if here:
                devices.choose(config["device"])
    return jobs


def _checking_order(sizes: list[int]) -> Iterator[int]:
    """Yield each job's index once. The first ones try every argument's values, working inwards from its two ends."""

    def nth(turn: int) -> int:
        index = 0
        for size in sizes:
            step, from_the_end = divmod(turn % size, 2)
            index = index * size + (size - 1 - step if from_the_end else step)
        return index

    yield from dict.fromkeys(itertools.chain(map(nth, range(max(sizes, default=1))), range(math.prod(sizes))))


def assign_folders(jobs: list[Planned], sweep_dir: str | None) -> Path:
    """Give each job its folder, and return their parent. A resumed run keeps its own."""
    assert jobs[0].checked is not None
    asked, continues = jobs[0].checked["run_dir"] or sweep_dir, jobs[0].checked["resume"] == "auto"
    if continues and not asked:
        raise UsageError("resume=auto needs run_dir=FOLDER, so that every attempt finds the same runs.")
    if len({job.checked["run_dir"] for job in jobs if job.checked}) > 1:
        return _assign_named_folders(jobs, continues)
    origins = [None if asked else job.origin() for job in jobs]
    if len({origin.resolve() for origin in origins if origin}) < len(jobs):  # else two would share a folder
        origins = [None] * len(jobs)
    root = origins[0] or (user_path(asked) if asked else new_folder("multirun"))
    present = set(root.iterdir()) if root.is_dir() else ()
    for index, (job, origin) in enumerate(zip(jobs, origins, strict=True)):
        # With resume=auto a job must find its folder again even if the lists have grown, so its index is left out.
        name = _lasting_name(job) if continues else safe_name(f"{index}-{job.label}")
        job.folder, job.label = origin or root / name, job.label or "the only job"
        if job.folder in present and not continues:
            refuse_if_used(job.folder)
    return root


def _lasting_name(job: Planned) -> str:
    """The job's label as a folder's name. One that loses more than its = and spaces gets a hash, to stay unique."""
    name = safe_name(job.label) or "job"
    exact = name == job.label.replace("=", "-").replace(" ", "-") or not job.label
    return name if exact else f"{name}-{hashlib.sha256(job.label.encode()).hexdigest()[:6]}"


def _assign_named_folders(jobs: list[Planned], continues: bool) -> Path:
    """For a `run_dir` whose name holds a swept setting. Jobs that it does not tell apart each get a folder in it."""
    folders = [user_path((job.checked or job.resolve())["run_dir"]) for job in jobs]
    counts = Counter(folders)
    for index, (job, folder) in enumerate(zip(jobs, folders, strict=True)):
        name = _lasting_name(job) if continues else safe_name(f"{index}-{job.label}")
        job.folder = folder if counts[folder] == 1 else folder / name
        if not continues:
            refuse_if_used(job.folder)
    return Path(os.path.commonpath([folder.absolute() for folder in folders]))


def _listed(labels: Sequence[str]) -> str:
    more = f"; and {len(labels) - LISTED_JOBS:,} more" if len(labels) > LISTED_JOBS else ""
    return "; ".join(labels[:LISTED_JOBS]) + more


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
            raise RunError(f"{len(self.failed)} of {len(self.jobs)} jobs failed: {_listed(self.failed)}")


def run_here(tally: Tally, at_once: int) -> int | None:
    """Run the jobs on this machine. Returns the signal that stopped them, if one did."""
    waiting, started = deque(enumerate(tally.jobs)), {}
    with Pool(min(at_once, len(waiting))) as pool:
        while pool.running or (waiting and pool.has_room):
            if waiting and pool.has_room:
                index, job = waiting.popleft()
                write_line(sys.stdout, f"Job {index + 1} of {len(tally.jobs)}: {job.label}")
                try:
                    started[pool.start(job.config(), job.label)] = index
                except UsageError as error:
                    tally.fail(index, str(error))
            elif (child := pool.wait()).failure and not (pool.signal and child.process.returncode not in (1, 2)):
                tally.fail(started.pop(child), child.failure)
    if waiting:
        write_line(sys.stdout, f"Not started: {_listed([job.label for _, job in waiting])}")
    return pool.signal
