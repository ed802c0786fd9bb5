"""Fuses loops into nests, and writes each nest as a C++ function that the compiler can vectorise.

The functions that a formula calls are in maths.h.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch

from noeira_cli.kernels.cpu.builder import Call
from noeira_cli.kernels.plan.formulas import INFIX, Apply, Formula, Number, Read
from noeira_cli.kernels.plan.operations import Loop, Native, conflicts
from noeira_cli.kernels.plan.schedule import Fusion
from noeira_cli.kernels.plan.views import POSITIONS, Storage, View

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}
_MAY_FAULT = ("floor_divide", "remainder")
"""The functions that report a division by zero."""
_SPECIAL = {"inf": "__builtin_inf()", "-inf": "-__builtin_inf()", "nan": '__builtin_nan("")'}
_FORMS = {"convert": "{}", "where": "{} ? {} : {}", "negate": "-{}", "invert": "~{}"}
_FORMS |= {symbol: f"{{}} {symbol} {{}}" for symbol in INFIX}
_WORTH_VECTORS = 8
_COMBINED = {"sum": "{} + {}", "max": "larger({}, {})", "min": "smaller({}, {})"}


@dataclass(eq=False)
class Nest:
    """Loops of one shape that run as one. `cut` is the axis that threads share, if any."""

    cut: int | None
    loops: list[Loop]

    def views(self) -> list[View]:
        """Every view that it touches, once each."""
        return list(dict.fromkeys(view for loop in self.loops for view, _ in loop.accesses))


def fuse(fusion: Fusion) -> list[Nest | Call]:
    """Return the fusion's work in an order that can run. A loop joins the last nest that it can."""
    aligned = dict(_aligned(operation, axis, fusion.units) for operation, axis in fusion.axes.items())
    steps: list[Nest | Call] = []
    position: dict[object, int] = {}
    conflicting = conflicts(aligned)
    for operation in aligned:
        found = conflicting[operation]
        first = max((position[each.other] for each in found), default=0)
        if isinstance(operation, Loop):
            for index in reversed(range(first, len(steps))):
                nest = steps[index]
                if isinstance(nest, Nest) and nest.cut == aligned[operation] and _alike(nest.loops[0], operation):
                    inside = [each for each in found if position[each.other] == index]
                    if all(own == theirs and _one_to_one(own) for own, _, theirs in inside):
                        nest.loops.append(operation)
                        position[operation] = index
                        break
        if operation not in position:
            position[operation] = len(steps)
            assert isinstance(operation, Loop | Call)
            steps.append(Nest(aligned[operation], [operation]) if isinstance(operation, Loop) else operation)
    return steps


def _aligned(operation: Native, axis: int, units: int) -> tuple[Native, int | None]:
    """Give a loop an axis of its fusion's units, and none of size 1, so loops over the same elements look alike."""
    if not isinstance(operation, Loop):
        return operation, None
    loop = operation.rearranged(lambda view: view.split(axis, units)) if units > 1 else operation
    kept = [index for index, size in enumerate(loop.out.shape) if size > 1]
    return loop.rearranged(lambda view: view.taking(kept)), kept.index(axis) if units > 1 else None


def _alike(a: Loop, b: Loop) -> bool:
    """Whether they have one shape. A loop that looks up indices would keep another from being vectorised."""
    looks_up = [any(view.lookups for view, _ in loop.accesses) for loop in (a, b)]
    return a.out.shape == b.out.shape and looks_up[0] == looks_up[1] and not (a.out.lookups or b.out.lookups)


def _one_to_one(view: View) -> bool:
    return all(view.strides) and not view.lookups


