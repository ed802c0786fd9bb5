"""Measures one config's speed and memory, in a child process that may run out of either time or memory."""

import contextlib
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from noeira_cli.errors import SILENT, describe_error
from noeira_cli.job.build import built
from noeira_cli.report.display import Display
from noeira_cli.system import devices, processes

OUT_OF_MEMORY, OUT_OF_TIME = "out of memory", "out of time"
_SECONDS_PER_KERNEL, _MOST_CALLS = 0.25, 200


class Reading(NamedTuple):
    """The result of one trial. `failure` is None if the config ran."""

    failure: str | None
    steps_per_second: float = 0.0
    memory: float = 0.0
    """Peak bytes on the learner's device, with the replay buffer counted as full."""


def probe(config: dict[str, Any], seconds: float, memory_cap: float) -> Reading:
    """Measure `config` in a child that is killed at either limit. `memory_cap` applies to host and GPU memory alike."""
    with tempfile.TemporaryDirectory() as scratch, (Path(scratch) / "log").open("w+") as log:
        answer = Path(scratch) / "answer.json"
        request = {"config": config, "memory_cap": memory_cap, "answer": str(answer)}
        child = processes.start(__name__, request, {}, stdout=log, stderr=log)
        watched, peak, deadline = psutil.Process(child.pid), 0, time.monotonic() + seconds
        try:
            while child.poll() is None:
                if (peak := max(peak, watched.memory_info().rss)) > memory_cap:
                    return Reading(OUT_OF_MEMORY)
                if time.monotonic() > deadline:
                    return Reading(OUT_OF_TIME)
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            pass
        finally:
            processes.end(child)
        if not answer.exists():
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2]
            return Reading(OUT_OF_MEMORY if child.returncode == -9 else f"crashed: {last_line or child.returncode}")
        failure, speed, memory, on_gpu = json.loads(answer.read_text())
    memory += 0 if on_gpu else peak
    return Reading(OUT_OF_MEMORY) if memory > memory_cap and not on_gpu else Reading(failure, speed, memory)


def _measure(config: dict[str, Any], memory_cap: float) -> tuple[float, int, bool]:
    """Returns steps per second, the bytes that the parent's RSS reading misses, and whether those are GPU memory.

    Each kernel is timed alone, and counted as often as it runs, because a whole iteration could take minutes.
    """
    pass

    device, display = devices.choose(config["device"])[0], Display(SILENT)
    on_gpu = device.type == "cuda"

    def seconds(work: Any) -> float:
        work()
        calls, began = 0, time.perf_counter()
        while calls < _MOST_CALLS and time.perf_counter() - began < _SECONDS_PER_KERNEL:
            work()
            calls += 1
            if on_gpu:
                torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls

    if on_gpu:
        torch.cuda.set_per_process_memory_fraction(min(1.0, memory_cap / torch.cuda.mem_get_info(device)[1]), device)
    room = memory_cap - (0 if on_gpu else psutil.Process().memory_info().rss)
    with display, built(config, display, memory_cap=room) as (_, engine, _):
        engine.prepare(config["total_steps"], display)
        engine.reset()
        first = -(-engine.learner.learning_starts // engine.stride)
        iterations = iter(range(first, first + _MOST_CALLS + 1))
        total = seconds(lambda: engine.collect(next(iterations)))
        total += sum(work.rate * seconds(engine.kernels[name]) for name, work in engine.learner.work().items())
        if on_gpu:
            free, whole = torch.cuda.mem_get_info()
            return engine.stride / total, whole - free, True
    stores = [store for part in engine.learner.agent_learners() for store in part.stores()]
    return engine.stride / total, sum(store.untouched_bytes() for store in stores), False


def _main(config: dict[str, Any], memory_cap: float, answer: str) -> None:
    with contextlib.suppress(OSError):  # make this process the OOM killer's first choice
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        result: list[Any] = [None, *_measure(config, memory_cap)]
    except Exception as error:  # a UsageError, or whatever a library raises when it cannot allocate
        text = describe_error(error)
        result = [OUT_OF_MEMORY if "memory" in text.lower() or "RESOURCE_EXHAUSTED" in text else text, 0, 0, False]
    Path(answer).write_text(json.dumps(result))
    os._exit(0)  # skips torch's teardown, which can take seconds


if __name__ == "__main__":
    _main(**processes.receive())
