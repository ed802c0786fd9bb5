"""Writes a planned program as a module of Triton functions, one for each launch, with the barriers that they need."""

import math
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from noeira_cli.kernels.gpu.expressions import Statement
from noeira_cli.kernels.gpu.jobs import JobWriter, Pointer
from noeira_cli.kernels.plan.operations import HostCall
from noeira_cli.kernels.plan.tiles import Launch, Tiling
from noeira_cli.kernels.plan.views import Storage, View

_HEAD = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
_OVERLAP = ["tl.extra.cuda.gdc_launch_dependents()", "tl.extra.cuda.gdc_wait()"]
_ELEMENTS_OF_FOUR_WARPS = 2048
_MOST_REGISTERS, _WARPS_AT_ONCE = 255, 108 * 8
"""A thread's limit, and the warps that an A100 holds at that limit. The assembler would spill to make room for more."""
# `debug` keeps the checks of indices. Without fusing products into sums, a value has the same bits wherever it is made.
_OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False}


class Function(NamedTuple):
    """How to launch one of the module's functions."""

    name: str
    programs: int
    pointers: list[Pointer]
    options: dict[str, Any]


class Source:
    """`text` is the module. `steps` are its functions and the calls to torch, in the order in which they run."""

    def __init__(self, steps: Sequence[Launch | HostCall], tiling: Tiling, tf32: bool) -> None:
        precision = "tf32" if tf32 else "tf32x3"  # three products of the halves of each float32 keep its accuracy
        pointers: dict[Pointer, str] = {}
        jobs = [job for step in steps if isinstance(step, list) for job in step]
        writers = {job: JobWriter(job, tiling, pointers, precision) for job in jobs}
        statements = (inner for writer in writers.values() for each in writer.block for inner in each.with_body())
        loaded = {each.loads.storage for each in statements if each.loads}
        loaded |= {view.storage for step in steps if isinstance(step, HostCall) for view, _ in step.accesses}
        self.steps: list[Function | HostCall] = []
        texts = [_HEAD]
        for step in steps:
            if isinstance(step, HostCall):
                self.steps.append(step)
                continue
            lines, first = list(_OVERLAP) if tiling.overlapped else [], 0
            for job in step:
                end = first + math.prod(job.grid)
                body = with_barriers(without_dead_stores(writers[job].block, loaded))
                lines.append(f"if (tl.program_id(0) >= {first}) & (tl.program_id(0) < {end}):")
                lines += [f"    {line}" for line in (f"program = tl.program_id(0) - {first}", *body)]
                first = end
            name, text = f"launch{len(texts)}", "".join(f"    {line}\n" for line in lines)
            named = set(re.findall(r"\bp\d+\b", text))
            used = {pointer: parameter for pointer, parameter in pointers.items() if parameter in named}
            texts.append(f"@triton.jit\ndef {name}({', '.join(used.values())}):\n{text}")
            warps = 8 if max(writers[job].largest_tile for job in step) > _ELEMENTS_OF_FOUR_WARPS else 4
            options = _OPTIONS | {"num_warps": warps, "num_stages": tiling.stages, "launch_pdl": tiling.overlapped}
            options |= {"maxnreg": _MOST_REGISTERS} if first * warps <= _WARPS_AT_ONCE else {}
            self.steps.append(Function(name, first, list(used), options))
        self.text = "\n\n".join(texts)

    @property
    def launches(self) -> int:
        """How many it makes, random draws aside. A call to torch counts as one."""
        return sum(not (isinstance(step, HostCall) and step.only_draws()) for step in self.steps)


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
    """Return the block's lines, with a barrier between every two statements that conflict.

    A program's threads run ahead of each other, and several may hold one element. So two uses of the same memory, of
    which one is a store, need a barrier between them. Stores wait for as long as they can, so that many share one.
    """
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
