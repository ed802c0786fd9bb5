"""Wrappers mean what they mean in Gymnasium: for scores, action bounds and time limits."""

import copy

import gymnasium
import hosted_envs
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box
from support import ROOT, hosted, last, make_engine, play, rows, run, tiny

from noeira_cli import evaluate, make_env
from noeira_cli.envs.hosted.adapters import effective_action_space
from noeira_cli.envs.hosted.instance import RewardTap

FILE = ROOT / "tests" / "hosted_envs.py"
CLIPPED = "{ClipReward:{min_reward:-1,max_reward:1}}"


class Still(torch.nn.Module):
    def forward(self, obs):
        return torch.ones(len(obs), dtype=torch.int64)


@pytest.mark.parametrize(
    "listed", ["NormalizeReward", f"{CLIPPED},{FILE}:Twice", f"{FILE}:Twice,{CLIPPED}", f"{FILE}:Bonus"]
)
def test_returns_are_the_environments_own_and_the_run_says_so(cli, listed):
    job = tiny(*hosted("Wages"), f"env.wrappers=[{listed}]", "total_steps=48", "run_dir=run", agent="ppo")
    status, out, err = cli("train", *job)
    assert status == 0
    assert "returns are the environment's own" in out + err
    assert rows("run")[0]["episode_return"] == rows("run")[-1]["eval_return"] == 3 + 6 + 9 + 12
    assert evaluate("run", 2, trust=True)["returns"] == [30, 30]


def test_the_agent_learns_from_the_wrapped_reward():
    engine = make_engine(tiny(*hosted("Wages"), f"env.wrappers=[{CLIPPED}]", agent="dqn"))
    play(engine, 4)
    assert engine.learner.replay.read(torch.arange(16), 1.0).reward.tolist() == [1] * 16


def test_a_factorys_wrappers_are_looked_through_too_unless_the_user_asks_for_their_reward():
    def clipped():
        return wrappers.ClipReward(hosted_envs.Wages(), -1, 1)

    job = tiny("env=gymnasium", "total_steps=48", agent="ppo")
    assert run(job, env=clipped)["eval_return"] == 30
    assert run([*job, "env.score_wrapped=true", "run_dir=run"], env=clipped)["eval_return"] == 4
    assert evaluate("run", 1, env=clipped)["returns"] == [4]


def test_a_copy_of_a_tapped_environment_steps_itself():
    env = hosted_envs.Wages()
    tap = RewardTap(env)
    env.reset()
    tap.take()
    copy.deepcopy(env).step(0)
    assert (env.t, tap.take()) == (0, {})


def test_clip_action_keeps_the_bounds_beneath_it():
    assert make_env("gymnasium", id="Pendulum-v1", wrappers=["ClipAction"]).action_space == Box(-2, 2, (1,))
    rescaled = wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(0), np.float32(7))
    stacked = wrappers.NormalizeReward(wrappers.ClipAction(wrappers.ClipAction(rescaled)))
    assert effective_action_space(stacked) == Box(0, 7, (1,))
    squashed = wrappers.TransformAction(rescaled, np.tanh, Box(-np.inf, np.inf, (1,)))
    assert effective_action_space(squashed) == squashed.action_space


@pytest.mark.parametrize("limit", [None, 31, 300])
def test_the_time_limit_counts_the_steps_beneath_the_wrappers(limit):
    plain = wrappers.TimeAwareObservation(hosted_envs.Twice(gymnasium.make("MountainCar-v0", limit)))
    plain.reset(seed=0)
    steps = [plain.step(1)]
    while not steps[-1][3]:
        steps.append(plain.step(1))
    listed = [f"{FILE}:Twice", "TimeAwareObservation"]
    env = make_env("gymnasium", id="MountainCar-v0", wrappers=listed, max_episode_steps=limit)
    result = evaluate(Still(), 1, env=env)
    assert (result["returns"], result["lengths"]) == ([sum(step[1] for step in steps)], [len(steps)])
    assert result["returns"] == [-(limit or 200)]


def test_an_entry_points_time_limit_is_beneath_the_wrappers_too():
    listed = [f"{FILE}:Twice", "TimeAwareObservation"]
    env = make_env("gymnasium", entry_point=f"{FILE}:Long", wrappers=listed, max_episode_steps=6)
    assert evaluate(torch.nn.Linear(2, 1), 1, env=env)["returns"] == [6]


def test_a_limit_that_the_factorys_own_undercuts_is_reported(cli):
    assert "has a TimeLimit of 3 steps" in cli("train", *tiny(*hosted("short_walk"), "total_steps=8"))[2]


@pytest.mark.parametrize(("info", "rate"), [({"success": 1.0}, 1), ({"success": True, "is_success": False}, 0)])
def test_success_is_another_name_for_is_success(info, rate):
    class Says(hosted_envs.Walk):
        def step(self, action):
            return self.observe(), 0.0, True, False, info

    assert evaluate(torch.nn.Tanh(), 2, env=Says)["success_rate"] == rate


def without_versions(folder):
    """Make a run of version 1 look as the release that had no versions stored it."""
    for path in folder.glob("checkpoints/*.pt"):
        saved = torch.load(path, weights_only=True)
        saved["config"]["env"].pop("version", None)
        torch.save(saved, path)
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("  version: 1\n", ""))


@pytest.mark.parametrize("in_python", [False, True])
def test_an_older_run_keeps_the_meaning_that_it_was_trained_with(tmp_path, in_python):
    def scaled():
        return hosted_envs.Scaled(wrappers.ClipAction(gymnasium.make("Pendulum-v1")), 0)

    listed = f"env.wrappers=[ClipAction,{{_target_:{FILE}:Scaled,by:0}}]"
    given = {"env": scaled} if in_python else {}
    job = tiny("env=gymnasium", *([] if in_python else ["env.id=Pendulum-v1", listed]), "run_dir=run")
    run([*job, "env.version=1", "total_steps=8"], **given)
    without_versions(tmp_path / "run")
    assert evaluate("run", 1, trust=True, **given)["returns"] == [0]
    assert run([*job, "resume=auto", "total_steps=16"], **given)["eval_return"] == 0
    without_versions(tmp_path / "run")
    assert run(["resume=run", "trust=true", "total_steps=24"], **given)["eval_return"] == 0
    assert last("run")["spaces"]["action"]["high"] == [np.inf]
