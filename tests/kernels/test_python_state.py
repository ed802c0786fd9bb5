"""A trace names the Python state that it would freeze, and leaves that state as it found it."""

import collections
import dataclasses
import functools
import itertools
import os
import random
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

from noeira_cli.kernels.changes import Changes, Reads
from noeira_cli.kernels.compiler import cached_library
from noeira_cli.kernels.freezing import FrozenStateError
from noeira_cli.kernels.trace import trace
from noeira_cli.system.files import is_users

CALLS = 0
TABLE = {"weight": 1.0}


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Decay:
    def __init__(self):
        self.value = 1.0

    def __call__(self):
        self.value *= 0.5
        return self.value


def counter():
    ticks = 0

    def tick():
        nonlocal ticks
        ticks += 1
        return ticks

    return tick


def count_globally():
    global CALLS
    CALLS += 1
    return CALLS


def remember(seen=[]):  # noqa: B006
    seen.append(1)
    return len(seen)


@functools.cache
def ones(size):
    return torch.ones(size)


class Owner(nn.Module):
    shared = 0

    def __init__(self, kernel):
        super().__init__()
        self.kernel, self.layer = kernel, nn.Linear(2, 2)
        self.register_buffer("x", torch.ones(2))
        self.register_buffer("later", None)
        self.calls, self.window, self.nested = 0, collections.deque([1], 1), {"a": [(Decay(),)]}
        self.array, self.kinds, self.slotted = np.zeros(3), set(), Slotted()
        self.options, self.tick = types.SimpleNamespace(rate=1.0), counter()
        self.rng, self.own_random = np.random.default_rng(0), random.Random(0)
        self.turns, self.squares = itertools.cycle([1, 2, 3]), (n * n for n in itertools.count(2))
        self.plain, self.listed = torch.ones(2), list(self.layer.parameters())
        self.adam, self.loose = torch.optim.Adam(self.layer.parameters()), [nn.Linear(2, 2, bias=False)]
        self.generator = torch.Generator().manual_seed(1)

    @functools.cached_property
    def half(self):
        return 0.5

    def forward(self):
        self.kernel(self)

    def next_values(self):
        """What each piece of state gives next. It tells a trace that left something behind from one that did not."""
        held = self.calls, list(self.window), self.nested["a"][0][0](), self.array.tolist(), self.kinds, self.slotted
        drawn = self.rng.random(), self.own_random.random(), np.random.rand(), random.random(), torch.rand(()).item()
        tensors = {
            name: (type(one), one.tolist(), one.requires_grad) for name, one in self.state_dict(keep_vars=True).items()
        }
        outside = CALLS, Owner.shared, dict(TABLE), len(remember.__defaults__[0])
        return (
            held,
            drawn,
            tensors,
            outside,
            self.options,
            self.tick(),
            next(self.turns),
            next(self.squares),
            set(vars(self)),
        )


def fresh(kernel):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    return Owner(kernel)


def late(self):
    self.calls += 1
    self.x.add_(self.calls > 500)


def smooth_then_read(self):
    self.smooth = self.x * 2
    self.smooth[0].item() > 0 or print()


