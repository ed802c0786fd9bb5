"""A batch of environments, in this process or shared among the workers of Gymnasium's `AsyncVectorEnv`.

One that does not answer is named and, once the run has been asked to stop, given up.
"""

import atexit
import contextlib
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.vector import AsyncVectorEnv

from noeira_cli.envs.hosted import reaper
from noeira_cli.envs.hosted.block import Block, Factory
from noeira_cli.envs.hosted.instance import Description, Instance
from noeira_cli.envs.task import Simulator
from noeira_cli.errors import RunError, UsageError, first_line, log
from noeira_cli.system import processes

CLOSING_SECONDS = 10
"""How long the workers get to close their environments, before they are killed."""
TICK_SECONDS = 0.25
GRACE_SECONDS, WARNING_SECONDS, OPENING_SECONDS = 4, 10, 60
"""How long a silence lasts before it may be given up, before it is reported, and before a slow start is reported."""
_SLOWER, _LONGEST_GRACE_SECONDS = 3, 25
"""A slow simulator is not a hung one, so it gets this many times its slowest answer, up to a limit."""


class Abandoned(BaseException):
    """The run had to stop while an environment was not answering. It passes through the environment's own `except`."""

    def __init__(self, reason: str, what: str) -> None:
        super().__init__(f"{what}, and was given up ({reason}).")
        self.reason = reason


@dataclass
class _Run:
    """A thread's training run: why it must stop, if it must, and the call into an environment that it is making."""

    reason_to_stop: Callable[[], str | None] = lambda: None
    inside: "Wait | None" = None
    ended: threading.Event = field(default_factory=threading.Event)


_CURRENT_RUN: ContextVar[_Run | None] = ContextVar("run", default=None)


class Wait:
    """Times the calls to one batch of environments. Enter it for each call."""

    def __init__(self, name: str, in_process: bool) -> None:
        self.name, self._in_process = name, in_process
        self.abandoned: Abandoned | None = None
        self._began, self._warned, self._run = 0.0, False, _Run()
        self._slowest: float | None = None
        """The longest call so far, apart from the first, which opens the environments. None until that has ended."""

    def __enter__(self) -> None:
        if self.abandoned is not None:
            raise self.abandoned
        self._began, self._warned, self._run = time.monotonic(), False, _CURRENT_RUN.get() or self._run
        self._run.inside = self if self._in_process else None

    def __exit__(self, *_: object) -> None:
        self._run.inside = None
        self._slowest = 0 if self._slowest is None else max(self._slowest, time.monotonic() - self._began)

    def overdue(self, who: str) -> Abandoned | None:
        """Report `who` if it is late. Returns what to raise if it is time to give it up."""
        silence, usual = time.monotonic() - self._began, _SLOWER * (self._slowest or 0)
        reason = None if self._run.ended.is_set() else self._run.reason_to_stop()
        if reason and silence > max(GRACE_SECONDS, min(usual, _LONGEST_GRACE_SECONDS)):
            return Abandoned(reason, f"{self.name}: {who} did not answer for {silence:.0f} s")
        limit = OPENING_SECONDS if self._slowest is None else max(WARNING_SECONDS, usual)
        if silence > limit and not self._warned:
            self._warned = True
            log.warning(f"{self.name}: {who} has not answered for {limit:.0f} s. It may be hung. Ctrl-C stops the run.")
        return None


@contextlib.contextmanager
def giving_up_when(reason_to_stop: Callable[[], str | None]) -> Iterator[None]:
    """In this block, a call to a silent environment raises `Abandoned` once `reason_to_stop` gives a reason.

    A pool watches its own workers. An environment in this process is watched by a thread, and interrupted by a signal.
    """
    run = _Run(reason_to_stop)
    handles_signals = threading.current_thread() is threading.main_thread()

    def overdue() -> Abandoned | None:
        return wait.overdue("an environment in the main process") if (wait := run.inside) else None

    def interrupt(*_: object) -> None:
        if run.inside and (abandoned := overdue()):  # unless it has answered meanwhile
            run.inside.abandoned = abandoned
            raise abandoned

    def watch(main: int) -> None:
        while not run.ended.wait(TICK_SECONDS):
            if overdue() and handles_signals:
                signal.pthread_kill(main, signal.SIGURG)

    previous = signal.signal(signal.SIGURG, interrupt) if handles_signals else None
    watcher = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
    outer = _CURRENT_RUN.set(run)
    watcher.start()
    try:
        yield
    finally:
        _CURRENT_RUN.reset(outer)
        run.ended.set()
        watcher.join()
        if handles_signals:
            signal.signal(signal.SIGURG, previous or signal.SIG_DFL)


