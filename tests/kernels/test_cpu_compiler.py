import copy
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from programs import LEFT_TO_TORCH, NATIVE, Cases, RandomChain, assert_follows_torch, operands, products
from support import ROOT, assert_same, make_collector, tiny
from torch import nn

from noeira_cli.kernels.compiler import find_compiler
from noeira_cli.kernels.cpu.builder import CpuBuilder, this_processor
from noeira_cli.kernels.plan.lowering import decompositions, lower
from noeira_cli.kernels.plan.operations import HostCall
from noeira_cli.kernels.plan.schedule import schedule
from noeira_cli.kernels.plan.views import Storage, View
from noeira_cli.kernels.runner import in_turn, prepare
from noeira_cli.kernels.trace import trace
from noeira_cli.system.threads import limited_to

needs_compiler = pytest.mark.skipif(find_compiler() is None, reason="no C++ compiler: install g++")


def compiled(module, threads=3):
    with limited_to(threads):
        return prepare(module, module.forward, compiled=True)


def host_calls(steps):
    return [str(step.function) for step in steps if isinstance(step, HostCall)]


@needs_compiler
@pytest.mark.slow
def test_every_rule_agrees_with_torch():
    torch.manual_seed(0)
    cases = Cases(NATIVE, **operands())
    kernel = compiled(cases)
    assert host_calls(kernel.steps) == []
    assert_follows_torch(cases, kernel, rtol=2e-6, atol=2e-5)


@needs_compiler
def test_an_operator_with_no_rule_is_left_to_torch():
    cases = Cases(LEFT_TO_TORCH, **operands())
    kernel = compiled(cases)
    assert len(host_calls(kernel.steps)) >= len(LEFT_TO_TORCH)
    assert_follows_torch(cases, kernel)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("capability", ["DEFAULT", "AVX2", "AVX512"])
def test_the_matrix_products_match_float64(capability, monkeypatch):
    kinds = ["DEFAULT", "AVX2", "AVX512"]
    own = torch.backends.cpu.get_cpu_capability()
    if kinds.index(capability) > (kinds.index(own) if own in kinds else 0):
        pytest.skip(f"this processor lacks {capability}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    torch.manual_seed(0)
    ours = products()
    exact = copy.deepcopy(ours).double()
    compiled(ours, threads=5)()
    exact()
    torch.testing.assert_close(ours.kept(), exact.kept(), atol=2e-4, rtol=1e-5, equal_nan=True, check_dtype=False)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("NOEIRA_RANDOM_PROGRAMS", 8))))
def test_a_random_program_gives_exactly_what_torch_does(seed):
    ours, theirs = RandomChain(seed), RandomChain(seed)
    kernel = compiled(ours)
    for _ in range(3):
        kernel()
        theirs()
    assert_same(ours.state_dict(), theirs.state_dict())


@needs_compiler
def test_the_float32_functions_match_float64():
    sizes = torch.cat([torch.logspace(-44, 38, 2999), torch.linspace(0, 110, 29999)])
    x = torch.cat([-sizes, sizes, torch.tensor([torch.nan, torch.inf, -torch.inf])])
    names = ["exp", "expm1", "log", "log1p", "tanh", "erf"]
    ours = Cases([*(f"x.{name}()" for name in names), "F.mish(x.clamp(min=-80))", "F.softplus(x)"], x=x)
    exact = copy.deepcopy(ours).double()
    compiled(ours)()
    exact()
    rounded = {name: value.float() for name, value in exact.kept().items()}
    torch.testing.assert_close(ours.kept(), rounded, rtol=1e-6, atol=1e-44, equal_nan=True)


@needs_compiler
@pytest.mark.parametrize(("text", "error"), [("x[rows]", IndexError), ("n // (5 - rows[0])", ZeroDivisionError)])
def test_a_fault_raises_as_it_does_in_torch(text, error):
    cases = Cases([text], **operands())
    kernel = compiled(cases)
    cases.rows[0] = 5
    with pytest.raises(error):
        kernel()
    cases.rows[0] = 4
    assert_follows_torch(cases, kernel)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("agent", ["sac", "crossq"])
def test_an_update_gives_the_same_bits_on_any_number_of_threads(agent):
    sizes = ["network.hidden=[96,96]", "agent.batch_size=192", "replay.capacity=200"]

    def weights(threads):
        collector = make_collector(tiny(*sizes, agent=agent))
        torch.manual_seed(0)
        for _ in range(9):
            collector.collect(randomly=True)
        with limited_to(threads):
            kernel = prepare(collector, collector.learner.update, compiled=True)
        for _ in range(20):
            kernel()
        return collector.learner.agent.state_dict()

    alone = weights(1)
    for threads in (2, 7):
        assert_same(weights(threads), alone)


