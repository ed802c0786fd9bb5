"""Starts children as copies of one process that has only done their imports, which takes milliseconds and not seconds.

Each copy has memory of its own, so none sees what an earlier one did.
"""

import atexit
import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any, NoReturn

import numpy as np

from noeira_cli.system import processes
from noeira_cli.system.signals import stop_signals

_CHANNEL = "NOEIRA_FORK_CHANNEL"


class Template:
    """A process that runs `module`, which calls `become_a_copy`. It has one copy at a time."""

    def __init__(self, module: str, environment: Mapping[str, object]) -> None:
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            variables = {**environment, _CHANNEL: theirs.fileno()}
            self.process = processes.launch(module, variables, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])

    def close(self) -> None:
        """End it."""
        self.channel.close()
        self.process.kill()
        self.process.wait()


class Copy:
    """As `processes.start` and the Popen that it returns. `stdout` is PIPE, DEVNULL, or None for this process's own."""

    def __init__(self, template: Template, request: Any, stdout: int | None) -> None:
        self.template = template
        self.returncode: int | None = None
        self.stdout: IO[str] | None = None
        self._pid: int | None = None
        theirs_in, ours_in = os.pipe()
        ours_err, theirs_err = os.pipe()
        if stdout == subprocess.PIPE:
            ours_out, theirs_out = os.pipe()
            self.stdout = os.fdopen(ours_out, errors="replace")
        else:
            theirs_out = os.dup(1) if stdout is None else os.open(os.devnull, os.O_WRONLY)
        self.stdin, self.stderr = os.fdopen(ours_in, "w"), os.fdopen(ours_err, errors="replace")
        with contextlib.suppress(OSError):  # a template that has died shows as the copy's status
            socket.send_fds(template.channel, [b"fork"], [theirs_in, theirs_out, theirs_err])
        for descriptor in (theirs_in, theirs_out, theirs_err):
            os.close(descriptor)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self.stdin, flush=True)

    def poll(self) -> int | None:
        """The exit status, once there is one. The template sends the copy's id, and then that."""
        while self.returncode is None:
            try:
                message = self.template.channel.recv(32, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except ConnectionResetError:
                message = b""
            if not message:
                self.returncode = self.template.process.wait() or 1
            elif self._pid is None:
                self._pid = int(message)
            else:
                self.returncode = int(message)
        return self.returncode

    def send_signal(self, number: int) -> None:
        """Signal the copy or, while that waits for its imports, the template."""
        with contextlib.suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self._pid or self.template.process.pid, number)


def become_a_copy(prepare: Callable[[], None]) -> None:
    """In a template: call `prepare`, and from then on return only in each copy. In any other process, do nothing."""
    if _CHANNEL not in os.environ:
        return
    prepare()
    gc.freeze()  # or a copy's first collection would write to every page
    with socket.socket(fileno=int(os.environ.pop(_CHANNEL))) as channel:
        while streams := socket.recv_fds(channel, 32, 3)[1]:
            if (pid := os.fork()) == 0:
                os.setsid()
                np.random.seed()  # Python's own generator does this by itself
            for number, descriptor in enumerate(streams):
                if pid == 0:
                    os.dup2(descriptor, number)
                os.close(descriptor)
            if pid == 0:
                return
            _report(channel, pid)
    sys.exit()


def exit_quickly(status: int) -> NoReturn:
    """Exit after threads and exit handlers, but with no unloading of modules: a file that is open is not flushed."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def _report(channel: socket.socket, pid: int) -> None:
    """Send a copy's id and its status. A scheduler may signal every process, and this one must outlast the copy."""
    before = {number: signal.signal(number, signal.SIG_IGN) for number in stop_signals()}
    try:
        channel.send(b"%d" % pid)
        channel.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except OSError:  # the parent is gone
        sys.exit()
    for number, handler in before.items():
        signal.signal(number, handler)
