"""Runs a collector's kernels: decides how, prepares them, and gives each its random stream."""

import contextlib
import gc
from collections.abc import Iterator, Sequence

import torch

from noeira_cli.errors import RunError, first_line
from noeira_cli.randomness import derive_seed, stream
from noeira_cli.report.display import Display
from noeira_cli.training.collector import Collector
from noeira_cli.training.kernels.compiler import find_compiler
from noeira_cli.training.kernels.runner import Kernel, capture, in_turn, prepare
from noeira_cli.training.learners.base import LIGHT, WHOLE_STEP, Work
from noeira_cli.training.phases import PhaseTimer
from noeira_cli.training.settings import Settings

# A step's updates are captured together, up to this many kernels in a graph. More would only take longer to capture.
MAX_JOINED = 64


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
        self.graphs = self.device.type == "cuda" and settings.cuda_graph is not False
        self.joined: dict[tuple[str, ...], Kernel] = {}
        """Runs of kernels that are one graph launch."""
        wanted = self.device.type == "cuda" if settings.overlap == "auto" else settings.overlap
        self.overlaps = wanted and self.learner.overlaps and not collector.fused
        self._physics_stream = torch.cuda.Stream(self.device) if self.overlaps and self.device.type == "cuda" else None

    def prepare(self, total_steps: int, display: Display) -> None:
        """Compile and capture what the settings ask for. Call it before `reset` or a load."""
        env, choice = self.collector.env, self.settings.compile
        if choice == "auto" and self.settings.processes > 1 and self.device.type == "cpu":
            choice = False  # compiled ranks can deadlock inside an update's shared library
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
            captured = {name: self._prepare(name, name in wanted, display) for name in self.ways}
            self._join({name: kernel for name, kernel in captured.items() if kernel is not None}, display)
        self.learner.clear()  # of what the calls before a capture left there

    def _prepare(self, name: str, wanted: bool, display: Display) -> Kernel | None:
        """If the kernel became a graph, returns what was captured."""
        # Each fall-back gives up one thing: compiling first, then the graph.
        for compiled in dict.fromkeys([wanted, False]):
            if not (label := " + ".join(["compiled"] * compiled + ["CUDA graph"] * self.graphs)):
                break
            with self._trying(f"The {name} kernel cannot run as '{label}'", display):
                with display.busy(f"{'compiling' if compiled else 'capturing'} the {name} kernel"):
                    ready = prepare(
                        self.collector, self.kernels[name], compiled=compiled, mode=self.settings.compile_mode
                    )
                    self.kernels[name] = capture(self.collector, ready) if self.graphs else ready
                self.ways[name] = label
                return ready if self.graphs else None
        return None

    def _join(self, captured: dict[str, Kernel], display: Display) -> None:
        for run in dict.fromkeys(run for plan in self.learner.plans() for run in _runs(plan)):
            if len(run) > 1 and captured.keys() >= set(run):
                trying = self._trying("A step's updates cannot be one CUDA graph", display)
                with trying, display.busy(f"capturing {len(run)} updates as one graph"):
                    self.joined[run] = capture(self.collector, in_turn([captured[name] for name in run]))

    @contextlib.contextmanager
    def _trying(self, failure: str, display: Display) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # compilers and drivers fail in many ways, and eager still works
            if self.graphs and self.settings.processes > 1:  # a second try would be out of step with the other ranks
                advice = "Try trainer.compile=false or trainer.cuda_graph=false."
                raise RunError(f"{failure}. {first_line(error)} {advice}") from None
            display.warn(f"{failure}, so it runs slower. {first_line(error)}")

    def release(self) -> None:
        """Free the compiled and captured kernels."""
        self.kernels = {name: work.kernel for name, work in self.work.items()}
        self.joined.clear()
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.synchronize(self.device)

    def reset(self) -> None:
        """Start every environment's first episode."""
        self.collector.env.reset(self.seed)
        self.collector.synchronise()

    def iterate(self, iteration: int, updates: int, updates_from: int) -> int:
        """A step, and from the step `updates_from` on its updates too. Returns how many there were.

        Overlapped, the updates run beside the physics, and so before its transitions are stored.
        The first ones never are, since the replay may be empty until then.
        """
        steps = iteration * self.stride
        if not (self.overlaps and steps > updates_from):
            self.collect(iteration)
            return self.learn(iteration, updates) if steps + self.stride >= updates_from else 0
        self._act(iteration)
        if (beside := self._physics_stream) is not None:
            beside.wait_stream(torch.cuda.current_stream(self.device))
        count = self.learn(iteration, updates)  # on a GPU this only queues them
        with contextlib.nullcontext() if beside is None else torch.cuda.stream(beside):
            self._step_envs(iteration)
        if beside is not None:
            torch.cuda.current_stream(self.device).wait_stream(beside)
        self._store()
        return count

    def collect(self, iteration: int) -> None:
        """One step of all environments."""
        if "collect" in self.kernels:
            with stream(self.seed, "collect", iteration, self.device), self.timer.phase("collect"):
                self.collector.collect(randomly=True) if self._warming_up(iteration) else self.kernels["collect"]()
        else:
            self._act(iteration)
            self._step_envs(iteration)
            self._store()

    def _warming_up(self, iteration: int) -> bool:
        return iteration * self.stride < self.learner.learning_starts

    def _act(self, iteration: int) -> None:
        with stream(self.seed, "exploration", iteration, self.device), self.timer.phase("act"):
            self.collector.act(randomly=True) if self._warming_up(iteration) else self.kernels["act"]()

    def _step_envs(self, iteration: int) -> None:
        with stream(self.seed, "resets", iteration, self.device), self.timer.phase("physics"):
            self.collector.step_envs()

    def _store(self) -> None:
        with self.timer.phase("store"):
            self.kernels["store"]()

    def learn(self, iteration: int, updates: int) -> int:
        """The updates that are due after a step, given the count so far. Returns how many there were."""
        names, count = self.learner.plan(iteration, updates)
        if names:
            with stream(self.seed, "replay", updates, self.device), self.timer.phase("update"):
                for run in _runs(names):
                    (self.joined.get(run) or in_turn([self.kernels[name] for name in run]))()
        return count


def _runs(names: Sequence[str]) -> list[tuple[str, ...]]:
    return [tuple(names[start : start + MAX_JOINED]) for start in range(0, len(names), MAX_JOINED)]
