"""Writes a scheduled program as C++: one function for each group."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from noeira_cli.kernels.cpu.builder import Call
from noeira_cli.kernels.cpu.expressions import C_TYPES
from noeira_cli.kernels.cpu.loops import Nest, NestWriter, fuse
from noeira_cli.kernels.plan.memory import place, temporaries
from noeira_cli.kernels.plan.operations import HostCall
from noeira_cli.kernels.plan.schedule import Group, Stage
from noeira_cli.kernels.plan.views import Storage, View

_HEADERS = [Path(__file__).with_name(name) for name in ("maths.h", "products.h")]
_FUNCTIONS = {"pack": "((Pack*)table[2])", "multiply": "((Multiply*)table[3])"}


class Source:
    """`text` defines `group0`, `group1` and so on, for `groups` in order.

    Each takes a table of addresses, the thread's own scratch memory, and a range of its units. The table has the fault
    flag, the memory that threads share, the functions `pack` and `multiply`, and then the storages in `bound`.
    """

    def __init__(self, steps: Sequence[Stage | HostCall]) -> None:
        self.groups = [group for step in steps if isinstance(step, list) for group in step]
        self.bound: dict[Storage, int] = {}
        work = {group: fuse(group) for group in self.groups}
        users: Counter[Storage] = Counter()
        for step in steps:
            for user in step if isinstance(step, list) else [step]:
                users.update(temporaries(user.axes if isinstance(user, Group) else [user]))
        self._shifts = {group: _private(group, users) for group in self.groups}
        private = {storage for shifts in self._shifts.values() for storage in shifts}
        uses = [
            temporaries([op for group in step for op in group.axes] if isinstance(step, list) else [step])
            for step in steps
        ]
        self.offsets, self.shared_bytes = place([[each for each in used if each not in private] for used in uses])
        self.scratch_bytes = 0
        self._nests: dict[str, str] = {}
        functions = [self._group(index, group, work[group]) for index, group in enumerate(self.groups)]
        nests = [f"__attribute__((noinline)) static void {name}{text}" for text, name in self._nests.items()]
        headers = [path.read_text(encoding="utf-8") for path in _HEADERS]
        self.text = "\n".join([*headers, "namespace noeira {", *nests, *functions, "}"])

    def _group(self, index: int, group: Group, work: list[Nest | Call]) -> str:
        shifts = self._shifts[group]
        views = [step.views() if isinstance(step, Nest) else [step.out, *step.operands] for step in work]
        uses = Counter(view.storage for step in views for view in step)
        unstored = {
            loop.out.storage
            for step in work
            for loop in (step.loops if isinstance(step, Nest) else ())
            if loop.out.storage in shifts and uses[loop.out.storage] == 1 and not (loop.combine or loop.out.lookups)
        }
        stored = shifts.keys() - unstored
        offsets, size = place([[view.storage for view in step if view.storage in stored] for step in views])
        self.scratch_bytes = max(self.scratch_bytes, size)

        def pointer(view: View) -> str:
            storage, start = view.storage, view.offset * view.dtype.itemsize
            if storage in offsets:  # every block of rows is put where the first would be, and so stays in the cache
                address = f"scratch + {offsets[storage] + start} - lo * {shifts[storage]}"
            elif storage.tensor is None:
                address = f"table[1] + {self.offsets[storage] + start}"
            else:
                address = f"table[{4 + self.bound.setdefault(storage, len(self.bound))}] + {start}"
            return f"({C_TYPES[view.dtype]}*)({address})"

        lines = []
        for step in work:
            if isinstance(step, Nest):
                writer = NestWriter(step, unstored)
                name = self._nests.setdefault(writer.text, f"nest{len(self._nests)}")
                lines.append(f"{name}({', '.join(['lo, hi, (int*)table[0]', *map(pointer, writer.pointers)])});")
            else:
                pointers = [pointer(view) for view in (step.out, *step.operands)]
                lines.append(_call(step, pointers, group.axes[step] if group.units > 1 else None, group.units))
        head = f'extern "C" void group{index}(char* const* table, char* scratch, int64_t lo, int64_t hi)'
        return head + " {\n" + "\n".join(lines) + "\n}\n"


def _private(group: Group, users: Counter[Storage]) -> dict[Storage, int]:
    """The temporaries that no other group uses and no two threads share, each with the bytes of one unit's rows."""
    periods: dict[Storage, set[int | None]] = {each: set() for each in temporaries(group.axes) if users[each] == 1}
    for operation, axis in group.axes.items():
        for view, _ in operation.accesses():
            if view.storage in periods:
                periods[view.storage].add(view.period(axis) if group.units > 1 else 0)
    agreed = {storage: found.pop() for storage, found in periods.items() if len(found) == 1}
    return {storage: period // group.units for storage, period in agreed.items() if period is not None}


def _call(call: Call, pointers: list[str], cut: int | None, units: int) -> str:
    """C++ that calls the function on each matrix of the stack, for the rows or the matrices from `lo` to `hi`."""
    views, shape = (call.out, *call.operands), call.out.shape
    bounds = [
        (f"lo * {size // units}", f"hi * {size // units}") if axis == cut else ("0", str(size))
        for axis, size in enumerate(shape[:3])
    ]
    first, end = bounds[2]
    out, *operands = (
        f"{pointer} + i0 * {view.strides[0]} + i1 * {view.strides[1]} + {first} * {view.strides[2]}"
        for pointer, view in zip(pointers, views, strict=True)
    )
    left = call.operands[0]
    if call.function == "pack":
        layouts = [call.out.strides[2:4], left.strides[2:]]
        sizes = [left.shape[3]]
    else:
        layouts = [(call.out.strides[2], 1), left.strides[2:], call.operands[1].strides[3:5]]
        sizes = [shape[3], left.shape[3]]
    matrices = [
        f"{{{start}, {down}, {across}}}" for start, (down, across) in zip((out, *operands), layouts, strict=True)
    ]
    heads = [f"for (int64_t i{n} = {low}; i{n} < {high}; ++i{n})" for n, (low, high) in enumerate(bounds[:2])]
    arguments = ", ".join([*matrices, f"{end} - {first}", *map(str, sizes)])
    return f"{' '.join(heads)} {_FUNCTIONS[call.function]}({arguments});"
