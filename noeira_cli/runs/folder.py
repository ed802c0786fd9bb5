"""Run folders: what is in one, and how they are found, named, identified, locked and read. It needs no torch."""

import errno
import fcntl
import itertools
import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock

from noeira_cli.errors import UsageError, log, suggest
from noeira_cli.runs import upgrade
from noeira_cli.runs.rows import Row
from noeira_cli.system import imports, yaml_files
from noeira_cli.system.files import CONF, write_text

OUTPUTS = Path("outputs")
CONFIG, METRICS, SUMMARY, CHECKPOINTS = "config.yaml", "metrics.jsonl", "summary.json", "checkpoints"
LAST, PREVIOUS, BEST = "last.pt", "previous.pt", "best.pt"
SET_ASIDE, SWEEP, _LOCK = "set-aside", "sweep.yaml", ".lock"


def is_trial(run: Path) -> bool:
    """Whether a run is one of a sweep's trials."""
    return run.resolve().name.startswith("trial-") and (run.resolve().parent / SWEEP).is_file()


def is_run(path: Path) -> bool:
    """Whether `path` is a run's folder: config.yaml, with another of a run's files beside it."""
    return (path / CONFIG).is_file() and any(
        (path / n).is_file() for n in (METRICS, "run.json", f"{CHECKPOINTS}/{LAST}")
    )


def run_of(path: Path) -> Path | None:
    """Return the run's folder if `path` is that folder, its checkpoints folder or its last.pt. Otherwise None."""
    if path.name == LAST:
        path = path.parent
    if path.absolute().name == CHECKPOINTS and is_run(path.absolute().parent):
        return path.absolute().parent
    return path if is_run(path) else None


def metrics_of(checkpoint: Path) -> Path | None:
    """Return the metrics file that holds the rows before this checkpoint, or None if it is in no run's folder."""
    folder = checkpoint.absolute().parent
    owner = folder if folder.parent.name == SET_ASIDE else run_of(folder)
    return owner / METRICS if owner else None


def owner_of(checkpoint: Path) -> Path | None:
    """Return the folder of the run that wrote this checkpoint, if it still lies there."""
    return next((parent for parent in checkpoint.absolute().parents[:3] if is_run(parent)), None)


def kept_checkpoints(folder: Path) -> list[Path]:
    """The files that `trainer.keep_every` left in a run's folder, oldest first."""
    steps = {int(f.stem[5:]): f for f in (folder / CHECKPOINTS).glob("step-*.pt") if f.stem[5:].isdecimal()}
    return [steps[step] for step in sorted(steps)]


