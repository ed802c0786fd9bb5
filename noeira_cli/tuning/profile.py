"""A few steady iterations under torch's profiler."""

import dataclasses
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity

from noeira_cli.build.engine import EngineBuilder
from noeira_cli.config.validate import Config
from noeira_cli.report.display import Display
from noeira_cli.training.engine import Engine
from noeira_cli.training.fallbacks import Fallback
from noeira_cli.training.phases import PhaseTimer

_PHASE = "phase: "


class Profile(NamedTuple):
    """Seconds are totals. An operator's leave out those of the operators that it calls."""

    steps: int
    updates: int
    seconds: float
    phases: dict[str, float]
    operators: list[tuple[str, int, float]]
    """Name, calls and seconds, with the dearest first."""
    on_gpu: bool
    fallbacks: list[Fallback]


class _Steady:
    """Runs the loop's iterations from the first at which the agent acts and learns."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.updates = engine, 0
        self.iteration = -(-engine.learner.learning_starts // engine.stride)
        for iteration in range(self.iteration):
            engine.collect(iteration)

    def run(self, rounds: int) -> None:
        """A round ends with the iteration at which it learns: for PPO, that is a whole batch."""
        while rounds:
            count = self.engine.iterate(self.iteration, self.updates, 0)
            self.iteration, self.updates, rounds = self.iteration + 1, self.updates + count, rounds - (count > 0)
        if self.engine.device.type == "cuda":
            torch.cuda.synchronize()


def profile(config: Config, rounds: int, trace: Path, display: Display) -> Profile:
    """The kernels are prepared as they would be for the whole run, in one process."""
    builder = EngineBuilder(config | {"trainer": config["trainer"] | {"processes": 1}}, display)
    on_gpu = builder.device.type == "cuda"
    with builder.process_settings():
        engine, _ = builder.build()
        if not on_gpu:
            engine.settings = dataclasses.replace(engine.settings, compile_mode="profiled")  # type: ignore[arg-type]
        engine.prepare(config["total_steps"], display)
        display.prepared(engine.execution_modes)
        engine.reset()
        steady = _Steady(engine)
        steady.run(1)
        iteration, updates = steady.iteration, steady.updates
        engine.timer = PhaseTimer(engine.device, mark=lambda name: torch.profiler.record_function(_PHASE + name))
        with torch.profiler.profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as recorded:
            began = time.perf_counter()
            steady.run(rounds)
            seconds = time.perf_counter() - began
    recorded.export_chrome_trace(str(trace))
    operators = [
        (event.key, event.count, 1e-6 * (event.self_device_time_total if on_gpu else event.self_cpu_time_total))
        for event in recorded.key_averages()
        if not event.key.startswith(_PHASE) and (event.device_type.name == "CUDA") == on_gpu
    ]
    operators.sort(key=lambda operator: -operator[2])
    steps, fallbacks = (steady.iteration - iteration) * engine.stride, engine.preparer.fallbacks
    return Profile(steps, steady.updates - updates, seconds, engine.timer.seconds(), operators, on_gpu, fallbacks)
