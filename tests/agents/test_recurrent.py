"""An off-policy agent's LSTM, and the windows that it is trained on."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import RNN, make_engine, play, run, tiny
from torch import nn

from noeira_cli import UsageError, load_agent, load_policy
from noeira_cli.agents.base import Problem
from noeira_cli.agents.recurrent import RecurrentEncoder
from noeira_cli.replay.base import Layout, Transitions
from noeira_cli.replay.experience import Experience
from noeira_cli.replay.uniform import UniformReplay
from noeira_cli.replay.windows import Windows

COPIES = 2
STEP = st.sampled_from(["on"] * 5 + ["terminated", "truncated", "diverged"])


def stored(steps, n_step, capacity, window):
    """An observation is [environment, time, time of its episode's start]."""
    layout = Layout(COPIES, 3, 1, window=window)
    experience, began = Experience(UniformReplay(layout, capacity, n_step), layout), torch.zeros(COPIES)
    for time, kinds in enumerate(steps):
        obs = torch.stack([torch.arange(COPIES), torch.full((COPIES,), time), began], 1)
        on, ended, diverged = (torch.tensor([k == kind for k in kinds]) for kind in ("on", "terminated", "diverged"))
        after = obs + torch.tensor([0, 1, 0])
        experience.add(Transitions(obs, torch.zeros(COPIES, 1), torch.ones(COPIES), after, ended, ~on, ~diverged))
        began = torch.where(on, began, time + 1)
    return experience


def sampled(experience, count):
    batch, _, _, starts = experience.sample(count, 0.9, torch.tensor(0))
    return Windows(*(field.unflatten(0, starts.shape) for field in batch), starts)


@given(st.lists(st.tuples(STEP, STEP), min_size=4, max_size=20), st.integers(1, 3), st.integers(2, 40))
def test_a_window_is_one_environments_steps_in_order_with_each_episodes_start(steps, n_step, capacity):
    experience = stored([("on", "on"), *steps], n_step, capacity, window=4)
    kept = {tuple(row) for row in experience.replay.saved_tensors()[0][:, :2].tolist()}
    windows = sampled(experience, 12)
    for obs, weight, starts in zip(windows.obs.tolist(), windows.weight.tolist(), windows.starts.tolist(), strict=True):
        env, last = obs[-1][:2]
        times = sorted(time for other, time in kept if other == env and time <= last)[-len(obs) :]
        assert weight == [0] * (len(obs) - len(times)) + [1] * len(times)
        assert [row[:2] for row in obs[-len(times) :]] == [[env, time] for time in times]
        assert starts[-len(times) + 1 :][: len(times) - 1] == [t == began for _, t, began in obs[-len(times) :][1:]]
        assert len(times) == len(obs) or starts[-len(times)]


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_windows_features_are_torchs_lstm_over_the_episode_so_far(n_step):
    torch.manual_seed(0)
    ends = ["on", "on", "on", "truncated", "on", "terminated", "on", "diverged", "on", "on", "on", "on", "terminated"]
    experience = stored(list(zip(ends * 3, ends[::-1] * 3, strict=True)), n_step, 100, window=5 + 3)
    encoder, lstm = RecurrentEncoder(Problem(3, 1), None, 4, horizon=3, burn_in=5), nn.LSTM(3, 4).double()
    encoder.lstm.from_input.weights[0].data *= 0.05
    for part, ours in (("ih", encoder.lstm.from_input), ("hh", encoder.lstm.from_hidden)):
        getattr(lstm, f"weight_{part}_l0").data = ours.weights[0].detach().T.double().contiguous()
        getattr(lstm, f"bias_{part}_l0").data = ours.biases[0].data.normal_()[0].double()
    batch = encoder.encode(sampled(experience, 40))
    for features in torch.cat([batch.obs, batch.next_obs])[batch.weight.repeat(2) > 0].detach().double():
        env, time, began = features[:3].tolist()
        history = torch.tensor([[env, step, began] for step in range(int(began), int(time) + 1)], dtype=torch.float64)
        torch.testing.assert_close(features[3:], lstm(history)[0][-1], atol=1e-5, rtol=0)
    assert batch.obs.requires_grad and not batch.next_obs.requires_grad


@pytest.mark.parametrize("agent", ["sac", "td3", "dqn"])
def test_the_lstm_learns_and_a_policy_remembers_until_it_is_reset(agent):
    job = tiny(*RNN.split(), "total_steps=80", agent=agent)
    run([*job, "run_dir=run"])
    trained, fresh = load_agent("run"), make_engine(job).learner.agent
    assert not trained.recurrence.lstm.from_hidden.weights[0].equal(fresh.recurrence.lstm.from_hidden.weights[0])
    policy, memory = load_policy("run"), torch.zeros(2, 12)
    for obs in torch.randn(3, 2, policy.observation_size):
        policy(obs), trained.act(obs, torch.tensor(0), memory)
    torch.testing.assert_close(policy._memory, memory.detach())
    policy.reset([True, False])
    assert policy._memory.any(1).tolist() == [False, True]


def test_the_memory_is_cleared_where_an_episode_ends():
    engine = make_engine(tiny(*RNN.split(), "trainer.learning_starts=0", "env.max_episode_steps=3"))
    assert play(engine, 2)["learner.memory"].all()
    assert not play(engine, 1)["learner.memory"].any()


def test_a_batch_is_whole_sequences():
    with pytest.raises(UsageError, match=r"multiple of agent\.bptt_horizon"):
        run(tiny("agent.use_rnn=true", "agent.bptt_horizon=5"))
