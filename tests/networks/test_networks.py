import functools
from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from noeira_cli.networks.heads import LSTM, Categorical, Gaussian, SquashedGaussian
from noeira_cli.networks.mlp import MLP, ensemble, random_members
from noeira_cli.networks.norms import BatchRenorm, Normaliser
from noeira_cli.networks.optim import Adam, Muon
from noeira_cli.settings.schedule import Schedule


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
@pytest.mark.parametrize(
    "network", [functools.partial(MLP, hidden=[6, 5], layer_norm=norm) for norm in (False, True)] + [nn.Linear]
)
def test_an_ensemble_is_its_members_side_by_side(network, outputs):
    x, members = torch.randn(7, 4), [network(4, outputs) for _ in range(3)]
    for parameter in nn.ModuleList(members).parameters():
        nn.init.normal_(parameter)
    each, together = torch.stack([member(x) for member in members]), ensemble(members)
    torch.testing.assert_close(together(x), each)
    torch.testing.assert_close(together(x, torch.tensor([2, 0])), each[[2, 0]])


def test_every_pair_of_members_is_as_likely():
    torch.manual_seed(0)
    pairs = Counter(frozenset(random_members(5, 2, "cpu").tolist()) for _ in range(3000))
    assert len(pairs) == 10 and all(len(pair) == 2 for pair in pairs)
    assert sum((count - 300) ** 2 / 300 for count in pairs.values()) < 27.9  # chi-squared, p = 0.001


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize(("name", "activation"), [("relu", nn.ReLU), ("mish", nn.Mish), ("tanh", nn.Tanh)])
def test_an_mlp_is_torchs_layers(outputs, name, activation):
    x, norm = torch.randn(7, 4), name == "mish"
    torch.manual_seed(1)
    reference = nn.Sequential(nn.Linear(4, 6), *[nn.LayerNorm(6)] * norm, activation(), nn.Linear(6, outputs))
    torch.manual_seed(1)
    torch.testing.assert_close(MLP(4, outputs, [6], name, norm)(x), reference(x))


def test_batch_renorm_is_torchs_batch_norm_until_it_is_warm_and_then_follows_the_running_statistics():
    torch.manual_seed(0)
    ours, theirs = BatchRenorm(3, warm_up=900), nn.BatchNorm1d(3, eps=1e-3, momentum=0.01)
    for _ in range(900):
        x = 2 * torch.randn(512, 3) + 5
        torch.testing.assert_close(ours(x), theirs(x))
    evaluated = ours.eval()(x)
    torch.testing.assert_close(evaluated, theirs.eval()(x), atol=0.01, rtol=0)  # torch's variance is unbiased
    torch.testing.assert_close(ours.train()(x), evaluated)
    far = ours(100 * x)
    torch.testing.assert_close((far.mean(0), far.std(0, correction=0)), (torch.full((3,), 5.0), torch.full((3,), 3.0)))


@given(st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=1, max_size=6), st.sampled_from([0, 1e4]))
def test_the_normaliser_keeps_gymnasiums_running_statistics(masks, offset):
    torch.manual_seed(0)
    ours, theirs = Normaliser(2), RunningMeanStd(shape=(2,))
    for mask in map(torch.tensor, masks):
        x = (offset + 3 * torch.randn(6, 2)).masked_fill(~mask[:, None], torch.nan)
        ours.observe(x, mask)
        if mask.any():
            theirs.update(x[mask].double().numpy())
    np.testing.assert_allclose([ours.mean, ours.variance], [theirs.mean, theirs.var], rtol=1e-6, atol=1e-9)


def test_the_lstm_is_torchs_restarted_at_each_episode():
    torch.manual_seed(0)
    ours, theirs = LSTM(3, 4), nn.LSTM(3, 4)
    for part, name in ((ours.from_input, "ih"), (ours.from_hidden, "hh")):
        part.weights[0].data, part.biases[0].data = (
            getattr(theirs, f"weight_{name}_l0").T,
            getattr(theirs, f"bias_{name}_l0"),
        )
    x, memory = torch.randn(1, 7, 3), torch.randn(1, 8)
    outputs, after = ours(x, memory, torch.arange(7)[None] == 2)
    first, (second, state) = theirs(x[0, :3], memory.chunk(2, 1))[0], theirs(x[0, 3:])
    torch.testing.assert_close((outputs[0], after), (torch.cat([first, second]), torch.cat(state, 1)))


