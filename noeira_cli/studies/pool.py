"""Runs a few jobs at a time, each in a child process with its own GPU and share of the threads."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import IO, Any

import torch

from noeira_cli.errors import exit_status, write_line
from noeira_cli.job.train import train
from noeira_cli.kernels.cpu import reuse
from noeira_cli.runs import trust
from noeira_cli.runs.folder import is_run
from noeira_cli.system import processes, threads, yaml_files
from noeira_cli.system.forking import Copy, Template, become_a_copy, exit_quickly
from noeira_cli.system.signals import stop_signals

POLL_SECONDS = 0.02


class Child:
    """A running job. Its output is relayed with `prefix` on each line; with no prefix, it draws on the terminal."""

    def __init__(self, process: "subprocess.Popen[str] | Copy", prefix: str) -> None:
        self.process, self._last_error = process, ""
        pipes = [pipe for pipe in (self.process.stdout, self.process.stderr) if pipe is not None]
        self._relays = [threading.Thread(target=self._relay, args=(pipe, prefix), daemon=True) for pipe in pipes]
        for relay in self._relays:
            relay.start()

    def _relay(self, pipe: IO[str], prefix: str) -> None:
        errors = pipe is self.process.stderr
        with pipe:
            for line in pipe:
                write_line(sys.stderr if errors else sys.stdout, prefix + line.rstrip("\n"))
                if errors and line.strip() and not line.startswith("warning: "):
                    self._last_error = line.strip().removeprefix("error: ")

    def ended(self) -> bool:
        """Return whether the process has exited. If it has, first finish relaying its output."""
        if self.process.poll() is None:
            return False
        with contextlib.suppress(BrokenPipeError):
            assert self.process.stdin is not None
            self.process.stdin.close()  # this stops a copy that has outlived its template
        for relay in self._relays:
            relay.join(5)
        return True

    @property
    def failure(self) -> str | None:
        """Why the job failed, or None if it succeeded. Read it only after `ended` returns True."""
        status = self.process.returncode or 0
        if status < 0:
            hint = ", perhaps for want of memory" if status == -signal.SIGKILL else ""
            return f"It was killed by {signal.Signals(-status).name}{hint}."
        if status - 128 in stop_signals():
            return f"It was stopped by {signal.Signals(status - 128).name}."
        return self._last_error or f"It ended with status {status}." if status else None


class Pool:
    """A context manager that forwards stop signals to its jobs, which save and exit. `signal` is the first received."""

    def __init__(self, size: int) -> None:
        self.signal: int | None = None
        self._slots: list[Child | None] = [None] * size
        self._templates: dict[int, Template] = {}

    def __enter__(self) -> "Pool":
        self._previous = {number: signal.signal(number, self._forward_signal) for number in stop_signals()}
        self._plans = tempfile.TemporaryDirectory(prefix="noeira-plans-", ignore_cleanup_errors=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self.running and self.signal is None:  # an exception in the parent must not leave the children training
            self._forward_signal(signal.SIGTERM, None)
        while self.running:
            self.wait()
        for template in self._templates.values():
            template.close()
        self._plans.cleanup()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _forward_signal(self, number: int, _: FrameType | None) -> None:
        self.signal = self.signal or number
        for child in self.running:
            child.process.send_signal(number)

    @property
    def running(self) -> list[Child]:
        """The children that `wait` has not yet returned."""
        return [child for child in self._slots if child is not None]

    @property
    def has_room(self) -> bool:
        """Whether another job may start."""
        return self.signal is None and None in self._slots

    def start(self, config: dict[str, Any], label: str, quiet: bool = False) -> Child:
        """Start a job from a plain, resolved config. A `quiet` job shows only its warnings and errors."""
        slot, size = self._slots.index(None), len(self._slots)
        shares = threads.environment(threads.share(size), threads.physics_share(size))
        environment = {} if size == 1 else shares | gpus_for(slot, config)
        prefix = f"[{label}] " if quiet or size > 1 else ""
        out = subprocess.DEVNULL if quiet else subprocess.PIPE if prefix or not sys.stdout.isatty() else None
        # A copy of a process that has so much as asked CUDA a question cannot use it, and only Linux copies safely.
        if sys.platform == "linux" and (config["device"] == "cpu" or not torch.cuda.device_count()):
            child = Child(Copy(self._template(slot, environment), config, out), prefix)
        else:
            child = Child(processes.start(__name__, config, environment, stdout=out, stderr=subprocess.PIPE), prefix)
        self._slots[slot] = child
        if self.signal is not None:  # the signal arrived while the child was being started
            child.process.send_signal(self.signal)
        return child

    def _template(self, slot: int, environment: dict[str, str]) -> Template:
        if slot in self._templates and self._templates[slot].process.poll() is not None:
            self._templates.pop(slot).close()
        if slot not in self._templates:
            self._templates[slot] = Template(__name__, environment | {reuse.FOLDER: self._plans.name})
        return self._templates[slot]

    def wait(self, watch: Callable[[Child], None] = lambda child: None) -> Child:
        """Wait for the next child to exit, and return it. Each poll calls `watch` on every running child."""
        while True:
            for child in self.running:
                if child.ended():
                    self._slots[self._slots.index(child)] = None
                    return child
                watch(child)
            time.sleep(POLL_SECONDS)


def gpus_for(slot: int, config: dict[str, Any]) -> dict[str, str]:
    """Return a slot's CUDA_VISIBLE_DEVICES. GPUs are shared round-robin, and a job that names one is left alone."""
    count, wanted = torch.cuda.device_count(), config["trainer"]["processes"]
    if config["device"] not in ("auto", "cuda") or count <= wanted:
        return {}
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[(slot * wanted + index) % count] for index in range(wanted))}


def start_or_continue(config: dict[str, Any]) -> dict[str, Any]:
    """Train, resuming if the job's folder already holds a run: that can only be this job's own, interrupted earlier."""
    if config["run_dir"] and is_run(Path(config["run_dir"])) and config["resume"] != "auto":
        config = config | {"resume": config["run_dir"] if config["resume"] else "auto"}
    return train(yaml_files.literal(config), raise_on_interrupt=False)


def main(config: dict[str, Any]) -> int:
    """Run a job. Returns 0, or 128+N if signal N stopped it, as `noeira train` does."""
    number = start_or_continue(config)["signal"]
    return 128 + number if number else 0


def _import_the_tracer() -> None:
    for module in ("torch.fx.experimental.proxy_tensor", "torch._dynamo"):
        importlib.import_module(module)


if __name__ == "__main__":
    become_a_copy(_import_the_tracer)
    job = processes.receive()
    leave = sys.exit if trust.needing_consent(job) else exit_quickly  # code from outside may leave files to Python
    leave(exit_status(lambda: main(job)))
