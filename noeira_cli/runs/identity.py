"""run.json: the id, name and clock under which trackers and servers know a run. They last across resumes."""

import json
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from noeira_cli.errors import log
from noeira_cli.runs.rows import Row
from noeira_cli.system import imports
from noeira_cli.system.files import write_text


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


def env_label(config: Mapping[str, Any]) -> str:
    """What to call a run's environment. Where the `env` group's name does not say, it is the id or the entry point."""
    env = config["env"]
    if env["name"] not in ("gymnasium", "pettingzoo", "dmc"):
        return env["name"]
    where, name = imports.split(env.get("entry_point") or "")
    if name in ("env", "parallel_env", "make_env", "make"):  # then its file or module says more
        name = re.split(r"[./]", where.removesuffix(".py"))[-1]
    return name or str(env.get("id") or env["name"]).rpartition(":")[2]
