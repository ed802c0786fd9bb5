"""What Triton's interpreter shows of generated kernels: that their programs do not depend on each other's order."""

import pytest
import torch
from pretend_cuda.interpreter import Race
from pretend_cuda.memory import suspended
from programs import SMALL_TILES, Cases, generated, operands
from support import assert_same

from noeira_cli.kernels.gpu import source
from noeira_cli.kernels.gpu.kernel import TILING, generate
from noeira_cli.kernels.plan import tiles
from noeira_cli.kernels.runner import traced_for_plan


@pytest.fixture(autouse=True)
def on_the_cpu():
    with suspended():
        yield


def test_a_large_product_goes_to_cublas_between_two_launches():
    cases = Cases(["((x + 1) @ y).relu()"], x=torch.randn(2048, 1024), y=torch.randn(1024, 1024))
    steps = generate(traced_for_plan(cases, cases.forward), TILING).steps
    assert [getattr(step, "function", "launch") for step in steps] == ["launch", torch.bmm, "launch"]


def test_programs_in_any_order_give_the_same_bits():
    ends = []
    for _ in range(2):  # each launch is shuffled afresh
        torch.manual_seed(0)
        cases = Cases(["(x @ x).tanh().sum(0) + x.sum()", "x.softmax(1).T @ x"], x=torch.randn(50, 50))
        generated(cases, SMALL_TILES)()
        ends.append(cases.kept())
    assert_same(*ends)


def test_a_planted_overlap_between_two_programs_is_caught(monkeypatch):
    cases = Cases(["x.mul_(2) + x.T"], x=torch.randn(64, 64))
    generated(cases, SMALL_TILES)()
    monkeypatch.setattr(tiles, "shared_cuts", lambda loop, near, cuts: {0: 0, 1: 1})
    with pytest.raises(Race, match="two programs"):
        generated(cases, SMALL_TILES)()


def test_a_missing_barrier_is_caught(monkeypatch):
    cases, written = Cases(["x.mul_(2).flip(0)"], x=torch.randn(8)), source.with_barriers
    generated(cases)()
    monkeypatch.setattr(source, "with_barriers", lambda block: [s for s in written(block) if "barrier" not in s])
    with pytest.raises(Race, match="no barrier"):
        generated(cases)()


def test_an_index_out_of_range_is_asserted():
    cases = Cases(["x[rows]"], **operands())
    kernel = generated(cases)
    cases.rows[0] = 5
    with pytest.raises(IndexError):
        kernel()
