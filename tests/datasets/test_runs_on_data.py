"""Runs with `dataset=`: offline, mixed, with no environment, and carried on online."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    PENDULUM_DATA,
    ROOT,
    VARIANTS,
    assert_same,
    assert_same_run,
    interrupt_at,
    last,
    made_up_episodes,
    make_engine,
    play,
    resumed_equals_whole,
    run,
    slow,
    tiny,
)

from noeira_cli import UsageError, load_agent, load_policy
from noeira_cli.agents.base import q_values

DATA = f"dataset={PENDULUM_DATA}"


def online(*more, agent):
    return [one for one in tiny(*more, agent=agent) if one != DATA]


def test_an_offline_run_counts_updates_and_never_steps_its_environment():
    result = run(tiny(DATA, f"agent._target_={ROOT}/examples/tqc.py:TQC", "total_steps=43", "run_dir=run"))
    saved = last("run")
    assert (result["steps"], result["updates"], saved["state"]["learner.step"]) == (43, 43, 43)
    assert (saved["replay"]["bytes"], saved["state"]["env.episode_length"].tolist()) == (0, [0])
    assert result["eval_return"] < 0 and "mean_reward" not in result["rows"][0]
    assert json.loads(Path("run/provenance.json").read_text())["dataset"] == saved["dataset"]


def test_a_resume_needs_the_same_data_wherever_it_is():
    shutil.copy(PENDULUM_DATA, "a.npz")
    run(tiny("dataset=a.npz", "run_dir=whole", "total_steps=80", agent="iql"))
    run(tiny("dataset=a.npz", "run_dir=parts", "total_steps=80", agent="iql"), should_stop=interrupt_at(40))
    Path("a.npz").rename("moved.npz")
    np.savez("a.npz", **made_up_episodes([13, 40]))
    with pytest.raises(UsageError, match="trained on other data"):
        run(["resume=parts"])
    run(["resume=parts", "dataset=moved.npz"])
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("prioritised", 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("recurrent", 0.5), ("masks", 1), ("pixels", 1), ("her", 0.5), ("flashsac", 1), ("tdmpc2", 1)]
        ),
    ],
)
def test_every_kind_of_replay_holds_a_dataset_and_resumes_exactly(cli, name, share):
    run([*VARIANTS[name], "total_steps=4", "run_dir=teacher"])
    assert cli("eval", "checkpoint=teacher", "record=a.npz", "episodes=5", "sample=true", "trust=true")[0] == 0
    resumed_equals_whole([*VARIANTS[name], "dataset=a.npz", f"trainer.dataset_share={share}"])


def test_half_of_each_batch_is_data_long_after_the_replay_has_wrapped():
    engine, seen = make_engine(tiny("replay.capacity=16", agent="rlpd")), []
    engine.learner.agent.update = lambda batch, *_: seen.append(batch.reward.tolist()) or {}
    play(engine, 40)
    data = set(np.load(PENDULUM_DATA)["reward"].tolist())
    assert {sum(reward in data for reward in batch) for batch in seen} == {8}
    assert {reward for batch in seen for reward in batch} >= data


def test_a_pair_of_steps_starts_at_every_row_of_the_data():
    engine, arrays = make_engine(tiny(agent="rebrac")), np.load(PENDULUM_DATA)
    batch, _, _, starts = engine.learner.data.sample(1000, 0.9, torch.tensor(0))
    rows = torch.tensor([arrays["reward"].tolist().index(reward) for reward in batch.reward.tolist()]).view(-1, 2)
    assert batch.weight.all() and len(rows[:, 0].unique()) == 53
    assert starts[:, 1].tolist() == (arrays["terminated"] | arrays["truncated"])[rows[:, 0]].tolist()
    assert (rows.diff()[~starts[:, 1]] == 1).all()


@pytest.mark.parametrize("kind", ["continuous", *slow("discrete")])
def test_with_no_environment_it_learns_the_datas_rule_and_exports(cli, kind):
    arrays = made_up_episodes([50] * 8)
    rule = (arrays["obs"][:, 0] > 0).astype(int) if kind == "discrete" else 2 * np.tanh(arrays["obs"][:, :1])
    np.savez("a.npz", **arrays | {"action": rule})
    job = "agent=bc dataset=a.npz network.hidden=[16] agent.actor_lr=0.02 total_steps=200 run_dir=run"
    status, out, err = cli("train", *job.split())
    assert (status, err) == (0, "") and "nothing is evaluated" in out
    assert np.abs(load_policy("run")(torch.tensor(arrays["obs"])).numpy() - rule).mean() < 0.06
    assert cli("export", "checkpoint=run", "format=bin")[0] == 0
    assert "Name an environment" in cli("eval", "checkpoint=run")[2]
    if kind == "continuous":
        assert "mean return" in cli("eval", "checkpoint=run", "env=pendulum", "episodes=1")[1]


def test_iqls_actor_learns_on_when_a_run_is_extended():
    run(tiny("run_dir=run", "total_steps=20", agent="iql"))
    before = load_agent("run").actor.state_dict()
    run(["resume=run", "total_steps=40"])
    assert not any(torch.equal(tensor, before[name]) for name, tensor in load_agent("run").actor.state_dict().items())
    rates = [make_engine(job("total_steps=40", "init_from=run", agent="iql")).learner.agent for job in (tiny, online)]
    assert [float(agent.actor_lr(torch.tensor(20))) for agent in rates] == pytest.approx([1.5e-4, 3e-4])


def test_an_offline_run_goes_on_online_with_all_its_weights():
    run(tiny("run_dir=first", "total_steps=20", agent="iql"))
    assert run(online("init_from=first", "run_dir=second", "total_steps=4", agent="iql"))["rows"][0]["mean_reward"] < 0
    first, second = load_agent("first"), load_agent("second")
    assert_same(first.learned_state(), second.learned_state())
    assert first.reward_scale != 1 and q_values(first.critics, torch.zeros(5, 3), torch.zeros(5, 1)).shape == (2, 5)
    sampled = load_policy("first", sample=True)(torch.zeros(50, 3))
    assert sampled.std() > 0.5


@pytest.mark.parametrize(("source", "more"), [("bc", []), ("td3", ["init_only=actor"])])
def test_an_actor_is_taken_alone(cli, source, more):
    run(tiny("run_dir=first", "total_steps=60", agent=source))
    job = tiny("init_from=first", *more, "run_dir=second", "total_steps=4", "seed=1", agent="td3")
    assert "only the actor and the normaliser" in cli("train", *job)[1]
    taken, fresh = load_agent("second"), make_engine(job).learner.agent
    for actor in (taken.actor, taken.target_actor):
        assert_same(actor.state_dict(), load_agent("first").actor.state_dict())
    assert_same(taken.critics.state_dict(), fresh.critics.state_dict())
    assert (
        "network.normalize_obs is False there" in cli("train", *job, "run_dir=third", "network.normalize_obs=true")[2]
    )


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (online(agent="iql"), "agent=iql learns from data. Add dataset=FILE, or go on"),
        (online(f"replay.preload={PENDULUM_DATA}", "init_from=a", agent="bc"), r"Add dataset=FILE\."),
        (tiny("trainer.dataset_share=0.5", agent="bc"), "copy its own actions"),
        (tiny("trainer.update_ratio=4", agent="bc"), "Drop trainer.update_ratio"),
        (tiny(DATA, agent="ppo"), "a dataset cannot join"),
        (["agent=rlpd", DATA], "agent=rlpd needs an environment"),
        (["agent=bc", DATA, "trainer.stop_at_return=1"], "stop_at_return needs an environment"),
        (tiny("env=hopper", agent="bc"), r"obs has rows of shape \[3\], and this task needs \[11\]"),
    ],
)
def test_a_misuse_of_data_is_refused_before_any_file_is_written(job, words):
    with pytest.raises(UsageError, match=words):
        run([*job, "run_dir=run"])
    assert not Path("run").exists()
