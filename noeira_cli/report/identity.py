"""run.json: the id, name and clock under which trackers and servers know a run. They last across resumes."""

import json
import re
import time
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

from noeira_cli.errors import warn
from noeira_cli.files import write_text
from noeira_cli.report.logger import Row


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
            warn(f"{folder / 'run.json'} is damaged, so trackers and the remote server will see this as a new run.")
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
