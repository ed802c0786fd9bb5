"""TD3, DDPG, REDQ and CrossQ, built from their YAML, against their papers' updates in torch's own layers."""

import pytest
import torch
from gymnasium.spaces import Box
from reference import assert_same_weights, descend, rebuilt, shake, track
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.nn.functional import mse_loss
from torch.optim import Adam

from noeira_cli import load_config
from noeira_cli.agents.base import mode
from noeira_cli.config.validate import to_plain, validate
from noeira_cli.job.learner import Role, build_agent
from noeira_cli.replay.uniform import Batch

SIZE, ACTIONS, COUNT, STEP, LR = 5, 2, 32, torch.tensor(0), 0.01


def make(name, *more):
    job = [f"agent={name}", "network.hidden=[8,7]", "network.actor_hidden=[6]", *more]
    config = validate(to_plain(load_config([*job, f"agent.actor_lr={LR}", f"agent.critic_lr={LR}"])))
    agent = build_agent(config, Role((Box(-1, 1, (SIZE,)), Box(-1, 1, (ACTIONS,))), 1000), None)
    torch.manual_seed(0)
    return agent


def updates(agent, count):
    """Updates the agent, and yields with the generator put back so that the reference draws the same."""
    for index in range(1, count + 1):
        shapes = [(SIZE,), (ACTIONS,), (), (SIZE,)]
        batch = Batch(*(torch.randn(COUNT, *shape) for shape in shapes), 0.9 * (torch.rand(COUNT) > 0.3))
        turn = index % agent.actor_delay == 0
        with torch.random.fork_rng(), mode(agent, training=True):
            logged = agent.update(batch, STEP, turn)
        yield [field.double() for field in batch[:5]], turn, logged


def value(critic, obs, action):
    return critic(torch.cat([obs, action], 1))[:, 0]


def soft(actor, obs):
    mean, log_std = actor(obs).chunk(2, 1)
    action = torch.tanh(mean + log_std.exp() * torch.randn(mean.shape))
    return action, TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(action).sum(1)


@pytest.mark.parametrize(("name", "count", "smoothing"), [("td3", 2, 0.2), ("ddpg", 1, 0)])
def test_td3_and_ddpg(name, count, smoothing):
    agent = make(name, "agent.tau=0.1", "agent.target_noise_clip=0.25")
    shake(agent)
    actor, target_actor = rebuilt(agent.actor[0]), rebuilt(agent.target_actor[0])
    critics, targets = (nn.ModuleList(rebuilt(m, k) for k in range(count)) for m in (agent.critics, agent.targets))
    actor_adam, critic_adam = Adam(actor.parameters(), LR), Adam(critics.parameters(), LR)
    for (obs, action, reward, next_obs, discount), turn, logged in updates(agent, 6):
        noise = (smoothing * torch.randn(COUNT, ACTIONS)).clamp(-0.25, 0.25)
        next_action = (target_actor(next_obs).tanh() + noise).clamp(-1, 1)
        y = (reward + discount * torch.stack([value(t, next_obs, next_action) for t in targets]).amin(0)).detach()
        errors = torch.stack([value(critic, obs, action) - y for critic in critics])
        torch.testing.assert_close(logged["td_error"].double(), errors.abs().mean(0), atol=1e-4, rtol=0)
        loss = descend(critic_adam, errors.square().mean(1).sum())
        assert logged["critic_loss"].item() == pytest.approx(loss / count, rel=1e-4)
        assert ("policy_loss" in logged) == turn
        if turn:
            loss = descend(actor_adam, -value(critics[0], obs, actor(obs).tanh()).mean())
            assert logged["policy_loss"].item() == pytest.approx(loss, abs=1e-5)
            track(targets, critics, 0.1)
            track(target_actor, actor, 0.1)
    assert (agent.actor_delay, len(agent.critics.weights[0])) == (2, count)
    assert_same_weights(agent.actor[0], actor)
    assert_same_weights(agent.target_actor[0], target_actor)
    for k in range(count):
        assert_same_weights(agent.critics, critics[k], k)
        assert_same_weights(agent.targets, targets[k], k)


def test_td3s_exploration_follows_its_schedule():
    agent, obs = make("td3", "agent.exploration_noise=[[0,0.2],[100,0]]"), torch.zeros(10_000, SIZE)
    spreads = [(agent.act(obs, torch.tensor(step), None) - agent.actor(obs)).std().item() for step in (0, 50, 200)]
    assert spreads == pytest.approx([0.2, 0.1, 0], abs=0.005)


