"""The folder of the run that this process trains: its lock, its first files, and work that a resume goes back over."""

import itertools
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from noeira_cli.errors import UsageError, log
from noeira_cli.runs import checkpoints, folder, provenance, trust
from noeira_cli.runs.checkpoints import Opened, Store
from noeira_cli.runs.folder import (
    BEST,
    CHECKPOINTS,
    LAST,
    METRICS,
    PREVIOUS,
    SET_ASIDE,
    Identity,
    env_label,
    kept_checkpoints,
    read_summary,
    run_of,
)
from noeira_cli.runs.rows import MetricsFile, Row, read_rows
from noeira_cli.settings import Settings
from noeira_cli.system import yaml_files
from noeira_cli.system.files import copy_file, user_path, write_text


class Run:
    """A run's folder. Nothing is written until `begin`, so a refused job leaves no files. `locks` holds its lock."""

    def __init__(self, config: dict[str, Any], locks: ExitStack) -> None:
        self._locks = locks
        source, self._run_dir = (user_path(config[key]) if config[key] else None for key in ("resume", "run_dir"))
        origin = folder.run_of(source) if source else None
        self.in_place = origin is not None and (self._run_dir or origin).resolve() == origin.resolve()
        if origin is not None and self.in_place:
            self.path = origin
            locks.enter_context(folder.locked(origin))
        elif self._run_dir is not None:
            folder.refuse_if_used(self._run_dir)
        self.resumed = open_for_resume(source, config) if source else None
        self.first_step = self.resumed.steps if self.resumed else 0
        owner = folder.owner_of(self.resumed.path) if self.resumed else None
        self.earlier_summary = folder.read_summary(owner) if owner else {}
        """That of the run that it resumes, which `begin` deletes."""

    def begin(self, config: dict[str, Any], start: dict[str, Any], sources: Mapping[str, bytes]) -> None:
        """Make the folder if it is new, and write the config, identity, provenance and metrics up to the first step.

        `start` and `sources` are what `provenance.describe` gives.
        """
        self.config = config = folder.without_location(config)
        resumed = self.resumed
        if not self.in_place:
            label = config.get("name") or f"{env_label(config)}-{config['agent']['name']}"
            self.path = self._run_dir or folder.new_folder(label)
            self._locks.enter_context(folder.locked(self.path))
            folder.refuse_if_used(self.path)
        source = self.path / folder.METRICS if self.in_place else resumed and folder.metrics_of(resumed.path)
        history = list(read_rows(source)) if source else []
        self.identity = Identity.of(self.path)
        self.identity.name = config.get("name") or self.identity.name
        origin = self.path if self.in_place else resumed and folder.owner_of(resumed.path)
        earlier = provenance.read(origin) if origin and resumed else {}
        if earlier and (edited := provenance.changes(start, earlier)):
            log.warning(
                f"{', '.join(edited)} changed since this run last started, so it is not an exact continuation. "
                f"The run keeps each version of its files in {provenance.SOURCE}/."
            )
        self.identity.restart(self.first_step, resumed.checkpoint["progress"]["seconds"] if resumed else 0)
        try:
            if self.in_place:
                keep_newer_work(self.path, resumed, history, config)
            (self.path / folder.CHECKPOINTS).mkdir(exist_ok=True)
            self.identity.save(self.path)  # first, so that the folder is a run as soon as it has a config
            write_text(self.path / folder.CONFIG, yaml_files.dump(config))
            if earlier and origin and not self.in_place and (origin / provenance.SOURCE).is_dir():
                shutil.copytree(origin / provenance.SOURCE, self.path / provenance.SOURCE, True, dirs_exist_ok=True)
            provenance.save(self.path, start, sources, earlier, self.first_step)
            (self.path / folder.SUMMARY).unlink(missing_ok=True)  # a live run has none
            self.store = Store(self.path / folder.CHECKPOINTS, resumed)
            self.metrics = MetricsFile(self.path / folder.METRICS, [r for r in history if r["step"] <= self.first_step])
        except OSError as error:
            raise folder.unwritable(self.path, error) from None


def keep_newer_work(run: Path, resumed: Opened | None, rows: list[Row], config: dict[str, Any]) -> None:
    """Move the checkpoints that the resume passed over to set-aside/step-N, beside a copy of all the rows."""
    step, names = resumed.steps if resumed else 0, (LAST, PREVIOUS, BEST)
    newer = names[: names.index(resumed.path.name)] if resumed else names
    files = [file for name in newer if (file := run / CHECKPOINTS / name).is_file()]
    files += [file for file in kept_checkpoints(run) if int(file.stem[5:]) > step][::-1]
    last_row = max((int(row["step"]) for row in rows), default=0)
    if not files and last_row <= step:
        return
    whole = _newest_whole(files)
    reached = whole[1] if whole else max(last_row, step)
    stem = run / SET_ASIDE / f"step-{reached}"
    folder = next(path for n in itertools.count(1) if not (path := Path(f"{stem}-{n}") if n > 1 else stem).exists())
    folder.mkdir(parents=True)
    if (run / METRICS).is_file():
        copy_file(run / METRICS, folder / METRICS)
    for file in files:
        file.rename(folder / file.name)

    kept = " and ".join([*(file.name for file in files), f"the metrics to step {last_row:,}"])
    message = f"The run goes on from step {step:,}. Its newer work is kept in {folder}: {kept}."
    if whole and reached > step:
        command = trust.command("noeira train", "resume", folder / whole[0].name, config)
        message += f" To go on from step {reached:,} instead, in a new folder and with an empty replay: {command}"
    log.warning(message)


def _newest_whole(files: list[Path]) -> tuple[Path, int] | None:
    """The first of these checkpoints that is undamaged, and its step."""
    for file in files:
        try:
            return file, checkpoints.read(file)["progress"]["steps"]
        except checkpoints.DamagedError:
            continue
    return None


def open_for_resume(source: Path, config: dict[str, Any]) -> checkpoints.Opened | None:
    """Open the checkpoint to resume from. Returns None if the run at `source` must start again from step 0."""
    resumed = checkpoints.open_checkpoint(source, with_replay=True) if checkpoints.candidates(source) else None
    origin, settings = run_of(source), Settings(**config["trainer"])
    ended = read_summary(origin).get("status") if origin else "done"
    if resumed is None and ended == "done":
        raise UsageError(f"The run in {source} is done, but its checkpoints are gone. Restore them from a copy.")
    # A run killed before its first save completed has lost at most one interval, and restarting it is exact.
    first_save = settings.save_interval + config["env"]["num_envs"] * settings.processes
    if resumed is None or (not ended and not resumed.replay and resumed.steps < first_save):
        log.warning(f"{source} was stopped before its first checkpoint, so it starts from step 0.")
        return None
    resumed.report_fallback()
    return resumed