@pytest.mark.parametrize("choices", [(3,), (2, 2), (2, 4, 1)])
def test_choices_are_torchs_categoricals(choices):
    torch.manual_seed(0)
    head, logits = Categorical(choices), torch.randn(1, sum(choices)).expand(20_000, -1)
    parts = [torch.distributions.Categorical(logits=part) for part in logits.split(choices, dim=1)]
    action = head.sample(logits)
    expected = sum(part.log_prob(taken) for part, taken in zip(parts, action.T, strict=True))
    torch.testing.assert_close(head.score(logits, action.float()), (expected, sum(part.entropy() for part in parts)))
    for part, taken, likeliest in zip(parts, action.T, head.mode(logits)[0], strict=True):
        torch.testing.assert_close(taken.bincount() / 20_000, part.probs[0], atol=0.015, rtol=0)
        assert likeliest == part.probs[0].argmax()


def test_the_gaussian_is_torchs_normal():
    torch.manual_seed(0)
    head, mean = Gaussian(2, log_std=-0.7), torch.randn(20_000, 2)
    normal, action = torch.distributions.Normal(mean, np.exp(-0.7)), head.sample(mean)
    torch.testing.assert_close(head.score(mean, action), (normal.log_prob(action).sum(1), normal.entropy().sum(1)))
    assert (action - mean).std().item() == pytest.approx(np.exp(-0.7), rel=0.02)


@pytest.mark.parametrize("kind", ["mlp", "linear"])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 12), (12, 3), (5, 1)])
def test_muon_applies_its_polynomials_to_the_singular_values(kind, inputs, outputs):
    torch.manual_seed(0)
    module = MLP(inputs, outputs, ()) if kind == "mlp" else nn.Linear(inputs, outputs)
    muon, parameters = Muon(module, 0.9), list(module.parameters())
    expected, means = [p.detach().double().numpy().copy() for p in parameters], [0, 0]
    polynomials = [(4.0848, -6.8946, 2.927), (3.9505, -6.3029, 2.6377), (3.7418, -5.5913, 2.3037)]
    polynomials += [(2.8769, -3.1427, 1.2046), (2.8366, -3.0525, 1.2012)]
    for _ in range(3):
        grads = [torch.randn_like(parameter) for parameter in parameters]
        muon.step(parameters, grads, 0.1)
        means = [0.9 * mean + 0.1 * grad.double().numpy() for mean, grad in zip(means, grads, strict=True)]
        matrix, vector = (0.1 * grad.double().numpy() + 0.9 * mean for mean, grad in zip(means, grads, strict=True))
        u, s, vt = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for a, b, c in polynomials:
            s = a * s + b * s**3 + c * s**5
        expected[0] -= 0.1 * max(1, outputs / inputs) ** 0.5 * (u * s) @ vt
        expected[1] -= 0.1 * vector
    for parameter, wanted in zip(parameters, expected, strict=True):
        np.testing.assert_allclose(parameter.detach(), wanted, atol=1e-4)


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


def test_two_points_at_one_step_make_a_jump():
    schedule = Schedule([(0, 1.0), (10, 2.0), (10, 5.0), (20, 0.0)])
    assert [schedule(torch.tensor(step)).item() for step in (5, 9, 10, 12)] == pytest.approx([1.5, 1.9, 5, 4])


def test_mixed_precision_leaves_the_output_layer_exact():
    head, x = MLP(4, 2, ()), 100 * torch.randn(9, 4)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = head(x)
    assert torch.equal(mixed, head(x))


@given(st.integers(0, 500), st.floats(0, 1), st.floats(0, 1))
def test_a_cosine_is_torchs_annealing(step, first, last):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=first)
    annealing = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, T_max=300, eta_min=last)
    optimiser.step()
    for _ in range(min(max(step - 100, 0), 300)):
        annealing.step()
    ours = Schedule(["cosine", (100, first), (400, last)])(torch.tensor(step))
    assert ours.item() == pytest.approx(annealing.get_last_lr()[0], abs=1e-9)
