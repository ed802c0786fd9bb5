"""Runs a collector's kernels: decides how, prepares them, and gives each its random stream."""

import functools

from noeira_cli.errors import first_line
from noeira_cli.randomness import stream
from noeira_cli.report.display import Display
from noeira_cli.training.collector import Collector
from noeira_cli.training.kernels.compiler import find_compiler
from noeira_cli.training.kernels.runner import Kernel, prepare
from noeira_cli.training.phases import PhaseTimer
from noeira_cli.training.settings import Settings

# Compiling takes about half a minute. It saves milliseconds on an update, and far less on a step.
# The choice rests on the settings alone, never on the cache, so one seed gives one result.
WORTH_COMPILING = {"update": 8_000, "collect": 60_000}


class Engine:
    """Steps and updates, without ever reading the device."""

    def __init__(self, collector: Collector, settings: Settings, seed: int) -> None:
        self.collector, self.settings, self.seed = collector, settings, seed
        self.device = collector.obs.device
        self.timer = PhaseTimer(self.device)
        names = ("collect",) if collector.fused else ("act", "store")
        self.kernels: dict[str, Kernel] = {"update": collector.learner.update}
        self.kernels |= {name: getattr(collector, name) for name in names}
        self.ways = dict.fromkeys(self.kernels, "eager")

    def prepare(self, total_steps: int, display: Display) -> None:
        """Compile and capture what the settings ask for. Call it before `reset` or a load."""
        settings, env = self.settings, self.collector.env
        learning = max(0, total_steps - settings.learning_starts) // env.num_envs
        calls = {"update": learning * settings.updates_per_step, "collect": total_steps // env.num_envs}
        # Beside a simulator, `act` and `store` are too small a share of a step to repay compiling.
        wanted = {
            name
            for name in calls.keys() & self.kernels.keys()
            if (calls[name] >= WORTH_COMPILING[name] if settings.compile == "auto" else settings.compile)
        }
        if wanted and find_compiler() is None:
            display.warn("No C++ compiler was found, so the kernels run eagerly, about half as fast. Install g++.")
            wanted.clear()

        with stream(self.seed, "prepare", device=self.device):
            if getattr(getattr(env.task, "physics", None), "name", None) == "mjx":
                with display.busy("compiling the MJX physics"):
                    env.reset(0)
                    self.collector.step_envs()
            for name in self.kernels:
                self._prepare(name, name in wanted, display)

    def _prepare(self, name: str, compiled: bool, display: Display) -> None:
        captured = self.device.type == "cuda" and self.settings.cuda_graph is not False
        # Each fall-back gives up one thing: compiling first, then the graph.
        for way in dict.fromkeys([(compiled, captured), (False, captured)]):
            label = " + ".join(word for word, on in zip(("compiled", "CUDA graph"), way, strict=True) if on)
            if not label:
                return
            try:
                with display.busy(f"{'compiling' if way[0] else 'capturing'} the {name} kernel"):
                    self.kernels[name] = prepare(self.collector, self.kernels[name], compiled=way[0], captured=way[1])
            except Exception as error:  # compilers and drivers fail in many ways, and eager still works
                display.warn(f"The {name} kernel cannot run as '{label}', so it runs slower. {first_line(error)}")
            else:
                self.ways[name] = label
                return

    def reset(self) -> None:
        """Start every environment's first episode."""
        self.collector.env.reset(self.seed)
        self.collector.synchronise()

    def collect(self, iteration: int) -> None:
        """One step of all environments."""
        draws = functools.partial(stream, self.seed, counter=iteration, device=self.device)
        if "collect" in self.kernels:
            with draws("collect"), self.timer.phase("collect"):
                self.kernels["collect"]()
            return
        with draws("exploration"), self.timer.phase("act"):
            self.kernels["act"]()
        with draws("resets"), self.timer.phase("physics"):
            self.collector.step_envs()
        with self.timer.phase("store"):
            self.kernels["store"]()

    def learn(self, iteration: int) -> None:
        """The updates that follow one step."""
        update = self.kernels["update"]
        with stream(self.seed, "replay", iteration, self.device), self.timer.phase("update"):
            for _ in range(self.settings.updates_per_step):
                update()
