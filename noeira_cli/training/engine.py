"""Runs a collector's kernels: decides how, prepares them, and gives each its random stream."""

import functools
import gc

import torch

from noeira_cli.errors import RunError, first_line
from noeira_cli.randomness import derive_seed, stream
from noeira_cli.report.display import Display
from noeira_cli.training.collector import Collector
from noeira_cli.training.kernels.compiler import find_compiler
from noeira_cli.training.kernels.runner import prepare
from noeira_cli.training.learners.base import LIGHT, WHOLE_STEP, Work
from noeira_cli.training.phases import PhaseTimer
from noeira_cli.training.settings import Settings


class Engine:
    """Steps and updates, without ever reading the device."""

    def __init__(self, collector: Collector, settings: Settings, seed: int, rank: int = 0) -> None:
        self.collector, self.learner, self.settings = collector, collector.learner, settings
        self.seed = derive_seed(seed, f"rank {rank}") if rank else seed
        self.stride = collector.env.num_envs * settings.processes
        """The run's steps in one iteration."""
        self.device = collector.obs.device
        self.timer = PhaseTimer(self.device)
        self.work = self.learner.work()
        if collector.fused:
            self.work["collect"] = Work(collector.collect, 1, min(self.learner.acting_repaid_after, WHOLE_STEP))
        else:
            self.work["act"] = Work(collector.act, 1, self.learner.acting_repaid_after)
            self.work["store"] = Work(collector.store, 1, LIGHT)
        self.kernels = {name: work.kernel for name, work in self.work.items()}
        self.ways = {name: "eager" for name, work in self.work.items() if work.repaid_after is not None}

    def prepare(self, total_steps: int, display: Display) -> None:
        """Compile and capture what the settings ask for. Call it before `reset` or a load."""
        env, choice = self.collector.env, self.settings.compile
        iterations = max(0, total_steps - self.learner.learning_starts) // self.stride
        wanted = {
            name
            for name, (_, rate, repaid_after) in self.work.items()
            if repaid_after is not None and (iterations * rate >= repaid_after if choice == "auto" else choice)
        }
        if wanted and find_compiler() is None:
            display.warn("No C++ compiler was found, so the kernels run eagerly, about half as fast. Install g++.")
            wanted.clear()

        with stream(self.seed, "prepare", device=self.device):
            if getattr(getattr(env.task, "physics", None), "name", None) == "mjx":
                with display.busy("compiling the MJX physics"):
                    env.reset(0)
                    self.collector.step_envs()
            for name in self.ways:
                self._prepare(name, name in wanted, display)
        self.learner.clear()  # of what the calls before a capture left there

    def _prepare(self, name: str, compiled: bool, display: Display) -> None:
        captured = self.device.type == "cuda" and self.settings.cuda_graph is not False
        ready = functools.partial(prepare, self.collector, self.kernels[name], mode=self.settings.compile_mode)
        # Each fall-back gives up one thing: compiling first, then the graph.
        for way in dict.fromkeys([(compiled, captured), (False, captured)]):
            label = " + ".join(word for word, on in zip(("compiled", "CUDA graph"), way, strict=True) if on)
            if not label:
                return
            try:
                with display.busy(f"{'compiling' if way[0] else 'capturing'} the {name} kernel"):
                    self.kernels[name] = ready(compiled=way[0], captured=way[1])
            except Exception as error:  # compilers and drivers fail in many ways, and eager still works
                if captured and self.settings.processes > 1:  # a second try would be out of step with the other ranks
                    raise RunError(
                        f"The {name} kernel cannot run as '{label}'. {first_line(error)} "
                        "Try trainer.compile=false or trainer.cuda_graph=false."
                    ) from None
                display.warn(f"The {name} kernel cannot run as '{label}', so it runs slower. {first_line(error)}")
            else:
                self.ways[name] = label
                return

    def release(self) -> None:
        """Free the compiled and captured kernels."""
        self.kernels = {name: work.kernel for name, work in self.work.items()}
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.synchronize(self.device)

    def reset(self) -> None:
        """Start every environment's first episode."""
        self.collector.env.reset(self.seed)
        self.collector.synchronise()

    def collect(self, iteration: int) -> None:
        """One step of all environments."""
        draws = functools.partial(stream, self.seed, counter=iteration, device=self.device)
        randomly = iteration * self.stride < self.learner.learning_starts
        if "collect" in self.kernels:
            with draws("collect"), self.timer.phase("collect"):
                self.collector.collect(randomly=True) if randomly else self.kernels["collect"]()
            return
        with draws("exploration"), self.timer.phase("act"):
            self.collector.act(randomly=True) if randomly else self.kernels["act"]()
        with draws("resets"), self.timer.phase("physics"):
            self.collector.step_envs()
        with self.timer.phase("store"):
            self.kernels["store"]()

    def learn(self, iteration: int, updates: int) -> int:
        """The updates that are due after a step, given the count so far. Returns how many there were."""
        names, count = self.learner.plan(iteration, updates)
        if names:
            with stream(self.seed, "replay", updates, self.device), self.timer.phase("update"):
                for name in names:
                    self.kernels[name]()
        return count
