"""SAC's update against numpy in float64, with every gradient derived by hand."""

import functools

import numpy as np
import pytest
import torch

from noeira_cli.agents.base import Problem
from noeira_cli.agents.sac import SAC
from noeira_cli.networks.factory import Networks
from noeira_cli.networks.mlp import MLP
from noeira_cli.replay.uniform import Batch

SIZE, ACTIONS, COUNT = 5, 3, 32
GAMMA, TAU, ACTOR_LR, CRITIC_LR, ALPHA_LR = 0.9, 0.1, 1e-2, 2e-2, 3e-2


def layers(mlp, member=None):
    pick = (lambda x: x) if member is None else (lambda x: x[member])
    pairs = zip(mlp.weights, mlp.biases, strict=True)
    return [pick(tensor.detach().double().numpy()).copy() for pair in pairs for tensor in pair]


def forward(net, x):
    """The output, and a function from its gradient to those of the input and the parameters."""
    inputs = []
    for index in range(0, len(net), 2):
        inputs.append(np.maximum(x, 0) if index else x)
        x = inputs[-1] @ net[index] + net[index + 1]

    def backward(gradient):
        gradients = []
        for index in reversed(range(len(inputs))):
            gradients[:0] = [inputs[index].T @ gradient, gradient.sum(0, keepdims=True)]
            gradient = (gradient @ net[2 * index].T) * (inputs[index] > 0 if index else 1)
        return gradient, gradients

    return x, backward


class NumpyAdam:
    def __init__(self, parameters, lr):
        self.parameters, self.lr, self.t = parameters, lr, 0
        self.m, self.v = [0 * p for p in parameters], [0 * p for p in parameters]

    def step(self, gradients):
        self.t += 1
        for p, g, m, v in zip(self.parameters, gradients, self.m, self.v, strict=True):
            m[:], v[:] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            p -= self.lr * m / (1 - 0.9**self.t) / (np.sqrt(v / (1 - 0.999**self.t)) + 1e-8)


def policy(actor, obs, noise):
    out, backward = forward(actor, obs)
    mean, std = out[:, :ACTIONS], np.exp(out[:, ACTIONS:])
    raw = mean + std * noise
    density = np.exp(-((raw - mean) ** 2) / (2 * std**2)) / (std * np.sqrt(2 * np.pi))
    action = np.tanh(raw)
    return action, np.log(density / (1 - action**2)).sum(1), std, backward


def test_updates_match_a_float64_derivation():
    torch.manual_seed(0)
    network = functools.partial(MLP, hidden=[8, 7])
    agent = SAC(Problem(SIZE, ACTIONS), Networks(network, network), ACTOR_LR, CRITIC_LR, ALPHA_LR, GAMMA, TAU)
    for parameter in agent.targets.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    actor, log_alpha = layers(agent.actor.body), np.log([0.2])
    critics, targets = ([layers(module, k) for k in range(2)] for module in (agent.critics, agent.targets))
    actor_adam, alpha_adam = NumpyAdam(actor, ACTOR_LR), NumpyAdam([log_alpha], ALPHA_LR)
    critic_adams = [NumpyAdam(critic, CRITIC_LR) for critic in critics]

    for seed in range(3):
        shapes = [(SIZE,), (ACTIONS,), (), (SIZE,)]
        batch = Batch(*(torch.randn(COUNT, *shape) for shape in shapes), GAMMA * (torch.rand(COUNT) > 0.3))
        obs, taken, reward, next_obs, discount = (field.double().numpy() for field in batch[:5])
        torch.manual_seed(seed)
        next_noise, noise = (torch.randn(COUNT, ACTIONS).double().numpy() for _ in range(2))
        torch.manual_seed(seed)
        logged = agent.update(batch, torch.tensor(0))

        alpha = np.exp(log_alpha[0])
        next_action, next_log_prob, _, _ = policy(actor, next_obs, next_noise)
        next_q = np.minimum(*(forward(target, np.hstack([next_obs, next_action]))[0][:, 0] for target in targets))
        y = reward + discount * (next_q - alpha * next_log_prob)
        critic_loss = mean_q = 0
        for critic, adam in zip(critics, critic_adams, strict=True):
            q, backward = forward(critic, np.hstack([obs, taken]))
            critic_loss, mean_q = critic_loss + np.mean((q[:, 0] - y) ** 2) / 2, mean_q + q.mean() / 2
            adam.step(backward((q - y[:, None]) / COUNT)[1])

        action, log_prob, std, actor_backward = policy(actor, obs, noise)
        (q1, back1), (q2, back2) = (forward(critic, np.hstack([obs, action])) for critic in critics)
        dq_daction = (back1(1.0 * (q1 < q2))[0] + back2(1.0 * (q1 >= q2))[0])[:, SIZE:]
        d_raw = alpha * 2 * action - dq_daction * (1 - action**2)
        actor_adam.step(actor_backward(np.hstack([d_raw, d_raw * std * noise - alpha]) / COUNT)[1])
        alpha_adam.step([-np.mean(log_prob - ACTIONS, keepdims=True)])
        for target, critic in zip(targets, critics, strict=True):
            target[:] = [(1 - TAU) * old + TAU * new for old, new in zip(target, critic, strict=True)]

        policy_loss = np.mean(alpha * log_prob - np.minimum(q1, q2)[:, 0])
        expected = [critic_loss, policy_loss, alpha, mean_q, -log_prob.mean()]
        assert [logged[name].item() for name in SAC.metrics] == pytest.approx(expected, rel=1e-4, abs=1e-6)

    ours = [layers(agent.actor.body), *(layers(m, k) for m in (agent.critics, agent.targets) for k in range(2))]
    for net, reference in zip(ours, [actor, *critics, *targets], strict=True):
        for tensor, wanted in zip(net, reference, strict=True):
            np.testing.assert_allclose(tensor, wanted, atol=2e-5)
    assert agent.alpha.log_alpha.item() == pytest.approx(log_alpha[0], abs=1e-6)
    # Adam's steps barely depend on a gradient's scale, so its moments are compared too.
    np.testing.assert_allclose(agent.actor_adam.mean_0, actor_adam.m[0], atol=1e-6)
    np.testing.assert_allclose(agent.critic_adam.mean_0[1], critic_adams[1].m[0], atol=1e-6)