FAULTS = {
    "changes self.calls,": late,
    "changes self.window,": lambda self: self.window.append(2),
    "changes self.nested['a'][0].value,": lambda self: self.x.mul_(self.nested["a"][0][0]()),
    "changes self.array,": lambda self: self.array.fill(1),
    "changes self.kinds,": lambda self: self.kinds.add(1),
    "changes self.slotted.count,": lambda self: setattr(self.slotted, "count", 1),
    "changes self.options.rate,": lambda self: setattr(self.options, "rate", 0.5),
    "changes the closure variable ticks,": lambda self: self.x.add_(self.tick()),
    "changes Owner.shared,": lambda self: setattr(type(self), "shared", 1),
    "changes the global CALLS,": lambda self: self.x.add_(count_globally()),
    "changes the global TABLE['weight'],": lambda self: TABLE.update(weight=2.0),
    "changes a default argument of remember,": lambda self: self.x.add_(remember()),
    "changes self.turns,": lambda self: self.x.add_(next(self.turns)),
    "changes self.squares,": lambda self: self.x.add_(next(self.squares)),
    "changes self.smooth,": smooth_then_read,
    "changes self.new,": lambda self: self.register_buffer("new", self.x + 1),
    "draws from self.rng,": lambda self: self.x.add_(self.rng.random()),
    "draws from self.own_random,": lambda self: self.x.add_(self.own_random.random()),
    "draws from self.generator,": lambda self: self.x.add_(torch.rand(2, generator=self.generator)),
    "draws from numpy.random,": lambda self: self.x.add_(np.random.rand()),
    "draws from the module `random`,": lambda self: self.x.add_(random.random()),
    "draws from a new generator at": lambda self: self.x.add_(np.random.default_rng().random()),
    "reads the clock at": lambda self: self.x.add_(time.time()),
    "assigns to self.x,": lambda self: setattr(self, "x", self.x + 1),
    "assigns to self.later,": lambda self: setattr(self, "later", self.x + 1),
    "assigns to self.layer.bias.data,": lambda self: setattr(self.layer.bias, "data", self.layer.bias.data + 1),
    "changes self.layer.bias.requires_grad": lambda self: self.layer.bias.requires_grad_(False),
    "as in self.layer.weight.grad": lambda self: self.layer(self.x).sum().backward(),
    "calls torch.manual_seed,": lambda self: torch.manual_seed(3),
    "uses self.loose[0].weight, whose module is not registered": lambda self: self.loose[0](self.x),
    "steps self.adam,": lambda self: self.adam.step(),
    'self.plain, a tensor that is neither a parameter nor a buffer. Create it with self.register_buffer("plain"': (
        lambda self: self.x.add_(self.plain)
    ),
    "uses self.listed, a second reference": lambda self: self.x.add_(self.listed[1].detach()),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_trace_names_the_state_and_puts_it_back(words):
    expected, owner = fresh(None).next_values(), fresh(FAULTS[words])
    with pytest.raises(FrozenStateError) as raised:
        trace(owner, owner.forward)
    assert words in str(raised.value)
    assert owner.next_values() == expected


def changes_and_changes_back(self):
    self.layer.requires_grad_(False).eval()
    self.x += self.layer(self.x) * self.options.rate * TABLE["weight"] * self.half
    self.layer.requires_grad_(True).train()
    self.options.rate = float("1")


def marked(self):
    with torch.profiler.record_function("part"):
        self.x.add_(ones(2))


def through_data(self):
    self.layer.bias.data.copy_(0.5 * self.layer.bias.data + 1)
    self.x.data.add_(self.layer.bias.data)
    self.x.data += 1


@pytest.mark.parametrize("kernel", [changes_and_changes_back, marked, through_data])
def test_what_leaves_no_lasting_change_is_traced_and_equals_eager(kernel):
    traced, eager = fresh(kernel), fresh(kernel)
    program = trace(traced, traced.forward)
    assert "profiler" not in program.graph.code
    for _ in range(3):
        program()
        with torch.no_grad():
            eager()
    assert torch.equal(traced.x, eager.x) and not torch.equal(eager.x, torch.ones(2))


def test_an_lstm_is_traced_and_holds_its_own_weights_afterwards():
    owner = nn.LSTM(2, 2)
    owner.register_buffer("x", torch.ones(1, 1, 2))
    trace(owner, torch.no_grad()(lambda: owner.x.copy_(owner(owner.x)[0])))
    assert all(kept is own for kept, own in zip(owner._flat_weights, owner.parameters(), strict=True))


def weighted(self):
    self.x.copy_(self.layer(self.x).detach() * self.options.rate * TABLE["weight"] * self.array[0] + self.shared)


@pytest.mark.parametrize(
    ("change", "name", "read"),
    [
        (lambda own, patch: setattr(own.options, "rate", 2.0), "self.options.rate", True),
        (lambda own, patch: patch.setitem(TABLE, "weight", 2.0), "the global TABLE['weight']", True),
        (lambda own, patch: patch.setattr(Owner, "shared", 2), "Owner.shared", True),
        (lambda own, patch: own.array.fill(2), "self.array", True),
        (lambda own, patch: setattr(own, "x", torch.ones(2)), "self.x", True),
        (lambda own, patch: setattr(own.layer.bias, "data", torch.ones(2)), "self.layer.bias", True),
        (lambda own, patch: own.layer.register_forward_hook(lambda *_: None), "self.layer._forward_hooks", True),
        (lambda own, patch: setattr(own, "rate", 2.0), "self.rate", False),
        (lambda own, patch: own.window.append(5), "self.window", False),
        (lambda own, patch: setattr(own, "later", torch.ones(2)), "self.later", False),
    ],
)
def test_a_later_change_is_found_once_and_matters_only_to_a_kernel_that_reads_it(monkeypatch, change, name, read):
    owner = fresh(weighted)
    changes = Changes(owner)
    owner()
    assert changes.take() == []
    change(owner, monkeypatch)
    (entry,) = changes.take(thorough=False)
    assert (str(entry), Reads(changes.state, owner, owner.forward).includes(entry)) == (name, read)
    assert changes.take() == []


def built(folder):
    (folder / "library.so").write_bytes(b"whole")
    return folder / "library.so"


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_cached_files_follow_the_umask(monkeypatch, tmp_path, umask, mode):
    monkeypatch.setenv("NOEIRA_CACHE_DIR", str(tmp_path))
    before = os.umask(umask)
    try:
        folder = cached_library("source", built).parent
    finally:
        os.umask(before)
    assert [file.stat().st_mode & 0o777 for file in folder.iterdir()] == [mode, mode]


@pytest.mark.parametrize("replaceable", [True, False])
def test_another_users_unreadable_library_is_built_again_and_then_reused(monkeypatch, tmp_path, replaceable):
    monkeypatch.setenv("NOEIRA_CACHE_DIR", str(tmp_path))
    first = cached_library("source", built)
    theirs, read, replace = set(first.parent.iterdir()), type(first).read_bytes, type(first).replace

    def read_as_second_user(path):
        if path in theirs:
            raise PermissionError
        return read(path)

    def replace_as_second_user(path, target):
        if target in theirs and not replaceable:
            raise PermissionError
        theirs.discard(target)
        return replace(path, target)

    monkeypatch.setattr(type(first), "read_bytes", read_as_second_user)
    monkeypatch.setattr(type(first), "replace", replace_as_second_user)
    second = cached_library("source", built)
    assert (second.read_bytes(), second == first) == (b"whole", replaceable)
    assert cached_library("source", None) == second


def test_a_library_that_pip_put_beside_the_users_code_is_not_searched_as_theirs(tmp_path):
    (tmp_path / "library-1.0.dist-info").mkdir()
    (tmp_path / "library-1.0.dist-info/RECORD").write_text("library/clock.py,sha256=x,10\n")
    assert not is_users(tmp_path / "library/clock.py")
    assert is_users(tmp_path / "mine/clock.py")
