"""PPO against plain loops: the advantage, what is collected, and whole updates in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_same_weights, descend, rebuilt
from support import LSTM, PUFFER, ROOT, assert_same, custom, last, make_engine, play, run, tiny
from torch import nn

from noeira_cli import UsageError, compute_advantage, load_policy
from noeira_cli.agents.ppo import minibatch_sizes, rollout_sizes
from noeira_cli.system.randomness import stream

RECALL = custom("CueRecall", ROOT / "examples/cue_recall.py")


def test_the_advantage_of_the_worked_example():
    values, rewards, ratios = torch.tensor([[[1.0, 2, 3]], [[0, 1, 1]], [[0.5, 2, 1]]])
    advantage = compute_advantage(values, rewards, torch.zeros(1, 3), ratios, gamma=0.9, gae_lambda=0.8)
    torch.testing.assert_close(advantage, torch.tensor([[1.512, 1.7, 0]]))
    with pytest.raises(UsageError, match="one shape"):
        compute_advantage(values, rewards[:, 1:], ratios)


@given(st.integers(1, 40), st.floats(0, 1), st.floats(0, 1), st.floats(0, 3), st.floats(0, 3))
def test_the_advantage_is_a_plain_loop(steps, gamma, gae_lambda, rho_clip, c_clip):
    torch.manual_seed(steps)
    values, rewards, ratios = torch.randn(3, 2, steps, dtype=torch.float64)
    ratios, dones, expected = ratios.exp(), torch.rand(2, steps) < 0.2, torch.zeros(2, steps, dtype=torch.float64)
    for row in range(2):
        for t in reversed(range(steps - 1)):
            going = gamma * (not dones[row, t + 1])
            delta = min(ratios[row, t], rho_clip) * (rewards[row, t + 1] + going * values[row, t + 1] - values[row, t])
            expected[row, t] = delta + going * gae_lambda * min(ratios[row, t], c_clip) * expected[row, t + 1]
    torch.testing.assert_close(
        compute_advantage(values, rewards, dones, ratios, gamma, gae_lambda, rho_clip, c_clip), expected
    )


def test_either_size_can_be_auto():
    assert [rollout_sizes(8, *sizes) for sizes in (("auto", 16), (256, "auto"), (256, 16))] == [
        (16, 16),
        (32, 32),
        (32, 16),
    ]


@given(st.integers(1, 500), st.integers(1, 64), st.integers(64, 999))
def test_an_automatic_minibatch_always_fits(segments, piece, most):
    pieces, chunks = minibatch_sizes(segments * piece, piece, "auto", most)
    assert 0 < pieces <= segments and pieces % chunks == 0 and pieces // chunks * piece <= most


def collected(*job):
    """An engine whose rollout is full, and that rollout's fields."""
    engine = make_engine(tiny(*job, agent="ppo"))
    rollout = engine.learner.replay
    for iteration in range(rollout.layout.span):
        engine.collect(iteration)
    return engine, rollout.fields(rollout.records)


@torch.no_grad()
def test_a_time_limit_bootstraps_from_the_final_observation_and_a_termination_does_not():
    job = "env.ends=[2,9] env.num_envs=2 env.max_episode_steps=3 network.normalize_obs=false agent.gae_lambda=1"
    engine, record = collected(*custom("Counter"), *job.split(), "agent.normalize_reward=false", "agent.gamma=0.5")
    engine.learner.begin()
    returns = engine.learner.minibatches.advantage + record.value
    beyond = engine.learner.agent.value(torch.tensor([[3.0]]), None).item()
    assert abs(beyond) > 0.01
    torch.testing.assert_close(returns[0], torch.tensor([1.5, 1] * 3))
    torch.testing.assert_close(returns[1], torch.tensor([1.75 + beyond / 8, 1.5 + beyond / 4, 1 + beyond / 2] * 2))


def test_rewards_are_scaled_by_the_deviation_of_the_discounted_return_and_not_clamped():
    job = [*custom("Counter"), "env.ends=[4]", "agent.gamma=0.5"]
    engine, record = collected(*job)
    seen = np.array([1, 1.5, 1.75, 1.875, 1, 1.5])
    assert record.reward[0, -1].item() == pytest.approx(1 / seen.std(), rel=1e-3)
    assert "reward_normaliser.variance" in engine.learner.agent.state_dict()
    assert collected("env=pendulum", "agent.normalize_reward=false")[1].reward.min() < -5


