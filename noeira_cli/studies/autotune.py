"""Finds what fits on this machine, and what runs fastest. Each trial is a child process that runs this module."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from noeira_cli.config.validate import Config, class_of, validate
from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.physics import backends
from noeira_cli.errors import SILENT, RunError, UsageError, describe_error
from noeira_cli.job.build import built
from noeira_cli.report.display import Display
from noeira_cli.settings import Count, Positive
from noeira_cli.studies.experiment import varied
from noeira_cli.system import devices, memory, processes, threads
from noeira_cli.system.yaml_files import command_line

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


Settings = dict[str, Any]
LEAST_BATCHES, LEAST_EPISODES = 30, 2
NOISE = 0.1
"""A change is recommended only if it is faster by more than this share."""


@dataclass(frozen=True)
class Options:
    """The `autotune.` keys."""

    seconds: Positive = 60
    memory_gb: Positive | None = None
    max_envs: Count = 2**24
    max_batch: Count = 2**24


def largest(fits: Callable[[int], bool], start: int, most: int) -> int:
    """The largest number in 1..`most` that fits, to within an eighth, by doubling and bisection. 0 if none does."""
    low, high = min(start, most), most + 1
    while low and not fits(low):
        low, high = low // 2, low
    while low and high > most > low:
        trial = min(2 * low, most)
        low, high = (trial, high) if fits(trial) else (low, trial)
    while low and high - low > max(1, low // 8):
        trial = (low + high) // 2
        low, high = (trial, high) if fits(trial) else (low, trial)
    return low


def cells(settings: Settings, reading: Reading) -> list[str]:
    """Format one trial as table cells: its settings, speed and memory."""
    if reading.failure is not None:
        return [command_line(settings), reading.failure, ""]
    return [command_line(settings), f"{reading.steps_per_second:,.0f} steps/s", f"{reading.memory / 1e9:.2f} GB"]


class Autotune:
    """Tunes the device and physics back end, then threads, then sizes. Keys the user set, in `named`, stay fixed."""

    def __init__(
        self, start: Config, options: Options, named: set[str], show: Callable[[Settings, Reading], None]
    ) -> None:
        self.start, self.options, self.named, self.show = start, options, named, show
        self.trials: list[tuple[Settings, Reading]] = []

    def config(self, settings: Settings) -> Config:
        """Return the starting config with these settings applied."""
        return varied(self.start, settings)

    def measure(self, settings: Settings) -> Reading:
        """Run a trial with these settings, or return the earlier reading if the same config has been tried."""
        for earlier, reading in self.trials:
            if self.config(earlier) == self.config(settings):
                return reading
        config = self.config(settings)
        config["trainer"] |= {"compile": config["trainer"]["compile"] is True, "processes": 1}
        free = memory.available(devices.choose(config["device"])[0])
        cap = 0.8 * free if self.options.memory_gb is None else 1e9 * self.options.memory_gb
        try:
            reading = probe(validate(config), self.options.seconds, cap)
        except UsageError as error:
            reading = Reading(str(error))
        self.trials.append((settings, reading))
        self.show(settings, reading)
        return reading

    def fastest(self, candidates: list[Settings]) -> Settings:
        """Return the first candidate whose speed is within `NOISE` of the fastest."""
        speeds = [self.measure(settings).steps_per_second for settings in candidates]
        return next(one for one, speed in zip(candidates, speeds, strict=True) if speed * (1 + NOISE) >= max(speeds))

    def run(self) -> tuple[Settings, Settings]:
        """Run the search. Returns the recommended settings, and the largest sizes that fit with them."""
        count, places = self.start["env"]["num_envs"], self._places()
        best = self.fastest(places)
        if "trainer.threads" not in self.named:
            most = torch.get_num_threads()
            counts = {most, *(2**power for power in range(most.bit_length()))} - {threads.share(1)}
            best = self.fastest([best, *(best | {"trainer.threads": number} for number in sorted(counts))])

        # Physics on a GPU may lose with few environments and win with many, so it is always tried at every size.
        on_device = [name for name, backend in backends.BACKENDS.items() if backend.on_device]
        gpu_physics = [p for p in places if p.get("env.physics") in on_device and p["device"] != "cpu" and p != best]
        limits, candidates = [], []
        for place in [best, *gpu_physics]:
            seen = len(self.trials)
            limits.append(self._largest(place, "env.num_envs", count, self.options.max_envs))
            candidates += [place, *sorted((s for s, _ in self.trials[seen:]), key=lambda s: s["env.num_envs"])]
        if not any(limits):
            raise RunError(f"Even one environment did not run: {self.trials[-1][1].failure}")
        best = self.fastest([one for one in candidates if self._leaves_time_to_learn(one)])

        agent, key, unit = self.start["agent"], "agent.batch_size", 1
        if "bptt_horizon" in agent:
            key, unit = ("agent.bptt_horizon", 1) if agent["batch_size"] == "auto" else (key, agent["batch_size"])
        batch = self._largest(best, key, agent[key.partition(".")[2]], self.options.max_batch, unit)
        return best, {"env.num_envs": max(limits), key: batch}

    def _leaves_time_to_learn(self, settings: Settings) -> bool:
        """Whether `total_steps` still gives each env a few episodes, and PPO many batches, if `num_envs` was raised."""
        count, agent = settings.get("env.num_envs", 0), self.start["agent"]
        horizon = agent.get("bptt_horizon") if agent.get("batch_size") == "auto" else 1
        each = max(LEAST_BATCHES * horizon, LEAST_EPISODES * (self.start["env"]["max_episode_steps"] or 1000))
        return count <= max(self.start["env"]["num_envs"], self.start["total_steps"] // each)

    def _largest(self, place: Settings, key: str, start: int, most: int, unit: int = 1) -> int:
        def fits(units: int) -> bool:
            return self.measure(place | {key: units * unit}).failure is None

        return unit * largest(fits, start // unit, max(1, most // unit))

    def _places(self) -> list[Settings]:
        """List every pairing of device and physics back end, starting with the one that `auto` would choose."""
        device, physics = self.start["device"], self.start["env"]["physics"]
        found = [device] if device != "auto" else list(dict.fromkeys([devices.choose("auto")[0].type, "cpu"]))
        if not issubclass(class_of("env", self.start), MujocoTask):
            return [{"device": one} for one in found]
        places, cores = [], threads.physics_cores()
        for one in found:
            first = backends.choose(physics, self.start["env"]["num_envs"], torch.device(one), cores).name
            names = (
                dict.fromkeys([first, *(one.name for one in backends.installed())]) if physics == "auto" else [first]
            )
            places += [{"device": one, "env.physics": name} for name in names]
        return places


if __name__ == "__main__":
    _main(**processes.receive())