class NestWriter:
    """Writes a nest's `text`: a function of `lo`, `hi`, `fault` and a pointer to the start of each of `pointers`.

    The storages in `unstored` are used by this nest alone, so their values stay in registers.
    """

    def __init__(self, nest: Nest, unstored: Collection[Storage]) -> None:
        self._loops, bounds = _ordered(nest)
        self._inner = len(bounds) - 1
        self._written = {loop.out for loop in self._loops}
        self.pointers: dict[View, str] = {}
        self._values: dict[View, str] = {}
        self._hoisted: set[str] = set()
        self._before: list[str] = []
        self._body: list[str] = []
        self._after: list[str] = []
        self._clauses: list[str] = []
        for loop in self._loops:
            self._write(loop)
        for view, value in self._values.items():
            if view in self._written and view.storage not in unstored:
                self._body.append(f"{self._element(view)} = {value};")
        heads = [f"for (int64_t i{n} = {low}; i{n} < {high}; ++i{n})" for n, (low, high) in enumerate(bounds)]
        independent = not any("fault" in line for line in self._body) and not self._loops[0].out.lookups
        pragma = [" ".join(["#pragma omp simd", *self._clauses])] if independent else []
        parameters = "".join(f", {C_TYPES[view.dtype]}* {name}" for view, name in self.pointers.items())
        lines = [*heads[:-1], "{", *self._before, *pragma, heads[-1] + " {", *self._body, "}", *self._after, "}"]
        self.text = f"(int64_t lo, int64_t hi, int* fault{parameters}) {{\n" + "\n".join(lines) + "\n}\n"

    def _define(self, dtype: torch.dtype, text: str, hoisted: bool = False) -> str:
        name = f"v{len(self._before) + len(self._body)}"
        (self._before if hoisted else self._body).append(f"const {C_TYPES[dtype]} {name} = {text};")
        if hoisted:
            self._hoisted.add(name)
        return name

    def _position(self, view: View) -> str:
        terms = [f"i{axis} * {stride}" for axis, stride in enumerate(view.strides) if stride]
        for indices, size, stride in view.lookups:
            index = self._value(indices)
            checked = self._define(torch.int64, f"checked({index}, {size}, fault)", index in self._hoisted)
            terms.append(f"{checked} * {stride}")
        return " + ".join(terms) or "0"

    def _element(self, view: View) -> str:
        return f"{self.pointers.setdefault(view, f'p{len(self.pointers)}')}[{self._position(view)}]"

    def _value(self, view: View) -> str:
        if view not in self._values:
            text = self._position(view) if view.storage is POSITIONS else self._element(view)
            constant = not any(each.strides[self._inner] or each in self._written for each in view.with_indices())
            self._values[view] = self._define(view.dtype, text, constant)
        return self._values[view]

    def _write(self, loop: Loop) -> None:
        out = loop.out
        value = _expression(loop.formula, self._value)
        if loop.combine is None and not out.lookups:
            self._values[out] = self._define(out.dtype, value)
        elif loop.combine is None:
            self._body.append(f"{self._element(out)} = {value};")
        elif out.lookups or out.strides[self._inner] or out.shape[self._inner] == 1:
            old = self._element(out) if out.lookups else self._value(out)
            new = _converted(_COMBINED[loop.combine].format(old, value), out.dtype)
            if out.lookups:
                self._body.append(f"{old} = {new};")
            else:
                self._values[out] = self._define(out.dtype, new)
        else:
            self._reduce(loop.combine, out, self._define(out.dtype, value))

    def _reduce(self, combine: str, out: View, value: str) -> None:
        """Reduce along the innermost loop, in a variable that the compiler spreads over a vector's lanes."""
        total, element, kind = f"total{len(self._after)}", self._element(out), C_TYPES[out.dtype]
        if combine == "sum":
            self._before.append(f"{'int64_t' if out.dtype == torch.bool else kind} {total} = 0;")
            self._body.append(f"{total} += {value};")
            self._clauses.append(f"reduction(+:{total})")
            self._after.append(f"{element} = {_converted(f'{element} + {total}', out.dtype)};")
        else:
            self._before.append(f"{kind} {total} = {element}; int nan_{total} = {total} != {total};")
            self._body.append(f"{total} = {value} {'>' if combine == 'max' else '<'} {total} ? {value} : {total};")
            self._body.append(f"nan_{total} |= {value} != {value};")
            self._clauses.append(f"reduction({combine}:{total}) reduction(|:nan_{total})")
            nan = f'nan_{total} ? {kind}(__builtin_nan("")) : ' if out.dtype.is_floating_point else ""
            self._after.append(f"{element} = {nan}{total};")


