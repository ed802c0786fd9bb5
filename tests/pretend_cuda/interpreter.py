"""Runs generated kernels in Triton's interpreter, and refuses what would be a race on a card.

The interpreter runs a launch's programs one after another, each as a single thread. So here they run in a shuffled
order, and every address is recorded. NumPy stands in for libdevice, which the interpreter lacks.
"""

import dataclasses
import functools
import itertools
import math
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch

from noeira_cli.kernels.gpu import kernel
from pretend_cuda.memory import suspended

_NUMPY = {"pow": np.power, "erf": np.vectorize(math.erf)}
_ORDERS = random.Random(0)
_LAUNCHES, _BUILDER_METHODS = [], {}


class Race(AssertionError):
    """Two uses of one address, at least one a store, that nothing keeps in order."""


def install():
    """From now on, generated kernels run here. A launch is an operator, so that the pretend device can capture it."""
    os.environ["TRITON_INTERPRET"] = "1"
    real_load = kernel.load

    def load(source):
        _interpreter()
        return real_load(source)

    def launch(jitted, function, tensors):
        jitted.fn.__globals__["libdevice"] = _Libdevice()
        if (jitted, function.programs) not in _LAUNCHES:
            _LAUNCHES.append((jitted, function.programs))
        torch.ops.pretend.launch(_LAUNCHES.index((jitted, function.programs)), tensors)

    kernel.load, kernel.launch, kernel.build = load, launch, lambda functions: None


_LIBRARY = torch.library.Library("pretend", "FRAGMENT")
_LIBRARY.define("launch(int number, Tensor(a!)[] tensors) -> ()")
_LIBRARY.impl("launch", lambda number, tensors: run(*_LAUNCHES[number], tensors), "CompositeExplicitAutograd")


@functools.cache
def _interpreter():
    sys.path.append(str(Path(sys.prefix, "compilers", "pinned")))  # only now, since torch imports more if it sees it
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    builder.create_assert, binary_op, patch = _device_assert, builder.binary_op, interpreter._patch_lang

    def with_true_type(left, right, function):  # it labels a comparison with its operands' type
        result = binary_op(left, right, function)
        return interpreter.TensorHandle(result.data, interpreter.tl.int1) if result.data.dtype == bool else result

    def patch_once(function):  # it patches the language again for each call of tl.sum, which is most of its time
        return patch(function) if function.__name__.startswith("launch") else None

    def all_ones(kind):  # it would make an unsigned -1, which NumPy refuses
        return interpreter.TensorHandle(np.full(1, -1).astype(interpreter._get_np_dtype(kind)), kind.scalar)

    builder.binary_op, builder.get_all_ones_value, interpreter._patch_lang = with_true_type, all_ones, patch_once
    patch(interpreter.tl.sum.fn)
    _BUILDER_METHODS.update({name: getattr(builder, name) for name in ("create_masked_load", "create_masked_store")})
    return interpreter


def _device_assert(condition, message):
    if not condition.data.all():
        raise IndexError(message)


class _Libdevice:
    def __getattr__(self, name):
        def function(*tensors):
            import triton.language as tl

            dtype, datas = tensors[0].dtype, [tensor.handle.data for tensor in tensors]
            assert dtype.is_floating(), f"libdevice has no {name} of {dtype}"
            numpy = _NUMPY.get(name) or getattr(np, name)
            data = numpy(*(each.astype(np.float64) for each in datas)).astype(datas[0].dtype)
            kind = tl.block_type(dtype, list(data.shape)) if any(tensor.shape for tensor in tensors) else dtype
            return tl.tensor(_interpreter().TensorHandle(data, dtype), kind)

        return function


def run(jitted, programs, tensors):
    """One launch."""
    builder, order, accesses = _interpreter().interpreter_builder, _ORDERS.sample(range(programs), programs), []
    stretches = itertools.count()
    now = {}

    def start_program(x, y, z):
        builder.grid_idx = order[x], y, z
        now.update(program=order[x], stretch=next(stretches))

    def record(pointers, mask, stores):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            owner = next((first for first, end in bounds if first <= low and high < end), None)
            assert owner is not None, "a program reaches outside its tensors"
            accesses.append((owner, stores, now["program"], now["stretch"], addresses))

    def load(pointers, mask, *more):
        record(pointers, mask, False)
        return _BUILDER_METHODS["create_masked_load"](pointers, mask, *more)

    def store(pointers, value, mask, *more):
        record(pointers, mask, True)
        return _BUILDER_METHODS["create_masked_store"](pointers, value, mask, *more)

    builder.set_grid_idx, builder.create_masked_load, builder.create_masked_store = start_program, load, store
    builder.create_barrier = lambda: now.update(stretch=next(stretches))
    with suspended(), np.errstate(all="ignore"):
        bounds = sorted((tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors)
        try:
            jitted[(programs,)](*tensors)
        except _interpreter().InterpreterError as error:
            raise error.__cause__ from None
    _refuse_races(accesses)


def _refuse_races(accesses):
    """Each access is the tensor's address, whether it stores, its program, its stretch between barriers, and where."""
    written = {owner for owner, stores, *_ in accesses if stores}
    accesses = [access[1:] for access in accesses if access[0] in written]
    if not accesses:
        return
    *tags, places = zip(*accesses, strict=True)
    lengths, addresses = [len(each) for each in places], np.concatenate(places)
    order = np.argsort(addresses, kind="stable")
    stores, program, stretch = (np.repeat(tag, lengths)[order] for tag in tags)
    same = np.diff(addresses[order]) == 0
    address = np.concatenate([[0], np.cumsum(~same)])
    is_stored = np.bincount(address, stores)[address] > 0
    if (same & is_stored[1:] & (program[1:] != program[:-1])).any():
        raise Race("two programs of a launch touch one address, and one of them stores it")
    if (same & (stores[1:] | stores[:-1]) & (stretch[1:] == stretch[:-1])).any():
        raise Race("a program stores an address and touches it again, with no barrier between")
