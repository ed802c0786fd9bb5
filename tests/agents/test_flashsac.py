"""FlashSAC against a float64 one built from torch's own layers, optimiser and distributions."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import descend, shake, track
from support import make_engine, play, run, tiny
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from noeira_cli import UsageError, load_agent
from noeira_cli.agents.base import Problem
from noeira_cli.agents.flashsac import FlashNetwork, FlashSAC, onto_atoms
from noeira_cli.networks.factory import Networks
from noeira_cli.replay.uniform import Batch

SIZE, ACTIONS, COUNT, ATOMS = 5, 3, 32, 21
GAMMA, TAU, LR, STEPS = 0.9, 0.1, 3e-3, 100
SUPPORT = torch.linspace(-5, 5, ATOMS, dtype=torch.float64)


def make_agent(widening=2, **settings):
    network = functools.partial(FlashNetwork, hidden=[8, 8], widening=widening)
    problem = Problem(SIZE, ACTIONS, total_steps=STEPS)
    return FlashSAC(problem, Networks(network, network), LR, gamma=GAMMA, tau=TAU, atoms=ATOMS, **settings)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def rebuilt(network, member=None):
    def own(tensor):
        return (tensor if member is None else tensor[member]).detach().double().clone()

    def linear(weight, bias=None):
        layer = nn.Linear(*own(weight).shape, bias=bias is not None, dtype=torch.float64)
        layer.weight.data = own(weight).T.contiguous()
        if bias is not None:
            layer.bias.data = own(bias)[0]
        return layer

    def batch_norm(ours):
        norm = nn.BatchNorm1d(ours.scale.shape[-1], momentum=0.01)
        parts = (own(part)[0] for part in (ours.scale, ours.shift, ours.mean, ours.variance))
        norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var = parts
        return norm

    def layer(ours):
        return [linear(ours.weight), batch_norm(ours.norm), nn.ReLU()]

    if network.embedding is None:
        trunk = [part for block in network.blocks for part in layer(block)]
    else:
        rms = nn.RMSNorm(8, eps=1e-6)
        rms.weight.data = own(network.output_norm.scale)[0]
        blocks = [Residual(*layer(block.up), *layer(block.down)) for block in network.blocks]
        trunk = [linear(network.embedding), *blocks, rms]
    return nn.Sequential(batch_norm(network.input_norm), *trunk, linear(network.head, network.bias))


@torch.no_grad()
def project(network):
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            layer.weight /= layer.weight.norm(dim=1, keepdim=True)
        elif isinstance(layer, nn.BatchNorm1d | nn.RMSNorm):
            factor = math.sqrt(len(layer.weight)) / torch.cat(list(layer.parameters())).norm()
            for parameter in layer.parameters():
                parameter *= factor


def sample(outputs):
    mean, raw = outputs.chunk(2, dim=1)
    std, squash = (-10 + 6 * (1 + raw.tanh())).exp(), TanhTransform(cache_size=1)
    action = squash(mean + std * torch.randn(COUNT, ACTIONS))
    return action, TransformedDistribution(Normal(mean, std), squash).log_prob(action).sum(1)


def shared_between_atoms(values, probabilities):
    """Each atom takes a share that falls linearly with its distance from the value."""
    distances = (values.clamp(-5, 5)[..., None] - SUPPORT).abs() / (SUPPORT[1] - SUPPORT[0])
    return (probabilities[..., None] * (1 - distances).clamp(min=0)).sum(1)


@pytest.mark.parametrize(("widening", "count", "projects"), [(2, 2, True), (None, 3, True), (2, 1, False)])
def test_updates_match_a_float64_derivation(widening, count, projects):
    torch.manual_seed(0)
    agent = make_agent(widening, critics=count, project_weights=projects)
    shake(agent.targets)
    returns = 3 * torch.randn(50)
    agent.observe(returns, torch.ones(50, dtype=torch.bool), torch.zeros(50, ACTIONS + 2))
    scale = max(returns.std(correction=0), returns.abs().max() / 5).item()

    actor, log_alpha = rebuilt(agent.actor.body), torch.tensor(math.log(0.01), dtype=torch.float64, requires_grad=True)
    critics, targets = (nn.ModuleList(rebuilt(m, k) for k in range(count)) for m in (agent.critics, agent.targets))
    adams = [torch.optim.Adam(parameters) for parameters in (actor.parameters(), [log_alpha], critics.parameters())]
    keep_norms = project if projects else lambda _: None
    if projects:
        before = copy.deepcopy(actor.state_dict())
        project(actor)
        torch.testing.assert_close(before, actor.state_dict(), atol=1e-6, rtol=0)

    for turn in range(4):
        step = 30 * turn
        for adam in adams:
            adam.param_groups[0]["lr"] = LR * (0.75 + 0.25 * math.cos(math.pi * step / STEPS))
        shapes = [(SIZE,), (ACTIONS,), (), (SIZE,)]
        batch = Batch(*(1 + 2 * torch.randn(COUNT, *shape) for shape in shapes), GAMMA * (torch.rand(COUNT) > 0.3))
        obs, taken, reward, next_obs, discount = (field.double() for field in batch[:5])
        torch.manual_seed(turn)
        logged = agent.update(batch, torch.tensor(step), actor_turn=turn % 2 == 0)

        torch.manual_seed(turn)
        expected = {}
        if turn % 2 == 0:
            action, log_prob = sample(actor.train()(torch.cat([obs, next_obs]))[:COUNT])
            q = torch.stack([critic.eval()(torch.cat([obs, action], 1)).softmax(1) @ SUPPORT for critic in critics])
            expected["policy_loss"] = descend(adams[0], (log_alpha.exp().item() * log_prob - q.amin(0)).mean())
            keep_norms(actor)
            expected["entropy"] = -log_prob.mean().item()
            descend(adams[1], log_alpha.exp() * (expected["entropy"] + 0.4782 * ACTIONS))
        with torch.no_grad():
            next_action, next_log_prob = sample(actor.eval()(next_obs))
            both = torch.cat([torch.cat([obs, taken], 1), torch.cat([next_obs, next_action], 1)])
            each = torch.stack([target.train()(both)[COUNT:].softmax(1) for target in targets])
            lowest = each[(each @ SUPPORT).argmin(0), torch.arange(COUNT)]
            soft_values = SUPPORT - log_alpha.exp() * next_log_prob[:, None]
            wanted = shared_between_atoms(reward[:, None] / scale + discount[:, None] * soft_values, lowest)
        logits = [critic.train()(both)[:COUNT] for critic in critics]
        loss = sum(nn.functional.cross_entropy(one, wanted) for one in logits) / count
        expected["mean_q"] = scale * (torch.stack(logits).softmax(2) @ SUPPORT).mean().item()
        expected |= {"critic_loss": descend(adams[2], loss), "alpha": log_alpha.exp().item()}
        keep_norms(critics)
        track(targets, critics, TAU)
        assert {name: logged[name].item() for name in expected} == pytest.approx(expected, rel=2e-3, abs=1e-4)

    def learned(network):
        # The next batch norm cancels the input norm's shift, so Adam moves that by rounding errors alone.
        state = network.state_dict()
        return {key: value for key, value in state.items() if "weight" in key or "running_var" in key}

    pairs = [(rebuilt(agent.actor.body), actor), *((rebuilt(agent.critics, k), critics[k]) for k in range(count))]
    for ours, theirs in pairs:
        torch.testing.assert_close(learned(ours), learned(theirs), atol=1e-4, rtol=0)
    for member, target in enumerate(targets):
        torch.testing.assert_close(rebuilt(agent.targets, member)[-1].weight, target[-1].weight, atol=1e-4, rtol=0)


@given(st.lists(st.floats(-8, 8, width=32), min_size=ATOMS, max_size=ATOMS), st.integers(0, 99))
def test_projection_onto_the_atoms(values, seed):
    values, probabilities = torch.tensor([values]), torch.randn(1, ATOMS, generator=torch.manual_seed(seed)).softmax(1)
    expected = shared_between_atoms(values.double(), probabilities.double())
    torch.testing.assert_close(onto_atoms(values, probabilities).double(), expected, atol=1e-5, rtol=0)


def test_each_environment_holds_its_own_noise_for_lengths_with_odds_of_one_over_their_square():
    torch.manual_seed(0)
    agent, obs, memory = make_agent().eval(), torch.zeros(4_000, SIZE), torch.zeros(4_000, ACTIONS + 2)
    actions = torch.stack([agent.act(obs, torch.tensor(0), memory) for _ in range(17)])
    lengths = (actions == actions[0]).all(2).sum(0)
    odds = np.arange(1, 17) ** -2.0
    np.testing.assert_allclose(lengths.bincount(minlength=17)[1:] / 4_000, odds / odds.sum(), atol=0.015)
    assert lengths.max() == 16
    assert memory[:, :ACTIONS].std().item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("task", "longest"),
    [
        ("env=half_cheetah", 1),
        ("env=dmc env.id=cheetah-run", 9),
        ("env=dmc env.id=cheetah-run agent.max_noise_hold=5", 5),
        ("env=dmc env.id=finger-spin", 4),
        ("env=dmc env.id=finger-spin env.action_repeat=5", 1),
        ("env=gymnasium env.id=MountainCarContinuous-v0", 1),  # it has no control period
    ],
)
def test_noise_is_held_no_longer_than_its_seconds_in_training_and_once_saved(task, longest):
    job = tiny(*task.split(), "agent.max_noise_seconds=0.09", "total_steps=8", "run_dir=run", agent="flashsac")
    run(job)
    for agent in (make_engine(job).learner.agent, load_agent("run")):
        obs, memory = torch.zeros(4_000, agent.problem.observation_size), torch.zeros(4_000, agent.layout.memory_size)
        actions = torch.stack([agent.act(obs, torch.tensor(0), memory) for _ in range(17)])
        assert (actions == actions[0]).all(2).sum(0).max() == longest


def test_the_reward_scale_follows_each_episodes_discounted_return():
    engine = make_engine(tiny("replay.capacity=1000", agent="flashsac"))
    advance, returns, running = engine.collector.env.advance, [], np.zeros(4)

    def recorded(action):
        step = advance(action)
        running[:] = 0.99 * running + step.reward.numpy()
        returns.extend(running)
        running[step.truncated.numpy()] = 0
        return step

    engine.collector.env.advance = recorded
    play(engine, 40)
    scale = engine.learner.agent.reward_scale
    assert scale.largest.item() == pytest.approx(np.abs(returns).max(), rel=1e-5)
    assert scale().item() == pytest.approx(max(np.std(returns), np.abs(returns).max() / 5), rel=1e-4)


def test_one_large_return_keeps_values_within_the_atoms():
    agent, rewards = make_agent(), torch.zeros(1_000).index_fill(0, torch.tensor([0, 1]), -50.0)
    rewards[1] = math.inf  # from a simulation that diverged
    agent.observe(rewards, rewards.isfinite(), torch.zeros(1_000, ACTIONS + 2))
    assert agent.reward_scale().item() == 10


@pytest.mark.parametrize(
    ("arguments", "agent", "cause"),
    [(["network.hidden=[16,8]"], "flashsac", "share one width"), (["network=flashsac"], "sac", "agent=flashsac")],
)
def test_a_network_that_cannot_work_is_refused(arguments, agent, cause):
    with pytest.raises(UsageError, match=cause):
        make_engine(tiny(*arguments, agent=agent))
