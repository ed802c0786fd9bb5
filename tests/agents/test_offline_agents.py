"""The agents that learn from data, built from their YAML, against their papers' updates in float64."""

import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from reference import assert_same_weights, descend, rebuilt, shake, track
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import Adam

from noeira_cli import load_config
from noeira_cli.agents.base import mode
from noeira_cli.config.validate import to_plain, validate
from noeira_cli.job.learner import Role, build_agent
from noeira_cli.replay.uniform import Batch
from noeira_cli.replay.windows import Windows

SIZE, ACTIONS, COUNT, STEP, LR, TAU = 5, 2, 32, torch.tensor(0), 0.01, 0.1


def make(name, *more, actions=None):
    job = [f"agent={name}", "env=pendulum", "dataset=a.npz", "network.hidden=[8,7]", f"agent.actor_lr={LR}", *more]
    job += [] if name == "bc" else [f"agent.critic_lr={LR}", f"agent.tau={TAU}", "network.actor_hidden=[6]"]
    spaces = Box(-1, 1, (SIZE,)), actions or Box(-1, 1, (ACTIONS,))
    agent = build_agent(validate(to_plain(load_config(job))), Role(spaces, 1000), None)
    torch.manual_seed(0)
    shake(agent)
    return agent


def batch_of(*axes):
    obs, action, reward, next_obs = (torch.randn(*axes, *shape) for shape in [(SIZE,), (ACTIONS,), (), (SIZE,)])
    return Batch(obs, action.tanh(), reward, next_obs, 0.9 * (torch.rand(axes) > 0.3), torch.ones(axes))


def update(agent, batch, turn=True):
    """Update the agent, and put the generator back so that the reference draws the same. Returns floats."""
    with torch.random.fork_rng(), mode(agent, training=True):
        return {name: value.item() for name, value in agent.update(batch, STEP, turn).items() if not value.dim()}


def values(critics, obs, action):
    return torch.stack([critic(torch.cat([obs, action], 1))[:, 0] for critic in critics])


def critics_of(agent, count=2):
    return (nn.ModuleList(rebuilt(part, k) for k in range(count)) for part in (agent.critics, agent.targets))


@pytest.mark.parametrize("discrete", [False, True])
def test_bc(discrete):
    agent = make("bc", actions=MultiDiscrete([3, 2]) if discrete else None)
    actor = rebuilt(agent.actor[0])
    adam = Adam(actor.parameters(), LR)
    for _ in range(4):
        batch = batch_of(COUNT)
        outputs = actor(batch.obs.double())
        if discrete:
            chosen = torch.stack([torch.randint(3, (COUNT,)), torch.randint(2, (COUNT,))], 1)
            batch = batch._replace(action=chosen.float())
            loss = cross_entropy(outputs[:, :3], chosen[:, 0]) + cross_entropy(outputs[:, 3:], chosen[:, 1])
        else:
            loss = mse_loss(outputs.tanh(), batch.action.double())
        assert update(agent, batch)["policy_loss"] == pytest.approx(descend(adam, loss), rel=1e-4)
    assert_same_weights(agent.actor[0], actor)


@pytest.mark.parametrize("name", ["td3_bc", "rebrac"])
def test_td3_bc_and_rebrac(name):
    agent = make(name, *["agent.actor_bc=0.3", "agent.critic_bc=0.2"] * (name == "rebrac"))
    actor, target_actor, (critics, targets) = rebuilt(agent.actor[0]), rebuilt(agent.target_actor[0]), critics_of(agent)
    assert [isinstance(network[1], nn.LayerNorm) for network in (actor, critics[0])] == [False, name == "rebrac"]
    actor_adam, critic_adam = Adam(actor.parameters(), LR), Adam(critics.parameters(), LR)
    for turn in [False, True] * 3:
        pairs = Windows(*batch_of(COUNT, 2), torch.rand(COUNT, 2) < 0.3)
        batch = Batch(*(field[:, 0] for field in pairs[:-1]))
        logged = update(agent, pairs if name == "rebrac" else batch, turn)
        obs, action, reward, next_obs, discount, _ = (field.double() for field in batch)

        noise = (0.2 * torch.randn(COUNT, ACTIONS)).clamp(-0.5, 0.5)
        next_action = (target_actor(next_obs).tanh() + noise).clamp(-1, 1)
        next_q = values(targets, next_obs, next_action).amin(0)
        if name == "rebrac":
            next_q -= 0.2 * ((next_action - pairs.action[:, 1]) ** 2).sum(1).masked_fill(pairs.starts[:, 1], 0)
        y = (reward + discount * next_q).detach()
        loss = descend(critic_adam, sum(mse_loss(q, y) for q in values(critics, obs, action)))
        assert logged["critic_loss"] == pytest.approx(loss / 2, rel=1e-4)
        if turn:
            q = values(critics, obs, own := actor(obs).tanh())
            if name == "rebrac":
                loss = (0.3 * ((own - action) ** 2).sum(1) - q.amin(0) / q.amin(0).abs().mean().item()).mean()
            else:
                loss = -2.5 / q[0].abs().mean().item() * q[0].mean() + mse_loss(own, action)
            assert logged["policy_loss"] == pytest.approx(descend(actor_adam, loss), abs=1e-4)
            track(targets, critics, TAU)
            track(target_actor, actor, TAU)
    assert_same_weights(agent.target_actor[0], target_actor)
    assert_same_weights(agent.targets, targets[1], 1)


