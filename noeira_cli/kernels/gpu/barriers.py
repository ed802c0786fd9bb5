"""The statements of one program, and the barriers between them.

A program's threads run ahead of each other, and several may hold one element. So two uses of the same memory, of which
one is a store, need a barrier between them. Stores wait for as long as they can, so that many share one barrier.
"""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field

from noeira_cli.kernels.plan.views import Storage, View


@dataclass(eq=False)
class Statement:
    """A line, with the memory that it loads or stores. With a `body`, it heads a loop whose turns are independent."""

    text: str
    loads: View | None = None
    stores: View | None = None
    tile: Hashable | None = None
    """Equal for two stores of the same elements."""
    body: list["Statement"] = field(default_factory=list)

    def with_body(self) -> Iterator["Statement"]:
        """Yield this statement, and all those within it."""
        yield self
        for inner in self.body:
            yield from inner.with_body()

    def must_follow(self, earlier: list["Statement"]) -> bool:
        """Whether it conflicts with any of those."""
        return any(
            own is not None and theirs is not None and own.overlaps(theirs)
            for one in self.with_body()
            if one.loads or one.stores
            for statement in earlier
            for other in statement.with_body()
            for own, theirs in ((one.loads, other.stores), (one.stores, other.loads), (one.stores, other.stores))
        )


def without_dead_stores(block: list[Statement], loaded: Collection[Storage]) -> list[Statement]:
    """Leave out a store that the next one overwrites unread, or that is to a temporary which is never `loaded`."""
    kept: list[Statement] = []
    overwritten: dict[Hashable, View] = {}
    for statement in reversed(block):
        statement.body = without_dead_stores(statement.body, loaded)
        if (view := statement.stores) is not None:
            if statement.tile in overwritten or (view.storage.tensor is None and view.storage not in loaded):
                continue
            overwritten |= {} if statement.tile is None else {statement.tile: view}
        for read in (inner.loads for inner in statement.with_body() if inner.loads):
            overwritten = {tile: view for tile, view in overwritten.items() if not view.overlaps(read)}
        kept.append(statement)
    return kept[::-1]


def with_barriers(block: list[Statement]) -> list[str]:
    """Return the block's lines, with a barrier between every two statements that conflict."""
    lines: list[str] = []
    since_barrier: list[Statement] = []
    waiting: list[Statement] = []

    def write(statement: Statement) -> None:
        if statement.must_follow(since_barrier):
            lines.append("tl.debug_barrier()")
            since_barrier.clear()
        lines.append(statement.text)
        if statement.text.endswith(":"):
            lines.extend(f"    {line}" for line in with_barriers(statement.body) or ["pass"])
        since_barrier.append(statement)

    def write_waiting() -> None:
        while waiting:
            write(waiting.pop(0))

    for statement in block:
        if statement.stores and statement.must_follow(since_barrier + waiting):
            waiting.append(statement)
            continue
        if statement.must_follow(waiting):
            write_waiting()
        write(statement)
    write_waiting()
    return lines