@pytest.mark.parametrize("corrected", [False, True])
def test_updates_match_a_float64_derivation(corrected):
    """Textbook PPO, and PufferLib's loop with V-trace, priorities and a moving value anchor."""
    job = "env=pendulum env.max_episode_steps=4 agent.ent_coef=0.1 agent.learning_rate=0.02 agent.min_lr_ratio=0.2"
    job += " agent.bptt_horizon=3 agent.batch_size=24 agent.gamma=0.9 agent.gae_lambda=0.8"
    job += " agent.vf_coef=2 agent.clip_coef=0.05"
    job += f" {PUFFER} agent.vtrace_c_clip=0.9 agent.vf_clip_coef=0.05 agent.optimizer=adam" * corrected
    engine, _ = collected(*job.split())
    for iteration in range(6, 18):  # on to the third of the run's 10 rollouts
        engine.collect(iteration)
    learner = engine.learner
    network, record = learner.agent.policy.network, learner.replay.fields(learner.replay.records.double())
    actor, critic = (rebuilt(part, activation=nn.Tanh) for part in (network.actor, network.critic))
    log_std = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    lr = 0.02 * (0.2 + 0.8 * (1 + math.cos(math.pi * 2 / 10)) / 2)
    adam = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_std], lr, eps=1e-5)
    obs, value, ratios = learner.replay.obs.double(), record.value.clone(), torch.ones(4, 6, dtype=torch.float64)

    def estimate():
        advantage = torch.zeros(4, 7, dtype=torch.float64)
        for env in range(4):
            for t in reversed(range(6)):
                ended = record.done[env, t] or t == 5
                delta = record.reward[env, t] + 0.9 * (record.next_value[env, t] if ended else value[env, t + 1])
                rho, c = (min(ratios[env, t], 1), min(ratios[env, t], 0.9)) if corrected else (1, 1)
                advantage[env, t] = rho * (delta - value[env, t]) + (not ended) * 0.9 * 0.8 * c * advantage[env, t + 1]
        return advantage[:, :6].flatten()

    advantage, seen = estimate(), []
    explained = 1 - advantage.var() / (advantage + value.flatten()).var()
    with stream(0, "replay"):
        for index in range(4):
            if corrected:
                advantage = estimate()
                priority = advantage.view(8, 3).abs().sum(1) ** 0.8
                chance = (priority + 1e-6) / (priority.sum() + 1e-6)
                segments = (chance / -torch.rand(8).log()).topk(4).indices
                rows = (3 * segments[:, None] + torch.arange(3)).flatten()
                weight = (8 * chance[rows // 3]) ** -(0.2 + 0.8 * 0.8 * 2 / 10)
            else:
                if index % 2 == 0:
                    order = torch.randperm(24)
                rows, weight = order.chunk(2)[index % 2], 1
            old, own = value.view(-1)[rows], advantage[rows]
            target, own = own + old, weight * (own - own.mean()) / (own.std() + 1e-8)
            normal = torch.distributions.Normal(actor(obs.view(24, 3)[rows])[:, 0], log_std.exp())
            ratio = (normal.log_prob(record.action.flatten()[rows]) - record.log_prob.flatten()[rows]).exp()
            new = critic(obs.view(24, 3)[rows])[:, 0]
            held = old + (new - old).clamp(-0.05, 0.05) if corrected else new
            terms = [
                torch.maximum(-own * ratio, -own * ratio.clamp(0.95, 1.05)).mean(),
                torch.maximum((new - target) ** 2, (held - target) ** 2).mean() / 2,
                normal.entropy().mean(),
                (ratio - 1 - ratio.log()).mean(),
                ((ratio - 1).abs() > 0.05).double().mean(),
            ]
            descend(adam, terms[0] + 2 * terms[1] - 0.1 * terms[2], 0.5)
            seen.append([term.item() for term in terms])
            if corrected:
                ratios.view(-1)[rows], value.view(-1)[rows] = ratio.detach(), new.detach()

    assert engine.learn(17, 0) == 4
    expected = [*np.mean(seen, axis=0), explained.item(), lr]
    assert list(learner.take_means().values()) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert expected[4] > 0  # some ratios were clipped
    assert_same_weights(network.actor, actor, atol=1e-4)
    assert_same_weights(network.critic, critic, atol=1e-4)


@pytest.mark.parametrize("job", ["env=cartpole", f"env=pendulum {LSTM} {PUFFER}", " ".join(custom("Market"))])
def test_accumulation_equals_one_large_minibatch_and_offloading_changes_nothing(job):
    def learned(*more):
        state = play(make_engine(tiny(*job.split(), *more, agent="ppo")), 13)
        return {name: tensor for name, tensor in state.items() if ".agent." in name}

    whole = learned()
    torch.testing.assert_close(learned("agent.max_minibatch_size=3"), whole, atol=2e-5, rtol=1e-4)
    assert_same(learned("agent.cpu_offload=true"), whole)


def test_training_replays_the_lstm_as_it_was_run_in_collection():
    """Segments start in mid-episode, and episodes end in mid-segment. Any slip would move a ratio from 1."""
    job = [*custom("Counter"), "env.ends=[2,4,5,9]", *LSTM.split(), "agent.minibatch_size=24"]
    engine, _ = collected(*job)
    for iteration in range(6, 12):
        engine.collect(iteration)
    learner = engine.learner
    assert learner.memory.any(1).tolist() == [False, False, True, True]
    learner.begin()
    learner.minibatches.shuffle()
    learner.draw()
    chunk = learner.minibatches.chunk()
    _, _, ratio, value = learner.agent.loss(chunk, learner.step)
    assert chunk.memory.any() and chunk.done[:, :-1].any()
    torch.testing.assert_close((ratio, value), (torch.ones(8, 3), chunk.value))


def test_a_minibatch_that_does_not_divide_the_batch_loses_no_updates():
    names, count = make_engine(tiny("agent.minibatch_size=14", "agent.update_epochs=10", agent="ppo")).learner.due_work(
        5, 0
    )
    assert (count, names.count("update"), names.count("shuffle")) == (17, 17, 10)


def test_a_schedule_is_not_annealed_again():
    assert run(tiny("agent.learning_rate=[[0,1e-3],[9,5e-4]]", agent="ppo"))["rows"][-1][
        "learning_rate"
    ] == pytest.approx(5e-4)


def test_a_diverged_step_is_left_out():
    engine, record = collected(*custom("Explodes"))
    assert record.valid.sum(1).tolist() == [4, 6, 6, 6]
    engine.learn(5, 0)
    engine.learner.check_finite()


LEARN = "agent=ppo device=cpu env.num_envs=64 agent.learning_rate=1e-2 agent.update_epochs=2"
LEARN += " network.hidden=[16] run_dir=run"


def test_it_learns_multi_discrete_and_continuous_actions_in_the_tasks_units():
    job = [*LEARN.split(), "agent.bptt_horizon=4", "total_steps=8000"]
    run([*custom("Pair"), *job])
    assert load_policy("run")(torch.tensor([[-0.6], [0.6]])).tolist() == [[5, 2], [6, 2]]
    assert run([*custom("Match"), *job, "run_dir=other"])["eval_return"] > -0.15
    assert last("other")["state"]["learner.agent.normaliser.variance"].item() == pytest.approx(1 / 3, rel=0.05)


@pytest.mark.slow
def test_an_lstm_recalls_a_cue_and_an_mlp_cannot():
    job = [*RECALL, *LEARN.split(), "env.delay=2", "env.cues=2", "agent.bptt_horizon=6", "total_steps=12000"]
    job.append("trainer.eval_episodes=64")
    assert run([*job, "agent.use_rnn=true", "agent.rnn_size=16"])["eval_return"] == 1
    assert run([*job, "run_dir=mlp"])["eval_return"] < 0.7
    policy = load_policy("run")
    cues, blank, asked = torch.eye(3)[:2], torch.zeros(2, 3), torch.eye(3)[[2, 2]]
    assert [policy(obs) for obs in (cues, blank, asked)][-1].tolist() == [0, 1]
    policy.reset(torch.tensor([True, True]))
    assert len(set(policy(asked).tolist())) == 1


def test_settings_for_a_replay_are_said_to_be_ignored(capsys):
    run(tiny("replay.capacity=9", "trainer.learning_starts=100", "total_steps=24", agent="ppo"))
    assert "ignores replay.capacity and trainer.learning_starts" in capsys.readouterr().err
