"""Processes that play evaluations beside training.

A thread would not do: it would share the GIL and torch's generator with training. Nor would a fork, once CUDA has
started. So each worker is a new Python, which builds an env of its own and is sent a copy of each policy.
"""

import contextlib
import io
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch

from noeira_cli.envs.env import Env
from noeira_cli.envs.hosted.pool import Abandoned, giving_up_when
from noeira_cli.errors import RunError, UsageError
from noeira_cli.evaluation.episodes import run_episodes
from noeira_cli.system import imports, processes
from noeira_cli.system.signals import OUT_OF_TIME

CLOSING_SECONDS = 5
"""How long a worker gets to close its env, before it is killed."""


class Unavailable(Exception):
    """The workers cannot play this run's evaluations. The training process still can."""


class EvaluationWorkers:
    """`count` processes that run `module`, which calls `serve`. Each builds its env from `recipe`.

    After `max_minutes`, a worker gives up an environment that does not answer, as the run does.
    """

    def __init__(self, module: str, recipe: Any, count: int, max_minutes: float | None) -> None:
        deadline = time.monotonic() + 60 * (max_minutes or math.inf)  # all processes share that clock
        self.count, self._recipe = count, _packed((recipe, deadline))
        self._requests: queue.SimpleQueue[tuple[Future, bytes] | None] = queue.SimpleQueue()
        self._children: list[subprocess.Popen[str]] = []
        for _ in range(count):
            ours, theirs = Pipe()
            with theirs:  # idle threads must not spin on the cores that training uses
                descriptor, quiet = theirs.fileno(), {"OMP_WAIT_POLICY": "PASSIVE"}
                self._children.append(child := processes.start(module, descriptor, quiet, pass_fds=[descriptor]))
            threading.Thread(target=self._relay, args=(child, ours), name="noeira-evaluation", daemon=True).start()

    def submit(
        self, policy: torch.nn.Module, task: dict[str, Any], episodes: int, seed: int
    ) -> "Future[dict[str, Any]]":
        """Copy the policy and the trained task's state as they are now, and have the next free worker score them."""
        future: Future[dict[str, Any]] = Future()
        self._requests.put((future, _packed((policy, task, episodes, seed))))
        return future

    def close(self) -> None:
        """End the workers, whatever they are doing."""
        for child in self._children:
            child.terminate()
            self._requests.put(None)
        while self._children:
            processes.end(self._children.pop(), CLOSING_SECONDS)

    def _relay(self, child: "subprocess.Popen[str]", connection: Connection) -> None:
        """Pass requests to one worker. Its reply is a result, the cause of a failure, or how its env hung."""

        def ask(message: bytes) -> Any:
            try:
                connection.send_bytes(message)
                return connection.recv()
            except (EOFError, OSError):
                time.sleep(1)  # a scheduler signals all of a job's processes, and the run should hear of it first
                status = child.wait()
                how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                return f"Its process {how}. Look for a crash of the simulator, or a lack of memory."

        with connection:
            fault = ask(self._recipe)
            while (request := self._requests.get()) is not None:
                future, message = request
                if fault is not None:
                    future.set_exception(Unavailable(f"a worker could not start. {fault}"))
                elif isinstance(reply := ask(message), str):
                    future.set_exception(RunError(reply))
                elif isinstance(reply, tuple):
                    hang = Abandoned(OUT_OF_TIME, "")
                    hang.args = reply
                    future.set_exception(hang)
                else:
                    future.set_result(reply)


def _packed(value: Any) -> bytes:
    """Pickle tensors and code. A user's file goes along as it is in memory, with the values of its globals."""
    content = io.BytesIO()
    with contextlib.ExitStack() as stack:
        for module in [module for name, module in list(sys.modules.items()) if name.startswith("noeira_user_")]:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            torch.save(value, content, pickle_module=cloudpickle)
        except Exception as error:  # a user's object may refuse in any way
            raise Unavailable(f"something cannot be sent to a worker. {imports.user_error(error)}") from None
    return content.getvalue()


def _unpacked(message: bytes) -> Any:
    return torch.load(io.BytesIO(message), map_location="cpu", weights_only=False)


def serve(open_env: Callable[[Any], contextlib.AbstractContextManager[Env]]) -> None:
    """In a worker: open the env of the recipe, and play evaluations until the run ends, however it ends."""
    connection = Connection(processes.receive())
    os.set_inheritable(connection.fileno(), False)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with contextlib.suppress(EOFError, ConnectionError), contextlib.ExitStack() as stack:
        message = connection.recv_bytes()
        try:
            recipe, deadline = _unpacked(message)
            stack.enter_context(giving_up_when(lambda: OUT_OF_TIME if time.monotonic() >= deadline else None))
            with contextlib.redirect_stderr(io.StringIO()):  # the run has given the same warnings already
                env = stack.enter_context(open_env(recipe))
        except (Exception, Abandoned) as error:
            connection.send(_cause(error))
            return
        connection.send(None)
        while True:
            connection.send(_reply(connection.recv_bytes(), env))


def _reply(message: bytes, env: Env) -> dict[str, Any] | str | tuple[str, ...]:
    try:
        policy, task, episodes, seed = _unpacked(message)
        env.adopt(task)
        return run_episodes(policy, env, episodes, seed)
    except Abandoned as hang:
        return hang.args
    except Exception as error:
        return _cause(error)


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, UsageError | RunError) else imports.user_error(error)
