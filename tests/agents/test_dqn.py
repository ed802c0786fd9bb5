import copy
import functools

import pytest
import torch
from support import custom, run

from noeira_cli import load_policy
from noeira_cli.agents.base import Problem
from noeira_cli.agents.dqn import DQN
from noeira_cli.networks.factory import Networks
from noeira_cli.networks.mlp import MLP
from noeira_cli.replay.uniform import Batch

NETWORKS = Networks(*[functools.partial(MLP, hidden=[8])] * 2)
PROBLEM = Problem(3, 2, choices=(2, 3))


@pytest.mark.parametrize(("double", "dueling"), [(False, False), (True, False), (True, True)])
def test_updates_match_a_loop_over_transitions_with_torchs_optimiser(double, dueling):
    torch.manual_seed(0)
    agent = DQN(PROBLEM, NETWORKS, 0.05, target_every=3, max_grad_norm=0.3, double=double, dueling=dueling)
    online = copy.deepcopy(agent.policy.values[0] if dueling else agent.policy.values).double()
    adam = torch.optim.Adam(online.parameters(), lr=0.05)

    def q(network, obs):
        out = network(obs[None])[0]
        return (out[0] + out[1:] - out[1:].mean() if dueling else out).view(2, 3)

    for index in range(7):
        if index % 3 == 0:
            target = copy.deepcopy(online)
        actions = torch.stack([torch.randint(2, (16,)), torch.randint(3, (16,))], dim=1).float()
        discounts = 0.9 * (torch.rand(16) > 0.3)
        batch = Batch(torch.randn(16, 3), actions, 2 * torch.randn(16), torch.randn(16, 3), discounts, torch.rand(16))
        loss = 0
        for obs, action, reward, next_obs, discount, weight in zip(*(field.double() for field in batch), strict=True):
            best = q(online if double else target, next_obs).argmax()
            y = reward + discount * q(target, next_obs).flatten()[best].item()
            error = (q(online, obs)[int(action[0]), int(action[1])] - y).abs()
            loss += weight * (error**2 / 2 if error < 1 else error - 0.5) / 16
        adam.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(online.parameters(), 0.3)
        adam.step()
        assert agent.update(batch, torch.tensor(0))["critic_loss"].item() == pytest.approx(loss.item(), rel=1e-4)
    for ours, theirs in zip(agent.policy.parameters(), online.parameters(), strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("step", "epsilon"), [(0, 1.0), (50, 0.6), (500, 0.2)])
def test_exploration_follows_its_schedule(step, epsilon):
    torch.manual_seed(0)
    agent, obs = DQN(PROBLEM, NETWORKS, epsilon=[(0, 1.0), (100, 0.2)]), torch.randn(20_000, 3)
    departures = (agent.act(obs, torch.tensor(step), None) != agent.greedy()(obs)).any(1).float().mean()
    assert departures == pytest.approx(epsilon * 5 / 6, abs=0.015)


def test_it_learns_multi_discrete_actions():
    job = "agent=dqn total_steps=1280 trainer.learning_starts=320 trainer.updates_per_step=10 network.hidden=[32]"
    run([*custom("Pair"), *job.split(), "agent.critic_lr=1e-2", "run_dir=run", "device=cpu"])
    assert load_policy("run")(torch.tensor([[-0.6], [0.6]])).tolist() == [[5, 2], [6, 2]]
