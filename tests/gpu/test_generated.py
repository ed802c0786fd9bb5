"""Generated kernels against torch. On the pretend device, Triton's interpreter runs them and watches for races."""

import copy
import dataclasses
import os

import pytest
import torch
from programs import (
    LEFT_TO_TORCH,
    NATIVE,
    SMALL_TILES,
    Cases,
    RandomChain,
    assert_follows_torch,
    generated,
    operands,
    products,
)
from support import AGENTS, ROOT, assert_same, make_engine, play, tiny

from noeira_cli.kernels.gpu.kernel import TritonKernel
from noeira_cli.kernels.plan.operations import HostCall
from noeira_cli.kernels.plan.tiles import TILINGS, Tiling
from noeira_cli.kernels.runner import traced_for_plan

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
CUDA = torch.device("cuda", 0)


def left_to_torch(kernel):
    return [str(step.function) for step in kernel.source.steps if isinstance(step, HostCall)]


def on_the_gpu(expressions):
    torch.manual_seed(0)
    return Cases(expressions, **operands()).to(CUDA)


def test_every_rule_agrees_with_torch():
    cases = on_the_gpu(NATIVE)
    with CUDA:
        kernel = generated(cases)
        assert_follows_torch(cases, kernel, rtol=2e-6, atol=2e-5)
    names = {name.split(".")[1].rstrip("_") for name in left_to_torch(kernel)}
    assert names == {"convolution", "convolution_backward", "index_copy", "index_put", "scatter_add"}


def test_sums_and_lookups_agree_with_torch_over_many_tiles():
    cases = on_the_gpu([text for text in NATIVE if any(word in text for word in ("tall", "flag.", "rows", "arg"))])
    with CUDA:
        assert_follows_torch(cases, generated(cases, SMALL_TILES), rtol=2e-6, atol=2e-5)


def test_an_operator_with_no_rule_is_left_to_torch():
    cases = on_the_gpu(LEFT_TO_TORCH)
    with CUDA:
        kernel = generated(cases)
        assert_follows_torch(cases, kernel)
    assert len(left_to_torch(kernel)) >= len(LEFT_TO_TORCH)


def test_the_matrix_products_match_float64():
    torch.manual_seed(0)
    ours = products([(1, 1, 2), (5, 1, 7), (7, 33, 20), (33, 300, 7), (3, 1030, 5), (3, 1280, 17)]).to(CUDA)
    exact = copy.deepcopy(ours).double()
    generated(ours)()
    exact()
    torch.testing.assert_close(ours.kept(), exact.kept(), atol=2e-4, rtol=1e-5, equal_nan=True, check_dtype=False)


def test_a_product_that_goes_to_cublas_is_right():
    cases = Cases(["((x + 1) @ y).relu()"], x=torch.randn(33, 7), y=torch.randn(7, 20)).to(CUDA)
    kernel = generated(cases, Tiling(largest_product=100))
    assert len(left_to_torch(kernel)) == 1
    assert_follows_torch(cases, kernel)


@pytest.mark.parametrize("seed", range(int(os.environ.get("NOEIRA_RANDOM_PROGRAMS", 9))))
def test_a_random_program_gives_exactly_what_torch_does(seed):
    ours, theirs = (RandomChain(seed, length=25, sides=(6, 16, 34, 48)).to(CUDA) for _ in range(2))
    kernel = generated(ours, [SMALL_TILES, dataclasses.replace(SMALL_TILES, work=2**20), Tiling()][seed % 3])
    for _ in range(2):
        kernel()
        theirs()
    assert_same(ours.state_dict(), theirs.state_dict())


def follows_eager(job, tiling=None, iterations=5):
    """The allowance is for rounding, and for what eager code makes of a change in the weights' last bits.

    That can be much: a bias before a batch norm has only rounding for a gradient, and Adam scales it up.
    """

    def generate(owner, kernel):
        return TritonKernel(traced_for_plan(owner, kernel), tiling)

    job = [*job, "env.num_envs=7", "trainer.updates_per_step=1"]
    engines = [make_engine(job, CUDA, way) for way in (generate, None, None)]
    torch.manual_seed(0)
    for weight in engines[-1].collector.parameters():
        weight.detach().mul_(1 + 1e-7 * torch.randn_like(weight))
    ours, theirs, nudged = (play(engine, iterations) for engine in engines)
    for name, value in theirs.items():
        rounds = isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()
        moved = float((nudged[name] - value).nan_to_num().abs().max()) if rounds else 0
        assert moved < 1e-2, name
        torch.testing.assert_close({name: ours[name]}, {name: value}, atol=2e-5 + 5 * moved, rtol=1e-3)


AWKWARD = {
    "crossq": "agent.batch_size=33 network.actor_hidden=[7] agent.renorm_warm_up=1",
    "flashsac": "agent.batch_size=7 network.hidden=[33] network.actor_hidden=[7]",
    "ppo": "agent.bptt_horizon=5 agent.minibatch_size=35 agent.update_epochs=3",
    "redq": "agent.batch_size=7 network.hidden=[33,7]",
    "tdmpc2": "agent.batch_size=7 network.hidden=[33] agent.iterations=1 trainer.learning_starts=28",
    "tqc": f"agent.batch_size=33 agent._target_={ROOT}/examples/tqc.py:TQC agent.quantiles=7 network.hidden=[33,7]",
}


@pytest.mark.parametrize("agent", [*AGENTS, "tqc"])
def test_every_agent_follows_eager_at_awkward_sizes(agent):
    sizes = ["network.hidden=[300,7]", "trainer.learning_starts=21", *AWKWARD.get(agent, "agent.batch_size=33").split()]
    follows_eager(tiny(*sizes, agent="sac" if agent == "tqc" else agent))


@pytest.mark.parametrize("kind", ["layers", "rows"])
def test_each_kind_of_plan_follows_eager(kind):
    job = tiny("network.hidden=[33,300]", "agent.batch_size=33", "trainer.learning_starts=21", agent="ddpg")
    follows_eager(job, TILINGS[kind], iterations=4)
