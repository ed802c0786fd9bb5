import json
import math
from itertools import pairwise

import imageio.v3 as imageio
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, custom, last, make_engine, run, tiny
from tasks import Crowd, Market

from noeira_cli import Group, UsageError, evaluate, load_policy, make_env
from noeira_cli.config.policies import line_up
from noeira_cli.envs.multi_agent import MultiAgentEnv

TAG = ["env=tag", "env.catch_radius=2"]


def test_observations_are_laid_out_by_agent_and_padded():
    env = MultiAgentEnv(Market(2), 2)
    env.reset(seed=0)
    step = env.step(env.random_action())
    a, b, c, d, e = env.task.x[1].tolist()
    assert step.obs[1].tolist() == [[1, a, -a], [1, b, -b], [c, 0, 0], [d, 0, 0], [e, 0, 0]]


def test_an_agent_that_leaves_is_terminated_and_then_masked():
    engine = make_engine(tiny(*custom("Market"), "env.max_episode_steps=5", agent="ppo"))
    for iteration in range(6):
        engine.collect(iteration)
    buyers = engine.learner.member("buyers")
    record = buyers.replay.fields(buyers.replay.records)
    stays, leaves = 1, 2  # among the first environment's buyers
    assert record.valid[[stays, leaves]].tolist() == [[1] * 6, [1, 1, 0, 0, 0, 1]]
    assert record.done[[stays, leaves]].tolist() == [[0, 0, 0, 0, 1, 0], [0, 1, 1, 1, 1, 0]]
    assert (record.next_value[[stays, leaves]] != 0).tolist() == [[True] * 6, [True, False, False, False, False, True]]
    assert buyers.agent.normaliser.count.item() == pytest.approx(4 * (6 + 6 + 3), abs=1e-3)
    assert engine.collector.env.take_totals().diverged == 0


def test_masked_steps_do_not_reach_the_losses():
    def learned(filler):
        engine = make_engine(tiny(*custom("Market"), agent="ppo"))
        for iteration in range(6):
            engine.collect(iteration)
        rollout = engine.learner.member("buyers").replay
        gone = rollout.records[..., -1] == 0
        rollout.obs[gone], rollout.records[..., :-2][gone] = filler, filler
        engine.learn(5, 0)
        return engine.learner.state_dict()

    assert_same(learned(0.0), learned(3.0))


