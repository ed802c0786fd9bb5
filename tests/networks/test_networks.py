import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from noeira_cli.networks.heads import SquashedGaussian
from noeira_cli.networks.mlp import MLP, ensemble
from noeira_cli.networks.optim import Adam
from noeira_cli.networks.schedule import Schedule


@pytest.mark.parametrize(("betas", "eps"), [((0.9, 0.999), 1e-8), ((0.5, 0.9), 1e-3), ((0.0, 0.99), 1e-12)])
def test_adam_matches_torchs(betas, eps):
    torch.manual_seed(0)
    ours = [torch.randn(4, 3), torch.randn(5), torch.randn(())]
    theirs = [tensor.clone().requires_grad_() for tensor in ours]
    adam, reference = Adam(ours, betas, eps), torch.optim.Adam(theirs, lr=0.01, betas=betas, eps=eps)
    for index in range(100):
        for tensor in theirs:
            tensor.grad = torch.randn_like(tensor) * 10.0 ** (index % 5 - 3)
        adam.step(ours, [tensor.grad for tensor in theirs], torch.tensor(0.01))
        reference.step()
    torch.testing.assert_close(ours, [tensor.detach() for tensor in theirs])


def test_a_dead_units_moments_never_turn_denormal_and_its_weight_rests():
    weight = [torch.ones(1)]
    adam = Adam(weight, betas=(0.5, 0.5))
    adam.step(weight, [torch.ones(1)], 1e-3)
    for index in range(400):
        adam.step(weight, [torch.zeros(1)], 1e-3)
        assert min(adam.mean_0, adam.square_0) > torch.finfo().tiny
        if index == 200:
            resting = weight[0].clone()
    assert weight[0] == resting


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("network", [functools.partial(MLP, hidden=[6, 5]), lambda *sizes: nn.Linear(*sizes)])
def test_an_ensemble_is_its_members_side_by_side(network, outputs):
    x = torch.randn(7, 4)
    torch.manual_seed(1)
    members = [network(4, outputs) for _ in range(3)]
    torch.manual_seed(1)
    torch.testing.assert_close(ensemble(network, 3, 4, outputs)(x), torch.stack([member(x) for member in members]))


@pytest.mark.parametrize("outputs", [1, 3])
def test_an_mlp_is_torchs_linear_layers(outputs):
    x = torch.randn(7, 4)
    torch.manual_seed(1)
    reference = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, outputs))
    torch.manual_seed(1)
    torch.testing.assert_close(MLP(4, outputs, [6])(x), reference(x))


def test_the_log_density_stays_finite_where_tanh_saturates():
    action, log_prob = SquashedGaussian(nn.Identity()).sample(torch.tensor([[50.0, -50.0, 0.0, 0.0]]))
    assert action.tolist() == [[1.0, -1.0]]
    assert 150 < log_prob < 250


@given(st.dictionaries(st.integers(0, 10**9), st.floats(0, 1), min_size=1, max_size=5), st.integers(0, 2 * 10**9))
def test_a_schedule_is_numpys_interpolation(points, step):
    steps, values = zip(*sorted(points.items()), strict=True)
    schedule = Schedule(sorted(points.items()))
    for at in (step, *steps):
        assert schedule(torch.tensor(at)).item() == pytest.approx(np.interp(at, steps, values), abs=1e-12)