def test_redq():
    agent = make("redq", "agent.tau=0.1", f"agent.alpha_lr={LR}")
    shake(agent.targets)
    actor, log_alpha = rebuilt(agent.actor.body), torch.zeros((), dtype=torch.float64, requires_grad=True)
    critics, targets = (nn.ModuleList(rebuilt(m, k) for k in range(10)) for m in (agent.critics, agent.targets))
    actor_adam, critic_adam, alpha_adam = (Adam(p, LR) for p in (actor.parameters(), critics.parameters(), [log_alpha]))
    for (obs, action, reward, next_obs, discount), turn, logged in updates(agent, 41):
        alpha, (next_action, next_log_prob) = log_alpha.exp().item(), soft(actor, next_obs)
        first, second = (value(targets[k], next_obs, next_action) for k in torch.rand(10).argsort()[-2:])
        y = (reward + discount * (torch.minimum(first, second) - alpha * next_log_prob)).detach()
        loss = descend(critic_adam, sum(mse_loss(value(critic, obs, action), y) for critic in critics))
        assert (logged["critic_loss"].item(), logged["alpha"].item()) == pytest.approx((loss / 10, alpha), rel=1e-3)
        if turn:
            new, log_prob = soft(actor, obs)
            loss = descend(actor_adam, (alpha * log_prob - sum(value(c, obs, new) for c in critics) / 10).mean())
            assert logged["policy_loss"].item() == pytest.approx(loss, rel=1e-3)
            descend(alpha_adam, -log_alpha * (log_prob.detach() - 3).mean())  # HalfCheetah's target is −3
        track(targets, critics, 0.1)
    assert agent.actor_adam.count == 2
    assert_same_weights(agent.actor.body, actor)
    assert_same_weights(agent.targets, targets[7], 7, atol=1e-3)


class Renorm(nn.BatchNorm1d):
    """Ioffe's algorithm 1, on top of torch's batch norm."""

    def __init__(self, width):
        super().__init__(width, eps=1e-3)

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        r, d, running_std = 1, 0, (self.running_var + self.eps).sqrt()
        mean, variance = x.detach().mean(0), x.detach().var(0, correction=0)
        if self.num_batches_tracked >= 2:
            r = ((variance + self.eps).sqrt() / running_std).clamp(1 / 3, 3)
            d = ((mean - self.running_mean) / running_std).clamp(-5, 5)
        self.running_mean, self.running_var = self.running_mean.lerp(mean, 0.01), self.running_var.lerp(variance, 0.01)
        self.num_batches_tracked += 1
        return (nn.functional.batch_norm(x, None, None, training=True, eps=self.eps) * r + d) * self.weight + self.bias


def test_crossq():
    agent = make("crossq", "agent.renorm_warm_up=2", f"agent.alpha_lr={LR}")
    actor = rebuilt(agent.actor.body, before_each=Renorm)
    critics = nn.ModuleList(rebuilt(agent.critics, k, before_each=Renorm) for k in range(2))
    log_alpha = torch.zeros((), dtype=torch.float64, requires_grad=True)
    actor_adam, critic_adam = (Adam(module.parameters(), LR, (0.5, 0.999)) for module in (actor, critics))
    alpha_adam = Adam([log_alpha], LR)
    for (obs, action, reward, next_obs, discount), turn, logged in updates(agent, 10):
        alpha, (next_action, next_log_prob) = log_alpha.exp().item(), soft(actor.eval(), next_obs)
        both = torch.cat([obs, next_obs]), torch.cat([action, next_action.detach()])
        (q1, next1), (q2, next2) = (value(critic.train(), *both).chunk(2) for critic in critics)
        y = (reward + discount * (torch.minimum(next1, next2) - alpha * next_log_prob)).detach()
        loss = descend(critic_adam, (mse_loss(q1, y) + mse_loss(q2, y)) / 2)
        assert logged["critic_loss"].item() == pytest.approx(loss, rel=2e-3)
        if turn:
            new, log_prob = soft(actor.train(), obs)
            q = torch.minimum(*(value(critic.eval(), obs, new) for critic in critics))
            loss = descend(actor_adam, (alpha * log_prob - q).mean())
            assert logged["policy_loss"].item() == pytest.approx(loss, rel=2e-3)
            descend(alpha_adam, -log_alpha * (log_prob.detach() - ACTIONS).mean())
    assert agent.actor_adam.count == 3 and not hasattr(agent, "targets")
    assert_same_weights(agent.actor.body, actor, atol=1e-3)
    assert_same_weights(agent.critics, critics[1], 1, atol=1e-3)
    expected = actor.eval()(obs)[:, :ACTIONS].tanh()
    torch.testing.assert_close(agent.greedy()(obs.float()).double(), expected, atol=5e-3, rtol=0)


def test_a_scheduled_temperature_is_followed_and_not_tuned():
    agent = make("sac", "agent.alpha=[[0,0.5],[100,0]]")
    assert [logged["alpha"].item() for _, _, logged in updates(agent, 2)] == [0.5, 0.5]
    assert (agent.alpha(torch.tensor(50)), agent.alpha.adam.count) == (0.25, 0)
