"""The folder of the run that this process is training, from locking it to writing its first files."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from noeira_cli import yaml_files
from noeira_cli.files import write_text
from noeira_cli.paths import user_path
from noeira_cli.report.display import env_label
from noeira_cli.report.identity import Identity
from noeira_cli.report.metrics_file import MetricsFile, read_rows
from noeira_cli.runs import folder, provenance
from noeira_cli.runs.resume import open_for_resume
from noeira_cli.runs.set_aside import keep_newer_work
from noeira_cli.runs.store import Store


class Run:
    """A run's folder. Nothing is written until `begin`, so a refused job leaves no files. `locks` holds its lock."""

    def __init__(self, config: dict[str, Any], locks: ExitStack, warn: Callable[[str], None]) -> None:
        self.config, self._locks, self._warn = folder.without_location(config), locks, warn
        source, self._run_dir = (user_path(config[key]) if config[key] else None for key in ("resume", "run_dir"))
        origin = folder.run_of(source) if source else None
        self.in_place = origin is not None and (self._run_dir or origin).resolve() == origin.resolve()
        if origin is not None and self.in_place:
            self.path = origin
            locks.enter_context(folder.locked(origin))
        elif self._run_dir is not None:
            folder.refuse_if_used(self._run_dir)
        self.resumed = open_for_resume(source, config, warn) if source else None
        self.first_step = self.resumed.steps if self.resumed else 0
        owner = folder.owner_of(self.resumed.path) if self.resumed else None
        self.earlier_summary = folder.read_summary(owner) if owner else {}
        """That of the run that it resumes, which `begin` deletes."""

    def begin(self, start: dict[str, Any], sources: Mapping[str, bytes]) -> None:
        """Make the folder if it is new, and write the config, identity, provenance and metrics up to the first step.

        `start` and `sources` are what `provenance.describe` gives.
        """
        config, resumed = self.config, self.resumed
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
            self._warn(
                f"{', '.join(edited)} changed since this run last started, so it is not an exact continuation. "
                f"The run keeps each version of its files in {provenance.SOURCE}/."
            )
        self.identity.restart(self.first_step, resumed.checkpoint["progress"]["seconds"] if resumed else 0)
        try:
            if self.in_place:
                keep_newer_work(self.path, resumed, history, config, self._warn)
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
