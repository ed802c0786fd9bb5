"""TD-MPC2 against the paper's equations, written step by step in torch's own layers."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_same_weights, descend, rebuilt, shake, track
from support import custom, make_engine, run, tiny
from torch import nn
from torch.nn.functional import binary_cross_entropy, cross_entropy, mse_loss

from noeira_cli import load_config, load_policy
from noeira_cli.agents.base import mode
from noeira_cli.config.validate import to_plain, validate
from noeira_cli.job.learner import Role, build_agent
from noeira_cli.networks.world_model import from_bins, two_hot
from noeira_cli.replay.sequence import Sequences

SIZE, ACTIONS, COUNT, HORIZON, GAMMA, LR = 5, 2, 12, 3, 0.975, 0.01
SMALL = "network.hidden=[12,12] network.encoder_hidden=[9] network.latent=16 network.critics=3 network.dropout=0"
BINS = torch.linspace(-10, 10, 101, dtype=torch.float64)


def make(*more, sizes=(SIZE, ACTIONS), limit=200):
    config = validate(to_plain(load_config(["agent=tdmpc2", "env=hopper", *more])))
    agent = build_agent(config, Role(tuple(Box(-1, 1, (size,)) for size in sizes), limit), None)
    torch.manual_seed(0)
    return agent


def encode(value):
    position = np.interp(math.copysign(math.log1p(abs(value)), value), BINS, range(101))
    target, below = torch.zeros(102, dtype=torch.float64), int(position)
    target[below], target[below + 1] = 1 - (position - below), position - below
    return target[:101]


def decode(logits):
    symlog = logits.softmax(1) @ BINS
    return symlog.sign() * (symlog.abs().exp() - 1)


class Model(nn.Module):
    def __init__(self, agent):
        super().__init__()
        model = agent.planner.model
        for name in ("encoder", "dynamics"):
            mlp, norm, _ = getattr(model, name)
            last = nn.LayerNorm(16).double()
            last.weight.data, last.bias.data = norm.scale[0].double(), norm.shift[0].double()
            simnorm = nn.Unflatten(1, (2, 8)), nn.Softmax(2), nn.Flatten()
            setattr(self, name, nn.Sequential(rebuilt(mlp, activation=nn.Mish), last, *simnorm))
        for name in ("reward", "termination", "prior"):
            setattr(self, name, rebuilt(getattr(model, name), activation=nn.Mish))
        self.critics, self.targets = (
            nn.ModuleList(rebuilt(part, k, nn.Mish) for k in range(3)) for part in (model.critics, agent.targets)
        )

    def pi(self, z):
        mean, raw = self.prior(z).chunk(2, 1)
        normal = torch.distributions.Normal(mean, (-10 + 6 * (raw.tanh() + 1)).exp())
        sample = mean + normal.scale * torch.randn(mean.shape)
        return sample.tanh(), -ACTIONS * normal.log_prob(sample).sum(1)

    def pair(self, critics, z, action):
        return torch.stack([decode(critics[k](torch.cat([z, action], 1))) for k in torch.rand(3).argsort()[-2:]])


@given(st.floats(-3e4, 3e4, width=32))
def test_two_hot_splits_a_value_between_its_neighbours_and_decodes_to_it(value):
    encoded = two_hot(torch.tensor([value]))
    torch.testing.assert_close(encoded[0].double(), encode(value), atol=2e-5, rtol=0)
    assert from_bins(encoded.log()).item() == pytest.approx(np.clip(value, -22025.5, 22025.5), rel=1e-4, abs=1e-5)


def test_updates():
    agent = make(*SMALL.split(), f"agent.learning_rate={LR}", "agent.entropy_coef=0.01", "agent.max_grad_norm=0.5")
    shake(agent, 0.4)
    model, scale = Model(agent), 1.0
    rest = nn.ModuleList([model.dynamics, model.reward, model.termination, model.critics])
    adam = torch.optim.Adam([{"params": model.encoder.parameters(), "lr": 0.3 * LR}, {"params": rest.parameters()}], LR)
    prior_adam = torch.optim.Adam(model.prior.parameters(), LR, eps=1e-5)
    for _ in range(3):
        fields = [torch.randn(HORIZON, COUNT, *shape) for shape in ((ACTIONS,), (), (SIZE,))]
        ends = (torch.rand(HORIZON, COUNT) < 0.3).float()
        batch = Sequences(torch.randn(COUNT, SIZE), *fields, ends, torch.ones(HORIZON, COUNT))
        with torch.random.fork_rng(), mode(agent, training=True):
            logged = agent.update(batch, torch.tensor(0))
        obs, action, reward, next_obs, ended, _ = (field.double() for field in batch)

        with torch.no_grad():
            next_z = model.encoder(next_obs.flatten(0, 1))
            next_q = model.pair(model.targets, next_z, model.pi(next_z)[0]).amin(0).view(HORIZON, COUNT)
        y, next_z = reward + GAMMA * (1 - ended) * next_q, next_z.view(HORIZON, COUNT, -1)
        zs, losses = [model.encoder(obs)], torch.zeros(4, dtype=torch.float64)
        for t in range(HORIZON):
            joined = torch.cat([zs[t], action[t]], 1)
            zs.append(model.dynamics(joined))
            rewards, values = (torch.stack([encode(v) for v in row.tolist()]) for row in (reward[t], y[t]))
            terms = [
                0.5**t * mse_loss(zs[-1], next_z[t]),
                0.5**t * cross_entropy(model.reward(joined), rewards),
                0.5**t * sum(cross_entropy(critic(joined), values) for critic in model.critics) / 3,
                binary_cross_entropy(model.termination(zs[-1])[:, 0].sigmoid(), ended[t]),
            ]
            losses = losses + torch.stack(terms) / HORIZON
        descend(adam, losses @ losses.new_tensor([20, 0.1, 0.1, 1]), 0.5)

        z = torch.cat(zs).detach()
        new, entropy = model.pi(z)
        q = model.pair(model.critics, z, new).mean(0).view(-1, COUNT)
        scale = 0.99 * scale + 0.01 * max(1, np.subtract(*np.percentile(q[0].detach(), [95, 5])))
        gains = (q / scale + 0.01 * entropy.view(-1, COUNT)).mean(1)
        loss = descend(prior_adam, -sum(0.5**t * gain for t, gain in enumerate(gains)) / (HORIZON + 1), 0.5)
        track(model.targets, model.critics, 0.01)
        expected = [*losses.tolist(), loss, q[0].mean().item(), scale]
        assert [logged[name].item() for name in agent.metrics] == pytest.approx(expected, rel=1e-3)
    ours = agent.planner.model
    assert scale > 1
    assert_same_weights(ours.encoder[0], model.encoder, atol=2e-4)
    assert_same_weights(ours.dynamics[0], model.dynamics, atol=2e-4)
    assert_same_weights(ours.prior, model.prior, atol=2e-4)
    assert_same_weights(agent.targets, model.targets[2], 2)


def test_steps_beyond_an_episodes_end_teach_nothing():
    def learned(filler):
        agent = make(*SMALL.split())
        shake(agent)
        valid = (torch.arange(HORIZON)[:, None] <= torch.arange(COUNT) % HORIZON).float()
        fields = [torch.rand(HORIZON, COUNT, *shape) for shape in ((ACTIONS,), (), (SIZE,), ())]
        for field in fields:
            field[valid == 0] = filler
        agent.update(Sequences(torch.randn(COUNT, SIZE), *fields, valid), torch.tensor(0))
        return agent.state_dict()

    torch.testing.assert_close(learned(0.0), learned(0.9))


@pytest.mark.parametrize("explore", [False, True])
@torch.no_grad()
def test_planning_for_a_batch_is_mppi_for_each_environment(explore):
    search = "agent.num_samples=20 agent.num_elites=5 agent.num_pi_trajs=4 agent.iterations=3"
    agent = make(*SMALL.split(), *search.split())
    shake(agent, 0.4)
    obs, memory = torch.randn(2, SIZE), torch.rand(2, HORIZON * ACTIONS)
    ours = agent.planner.model
    ours.termination.biases[-1] -= ours.termination(ours.dynamics(torch.rand(99, 18))).median()  # so half end
    model = Model(agent)
    with torch.random.fork_rng():
        action, plan = agent.planner(obs, memory, explore)

    start = model.encoder(obs.double())
    z, suggested = start.repeat_interleave(4, 0), torch.zeros(2, 4, HORIZON, ACTIONS, dtype=torch.float64)
    for t in range(HORIZON):
        suggested[:, :, t] = model.pi(z)[0].view(2, 4, -1)
        z = model.dynamics(torch.cat([z, suggested[:, :, t].flatten(0, 1)], 1))
    mean, std = torch.zeros(2, HORIZON, ACTIONS, dtype=torch.float64), torch.full((2, HORIZON, ACTIONS), 2.0)
    mean[:, :-1] = memory.view(2, HORIZON, ACTIONS)[:, 1:]
    for _ in range(3):
        drawn = (mean[:, None] + std[:, None] * torch.randn(2, 16, HORIZON, ACTIONS)).clamp(-1, 1)
        plans, z = torch.cat([suggested, drawn], 1), start.repeat_interleave(20, 0)
        returns, alive = 0, torch.ones(40, dtype=torch.bool)
        for t in range(HORIZON):
            joined = torch.cat([z, plans[:, :, t].flatten(0, 1)], 1)
            returns, z = returns + GAMMA**t * alive * decode(model.reward(joined)), model.dynamics(joined)
            alive = alive & (model.termination(z)[:, 0].sigmoid() <= 0.5)
        returns = returns + GAMMA**HORIZON * alive * model.pair(model.critics, z, model.pi(z)[0]).mean(0)
        elites, weights = [], []
        for env, scores in enumerate(returns.view(2, 20)):
            best = scores.topk(5).indices  # plans that end after the same clamped action tie, and a sort picks others
            weight = (0.5 * (scores[best] - scores.max())).exp()
            elites.append(plans[env, best])
            weights.append(weight / weight.sum())
            mean[env] = torch.einsum("e,eha->ha", weights[-1], elites[-1])
            std[env] = torch.einsum("e,eha->ha", weights[-1], (elites[-1] - mean[env]) ** 2).sqrt().clamp(0.05, 2)
    chosen = (torch.stack(weights) / -torch.rand(2, 5).log()).argmax(1)  # a race of exponential clocks
    expected = torch.stack([elites[env][chosen[env], 0] for env in range(2)])
    expected = (expected + explore * std[:, 0] * torch.randn(2, ACTIONS)).clamp(-1, 1)
    torch.testing.assert_close((action.double(), plan.double()), (expected, mean.flatten(1)), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("network", "millions"), [("tdmpc2_1m", 1.2), ("tdmpc2_5m", 4.9)])
def test_the_published_sizes(network, millions):
    with torch.device("meta"):
        agent = make(f"network={network}", "agent.episodic=false", sizes=(17, 6))
    assert sum(p.numel() for p in agent.planner.parameters()) / 1e6 == pytest.approx(millions, abs=0.1)


def test_the_discount_and_the_iterations_follow_the_task():
    assert [make(*SMALL.split(), limit=limit).gamma for limit in (50, 500, 5000)] == [0.95, 0.99, 0.995]
    assert [make(*SMALL.split(), sizes=(3, size)).planner.search.iterations for size in (19, 20)] == [6, 8]


def test_a_plan_is_kept_for_the_next_step_and_dropped_with_its_episode():
    job = tiny(*custom("Counter"), "env.ends=[2,9]", "env.num_envs=2", "trainer.learning_starts=0", agent="tdmpc2")
    engine, kept = make_engine(job), []
    for iteration in range(3):
        engine.collect(iteration)
        kept.append(engine.learner.memory.any(1).tolist())
    assert kept == [[True, True], [False, True], [True, True]]


@pytest.mark.slow
def test_it_learns_a_tiny_task_by_planning():
    job = "total_steps=400 trainer.learning_starts=320 agent.batch_size=64 agent.learning_rate=1e-2 run_dir=run"
    job += " agent.num_samples=64 agent.iterations=3 agent.horizon=1 trainer.eval_episodes=20 trainer.eval_every=0"
    job += " replay.capacity=400 trainer.checkpoint_every=0"
    assert run(tiny(*custom("Match"), *job.split(), agent="tdmpc2"))["eval_return"] > -0.3
    assert load_policy("run")(torch.zeros(3, 1)).shape == (3, 1)


def test_evaluation_plans_as_training_does_and_only_leaves_out_the_last_noise():
    job = tiny("env.num_envs=2", "env.max_episode_steps=3", "trainer.learning_starts=0", agent="tdmpc2")
    engine = make_engine([*job, "agent.min_std=1e-3", "agent.max_std=1e-3", "network.dropout=0.5"])
    collector, policy = engine.collector, engine.learner.policy()
    shake(engine.learner.agent, 0.4)
    for _ in range(7):
        with torch.random.fork_rng(), torch.no_grad():
            evaluated = policy(collector.obs)
        collector.collect()
        policy.reset(collector.done)
        assert 0 < (collector.command - evaluated).abs().max() < 0.01
        assert torch.equal(policy._memory, engine.learner.memory)