def _ordered(nest: Nest) -> tuple[list[Loop], list[tuple[str, str]]]:
    """Merge the axes that every view walks as one, and put the best one for vectors last. Also returns their bounds."""
    loops, cut = nest.loops, nest.cut
    units = 1 if cut is None else loops[0].out.shape[cut]

    def change(function: Callable[[View], View]) -> list[View]:
        nonlocal loops
        loops = [loop.rearranged(function) for loop in loops]
        return replace(nest, loops=loops).views()

    views = change(lambda view: view if view.shape else view.taking([None]))
    for axis in reversed(range(1, len(views[0].shape))):
        if axis != cut and all(view.strides[axis - 1] == view.strides[axis] * view.shape[axis] for view in views):
            views = change(lambda view, axis=axis: _merged(view, axis))  # type: ignore[misc]
            cut = cut - 1 if cut is not None and cut > axis else cut
    shape = views[0].shape

    def merit(axis: int) -> tuple[float, int]:
        length = shape[axis] // units if axis == cut and units <= 2 * _WORTH_VECTORS else shape[axis]
        strided = sum(view.strides[axis] not in (0, 1) for view in views) + sum(
            lookup.indices.strides[axis] != 0 for view in views for lookup in view.lookups
        )
        return (-strided, axis) if length >= _WORTH_VECTORS else (-float("inf"), length)

    order = list(range(len(shape)))
    if not loops[0].out.lookups:  # where indices repeat, the last value must win
        order.append(order.pop(max(order, key=merit)))
    change(lambda view: view.taking(order))
    per_unit = 1 if cut is None else shape[cut] // units
    return loops, [
        (f"lo * {per_unit}", f"hi * {per_unit}") if axis == cut else ("0", str(shape[axis])) for axis in order
    ]


def _merged(view: View, axis: int) -> View:
    """Make one axis of `axis` and the one before it."""
    return view.rearranged(
        lambda axes: [*axes[: axis - 1], (axes[axis - 1][0] * axes[axis][0], axes[axis][1]), *axes[axis + 1 :]]
    )


def _converted(text: str, dtype: torch.dtype) -> str:
    """C++ for a value converted to `dtype`."""
    return f"uint8_t(({text}) != 0)" if dtype == torch.bool else f"{C_TYPES[dtype]}({text})"


def _expression(formula: Formula, element: Callable[[View], str]) -> str:
    """C++ for the formula, given that for each view's element."""
    if isinstance(formula, Read):
        return element(formula.view)
    if isinstance(formula, Number):
        return _converted(_digits(formula.value), formula.dtype)
    assert isinstance(formula, Apply)
    arguments = [_expression(each, element) for each in formula.arguments]
    if formula.function in _FORMS:
        text = _FORMS[formula.function].format(*arguments)
    else:
        text = (
            f"{formula.function}({', '.join([*arguments, 'fault'] if formula.function in _MAY_FAULT else arguments)})"
        )
    # A condition stays as wide as its operands: narrowing it to a byte would change how a loop is vectorised.
    is_condition = formula.dtype == torch.bool and formula.function != "convert"
    return f"({text})" if is_condition else _converted(text, formula.dtype)


def _digits(value: float) -> str:
    if isinstance(value, float):
        return _SPECIAL.get(repr(value), repr(value))
    return f"{value % 2**64}ull" if abs(value) >= 2**31 else str(value)