def test_iql():
    agent = make("iql", "agent.max_weight=1.5")
    agent.see_dataset(torch.tensor([100.0, 600, 300]), 1000)
    actor, v, (critics, targets) = rebuilt(agent.actor[0]), rebuilt(agent.value), critics_of(agent)
    log_std = agent.spread.log_std.detach().double().requires_grad_()
    adams = [Adam(own, LR) for own in (v.parameters(), [*actor.parameters(), log_std], critics.parameters())]
    for _ in range(5):
        logged = update(agent, batch := batch_of(COUNT))
        obs, action, reward, next_obs, discount, _ = (field.double() for field in batch)
        q = values(targets, obs, action).amin(0).detach()
        u = q - v(obs)[:, 0]
        losses = [descend(adams[0], ((0.7 - (u < 0).double()).abs() * u**2).mean())]
        weight = torch.exp(3 * (q - v(obs)[:, 0])).clamp(max=1.5).detach()
        log_prob = Normal(actor(obs).tanh(), log_std.exp()).log_prob(action).sum(1)
        losses.append(descend(adams[1], -(weight * log_prob).mean()))
        y = (1000 / (600 - 100) * reward + discount * v(next_obs)[:, 0]).detach()
        losses.append(descend(adams[2], sum(mse_loss(one, y) for one in values(critics, obs, action))) / 2)
        track(targets, critics, TAU)
        assert [logged[f"{part}_loss"] for part in ("value", "policy", "critic")] == pytest.approx(losses, rel=1e-4)
    assert_same_weights(agent.actor[0], actor)
    assert_same_weights(agent.targets, targets[1], 1)


def test_rlpd():
    agent = make("rlpd", f"agent.alpha_lr={LR}")
    actor, (critics, targets) = rebuilt(agent.actor.body), critics_of(agent, 10)
    assert [isinstance(network[1], nn.LayerNorm) for network in (actor, critics[0])] == [False, True]
    log_alpha = agent.alpha.log_alpha.detach().double().requires_grad_()
    actor_adam, critic_adam, alpha_adam = (Adam(p, LR) for p in (actor.parameters(), critics.parameters(), [log_alpha]))

    def sample(obs):
        mean, log_std = actor(obs).chunk(2, 1)
        action = torch.tanh(mean + log_std.exp() * torch.randn(mean.shape))
        return action, TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(action).sum(1)

    for turn in [False, True] * 2:
        logged = update(agent, batch := batch_of(COUNT), turn)
        obs, action, reward, next_obs, discount, _ = (field.double() for field in batch)
        alpha, (next_action, next_log_prob) = log_alpha.exp().item(), sample(next_obs)
        next_q = values(targets, next_obs, next_action)[torch.rand(10).argsort()[-2:]].amin(0)
        y = (reward + discount * (next_q - alpha * next_log_prob)).detach()
        loss = descend(critic_adam, sum(mse_loss(q, y) for q in values(critics, obs, action)))
        assert (logged["critic_loss"], logged["alpha"]) == pytest.approx((loss / 10, alpha), rel=1e-3)
        if turn:
            new, log_prob = sample(obs)
            loss = descend(actor_adam, (alpha * log_prob - values(critics, obs, new).mean(0)).mean())
            assert logged["policy_loss"] == pytest.approx(loss, rel=1e-3)
            descend(alpha_adam, -log_alpha * (log_prob.detach() - ACTIONS / 2).mean())
        track(targets, critics, TAU)
    assert (agent.actor_delay, agent.alpha.target_entropy) == (20, -1)
    assert_same_weights(agent.actor.body, actor)