def is_live(folder: Path) -> bool:
    """Whether a process holds the run's lock."""
    try:
        with (folder / _LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def find_runs(path: Path) -> list[Path]:
    """The run at `path`, or every run below it."""
    if not path.exists():
        nearby = [str(other) for other in path.parent.glob("*") if other.is_dir()]
        raise UsageError(f"{path} does not exist. {suggest(str(path), nearby) if nearby else 'Give a run folder.'}")
    found = [path] if is_run(path) else sorted(f.parent for f in path.rglob(CONFIG) if is_run(f.parent))
    if not found:
        raise UsageError(f"There is no run in {path}. Give a folder that holds config.yaml and metrics.jsonl.")
    return found


def read_config(folder: Path) -> dict[str, Any]:
    """Read config.yaml, with nothing interpolated."""
    return upgrade.config(yaml_files.read_literal(folder / CONFIG))


def without_location(config: dict[str, Any]) -> dict[str, Any]:
    """Clear `run_dir`, `resume` and `trust`, which a stored config never holds, so the run can be moved or repeated."""
    return config | {"run_dir": None, "resume": None, "trust": False}


def read_summary(folder: Path) -> dict[str, Any]:
    """Read summary.json. The result is empty for a run that is live or was killed."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}


def safe_name(text: str) -> str:
    """`text` without the characters that shells and Hydra treat specially."""
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:100]


def new_folder(label: str) -> Path:
    """Make a folder under outputs/ that no other process has, even one started in the same second."""
    stem = safe_name(f"{label}-{time.strftime('%Y%m%d-%H%M%S')}")
    for attempt in itertools.count(1):
        path = OUTPUTS / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            OUTPUTS.mkdir(exist_ok=True)
            if not path.exists():
                path.mkdir()
                break
        except OSError as error:
            if not path.exists():
                raise unwritable(path, error) from None
    return path


def refuse_if_used(path: Path) -> None:
    """Raise if a new run in `path` would overwrite any file of an old one."""
    paths = [path / name for name in (CONFIG, METRICS, SUMMARY, CHECKPOINTS)]
    if found := [entry.name for entry in paths if entry.is_file() or any(entry.glob("*"))]:
        raise UsageError(
            f"{path} already holds a run's files ({', '.join(found)}). "
            "Choose another run_dir, or continue that run with resume= in place of run_dir=."
        )


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Make the folder, and keep other processes out of it. The system drops the lock if this one dies."""
    # A soft lock is a marker file, which a killed run would leave in the way of its own resume.
    lock = filelock.FileLock(path / _LOCK, timeout=0.1, fallback_to_soft=False)  # `is_live` holds it for an instant
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"Another process is using {path}. Wait for it to end, or stop it.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise unwritable(path, error) from None
        log.warning(f"The file system of {path} has no locks, so nothing keeps a second process out of that folder.")
    try:
        yield
    finally:
        lock.release()


def unwritable(path: Path, error: OSError) -> UsageError:
    """The error for a run's folder that cannot be made or written."""
    return UsageError(f"The run's folder {path} cannot be written ({error.strerror}). Choose another run_dir.")


@dataclass
class Identity:
    """A run's id and name. `clock` has a [step, origin] per start: a later row's Unix time is origin + its `time`."""

    id: str
    name: str
    clock: list[list[float]]

    @classmethod
    def of(cls, folder: Path) -> "Identity":
        """Read the folder's identity. If it has none, return a new one, which is not stored until `save`."""
        try:
            identity = cls(**json.loads((folder / "run.json").read_bytes()))
            if re.fullmatch(r"[\w-]+", identity.id) and identity.clock:
                return identity
        except (OSError, ValueError, TypeError):
            pass
        if (folder / "run.json").exists():
            log.warning(
                f"{folder / 'run.json'} is damaged, so trackers and the remote server will see this as a new run."
            )
        return cls(uuid.uuid4().hex[:16], folder.resolve().name, [[0, time.time()]])

    def restart(self, step: int, seconds: float) -> None:
        """Record that the run resumes now from `step`, with `seconds` of run time already elapsed."""
        self.clock = [*(entry for entry in self.clock if entry[0] < step), [step, time.time() - seconds]]

    def save(self, folder: Path) -> None:
        """Write run.json."""
        write_text(folder / "run.json", json.dumps(asdict(self)) + "\n")

    def unix_time(self, row: Row) -> float:
        """Return the Unix time at which a row was logged."""
        origin = next((origin for step, origin in reversed(self.clock) if step < row["step"]), self.clock[0][1])
        return origin + row.get("time", 0)


def is_built_in_env(env: Mapping[str, Any]) -> bool:
    """Whether an `env` section has the name of a built-in choice, and so no label of the user's."""
    return env["name"] in {file.stem for file in CONF.glob("env/*.yaml")}


def env_label(config: Mapping[str, Any]) -> str:
    """What to call a run's environment. For a built-in choice that takes an id or an entry point, it is that."""
    env = config["env"]
    if not is_built_in_env(env) or env["name"] == "custom":
        return env["name"]
    where, name = imports.split(env.get("entry_point") or "")
    if name in ("env", "parallel_env", "make_env", "make"):  # then its file or module says more
        name = re.split(r"[./]", where.removesuffix(".py"))[-1]
    return name or str(env.get("id") or env["name"]).rpartition(":")[2]
