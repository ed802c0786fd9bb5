"""Measures one config's speed and memory, in a child process that may run out of either time or memory."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from noeira_cli.errors import UsageError, first_line
from noeira_cli.jobs.worker import stop_with_the_parent
from noeira_cli.paths import child_environment

OUT_OF_MEMORY, OUT_OF_TIME = "out of memory", "out of time"
_SECONDS_PER_KERNEL, _MOST_CALLS = 0.25, 200


class Reading(NamedTuple):
    """`failure` is None for a config that ran."""

    failure: str | None
    steps_per_second: float = 0.0
    memory: float = 0.0
    """Bytes on the learner's device at the peak, with the replay counted as full."""


def probe(config: dict[str, Any], seconds: float, memory_cap: float) -> Reading:
    """The child is killed when it passes either limit. `memory_cap` holds for the host and for a GPU alike."""
    with tempfile.TemporaryDirectory() as scratch, (Path(scratch) / "log").open("w+") as log:
        request, answer = Path(scratch) / "request.json", Path(scratch) / "answer.json"
        request.write_text(json.dumps({"config": config, "memory_cap": memory_cap}))
        command = [sys.executable, "-P", "-m", __name__, scratch]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=child_environment())
        deadline = time.monotonic() + seconds
        try:
            while child.poll() is None:
                if _status_bytes(child.pid, "VmRSS") > memory_cap:
                    return Reading(OUT_OF_MEMORY)
                if time.monotonic() > deadline:
                    return Reading(OUT_OF_TIME)
                time.sleep(0.01)
        finally:
            child.kill()
            child.communicate()
        if answer.exists():
            return Reading(*json.loads(answer.read_text()))
        log.seek(0)
        last_line = log.read().strip().rpartition("\n")[2]
        return Reading(OUT_OF_MEMORY if child.returncode == -9 else f"crashed: {last_line or child.returncode}")


def _status_bytes(pid: int, field: str) -> int:
    try:
        found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return 1024 * int(found[1]) if found else 0


def _measure(config: dict[str, Any], memory_cap: float) -> Reading:
    """Each kernel is timed alone, and counted as often as it runs. A whole iteration could take minutes."""
    import torch

    from noeira_cli.config.assembly import Assembly
    from noeira_cli.report.display import Silent

    assembly = Assembly(config, Silent())
    on_gpu = assembly.device.type == "cuda"

    def seconds(work: Any) -> float:
        work()
        calls, began = 0, time.perf_counter()
        while calls < _MOST_CALLS and time.perf_counter() - began < _SECONDS_PER_KERNEL:
            work()
            calls += 1
            if on_gpu:
                torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls

    with assembly.tuned():
        if on_gpu:
            torch.cuda.set_per_process_memory_fraction(min(1.0, memory_cap / torch.cuda.mem_get_info()[1]))
        engine, _ = assembly.build(memory_cap=memory_cap - (0 if on_gpu else _status_bytes(os.getpid(), "VmRSS")))
        engine.prepare(config["total_steps"], Silent())
        engine.reset()
        first = -(-engine.learner.learning_starts // engine.stride)
        iterations = iter(range(first, first + _MOST_CALLS + 1))
        total = seconds(lambda: engine.collect(next(iterations)))
        total += sum(work.rate * seconds(engine.kernels[name]) for name, work in engine.learner.work().items())
    if on_gpu:
        free, whole = torch.cuda.mem_get_info()
        return Reading(None, engine.stride / total, whole - free)
    unfilled = sum(b.nbytes for name, b in engine.learner.named_buffers() if name.endswith("replay.rows"))
    peak = _status_bytes(os.getpid(), "VmHWM") + unfilled  # getrusage would count the parent's peak too
    return Reading(OUT_OF_MEMORY) if peak > memory_cap else Reading(None, engine.stride / total, peak)


def _main(scratch: Path) -> None:
    stop_with_the_parent()
    with contextlib.suppress(OSError):  # if the system must kill something, let it be this
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        reading = _measure(**json.loads((scratch / "request.json").read_text()))
    except Exception as error:  # a refusal, or whatever a library raises when it cannot allocate
        text = str(error) if isinstance(error, UsageError) else first_line(error)
        reading = Reading(OUT_OF_MEMORY if "memory" in text.lower() or "RESOURCE_EXHAUSTED" in text else text)
    (scratch / "answer.json").write_text(json.dumps(reading))
    os._exit(0)  # without the seconds that tearing torch down can take


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
