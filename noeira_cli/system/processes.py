"""Child processes that run one of noeira's modules, and the garbage collector's part in starting any process."""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_RUN_MODULE = "import gc, runpy, sys; gc.disable(); runpy.run_module(sys.argv.pop(), None, '__main__', True)"
"""As `python -m`, with the garbage collector off until `receive`. It would double the time of the imports."""


def python_path() -> str:
    """The PYTHONPATH with which a child imports what this process does."""
    return os.pathsep.join(map(os.path.abspath, sys.path))


def launch(module: str, environment: Mapping[str, object], **options: Any) -> "subprocess.Popen[str]":
    """Run `module` in a new Python, with these further options for Popen.

    The child imports from this process's `sys.path`. It has a session of its own, so Ctrl-C reaches only the parent.
    """
    variables = {name: str(value) for name, value in environment.items()} | {"PYTHONPATH": python_path()}
    command = [sys.executable, "-P", "-c", _RUN_MODULE, module]
    return subprocess.Popen(command, env=os.environ | variables, start_new_session=True, errors="replace", **options)


def start(module: str, request: Any, environment: Mapping[str, object], **streams: Any) -> "subprocess.Popen[str]":
    """Launch a child, which reads `request` with `receive`. `streams` are Popen's stdout and stderr."""
    child = launch(module, environment, stdin=subprocess.PIPE, **streams)
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(request), file=child.stdin, flush=True)
    return child


def receive() -> Any:
    """In the child: return the request. From then on the child gets SIGTERM when its parent ends, however it ends."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    gc.freeze()
    gc.enable()
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=watch, daemon=True).start()
    return request


def end(child: "subprocess.Popen[str]", grace_seconds: float = 0) -> None:
    """Kill the child unless it ends within `grace_seconds`, and close its input."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(grace_seconds)
    child.kill()
    child.wait()
    with contextlib.suppress(BrokenPipeError):
        assert child.stdin is not None
        child.stdin.close()


@contextmanager
def collector_paused() -> Iterator[None]:
    """No collection starts within the block, in any thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def importing_torch() -> Iterator[None]:
    """Around a command's heavy imports. What they make lasts for good, and searching it would double their time."""
    is_first = "torch" not in sys.modules
    with collector_paused():
        yield
        if is_first:
            gc.freeze()
