import itertools
import os
import subprocess
import sys

import pytest
import torch
from support import AGENTS, NOEIRA, ROOT, assert_same, custom, make_collector, summary, tiny
from torch import nn

from noeira_cli.randomness import stream
from noeira_cli.training.kernels import cache, dense
from noeira_cli.training.kernels.compiler import find_compiler, for_gpu
from noeira_cli.training.kernels.runner import prepare, warm_up
from noeira_cli.training.kernels.trace import trace

needs_compiler = pytest.mark.skipif(find_compiler() is None, reason="no C++ compiler: install g++")
JOBS = [tiny("agent.critic_lr=[[0,0],[100,1e-2]]", agent=agent) for agent in AGENTS]
JOBS += [tiny(*custom("Knapsack", ROOT / "examples/knapsack.py"), agent="dqn"), tiny("env=hopper")]
JOBS += [tiny("trainer.precision=bfloat16", agent=agent) for agent in AGENTS]


def play(arguments, way, iterations=45):
    """Far enough to pass the warm-up, the time limit and the end of the replay's ring."""
    collector = make_collector(arguments)
    addresses = [tensor.data_ptr() for tensor in (*collector.parameters(), *collector.buffers())]
    if collector.fused:
        kernels = [way(collector, collector.collect)]
    else:
        kernels = [way(collector, collector.act), collector.step_envs, way(collector, collector.store)]
    kernels.append(way(collector, collector.learner.update))
    for iteration in range(iterations):
        with stream(0, "test", iteration):
            for kernel in kernels:
                kernel()
    assert addresses == [tensor.data_ptr() for tensor in (*collector.parameters(), *collector.buffers())]
    return collector.state_dict() | {"rows": collector.learner.replay.filled()}


@pytest.mark.parametrize("arguments", JOBS, ids=lambda job: " ".join([*job[:2], job[-1][-20:]]))
def test_traced_equals_eager_over_many_calls(arguments):
    assert_same(play(arguments, trace), play(arguments, prepare))


@needs_compiler
@pytest.mark.parametrize("agent", AGENTS)
def test_compiled_follows_eager_over_many_calls(agent):
    compiled = play(tiny(agent=agent), lambda *kernel: prepare(*kernel, compiled=True))
    torch.testing.assert_close(compiled, play(tiny(agent=agent), prepare), atol=2e-4, rtol=2e-4)


@needs_compiler
def test_the_gpus_way_of_compiling_follows_eager_and_still_sees_divergence():
    job = tiny(*custom("Explodes"))
    compiled, eager = play(job, lambda *kernel: for_gpu(trace(*kernel))), play(job, prepare)
    assert eager["env.totals"][-1] == 15
    torch.testing.assert_close(compiled, eager, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    "fault",
    [lambda x: x.add_(x.sum().item()), lambda x: x.add_(1 if x.sum() > 0 else 2), lambda x: x.add_(x[x > 0].sum())],
)
def test_tracing_refuses_what_would_break_a_cuda_graph(fault):
    owner = nn.Module()
    owner.register_buffer("x", torch.ones(3))
    with pytest.raises(Exception, match=r"(?i)depend|guard|_local_scalar_dense|nonzero|aten.index"):
        trace(owner, lambda: fault(owner.x))


def test_warming_up_for_a_capture_leaves_no_trace():
    collector, untouched = make_collector(tiny()), make_collector(tiny())
    generator = torch.get_rng_state()
    warm_up(collector, trace(collector, collector.collect))
    warm_up(collector, trace(collector, collector.learner.update))
    assert_same(collector.state_dict(), untouched.state_dict())
    assert torch.equal(generator, torch.get_rng_state())


class Products(nn.Module):
    """Every path through dense.cpp: ragged edges, transposes, broadcasts and each ending."""

    SHAPES = ((1, 1, 2), (5, 3, 7), (8, 17, 16), (13, 40, 33), (70, 23, 64), (131, 260, 115), (3, 1030, 20))

    def __init__(self):
        super().__init__()
        self.cases = list(itertools.product(range(len(self.SHAPES)), (False, True)))
        for index, stacked in self.cases:
            (m, k, n), lead = self.SHAPES[index], (2,) * stacked
            sizes = {"a": (m, k), "at": (k, m), "b": (k, n), "bt": (n, k), "bias": (1, n), "gate": (m, n)}
            for name, size in (sizes | {"out": (4, m, n)}).items():
                self.register_buffer(f"{name}{index}{stacked}", torch.randn(*lead, *size))
        self.a1False[0, 0] = torch.nan

    def forward(self):
        for index, stacked in self.cases:
            names = ("a", "at", "b", "bt", "bias", "gate", "out")
            a, at, b, bt, bias, gate, out = (getattr(self, f"{name}{index}{stacked}") for name in names)
            product = torch.bmm if stacked else torch.mm
            shared = a[0].expand_as(a) if stacked else a
            gated = torch.ops.aten.threshold_backward(product(a, bt.mT), gate, 0)
            results = [(product(shared, b) + bias).relu(), gated, product(at.mT, b), product(at.mT, bt.mT) + gate]
            out.copy_(torch.stack(results, dim=-3))


def check_products():
    torch.manual_seed(0)
    ours = Products()
    reference = Products().double()
    reference.load_state_dict(ours.state_dict())
    prepare(ours, ours.forward, compiled=True)()
    reference()
    torch.testing.assert_close(ours.double().state_dict(), reference.state_dict(), atol=2e-4, rtol=1e-5, equal_nan=True)


@needs_compiler
def test_the_matrix_products_match_float64():
    if not dense.load(find_compiler()):
        assert torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or sys.platform != "linux"
        pytest.skip("dense.cpp needs x86-64 Linux")
    check_products()


@needs_compiler
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other test covers this processor")
def test_the_matrix_products_match_float64_on_avx2_and_many_threads():
    script = "import runpy, sys, torch; torch.set_num_threads(5); runpy.run_path(sys.argv[1])['check_products']()"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2", "OMP_WAIT_POLICY": "passive"}
    environment["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests'}"
    result = subprocess.run([sys.executable, "-c", script, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


def test_all_of_an_updates_products_are_fused():
    collector = make_collector(tiny())
    program = trace(collector, collector.learner.update)
    dense.fuse(program.graph)
    targets = [str(node.target) for node in program.graph.graph.nodes]
    assert not {"aten.mm.default", "aten.bmm.default", "aten.relu.default"} & set(targets)


def test_the_cache_builds_once_and_replaces_a_damaged_library(monkeypatch, tmp_path):
    monkeypatch.setenv("NOEIRA_CACHE_DIR", str(tmp_path))
    builds = []

    def build(folder):
        builds.append(folder / "library")
        builds[-1].write_bytes(b"whole")
        return builds[-1]

    path = cache.library("source", build)
    assert (cache.library("source", build), len(builds)) == (path, 1)
    path.write_bytes(b"who")
    assert (cache.library("source", build).read_bytes(), len(builds)) == (b"whole", 2)
    assert cache.library("other source", build) != path


def test_with_no_compiler_it_says_so_once_and_runs_eagerly():
    command = [*NOEIRA, "train", *tiny("trainer.compile=true", "run_dir=run")]
    result = subprocess.run(command, env=os.environ | {"CXX": "no-such-compiler"}, capture_output=True, text=True)
    assert result.returncode == 0
    assert (result.stdout + result.stderr).count("No C++ compiler") == 1
    assert set(summary("run")["kernels"].values()) == {"eager"}
