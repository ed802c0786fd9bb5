"""run.json: who a run is to the outside world. It stays the same across resumes."""

import json
import re
import time
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

from noeira_cli.files import write_text
from noeira_cli.report.logger import Row


@dataclass
class Identity:
    """`clock` has a [step, origin] pair for each start: a later row's Unix time is origin + its `time`."""

    id: str
    name: str
    clock: list[list[float]]

    @classmethod
    def of(cls, folder: Path) -> "Identity":
        """The folder's identity. One that has none gets a new one, which `save` makes last."""
        try:
            identity = cls(**json.loads((folder / "run.json").read_bytes()))
            if re.fullmatch(r"[\w-]+", identity.id) and identity.clock:
                return identity
        except (OSError, ValueError, TypeError):
            pass
        return cls(uuid.uuid4().hex[:16], folder.resolve().name, [[0, time.time()]])

    def restart(self, step: int, seconds: float) -> None:
        """The run goes on now from `step`, with `seconds` on its own clock."""
        self.clock = [*(entry for entry in self.clock if entry[0] < step), [step, time.time() - seconds]]

    def save(self, folder: Path) -> None:
        """Write run.json."""
        write_text(folder / "run.json", json.dumps(asdict(self)) + "\n")

    def unix_time(self, row: Row) -> float:
        """When a row was logged."""
        origin = next((origin for step, origin in reversed(self.clock) if step < row["step"]), self.clock[0][1])
        return origin + row.get("time", 0)
