"""Hindsight experience replay."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import ROOT, custom, hosted, make_engine, play, resumed_equals_whole, run, tiny

from noeira_cli.envs.hosted import infos
from noeira_cli.errors import UsageError
from noeira_cli.replay.base import Goals, Layout, Transitions
from noeira_cli.replay.hindsight import HindsightReplay

FILE = ROOT / "tests" / "hosted_envs.py"
FLIPS = tiny(*hosted("Flips"), "replay=her", agent="dqn")
STEP = torch.tensor(0)


def filled(endings, length, on_device=True, **settings):
    """Two environments, whose achieved goal is 100 × the environment + the time, and whose real goal is -1."""
    replay = HindsightReplay(Layout(2, 2, 1), 2 * length + 1, **settings)
    replay.connect(Goals(1, 0, (1,), lambda got, want: (got - want)[:, 0], on_device, torch.device("cpu")), 1, 2_000)
    for time, done in enumerate(endings):
        obs, done = torch.tensor([[-1.0, time], [-1.0, 100 + time]]), torch.tensor(done)
        next_obs = obs + torch.tensor([0, 1])
        replay.add(Transitions(obs, torch.zeros(2, 1), next_obs[:, 1] + 1, next_obs, done, done, done | True))
    return replay


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=30), st.booleans(), st.booleans())
def test_goals_are_those_that_the_same_episode_went_on_to_achieve(endings, final, on_device):
    endings = [tuple(done or time % 5 == 4 for done in both) for time, both in enumerate(endings)]
    replay = filled(endings, 5, on_device, strategy="final" if final else "future")
    expected = set()
    for env in (0, 1):
        for time in range(max(0, len(endings) - 5), len(endings)):
            end = next((later for later in range(time, len(endings)) if endings[later][env]), len(endings) - 1)
            goals = [-1, *(100 * env + later + 1 for later in range(end if final else time, end + 1))]
            expected |= {(100 * env + time, goal) for goal in goals}
    torch.manual_seed(0)
    on_device or replay.stage()
    batch, _ = replay.sample(2_000, 0.9, STEP)
    assert {(achieved, goal) for goal, achieved in batch.obs.tolist()} == expected
    assert torch.equal(batch.next_obs, batch.obs + torch.tensor([0, 1]))
    assert torch.equal(batch.reward, batch.next_obs[:, 1] - batch.obs[:, 0])
    assert (batch.obs[:, 0] == -1).float().mean() == pytest.approx(0.2, abs=0.04)


def test_a_diverged_step_has_no_weight():
    replay, no = filled([], 5), torch.tensor([False, False])
    obs = torch.tensor([[0.0, 0], [0, 1]])
    replay.add(Transitions(obs, obs[:, :1], obs[:, 0], obs, no, ~no, torch.tensor([False, True])))
    batch, _ = replay.sample(50, 0.9, STEP)
    assert torch.equal(batch.weight, batch.obs[:, 1])


@pytest.mark.parametrize(
    ("more", "on_host"),
    [([], True), (["env.kwargs.batches=false"], True), ([f"replay.reward={FILE}:flips_reward"], False)],
)
def test_a_gymnasium_environments_goals_are_rewarded_by_it_or_by_a_torch_function(more, on_host):
    engine = make_engine([*FLIPS, *more])
    play(engine, 15)
    assert ("relabel" in engine.kernels) == on_host
    batch, _ = engine.learner.replay.sample(16, 0.9, STEP)
    assert batch.reward.unique().tolist() == [-1, 0]
    assert torch.equal(batch.reward == 0, (batch.next_obs[:, :4] == batch.next_obs[:, 4:8]).all(1))


def test_relabelling_through_the_environment_resumes_exactly():
    resumed_equals_whole(FLIPS)


def test_a_reward_that_a_wrapper_changes_is_reported(capsys):
    run([*FLIPS, "total_steps=80"])
    assert capsys.readouterr().err == ""
    run([*FLIPS, "total_steps=80", f"env.wrappers=[{{_target_:{FILE}:Scaled,by:2}}]"])
    assert "compute_reward does not give the rewards that step gave" in capsys.readouterr().err


@pytest.mark.slow
def test_hindsight_solves_bit_flipping_and_plain_replay_does_not():
    job = [
        *custom("Bits"),
        "env.bits=12",
        "agent=dqn",
        "agent.gamma=0.9",
        "agent.critic_lr=1e-3",
        "network.hidden=[128]",
    ]
    job += ["total_steps=30_000", "trainer.updates_per_step=8", "trainer.eval_every=0", "trainer.eval_episodes=100"]
    assert run([*job, "replay=her"])["eval_success_rate"] > 0.9
    assert run(job)["eval_success_rate"] < 0.3


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (["env=cartpole"], "needs a Dict observation with an achieved_goal"),
        ([*hosted("Flips"), "replay.capacity=500"], "Raise replay.capacity to 8,000"),
        ([*hosted("Flips"), f"replay.reward={FILE}:short_walk"], "replay.reward(achieved, desired) failed on tensors"),
    ],
)
def test_a_task_that_cannot_be_relabelled_is_refused(cli, job, message):
    status, _, err = cli("train", *job, "agent=dqn", "replay=her")
    assert status == 2
    assert message in err


def corridor(*more):
    """Play, and return a large relabelled batch with whether each row reached its goal and whether it tripped."""
    engine = make_engine(tiny(*hosted("Corridor"), "replay=her", "agent.batch_size=128", *more, agent="dqn"))
    play(engine, 45)  # past the end of the ring
    batch, _ = engine.learner.replay.sample(128, 0.9, STEP)
    return batch, batch.next_obs[:, 0] == batch.next_obs[:, 1], batch.next_obs[:, 2] == 1


@pytest.mark.parametrize("ends", [True, False])
@pytest.mark.parametrize(
    "how", ["env.kwargs.says=ending", "env.kwargs.says=nothing", f"replay.reward={FILE}:flips_reward"]
)
def test_a_relabelled_transition_ends_where_the_environment_would_have(ends, how):
    batch, reached, tripped = corridor(f"env.kwargs.ends={ends}", how)
    assert (reached & ~tripped).any() and (tripped & ~reached).any()
    expected = tripped | (reached & ends)
    # One that tripped on its real goal cannot be told from one that only reached it.
    assert (batch.discount[~tripped] == 0).tolist() == expected[~tripped].tolist()
    assert (batch.discount[tripped] == 0).float().mean() > (0.5 if ends else 0.99)


def test_a_torch_tasks_own_endings_are_used():
    replay = HindsightReplay(Layout(1, 2, 1), 9)
    replay.connect(Goals(1, 0, (1,), lambda a, b: 0 * a[:, 0], True, STEP.device, lambda a, b: (a == b)[:, 0]), 1, 1)
    for place in range(3):  # it ends at its goal, 3, and no reward tells so
        obs, done = torch.tensor([[3.0, place]]), torch.tensor([place == 2])
        replay.add(Transitions(obs, obs[:, :1], 0 * obs[:, 0], obs + torch.tensor([0, 1]), done, done, done | True))
    batch, _ = replay.sample(200, 0.9, STEP)
    assert torch.equal(batch.discount == 0, batch.next_obs[:, 0] == batch.next_obs[:, 1])


def test_an_older_run_keeps_its_endings():
    batch, reached, _ = corridor("replay.version=1")
    assert (batch.discount[reached] > 0).float().mean() > 0.3


def test_a_reward_gets_the_info_of_its_own_transition():
    batch, reached, _ = corridor("env.kwargs.toll=fare")
    torch.testing.assert_close(batch.reward, reached.float() - batch.next_obs[:, 3])


def test_infos_resume_exactly():
    resumed_equals_whole(tiny(*hosted("Corridor"), "env.kwargs.toll=fare", "replay=her", agent="dqn"))


def test_an_entry_of_info_that_cannot_be_kept_is_not_taken_for_absent():
    with pytest.raises(UsageError, match=r"reads info\['large'\], which replay=her cannot keep"):
        corridor("env.kwargs.toll=large")


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
NUMPY = arrays(st.sampled_from([np.bool_, np.uint8, np.int64, np.float32]), st.sampled_from([(), (2,), (2, 2)]))


@given(st.dictionaries(st.text(max_size=5), PLAIN | NUMPY.map(lambda array: array[()]), max_size=4))
def test_an_info_comes_back_as_it_was(info):
    again = infos.decode(infos.encode(info))
    np.testing.assert_equal(again, info)
    assert [(type(v), getattr(v, "dtype", None)) for v in again.values()] == [
        (type(v), getattr(v, "dtype", None)) for v in info.values()
    ]
