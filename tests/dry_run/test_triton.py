"""Generated GPU kernels, run by Triton's interpreter in a shuffled order and watched for races."""

import copy
import dataclasses
import os

import pytest
import torch
from pretend_cuda.interpreter import Race
from pretend_cuda.memory import suspended
from programs import LEFT_TO_TORCH, NATIVE, Cases, RandomChain, assert_follows_torch, operands, products
from support import AGENTS, ROOT, assert_same, make_engine, play, tiny

from noeira_cli.kernels.gpu import kernel as generated
from noeira_cli.kernels.gpu import source
from noeira_cli.kernels.gpu.kernel import TritonKernel
from noeira_cli.kernels.plan import tiles
from noeira_cli.kernels.plan.operations import HostCall
from noeira_cli.kernels.plan.tiles import TILINGS, Tiling
from noeira_cli.kernels.runner import traced_for_plan

SMALL_TILES = Tiling(work=2**9, few_rows=0, columns=16, depth=16, elements=128, registers=256, programs=8)
"""Small programs then need what large ones do: many tiles, loops, and sums in parts."""


@pytest.fixture(autouse=True)
def on_the_cpu():
    with suspended():
        yield


def compiled(module, tiling=None):
    return TritonKernel(traced_for_plan(module, module.forward), tiling)


def left_to_torch(kernel):
    return [str(step.function) for step in kernel.source.steps if isinstance(step, HostCall)]


@pytest.mark.parametrize("tiling", [Tiling(), SMALL_TILES], ids=["default", "small tiles"])
def test_every_rule_agrees_with_torch(tiling):
    torch.manual_seed(0)
    cases = Cases(NATIVE, **operands())
    kernel = compiled(cases, tiling)
    assert {name.split(".")[1].rstrip("_") for name in left_to_torch(kernel)} == {
        *("convolution", "convolution_backward", "index_copy", "index_put", "scatter_add")
    }
    assert_follows_torch(cases, kernel, rtol=2e-6, atol=2e-5)


def test_an_operator_with_no_rule_is_left_to_torch():
    cases = Cases(LEFT_TO_TORCH, **operands())
    kernel = compiled(cases)
    assert len(left_to_torch(kernel)) >= len(LEFT_TO_TORCH)
    assert_follows_torch(cases, kernel)


def test_the_matrix_products_match_float64():
    torch.manual_seed(0)
    ours = products([(1, 1, 2), (5, 1, 7), (7, 33, 20), (33, 300, 7), (3, 1030, 5), (3, 1280, 17)])
    exact = copy.deepcopy(ours).double()
    compiled(ours)()
    exact()
    torch.testing.assert_close(ours.kept(), exact.kept(), atol=2e-4, rtol=1e-5, equal_nan=True, check_dtype=False)


def test_a_large_product_goes_to_cublas_between_two_launches():
    cases = Cases(["((x + 1) @ y).relu()"], x=torch.randn(2048, 1024), y=torch.randn(1024, 1024))
    steps = generated.generate(traced_for_plan(cases, cases.forward), Tiling()).steps
    assert [getattr(step, "function", "launch") for step in steps] == ["launch", torch.bmm, "launch"]
    small = Cases(["((x + 1) @ y).relu()"], x=torch.randn(33, 7), y=torch.randn(7, 20))
    kernel = compiled(small, Tiling(largest_product=100))
    assert len(left_to_torch(kernel)) == 1
    assert_follows_torch(small, kernel)


@pytest.mark.parametrize("seed", range(int(os.environ.get("NOEIRA_RANDOM_PROGRAMS", 12))))
def test_a_random_program_gives_exactly_what_torch_does(seed):
    ours, theirs = (RandomChain(seed, length=25, sides=(6, 16, 34, 48)) for _ in range(2))
    kernel = compiled(ours, [SMALL_TILES, dataclasses.replace(SMALL_TILES, work=2**20), Tiling()][seed % 3])
    for _ in range(2):
        kernel()
        theirs()
    assert_same(ours.state_dict(), theirs.state_dict())


def follows_eager(job, tiling=None, iterations=5):
    def generate(owner, kernel):
        return TritonKernel(traced_for_plan(owner, kernel), tiling)

    job = [*job, "trainer.learning_starts=21", "env.num_envs=7", "trainer.updates_per_step=1"]
    ours, theirs = (play(make_engine(job, way=way), iterations) for way in (generate, None))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-3)


AWKWARD = {
    "crossq": "agent.batch_size=33 network.actor_hidden=[7] agent.renorm_warm_up=1",
    "flashsac": "agent.batch_size=7 network.hidden=[33] network.actor_hidden=[7]",
    "ppo": "agent.bptt_horizon=5 agent.minibatch_size=35 agent.update_epochs=3",
    "tdmpc2": "agent.batch_size=7 network.hidden=[33] agent.iterations=1 trainer.learning_starts=0",
    "tqc": f"agent.batch_size=33 agent._target_={ROOT}/examples/tqc.py:TQC agent.quantiles=7",
}


@pytest.mark.parametrize("agent", [*AGENTS, "tqc"])
def test_every_agent_follows_eager_at_awkward_sizes(agent):
    sizes = ["network.hidden=[300,7]", *AWKWARD.get(agent, "agent.batch_size=33").split()]
    follows_eager(tiny(*sizes, agent="sac" if agent == "tqc" else agent))


@pytest.mark.parametrize("kind", ["layers", "rows"])
def test_each_kind_of_plan_follows_eager(kind):
    follows_eager(tiny("network.hidden=[33,300]", "agent.batch_size=33"), TILINGS[kind], iterations=4)


def test_programs_in_any_order_give_the_same_bits():
    ends = []
    for _ in range(2):  # each launch is shuffled afresh
        torch.manual_seed(0)
        cases = Cases(["(x @ x).tanh().sum(0) + x.sum()", "x.softmax(1).T @ x"], x=torch.randn(50, 50))
        compiled(cases, SMALL_TILES)()
        ends.append(cases.kept())
    assert_same(*ends)


def test_a_planted_overlap_between_two_programs_is_caught(monkeypatch):
    cases = Cases(["x.mul_(2) + x.T"], x=torch.randn(64, 64))
    compiled(cases, SMALL_TILES)()
    monkeypatch.setattr(tiles, "shared_cuts", lambda loop, near, cuts: {0: 0, 1: 1})
    with pytest.raises(Race, match="two programs"):
        compiled(cases, SMALL_TILES)()


def test_a_missing_barrier_is_caught(monkeypatch):
    cases, written = Cases(["x.mul_(2).flip(0)"], x=torch.randn(8)), source.with_barriers
    compiled(cases)()
    monkeypatch.setattr(source, "with_barriers", lambda block: [s for s in written(block) if "barrier" not in s])
    with pytest.raises(Race, match="no barrier"):
        compiled(cases)()


def test_an_index_out_of_range_is_asserted():
    cases = Cases(["x[rows]"], **operands())
    kernel = compiled(cases)
    cases.rows[0] = 5
    with pytest.raises(IndexError):
        kernel()