class EnvWorkers(Simulator):
    """An environment for each of `seeds`. They are closed by `close`, or else when it is collected or Python exits."""

    def __init__(
        self,
        factory: Factory,
        adapter: type[Instance],
        workers: int,
        metric_names: Sequence[str],
        seeds: Sequence[int],
        render: bool = False,
    ) -> None:
        self.name, blocks = factory.name, min(max(workers, 1), len(seeds))
        self._shares = [slice(*ends) for ends in pairwise(len(seeds) * index // blocks for index in range(blocks + 1))]
        self.renderer: EnvWorkers | None = None
        """A second copy of the first environment, which repeats its actions so that the others need not render."""
        recipe: Any = factory, adapter, metric_names, render
        if workers:
            recipe = _pickled(recipe, self.name)
        self._blocks = _start_workers(blocks) if workers else Block()
        self.wait = Wait(self.name, in_process=not workers)
        self._finalizer = weakref.finalize(self, _close, self._blocks, _start_reaper(self._blocks))
        atexit.register(self._finalizer)  # so that it runs before multiprocessing waits for the workers
        try:
            requests = [(recipe, seeds[share]) for share in self._shares]
            self.description: Description = self._ask("open_in_worker" if workers else "open", requests)[0]
        except BaseException:
            self.close()
            raise

    def bytes_per_env(self) -> int:
        return 50_000  # a guess

    def close(self) -> None:
        """Close every environment, and end the workers."""
        if self.renderer is not None:
            self.renderer.close()
        atexit.unregister(self._finalizer)
        self._finalizer()

    def each(self, method: str, items: Sequence[Any]) -> dict[Any, np.ndarray]:
        """Call a method of the blocks with an item for each environment, and stack the records that it returns."""
        first, *others = filter(None, self._ask("each", [(method, items[share]) for share in self._shares]))
        return {key: np.concatenate([one[key] for one in (first, *others)]) for key in first} if others else first

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of every block. Only the first is given the arguments, and its reply is returned."""
        return self._ask(method, [arguments, *[()] * (len(self._shares) - 1)])[0]

    def _ask(self, method: str, arguments: Sequence[Sequence[Any]]) -> Sequence[Any]:
        requests: Any = tuple((method, own) for own in arguments)
        with self.wait:
            if not self._finalizer.alive:
                raise UsageError(f"{self.name} has been closed. Make a new env.")
            if isinstance(self._blocks, Block):
                replies = [self._blocks.step(requests[0])[0]]
            else:
                replies = self._ask_workers(self._blocks, requests)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def _ask_workers(self, vector: AsyncVectorEnv, requests: Any) -> Any:
        try:
            vector.step_async(requests)
            for pipe in vector.parent_pipes:
                while not pipe.poll(TICK_SECONDS):
                    self._check_on_workers(vector)
            return vector.step_wait()[0]
        except (EOFError, ConnectionError):
            raise self._death(vector) from None

    def _check_on_workers(self, vector: AsyncVectorEnv) -> None:
        """Name the workers that are late, and end them if the run must stop or another has died."""
        late = {n: vector.processes[n].pid for n, pipe in enumerate(vector.parent_pipes) if not pipe.poll()}
        if not all(process.is_alive() for process in vector.processes):  # its children may hold its pipe open
            raise EOFError
        names = " and ".join(f"worker {number} (process {pid})" for number, pid in late.items())
        if late and (abandoned := self.wait.overdue(names)):
            self.wait.abandoned = abandoned
            reaper.kill_with_children(reaper.processes_of(late.values()))
            self.close()
            raise abandoned

    def _death(self, vector: AsyncVectorEnv) -> RunError:
        died = [number for number, process in enumerate(vector.processes) if not process.is_alive()]
        self.close()
        statuses = [(number, vector.processes[number].exitcode or 0) for number in died or range(vector.num_envs)]
        number, status = max(statuses, key=lambda pair: bool(pair[1]))
        cause = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return RunError(
            f"{self.name}: worker {number} {cause}. Look for a crash of the simulator, or a lack of memory."
        )


def _pickled(recipe: Any, name: str) -> bytes:
    try:
        return cloudpickle.dumps(recipe)
    except Exception as error:
        raise UsageError(f"{name} cannot be sent to a worker. {first_line(error)}. Use env.workers=0.") from None


def _start_workers(count: int) -> AsyncVectorEnv:
    """Start fresh Pythons, since a fork is unsafe beside threads and CUDA. They may have children of their own."""
    # With the main module hidden, a worker does not run the user's script again.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        return AsyncVectorEnv([Block] * count, shared_memory=False, copy=False, context="spawn", daemon=False)
    finally:
        sys.modules["__main__"] = main


def _start_reaper(blocks: Block | AsyncVectorEnv) -> "subprocess.Popen[str] | None":
    if isinstance(blocks, Block):
        return None
    pids = [process.pid for process in blocks.processes]
    return processes.start(reaper.__name__, pids, {}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _close(blocks: Block | AsyncVectorEnv, reaping: "subprocess.Popen[str] | None") -> None:
    if isinstance(blocks, Block):
        blocks.close()
        return
    # Gymnasium's own `close` raises at a dead worker, and then leaves the others open.
    blocks.closed, deadline = True, time.monotonic() + CLOSING_SECONDS
    pipes = [pipe for pipe in blocks.parent_pipes if pipe is not None]
    for pipe in pipes:
        with contextlib.suppress(OSError):
            pipe.send(("close", None))
    for pipe in pipes:
        with contextlib.suppress(EOFError, OSError), pipe:
            while pipe.poll(max(0, deadline - time.monotonic())):  # a reply may be waiting to be read
                pipe.recv_bytes()
    for process in blocks.processes:
        process.join(max(0, deadline - time.monotonic()))
        reaper.kill_with_children(reaper.processes_of([process.pid] if process.is_alive() else []))
        process.join()
    if reaping is not None:
        processes.end(reaping)
