"""Runs a few steady-state training iterations under torch's profiler."""

import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity

from noeira_cli.config.validate import Config
from noeira_cli.job.build import built
from noeira_cli.report.display import Display
from noeira_cli.training.engine import Engine
from noeira_cli.training.phases import PhaseTimer
from noeira_cli.training.preparation import Fallback

_PHASE = "phase: "


class Profile(NamedTuple):
    """The profiler's results. Seconds are totals, and an operator's exclude the operators that it calls."""

    steps: int
    updates: int
    seconds: float
    phases: dict[str, float]
    operators: list[tuple[str, int, float]]
    """Name, calls and seconds, with the most time-consuming first."""
    on_gpu: bool
    fallbacks: list[Fallback]


class _SteadyStateLoop:
    """Fills the replay up to `learning_starts`, so that every iteration it then runs is past the warm-up."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.updates = engine, 0
        self.iteration = -(-engine.learner.learning_starts // engine.stride)
        for iteration in range(self.iteration):
            engine.collect(iteration)

    def run(self, rounds: int) -> None:
        """Iterate until `rounds` iterations have made updates. For PPO, each round collects a whole batch."""
        while rounds:
            count = self.engine.iterate(self.iteration, self.updates, 0)
            self.iteration, self.updates, rounds = self.iteration + 1, self.updates + count, rounds - (count > 0)
        if self.engine.device.type == "cuda":
            torch.cuda.synchronize()


def profile(config: Config, rounds: int, trace: Path, display: Display) -> Profile:
    """Profile `rounds` rounds in one process and write the trace. Kernels get the execution modes of a full run."""
    with display, built(config | {"trainer": config["trainer"] | {"processes": 1}}, display) as (_, engine, _):
        on_gpu = engine.device.type == "cuda"
        if not on_gpu:
            engine.preparer.compile_mode = "profiled"
        engine.prepare(config["total_steps"], display)
        display.prepared(engine.described_modes())
        engine.reset()
        steady = _SteadyStateLoop(engine)
        steady.run(1)
        iteration, updates = steady.iteration, steady.updates
        engine.timer = PhaseTimer(engine.device, mark=lambda name: torch.profiler.record_function(_PHASE + name))
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities) as recorded:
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
