"""Runs the training kernels: chooses each one's execution mode, prepares it, and gives it its random stream."""

import contextlib
import functools
import gc
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from noeira_cli.datasets.dataset import Dataset
from noeira_cli.errors import log
from noeira_cli.kernels.runner import Kernel, in_turn, warm_up
from noeira_cli.report.display import Display
from noeira_cli.settings import Settings, Switch
from noeira_cli.system.graph_breaks import Call, handling_breaks
from noeira_cli.system.randomness import derive_seed, stream
from noeira_cli.training.collector import Collector
from noeira_cli.training.learners.base import CPU_COMPILES_SOONER, LIGHT, WHOLE_STEP, Work
from noeira_cli.training.learners.from_data import DataLearner
from noeira_cli.training.phases import PhaseTimer
from noeira_cli.training.preparation import Choices, Fallback, Prepared, Preparer
from noeira_cli.training.state_watch import Source, StateWatch, refusing_changes
from noeira_cli.training.torch_optimisers import TorchOptimisers

# A step's updates are captured together, up to this many kernels in a graph. More would only take longer to capture.
MAX_JOINED = 64
_WHOLE_STEP = ("act", "step", "store")


class Engine:
    """Steps the envs and updates the learner. It reads the device only to pass actions to envs on the host."""

    def __init__(
        self, collector: Collector, settings: Settings, seed: int, rank: int = 0, dataset: Dataset | None = None
    ) -> None:
        self.dataset, self._has_data = dataset, False
        self.collector, self.learner, self.settings = collector, collector.learner, settings
        self.seed = derive_seed(seed, f"rank {rank}") if rank else seed
        self.stride = collector.env.num_envs * settings.processes if self.learner.collects else 1
        """The run's steps in one iteration: those of all ranks' environments or, offline, one update."""
        self.random_until = self.learner.learning_starts
        """Actions are random before this step. A run that starts from trained weights sets it to 0."""
        self.device = collector.command.device
        self.timer = PhaseTimer(self.device)
        self.work = self.learner.work()
        self.work |= self._collecting_work() if self.learner.collects else {}
        self._collects_on_device = collector.fused or collector.simulates_on_gpu
        self.kernels = {name: work.kernel for name, work in self.work.items()}
        self.execution_modes = {name: "eager" for name, work in self.work.items() if work.compile_threshold is not None}
        self.backends: dict[str, str] = {}
        """What compiled each kernel that is compiled for a GPU."""
        self.earlier: Choices | None = None
        """For a resumed run, the choices that `prepare` keeps."""
        self._owners: dict[str, torch.nn.Module] = {"step": collector.step_owner}
        """The modules that hold the kernels' tensors, where that is not the collector."""
        self._watch: StateWatch | None = None
        self._unread: set[str] = set()
        self._optimisers = TorchOptimisers(self.learner.agents())
        if settings.processes > 1:
            self._optimisers.share_gradients()
        self.joined: dict[tuple[str, ...], Kernel] = {}
        """The sequences of kernels that are captured as one CUDA graph, by their names."""
        self.preparer = Preparer(settings, self.device)
        wanted = self.device.type == "cuda" if settings.overlap == "auto" else settings.overlap
        self.overlaps = wanted and self.learner.overlaps and not collector.fused
        self._physics_stream = torch.cuda.Stream(self.device) if self.overlaps and collector.simulates_on_gpu else None

    def _collecting_work(self) -> dict[str, Work]:
        collector, threshold = self.collector, self.learner.acting_compile_threshold
        if collector.fused:
            return {"collect": Work(collector.collect, 1, min(threshold, WHOLE_STEP))}
        work = {"act": Work(collector.act, 1, threshold), "store": Work(collector.store, 1, LIGHT)}
        if collector.simulates_on_gpu:
            work["step"] = Work(collector.step_envs, 1, None)
        elif collector.compiles_around_physics:
            work["step"] = Work(collector.step_kernel, 1, WHOLE_STEP)
        return work

    def placement(self) -> dict[str, str]:
        """Where the physics, the replay and the learner run."""
        env, backend = self.collector.env, self.collector.env.simulator.backend
        physics = backend.name if backend else "torch" if env.traceable else "host"
        places = {"replay": str(self.device), "learner": str(self.device)}
        return {"physics": f"{physics} on {env.device}"} | places if self.learner.collects else places

    def prepare(self, total_steps: int, display: Display) -> None:
        """Compile and capture what the settings ask for. Call it before `reset` or a load."""
        collector, preparer, env = self.collector, self.preparer, self.collector.env
        if preparer.graphs:
            # Freeing an earlier run's graph frees its stream's cuBLAS workspace, and torch reuses its streams.
            gc.collect()
        to_compile = self._choose_what_to_compile(total_steps)
        if env.eager_because and (to_compile or preparer.graphs):
            preparer.record_eager("step", env.eager_because)
        with stream(self.seed, "prepare", device=self.device):
            if (backend := env.simulator.backend) and backend.compiles:
                with display.busy(f"compiling the {backend.title} physics"):
                    warm_up(env, in_turn([lambda: env.reset(0), env.simulator.warm_up]), calls=1)
            capturable: dict[str, Kernel] = {}
            started = self._start_preparing(to_compile, display)
            for name in started:
                prepared = preparer.finish(name, started[name], self.kernels[name], display)
                self.kernels[name], self.execution_modes[name] = prepared.kernel, prepared.mode
                if prepared.backend is not None:
                    self.backends[name] = prepared.backend
                if prepared.captured_from is not None:
                    capturable[name] = prepared.captured_from
            for run in dict.fromkeys(run for names in self.learner.usual_work() for run in _runs(names)):
                self._join("updates", run, capturable, display)
            if collector.simulates_on_gpu and self.learner.collects:
                step = {} if env.eager_because else {"step": collector.step_envs}
                self._join("step", _WHOLE_STEP, capturable | step, display)
                self.execution_modes["step"] = "CUDA graph" if _WHOLE_STEP in self.joined else "eager"
        self.learner.clear()  # the warm-up calls before a capture wrote to the replay
        self._has_data = False
        recorded = {name: self._source(name) for name, mode in self.execution_modes.items() if mode != "eager"}
        self._watch = StateWatch(collector, recorded, self._thaw)

    def _source(self, name: str) -> Source:
        work = self.work[name]
        return self._owners.get(name, self.collector), None if work.compile_threshold is None else work.kernel

    def _thaw(self, name: str, cause: str) -> None:
        """Run a kernel as it is written from now on."""
        log.warning(f"The {name} kernel runs eagerly from now on, and so slower. {cause}")
        self.preparer.fallbacks.append(
            Fallback(kernel=name, asked=self.execution_modes[name], ran="eager", cause=cause)
        )
        self.kernels[name], self.execution_modes[name] = self.work[name].kernel, "eager"
        self.backends.pop(name, None)
        if self.joined.get(_WHOLE_STEP) and name in _WHOLE_STEP:  # the task's step has no graph of its own
            assert self._watch is not None
            self.execution_modes["step"] = "eager"
            self._watch.recorded.pop("step", None)
        self.joined = {run: whole for run, whole in self.joined.items() if name not in run}

    def prepare_other(self, name: str, owner: torch.nn.Module, kernel: Kernel, display: Display) -> Kernel:
        """Capture a kernel that the caller runs itself, such as an evaluation's. Call it after `prepare`."""
        prepared = self.preparer.prepare(name, owner, kernel, False, display)
        self.work[name], self._owners[name] = Work(kernel, 0, math.inf), owner
        self.kernels[name], self.execution_modes[name] = prepared.kernel, prepared.mode
        if self._watch is not None and prepared.mode != "eager":
            self._watch.recorded[name] = self._source(name)
        return functools.partial(self._run, (name,))

    def described_modes(self) -> dict[str, str]:
        """Each kernel's execution mode, followed by its back end if it has one."""
        modes, backends = self.execution_modes, self.backends
        return {name: f"{mode} ({backends[name]})" if name in backends else mode for name, mode in modes.items()}

    def saved(self) -> dict[str, Any]:
        """The entries that a checkpoint needs beside the collector's state dict."""
        compiled = {name: self.backends.get(name) for name, mode in self.execution_modes.items() if "compiled" in mode}
        choices = Choices(self.device.type, compiled) if self._watch else self.earlier
        digest = self.dataset and self.dataset.digest
        return {"kernels": choices and choices._asdict(), "optimisers": self._optimisers.saved(), "dataset": digest}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Load the entry `optimisers` of a checkpoint, after its state dict."""
        self._optimisers.restore(saved["optimisers"])
        if self._watch is not None:
            self._watch.start()

    def review(self) -> None:
        """Call this after any code of the user's has run outside the kernels, such as a callback."""
        if self._watch is not None:
            self._watch.review()

    def on_one_rank(self) -> contextlib.AbstractContextManager[None]:
        """A block for the leader's callbacks. With several ranks, it raises RunError if they change an agent."""
        if self.settings.processes == 1:
            return contextlib.nullcontext()
        own = [name for name in self.execution_modes if name not in self._owners]
        return refusing_changes(self.collector, [self.work[name].kernel for name in own], self._unread)

    def _start_preparing(self, to_compile: set[str], display: Display) -> dict[str, Prepared]:
        slow = [
            name for name in self.execution_modes if name in to_compile or (self.preparer.graphs and name != "step")
        ]
        started = {name: Prepared(self.kernels[name], "eager") for name in self.execution_modes}
        for index, name in enumerate(slow, 1):
            owner, progress = self._owners.get(name, self.collector), f" ({index} of {len(slow)})"
            started[name] = self.preparer.prepare(
                name, owner, self.kernels[name], name in to_compile, display, progress
            )
        return started

    def _choose_what_to_compile(self, total_steps: int) -> set[str]:
        """Follow `trainer.compile`. For `auto`, a run that is resumed on the same kind of device does as before."""
        afresh, earlier = self.worth_compiling(self.settings.compile, total_steps), self.earlier
        if earlier is None or earlier.device != self.device.type:
            return afresh
        kept = self.preparer.earlier_backends = earlier.compiled
        if self.settings.compile != "auto":
            return afresh
        if slower := [name for name in self.execution_modes if name in afresh and name not in kept]:
            log.info(
                f"compile: {', '.join(slower)} not compiled, as before this resume, so that the run goes on exactly. "
                "To compile from here on, add trainer.compile=true."
            )
        return kept.keys() & self.execution_modes.keys()

    def worth_compiling(self, choice: Switch, total_steps: int) -> set[str]:
        """The kernels that a new run compiles, with this `trainer.compile` and length."""
        iterations = max(0, total_steps - self.learner.learning_starts) // self.stride
        on_cpu = self.work.keys() if self.device.type == "cpu" else {"step"}
        calls = {name: iterations * (CPU_COMPILES_SOONER if name in on_cpu else 1) for name in self.work}
        return {
            name
            for name, (_, rate, threshold) in self.work.items()
            if threshold is not None and (calls[name] * rate >= threshold if choice == "auto" else choice)
        }

    def _join(self, name: str, run: tuple[str, ...], capturable: dict[str, Kernel], display: Display) -> None:
        if len(run) > 1 and capturable.keys() >= set(run):
            whole = self.preparer.join(name, self.collector, [capturable[part] for part in run], display)
            if whole is not None:
                self.joined[run] = whole

    def release(self) -> None:
        """Free the compiled and captured kernels, without waiting for the device."""
        self.kernels = {name: work.kernel for name, work in self.work.items()}
        self.joined.clear()
        if self._watch is not None:
            self._watch.recorded.clear()
        self.preparer.release()

    def reset(self) -> None:
        """Start every environment's first episode. The first time, also load any dataset."""
        if isinstance(self.learner, DataLearner) and self.dataset is not None and not self._has_data:
            self.learner.load(self.dataset)
            self._has_data = True
        self.collector.env.reset(self.seed)
        self.collector.synchronise()
        if self._watch is not None:
            self._watch.start()

    def iterate(self, iteration: int, updates: int, updates_from: int) -> int:
        """Step every env once and, from the step `updates_from` on, update too. Returns the number of updates.

        With overlap, the updates run during the physics, and so before this step's transitions are stored.
        The first updates never overlap, since the replay may be empty until then.
        """
        steps = iteration * self.stride
        counts: list[int] = []

        def learn_once() -> None:
            if not counts:
                counts.append(self.learn(iteration, updates))

        self.collect(iteration, learn_once if self.overlaps and steps > updates_from else None)
        if steps + self.stride >= updates_from:
            learn_once()
        return sum(counts)

    def collect(self, iteration: int, meanwhile: Call | None = None) -> None:
        """Step every env once. `meanwhile` queues work for the device to do while the physics runs."""
        if not self.learner.collects:
            return
        collector, randomly = self.collector, iteration * self.stride < self.random_until
        if self._collects_on_device:
            with (
                stream(self.seed, "collect", iteration, self.device),
                self.timer.phase("collect"),
                handling_breaks(lambda physics: self._simulate(physics, meanwhile)),
            ):
                if randomly:
                    collector.collect(randomly=True)
                    self._note_python()
                else:
                    self._run(("collect",) if collector.fused else _WHOLE_STEP)
            return
        with stream(self.seed, "exploration", iteration, self.device), self.timer.phase("act"):
            if randomly:
                collector.act(randomly=True)
                self._note_python()
            else:
                self._run(("act",))
        actions = collector.fetch_actions()
        if meanwhile is not None:
            meanwhile()
        arrived = actions()
        with stream(self.seed, "resets", iteration, self.device), self.timer.phase("physics", host_clock=True):
            if "step" in self.work:
                self._run(("step",))
                collector.send_results()
            else:
                collector.step_envs(arrived)
                self._note_python()
        with self.timer.phase("store"):
            self._run(("store",))

    def _simulate(self, physics: Call, meanwhile: Call | None) -> None:
        """Make a call to a simulator on the GPU, on a second stream if there is other work to do.

        Only this call ever leaves the main stream. Before torch 2.13, all graphs read their seed from
        one tensor, so two that ran at once would corrupt each other's random numbers.
        """
        main = torch.cuda.current_stream(self.device)
        beside = self._physics_stream if meanwhile and self._physics_stream else main
        with self.timer.excluded_from("collect"):
            beside.wait_stream(main)
            if meanwhile is not None:
                meanwhile()
            with torch.cuda.stream(beside), self.timer.phase("physics"):
                physics()
            main.wait_stream(beside)

    def learn(self, iteration: int, updates: int) -> int:
        """Run the updates that are due after a step, given `updates` so far. Returns how many were run."""
        names, count = self.learner.due_work(iteration, updates)
        if names:
            with stream(self.seed, "replay", updates, self.device), self.timer.phase("update"):
                for run in _runs(names):
                    self._run(run)
        return count

    def _note_python(self) -> None:
        if self._watch is not None:
            self._watch.python_ran = True

    def _run(self, run: tuple[str, ...]) -> None:
        watch = self._watch
        if watch is not None and watch.has_users_code and not watch.are_current(run):
            for name in run:  # one by one, since an eager kernel may change what the next one reads
                if watch.are_current([name]):
                    self.kernels[name]()
                else:
                    watch.run_eagerly(name, self.kernels[name])
            return
        (self.joined.get(run) or (in_turn([self.kernels[name] for name in run]) if run[1:] else self.kernels[run[0]]))()


def _runs(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Split a sequence of kernel names into runs of at most MAX_JOINED."""
    return [tuple(names[start : start + MAX_JOINED]) for start in range(0, len(names), MAX_JOINED)]
