"""`env.history`: what an agent is given in training is what its policy and its exports work out for themselves."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from support import PENDULUM_DATA, hosted, make_engine, play, resumed_equals_whole, run, tiny

from noeira_cli import ObservationGroups, UsageError, load_config, load_policy
from noeira_cli.export.run_bin import BinPolicy
from noeira_cli.spaces.observations import Observations


@given(st.integers(1, 4), st.lists(st.booleans(), min_size=1, max_size=9))
def test_the_actors_latest_observations_come_oldest_first_and_the_critics_once(length, restarts):
    space = ObservationGroups({"seen": Box(0, 1, (2,)), "hidden": Box(0, 1, (1,))}, critic_only=["hidden"])
    inputs, episode = Observations.of(space)._replace(history=length), []
    past = torch.zeros(1, inputs.past_size)
    for step, restart in enumerate(restarts):
        if restart or not episode:
            past, episode = torch.zeros_like(past), [[step, -step]] * length
        episode = [*episode[1:], [step, -step]]
        row, past = inputs.remember(torch.tensor([[step, -step, 0.5]]), past)
        assert row.tolist() == [[*np.ravel(episode), 0.5]]


@pytest.mark.parametrize("more", [[], [f"dataset={PENDULUM_DATA}"]], ids=["played", "from data"])
def test_a_replay_holds_whole_histories_that_start_afresh_with_each_episode(more):
    engine = make_engine(tiny("env.history=3", *more))
    play(engine, 30)
    batch = engine.learner.own.sample(3000, 0.99, engine.learner.step).batch
    assert batch.obs.shape[1] == 9 and batch.obs[:, 3:].equal(batch.next_obs[:, :6])
    is_first = (batch.obs[:, :3] == batch.obs[:, 6:]).all(1)
    assert is_first.float().mean() == pytest.approx(5 / 53 if more else 12 / 120, abs=0.03)
    if not more:  # the pendulum turns by at most 0.4 in a step, and a reset would show as a jump
        assert (batch.obs[:, :2] - batch.obs[:, 3:5]).norm(dim=1).max() <= 0.4


@pytest.mark.parametrize(
    ("agent", "more"), [("ppo", ["env=pendulum", "agent.use_rnn=true", "agent.rnn_size=4"]), ("td3", [])]
)
def test_it_resumes_and_its_exports_remember_by_themselves(cli, agent, more):
    resumed_equals_whole(tiny("env.history=3", *more, agent=agent))
    assert cli("export", "checkpoint=whole", "format=bin")[0] == 0
    exported, policy, state = BinPolicy("policy.bin"), load_policy("whole"), None
    for obs in torch.randn(4, 2, 3):
        action, state = exported(obs.numpy(), state)
        np.testing.assert_allclose(action, policy(obs), atol=1e-5)
    policy.reset()
    assert not np.allclose(action, policy(obs), atol=1e-5)


def test_ppos_rollout_is_what_its_policy_sees():
    engine = make_engine(tiny("env=pendulum", "env.history=2", "network.normalize_obs=false", agent="ppo"))
    play(engine, 5)
    seen = engine.learner.replay.obs
    assert seen[:, 0, :3].equal(seen[:, 0, 3:]) and seen[:, 1:5, :3].equal(seen[:, :4, 3:])


@pytest.mark.parametrize(
    ("job", "agent"),
    [(["env=tag"], "ppo"), (["env=gymnasium", "env.id=Taxi-v4", "env.workers=0"], "dqn"), ([], "tdmpc2")],
)
def test_it_works_with_many_agents_masks_and_planning(job, agent):
    assert np.isfinite(run(tiny(*job, "env.history=2", "total_steps=80", agent=agent))["eval_return"])


def test_frames_are_stacked_as_far_as_the_vectors():
    engine = make_engine(tiny(*hosted("Screen"), "network=cnn", "env.history=2", agent="dqn"))
    play(engine, 14)
    assert engine.learner.inputs.frame_stack == 2 and engine.learner.take_means()["critic_loss"] > 0


def test_a_task_that_takes_a_history_of_its_own_keeps_it():
    Path("mine.py").write_text(
        "from noeira_cli.envs.tasks.classic import Pendulum\n"
        "class Mine(Pendulum):\n"
        "    def __init__(self, num_envs, history=1):\n"
        "        super().__init__(num_envs)\n"
    )
    assert make_engine(tiny("env.task=mine.py:Mine", "env=pendulum", "env.history=3")).learner.inputs.history == 1
    with pytest.raises(UsageError, match=r"env.history must be a whole number at least 1"):
        load_config(["env=pendulum", "env.history=0"])
