"""Graph breaks: calls that a CUDA graph cannot capture, such as those to JAX, inside code that it can.

A capture ends one graph at such a call and begins another after it. A replay makes the call between the two.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Call = Callable[[], None]
_handler: ContextVar[Callable[[Call], None] | None] = ContextVar("graph break handler", default=None)


def graph_break(call: Call) -> None:
    """Make `call` outside any graph. It may be kept and repeated, so it must write its results in place."""
    handler = _handler.get()
    if handler is None:
        call()
    else:
        handler(call)


@contextmanager
def handling_breaks(handler: Callable[[Call], None]) -> Iterator[None]:
    """Within the block, each `graph_break` passes its call to `handler`, which decides when and where it runs."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
