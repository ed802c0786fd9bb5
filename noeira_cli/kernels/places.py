"""The places in which Python keeps state: attributes, containers, variables, arrays and generators.

Each place remembers what it held when it was made, can say what differs now, and can put it back.
"""

import array
import contextlib
import copy
import functools
import operator
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CellType, GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor

MISSING: Any = object()
"""Stands for the value of a key that is not there."""
SCALARS = (int, float, complex, str, bytes, np.generic, type(None))
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator)
LARGEST_COPY = 16 << 20
"""In bytes. A larger array is compared by a sample of its elements, and a trace may not write to it."""
_MANY = 4_096


class Place:
    """Values under keys. `get` returns them as a dict, and `put` makes the place hold such a dict again.

    `label` names a key for a user. With `named`, the keys are names that code must spell out to reach the values.
    """

    def __init__(
        self,
        label: Callable[[Any], str],
        get: Callable[[], dict[Any, Any]],
        put: Callable[[dict[Any, Any]], object],
        named: bool = False,
    ) -> None:
        self.label, self.get, self.put, self.named = label, get, put, named
        self.before = dict(get())
        self.large = len(self.before) > _MANY
        """Whether it is too slow to compare before every kernel."""
        self.table: dict[Any, Any] | None = None
        """The dict behind it, if its keys change only with its length."""
        self.registered = False
        """Whether it holds a module's parameters or buffers."""
        self.module: object = None
        """The module whose attributes it holds, if any."""
        self.random = False
        self.ignored: set[Any] = set()

    def differences(self) -> list[Any]:
        """The keys whose values are not what they were."""
        now, before = self.get(), self.before
        if self.large and list(now) == list(before) and all(map(operator.is_, now.values(), before.values())):
            return []
        keys = [key for key, value in now.items() if not _same(value, before.get(key, MISSING))]
        return keys + [key for key in before if key not in now]


def _same(new: Any, old: Any) -> bool:
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if isinstance(new, tuple):
        return len(new) == len(old) and all(map(_same, new, old))
    return isinstance(new, SCALARS) and bool(new == old)


def in_dict(label: Callable[[Any], str], table: dict[Any, Any], named: bool) -> Place:
    """The entries of a dict, which may be an object's attributes."""

    def put(values: dict[Any, Any]) -> None:
        for key in [key for key in table if key not in values]:
            del table[key]
        for key, value in values.items():
            table[key] = value

    return Place(label, lambda: table, put, named)


def in_collection(path: str, items: list[Any] | deque[Any] | set[Any]) -> Place:
    """The items of a list, a deque or a set."""

    def put(values: dict[Any, Any]) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(values.values())

    if isinstance(items, set):
        return Place(lambda _: path, lambda: {item: item for item in items}, put)
    return Place(lambda _: path, lambda: dict(enumerate(items)), put)


def in_attributes(label: Callable[[Any], str], holder: Any, read: Callable[[], dict[str, Any]]) -> Place:
    """Attributes that no writable dict holds: those of a class, and slots."""

    def put(values: dict[Any, Any]) -> None:
        now, base = read(), type if isinstance(holder, type) else object
        for name in now.keys() - values.keys():
            base.__delattr__(holder, name)
        for name, value in values.items():
            if now.get(name, MISSING) is not value:
                base.__setattr__(holder, name, value)

    return Place(label, read, put, named=True)


def in_global(label: str, namespace: dict[str, Any], name: str) -> Place:
    """One global variable, which need not exist yet."""

    def put(values: dict[Any, Any]) -> None:
        namespace.pop(name, None)
        namespace.update(values)

    return Place(lambda _: label, lambda: {name: namespace[name]} if name in namespace else {}, put, named=True)


def in_cell(label: str, cell: CellType, name: str) -> Place:
    """A variable that a closure shares with the function around it."""

    def get() -> dict[str, Any]:
        try:
            return {name: cell.cell_contents}
        except ValueError:  # it has no value yet
            return {}

    def put(values: dict[Any, Any]) -> None:
        if values:
            cell.cell_contents = values[name]
        else:
            del cell.cell_contents

    return Place(lambda _: label, get, put, named=True)


def _whole(path: str, fingerprint: Callable[[], Any], restore: Callable[[], object], size: int = 0) -> Place:
    """An object that changes as one, and is compared by a fingerprint."""
    place = Place(lambda _: path, lambda: {None: fingerprint()}, lambda _: restore())
    place.large = size > _MANY
    return place


def in_array(path: str, values: np.ndarray | bytearray | array.array) -> Place:
    """The elements of an array."""
    if isinstance(values, np.ndarray) and values.nbytes > LARGEST_COPY:
        every = values.size // _MANY + 1
        return _whole(path, lambda: values.flat[::every].tobytes(), lambda: None, values.size)
    if isinstance(values, np.ndarray):
        return _whole(path, values.tobytes, functools.partial(np.copyto, values, values.copy()), values.size)
    restore = functools.partial(values.__setitem__, slice(None), copy.copy(values))
    return _whole(path, lambda: bytes(values), restore, len(values))


def in_tensor(path: str, tensor: Tensor) -> Place:
    """A tensor that is neither a parameter nor a buffer. Its values are never read, since it may be on a GPU."""
    if tensor.is_inference() or tensor.layout != torch.strided:
        return _whole(path, lambda: None, lambda: None)
    saved = tensor.detach().clone() if tensor.numel() <= 16 * _MANY else None
    return _whole(path, lambda: (tensor._version, tensor.data_ptr()), lambda: saved is None or tensor.data.copy_(saved))


def in_generator(path: str, generator: Any) -> Place:
    """The state of one of `GENERATORS`, or of the module `random` or `numpy.random`."""
    get: Callable[[], Any]
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        get, put = lambda: bits.state, functools.partial(setattr, bits, "state")
    elif hasattr(generator, "getstate"):
        get, put = generator.getstate, generator.setstate
    else:
        get, put = generator.get_state, generator.set_state
    place = _whole(path, lambda: _flattened(get()), functools.partial(put, get()), _MANY + 1)
    place.random = True
    return place


def _flattened(state: Any) -> Any:
    """A generator's state, as nested tuples of scalars."""
    if isinstance(state, dict):
        state = tuple(state.values())
    if isinstance(state, tuple):
        return hash(state) if len(state) > 100 else tuple(map(_flattened, state))
    if isinstance(state, Tensor):
        return bytes(state.tolist())
    return state.tobytes() if isinstance(state, np.ndarray) else state


def in_iterator(path: str, iterator: Iterator[Any]) -> Place:
    """How far an iterator has got, as far as Python shows that. It cannot be put back."""

    def position() -> Any:
        if isinstance(iterator, GeneratorType) and (frame := iterator.gi_frame) is not None:
            return frame.f_lasti, tuple(value for value in frame.f_locals.values() if isinstance(value, SCALARS))
        return repr(iterator), operator.length_hint(iterator)

    return _whole(path, position, lambda: None)


def only_scalars(values: Collection[Any]) -> bool:
    """Whether none of these values can hold state. It is quick for a long list of numbers."""
    return all(issubclass(kind, SCALARS) for kind in set(map(type, values)))


@contextlib.contextmanager
def put_back(tensors: Sequence[Tensor]) -> Iterator[None]:
    """After the block, the tensors hold what they held before it."""
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, before in zip(tensors, saved, strict=True):
            tensor.copy_(before)
