"""Graph breaks: calls that a CUDA graph cannot capture, such as those to JAX, inside code that it can.

A capture ends one graph at such a call and begins another after it. A replay makes the call between the two.
`on_host` is the same for code that is traced and compiled for a CPU, such as a step around native MuJoCo.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Call = Callable[[], None]
_handler: ContextVar[Callable[[Call], None] | None] = ContextVar("graph break handler", default=None)
host_call_recorder: ContextVar[Callable[..., None] | None] = ContextVar("host call recorder", default=None)


def graph_break(call: Call) -> None:
    """Make `call` outside any graph. It may be kept and repeated, so it must write its results in place."""
    handler = _handler.get()
    if handler is None:
        call()
    else:
        handler(call)


def on_host(function: Callable[..., None], *tensors: Any) -> None:
    """Call `function` with real tensors, even where the code around it is traced. It writes its results in place."""
    if (record := host_call_recorder.get()) is None:
        function(*tensors)
    else:
        record(function, *tensors)


@contextmanager
def handling_breaks(handler: Callable[[Call], None]) -> Iterator[None]:
    """Within the block, each `graph_break` passes its call to `handler`, which decides when and where it runs."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