@torch.library.custom_op("tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x)


noisy.register_fake(torch.empty_like)


class Layers(nn.Module):
    """Operators that do more than their schemas say."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.batch, self.instance = nn.BatchNorm1d(8), nn.InstanceNorm1d(8, track_running_stats=True)
        self.lstm = nn.LSTM(8, 8)
        self.register_buffer("x", torch.randn(64, 8))

    @torch.no_grad()
    def forward(self):
        y = self.batch(self.x + 5) + self.batch.running_mean + self.instance(self.x.T[None] + 3)[0].T
        self.x.copy_(self.lstm(noisy(y * 2) * torch.rand(8))[0])


@needs_compiler
def test_operators_with_unstated_effects_keep_their_order():
    ours, theirs = Layers(), Layers()
    for kernel in (compiled(ours), theirs):
        torch.manual_seed(1)
        kernel()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("text", ["torch.complex(x, y).conj().imag * 1", "x.to_sparse().to_dense()", "x + alias"])
def test_what_cannot_be_compiled_faithfully_is_refused(text):
    tensors = operands()
    if "alias" in text:
        tensors["alias"] = torch.from_numpy(tensors["x"].numpy())
    cases = Cases([text], **tensors)
    with pytest.raises(NotImplementedError, match=r"cannot be compiled|share"):
        lower(trace(cases, cases.forward), CpuBuilder(this_processor()))


@needs_compiler
def test_a_long_sum_keeps_its_precision_along_any_axis():
    texts = ["x.mean(0)", "x[1:].mean(0)", "x.T.contiguous().mean(1)", "x.mean()"]
    cases = Cases(texts, x=torch.full((100_001, 16), 1.1))
    compiled(cases)()
    for mean in cases.kept().values():
        torch.testing.assert_close(mean, torch.full_like(mean, 1.1), rtol=2e-6, atol=0)


FORKING = """
import os, sys, torch
from programs import RandomChain
from noeira_cli.kernels.runner import prepare

def run(threads):
    torch.get_num_threads = lambda: threads
    module = RandomChain(0, length=8)
    kernel = prepare(module, module.forward, compiled=True)
    for _ in range(200):
        kernel()

run(2)
if not os.fork():
    run(4)
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""


@needs_compiler
@pytest.mark.slow
def test_a_forked_child_can_compile_and_run():
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests'}"
    subprocess.run([sys.executable, "-c", FORKING], env=environment, check=True, timeout=200)


@needs_compiler
def test_drawing_ahead_gives_the_same_bits_as_calling_one_by_one():
    texts = ["x.add_(torch.randn(7, 5))", "x.mul_(torch.rand(5)).add_(torch.randint(9, (7, 1)))"]
    modules = [Cases([text], x=torch.ones(7, 5)) for text in texts]
    modules[1].x = modules[0].x
    kernels = [compiled(modules[0]), compiled(modules[1])] * 3
    assert all(kernel.draws_ahead for kernel in kernels)
    assert not compiled(Cases(["x.bernoulli()"], x=torch.ones(3))).draws_ahead
    ends = []
    for run in (in_turn(kernels), lambda: [kernel() for kernel in kernels]):
        torch.manual_seed(0)
        modules[0].x.fill_(1)
        run()
        ends.append((modules[0].x.tolist(), torch.rand(1).item()))
    assert ends[0] == ends[1]


@needs_compiler
def test_two_of_pythons_threads_can_run_kernels_at_once():
    modules = [RandomChain(0, length=8) for _ in range(3)]
    runs = [
        lambda kernel=kernel: [kernel() for _ in range(200)] for kernel in (*map(compiled, modules[:2]), modules[2])
    ]
    threads = [threading.Thread(target=run) for run in runs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for module in modules[:2]:
        assert_same(module.state_dict(), modules[2].state_dict())


def test_threads_meet_only_a_few_times_in_the_default_update():
    collector = make_collector(["replay.capacity=1000"])
    steps = schedule(lower(trace(collector, collector.learner.update, decompositions()), CpuBuilder(this_processor())))
    assert host_calls(steps) == ["aten.randint.default", "aten.randn.default", "aten.randn.default"]
    assert len(steps) <= 3 + 6


@st.composite
def views(draw, storage):
    """A view of 48 elements: reshaped, sliced and permuted."""
    tensor = torch.arange(48).view(draw(st.sampled_from([(48,), (4, 12), (8, 6), (2, 4, 6), (2, 2, 12), (4, 4, 3)])))
    cuts = st.sampled_from([slice(None), slice(None), slice(1, None), slice(None, 2), slice(None, None, 2)])
    tensor = tensor[tuple(draw(cuts) for _ in tensor.shape)].permute(draw(st.permutations(range(tensor.dim()))))
    return tensor, View.of(tensor, storage), draw(st.integers(0, tensor.dim() - 1))


STORAGE = Storage(48 * 8)


@given(views(STORAGE), views(STORAGE))
def test_views_with_one_period_never_share_an_element_between_parts(first, second):
    (a, view_a, axis_a), (b, view_b, axis_b) = first, second
    if np.isin(a, b).any():
        assert view_a.overlaps(view_b)
    period = view_a.period(axis_a)
    if period is not None:
        for index, part in enumerate(a.unbind(axis_a)):
            assert (part * 8 % period * a.shape[axis_a] // period == index).all()
    if period is not None and period == view_b.period(axis_b) and a.shape[axis_a] % 2 == b.shape[axis_b] % 2 == 0:
        assert not np.isin(a.chunk(2, axis_a)[0], b.chunk(2, axis_b)[1]).any()


def test_a_module_with_no_work_compiles():
    module = nn.Module()
    module.register_buffer("x", torch.zeros(0))
    assert lower(trace(module, lambda: module.x.add_(1)), CpuBuilder(this_processor())) == []
