"""Writes a scheduled program as C++: one function for each fusion."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from noeira_cli.kernels.cpu.builder import Call
from noeira_cli.kernels.cpu.loops import C_TYPES, Nest, NestWriter, fuse
from noeira_cli.kernels.plan.operations import HostCall, Operation
from noeira_cli.kernels.plan.schedule import Fusion, Stage
from noeira_cli.kernels.plan.views import POSITIONS, Storage, View, place

_HEADERS = [Path(__file__).with_name(name) for name in ("maths.h", "products.h")]
_FUNCTIONS = {"pack": "((Pack*)table[2])", "multiply": "((Multiply*)table[3])"}


class Source:
    """`text` defines `fusion0`, `fusion1` and so on, for `fusions` in order.

    Each takes a table of addresses, the thread's own scratch memory, and a range of its units. The table has the fault
    flag, the memory that threads share, the functions `pack` and `multiply`, and then the storages in `bound`.
    """

    def __init__(self, steps: Sequence[Stage | HostCall]) -> None:
        self.fusions = [fusion for step in steps if isinstance(step, list) for fusion in step]
        self.bound: dict[Storage, int] = {}
        work = {fusion: fuse(fusion) for fusion in self.fusions}
        touched = [
            [_temporaries(fusion.axes) for fusion in step] if isinstance(step, list) else [_temporaries([step])]
            for step in steps
        ]
        users = Counter(storage for step in touched for user in step for storage in user)
        self._shifts = {fusion: _private(fusion, users) for fusion in self.fusions}
        private = {storage for shifts in self._shifts.values() for storage in shifts}
        shared = [[storage for user in step for storage in user if storage not in private] for step in touched]
        self.offsets, self.shared_bytes = place(shared)
        self.scratch_bytes = 0
        self._nests: dict[str, str] = {}
        functions = [self._fusion(index, fusion, work[fusion]) for index, fusion in enumerate(self.fusions)]
        nests = [f"__attribute__((noinline)) static void {name}{text}" for text, name in self._nests.items()]
        headers = [path.read_text(encoding="utf-8") for path in _HEADERS]
        self.text = "\n".join([*headers, "namespace noeira {", *nests, *functions, "}"])

    def _fusion(self, index: int, fusion: Fusion, work: list[Nest | Call]) -> str:
        shifts = self._shifts[fusion]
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
                lines.append(_call(step, pointers, fusion.axes[step] if fusion.units > 1 else None, fusion.units))
        head = f'extern "C" void fusion{index}(char* const* table, char* scratch, int64_t lo, int64_t hi)'
        return head + " {\n" + "\n".join(lines) + "\n}\n"


def _private(fusion: Fusion, users: Counter[Storage]) -> dict[Storage, int]:
    """The temporaries that no other fusion uses and no two threads share, each with the bytes of one unit's rows."""
    periods: dict[Storage, set[int | None]] = {each: set() for each in _temporaries(fusion.axes) if users[each] == 1}
    for operation, axis in fusion.axes.items():
        for view, _ in operation.accesses:
            if view.storage in periods:
                periods[view.storage].add(view.period(axis) if fusion.units > 1 else 0)
    agreed = {storage: found.pop() for storage, found in periods.items() if len(found) == 1}
    return {storage: period // fusion.units for storage, period in agreed.items() if period is not None}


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


def _temporaries(operations: Iterable[Operation]) -> list[Storage]:
    """The temporary storages that the operations touch, once each."""
    storages = (view.storage for operation in operations for view, _ in operation.accesses)
    return list(dict.fromkeys(each for each in storages if each.tensor is None and each is not POSITIONS))