@given(st.permutations(range(7)), st.sets(st.integers(1, 6)))
def test_any_partition_sends_each_agent_its_own_action(order, cuts):
    edges = [0, *sorted(cuts), 7]
    policies = {f"p{start}": list(order[start:end]) for start, end in pairwise(edges)}
    lineup = line_up({"policies": policies}, {"shared": Group(7, Box(0, 1, (1,)), Discrete(2))})
    joint = torch.arange(21.0).view(3, 7, 1)
    parts = [lineup.observations(joint, index) for index in range(len(policies))]
    assert [part[: len(part) // 3, 0].tolist() for part in parts] == list(policies.values())
    assert torch.equal(lineup.join(parts), joint)


@pytest.mark.slow
def test_policies_with_different_spaces_each_learn(cli):
    job = "agent=ppo device=cpu env.num_envs=32 agent.bptt_horizon=5 total_steps=6000 network.hidden=[16] run_dir=run"
    job += " agent.update_epochs=2 agent.gamma=0 agent.learning_rate=1e-2 policies.buyers.network.hidden=[12]"
    result = run([*custom("Market"), *job.split(), "policies.buyers.agent.learning_rate=5e-3", "agent.anneal_lr=false"])
    row, policy = result["rows"][-1], load_policy("run")
    assert (row["sellers/learning_rate"], row["buyers/learning_rate"]) == pytest.approx((1e-2, 5e-3))
    assert row["sellers/eval_return"] > 4.5 and row["buyers/eval_return"] > -0.6
    assert row["eval_return"] == pytest.approx((row["sellers/eval_return"] + row["buyers/eval_return"]) / 2)
    assert last("run")["state"]["learner.policies.1.agent.policy.network.actor.weights.0"].shape == (1, 12)
    sellers = {"age": torch.zeros(2, 1), "sign": torch.tensor([[-0.6, 0.6], [0.6, -0.6]])}
    assert policy["sellers"](sellers).tolist() == [3, 4]
    scores = json.loads(cli("eval", "checkpoint=run", "trust=true", "json=true", "seed=0")[1])["policies"]
    assert {tag: own["mean_return"] for tag, own in scores.items()} == {
        tag: row[f"{tag}/eval_return"] for tag in ("sellers", "buyers")
    }


def test_agents_that_are_alike_share_one_policy_by_default():
    result = run(tiny("agent.learning_rate=0.03", "run_dir=run", agent="ppo"), env=Crowd(4))
    assert result["rows"][-1]["shared/eval_return"] == 1
    assert load_policy("run")(torch.zeros(2, 3, 1)).shape == (2, 3, 1)
    split = run(tiny(*custom("Crowd"), "policies={odd:[1],even:[0,2]}", agent="ppo"))
    assert {"odd/entropy", "even/entropy", "even/episode_return"} <= split["rows"][-1].keys()


def weights(folder, index):
    prefix = f"learner.policies.{index}.agent."
    return {k: v for k, v in last(folder)["state"].items() if k.startswith(prefix) and ".optimiser." not in k}


def test_a_frozen_policy_keeps_the_weights_it_was_given_and_can_thaw():
    run(tiny(*TAG, "run_dir=first run", agent="ppo"))
    frozen = ["policies.runners.frozen=true", "policies.runners.checkpoint=first run"]
    row = run(tiny(*TAG, *frozen, "seed=1", "trainer.eval_episodes=8", "run_dir=second", agent="ppo"))["rows"][-1]
    assert_same(weights("first run", 1), weights("second", 1))
    assert row["eval_return"] == row["taggers/eval_return"] != row["runners/eval_return"]
    assert "runners/entropy" not in row

    taggers = weights("second", 0)
    run(["resume=second", "total_steps=300", "policies.runners.frozen=false", "policies.taggers.frozen=true"])
    assert_same(taggers, weights("second", 0))
    with pytest.raises(AssertionError):
        assert_same(weights("first run", 1), weights("second", 1))
    for change in ("network.hidden=[4]", "network.activation=relu", "network.normalize_obs=false"):
        with pytest.raises(UsageError, match="does not fit this one"):
            run(tiny(*TAG, *frozen, change, agent="ppo"))


def test_an_untrained_frozen_policy_is_a_random_opponent_in_evaluation_too():
    run(
        tiny(
            *TAG, "policies.runners.frozen=true", "policies.runners.network.activation=relu", "run_dir=run", agent="ppo"
        )
    )
    spread = load_policy("run")(torch.zeros(500, 5, 21)).std(0).mean(1)
    assert spread[0] < 1e-6 and (spread[1:] > 0.5).all()
    with pytest.raises(UsageError, match="activation=null cannot apply"):
        run(["resume=run", "policies=null"])


def test_a_video_shows_every_policys_agents(cli):
    run(tiny(*TAG, "env.catch_radius=0.2", "run_dir=run", agent="ppo"))
    status, out, _ = cli("eval", "checkpoint=run", "episodes=1", "video=tag.gif")
    colours = {tuple(pixel) for pixel in imageio.imread("tag.gif")[0, ..., :3].reshape(-1, 3).tolist()}
    assert status == 0, out
    assert "taggers: mean return" in out
    assert {(220, 70, 60), (60, 120, 220)} <= colours
    with pytest.raises(UsageError, match="for 1 taggers and 4 runners, and the env's 3 taggers"):
        evaluate("run", env=make_env("tag", num_taggers=3))


@pytest.mark.parametrize("job", [["env=tag"], custom("Market"), custom("Crowd")])
def test_check_env_takes_many_agents(cli, job):
    status, out, _ = cli("check-env", *job)
    assert status == 0, out


@pytest.mark.parametrize("count", [2, 5, 40])
def test_tag_follows_its_rules_agent_by_agent(count):
    torch.manual_seed(0)
    env = make_env("tag", 2, num_agents=count, catch_radius=1.5, runner_speed=0.3)
    task, catches = env.task, 0
    env.reset(seed=0)
    for _ in range(25):
        places, playing = task.position[0].tolist(), task.playing[0].tolist()
        action = 2 * torch.randn(2, count, 2)
        step = env.step(action)
        for agent, (x, y) in enumerate(action[0].tolist()):
            stride = playing[agent] * (0.1 if agent < task.taggers else 0.3) / max(1, math.hypot(x, y))
            moved = places[agent][0] + stride * x, places[agent][1] + stride * y
            places[agent] = [min(max(value, -task.half_side), task.half_side) for value in moved]
        rewards = [0] * count
        for runner in range(task.taggers, count):
            distance, tagger = min((math.dist(places[runner], places[t]), t) for t in range(task.taggers))
            if playing[runner] and distance < 1.5:
                rewards[runner], playing[runner] = -1, False
                rewards[tagger] += 1
                catches += 1
        assert step.reward[0].tolist() == rewards
        assert step.terminated[0] == (not any(playing[task.taggers :]))
        for agent in filter(playing.__getitem__, range(count)):
            chases, (x, y) = agent < task.taggers, places[agent]
            seen = [x / task.half_side, y / task.half_side, 1 if chases else -1]
            for team in (not chases, chases):
                others = [places[k] for k in range(count) if playing[k] and k != agent and (k < task.taggers) == team]
                near = sorted((math.dist((x, y), other), *other) for other in others)[:3]
                seen += [v for d, a, b in near for v in ((a - x) / (d + 1e-6), (b - y) / (d + 1e-6), 1 / (1 + d))]
                seen += [0] * (9 - 3 * len(near))
            assert step.final_obs[0, agent].tolist() == pytest.approx(seen, abs=1e-3)
    assert catches or count == 2
