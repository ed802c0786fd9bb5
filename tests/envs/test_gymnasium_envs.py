"""A user's own Gymnasium environment: naming it, its spaces, its `info` and its faults."""

import json
import random
import shutil
import sys
from pathlib import Path

import gymnasium
import hosted_envs
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiBinary
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, assert_same_run, hosted, last, resumed_equals_whole, rows, run, summary, tiny

from noeira_cli import UsageError, evaluate, load_policy, make_env
from noeira_cli.envs.actions import BoxActions

FILE = ROOT / "tests" / "hosted_envs.py"


def make(name, num_envs=2, **settings):
    return make_env("gymnasium", num_envs, entry_point=f"{FILE}:{name}", **settings)


def test_a_class_in_a_file_trains_under_its_name_and_opens_from_another_folder(cli, monkeypatch):
    shutil.copy(FILE, "my envs.py")
    status, out, _ = cli("train", *tiny("env=gymnasium", "env.entry_point=my envs.py:Walk", "env.kwargs.speed=0.2"))
    (folder,) = Path("outputs").absolute().iterdir()
    assert status == 0
    assert "sac on Walk:" in out and folder.name.startswith("Walk-sac-")
    monkeypatch.chdir(folder)
    assert "env.entry_point=" in cli("eval", f"checkpoint={folder}")[2]
    assert evaluate(folder, 2, trust=True, seed=0)["mean_return"] == summary(folder)["eval_return"]


def test_a_module_in_the_current_folder_is_found_and_the_run_is_named_after_the_id(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    Path("my_registry.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'hosted_envs:Walk')\n")
    status, out, err = cli("train", *tiny("env=gymnasium", "env.id=my_registry:Mine-v0", "total_steps=48"))
    assert status == 0, err
    assert "sac on Mine-v0:" in out and "folder: outputs/Mine-v0-sac-" in out


def test_wrappers_from_yaml_apply_in_order_and_need_trust(cli):
    shutil.copy(FILE, "mine.py")
    wrappers = (
        "[FlattenObservation, {mine.py:Scaled: {by: 100}}, {_target_: ClipReward, min_reward: -2, max_reward: 2}]"
    )
    Path("job.yaml").write_text(f"env:\n  score_wrapped: true\n  wrappers: {wrappers}\n")
    assert (
        cli("train", *tiny("env=gymnasium", "env.id=CartPole-v1", agent="dqn"), "experiment=job.yaml", "run_dir=a")[0]
        == 0
    )
    assert {row["mean_reward"] for row in rows("a")} == {2}
    assert "env.wrappers" in cli("eval", "checkpoint=a")[2]


def test_a_factorys_own_time_limit_is_the_envs():
    assert make("short_walk", kwargs={"limit": 2_000}).max_episode_steps == 2_000


@pytest.mark.parametrize("given_as", [hosted_envs.Walk, lambda: hosted_envs.Walk(), hosted_envs.Walk()])
def test_python_takes_a_class_a_factory_or_an_environment(given_as):
    result = run(tiny("env=gymnasium", "run_dir=python"), env=given_as)
    run(tiny(*hosted("Walk"), "run_dir=named"))
    assert_same_run("python", "named")
    assert evaluate("python", 2, env=given_as, seed=0)["mean_return"] == result["eval_return"]
    assert run(["resume=python", "total_steps=280"], env=given_as)["steps"] == 280


def test_an_environment_from_python_keeps_its_time_limit_under_another_tasks_config():
    job = [argument for argument in tiny("run_dir=run") if "max_episode_steps" not in argument]
    run(job, env=gymnasium.wrappers.TimeLimit(hosted_envs.Walk(), 700))
    assert last("run")["spaces"]["max_episode_steps"] == 700


@pytest.mark.parametrize(
    ("env", "agent"),
    [(hosted_envs.Nested(), "sac"), (hosted_envs.Walk(), "ppo"), ("Blackjack-v1", "dqn"), ("FrozenLake-v1", "dqn")],
)
def test_a_loaded_policy_takes_the_environments_own_observations(env, agent):
    env = gymnasium.make(env) if isinstance(env, str) else env
    run(tiny("env=gymnasium", "total_steps=48", "run_dir=run", agent=agent), env=env)
    policy, space = load_policy("run"), env.observation_space
    seen = [env.reset(seed=seed)[0] for seed in range(3)]
    expected = policy(torch.tensor(np.stack([gymnasium.spaces.flatten(space, obs) for obs in seen])))
    together = gymnasium.vector.utils.concatenate(space, seen, gymnasium.vector.utils.create_empty_array(space, 3))
    torch.testing.assert_close(policy(together), expected)
    np.testing.assert_allclose([policy(obs) for obs in seen], expected, atol=1e-6)
    env.step(policy(seen[-1]))


def test_observations_are_flattened_as_gymnasium_does():
    env, own = make("Nested", 1), hosted_envs.Nested()
    obs = env.reset(seed=1)
    expected, _ = own.reset(seed=env.task.get_extra_state()["seeds"][0])
    for _ in range(3):
        assert obs[0].tolist() == np.float32(gymnasium.spaces.flatten(own.observation_space, expected)).tolist()
        obs, expected = env.step(-torch.ones(1, 1)).obs, own.step(-np.ones(1, np.float32))[0]


SPACES = [
    Box(0.0, 0.1, (1,), np.float64),
    Box(0, 2**31 - 1, (2,), np.int32),
    Box(-np.inf, np.inf, (1,), np.int64),
    Box(0, 255, (), np.uint8),
    MultiBinary([2, 2]),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_every_action_is_inside_its_space_in_its_dtype(space):
    job = tiny("env=gymnasium", "agent.initial_log_std=2", "total_steps=48", agent="ppo")
    assert run(job, env=lambda: hosted_envs.Acts(space))["status"] == "done"


@given(st.floats(-1e9, 1e9), st.floats(1e-3, 1e9))
def test_scaled_actions_never_pass_a_bound_that_float32_cannot_hold(low, width):
    space = Box(low, low + width + abs(low) * 1e-6, (1,), np.float64)
    for action in BoxActions(space)(torch.tensor([[-1.0], [1.0], [9.0]])):
        assert space.contains(action.double().numpy())


def test_the_largest_float32_counts_as_no_bound_and_is_reported(capsys):
    huge = np.finfo(np.float32).max
    run(tiny("env=gymnasium", "total_steps=48", "run_dir=run"), env=lambda: hosted_envs.Acts(Box(-huge, huge, (1,))))
    assert "so large that it counts as none" in capsys.readouterr().err
    assert load_policy("run")(100 * torch.randn(50, 1)).abs().max() <= 1


def test_draws_from_global_generators_repeat_resume_and_leave_the_callers_alone():
    before = np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()
    resumed_equals_whole(tiny(*hosted("Globals")))
    assert before == (np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate())
    first, second = make("Globals").reset(seed=0)
    assert first != second


def test_an_episode_that_the_default_limit_cuts_is_reported(capsys):
    policy = torch.nn.Tanh()
    assert evaluate(policy, 1, env=make("Long", 1, max_episode_steps=1_000))["returns"] == [1_000]
    assert evaluate(policy, 1, env=make("Long", 1, max_episode_steps=2_000))["returns"] == [1_200]
    assert capsys.readouterr().err == ""
    assert evaluate(policy, 1, env=hosted_envs.Long)["returns"] == [1_000]
    assert "was cut at 1,000 steps" in capsys.readouterr().err


def test_success_and_named_numbers_are_logged_and_the_rest_of_info_is_harmless(cli):
    job = tiny(*hosted("Chatty"), "env.info_keys=[age,word]", "env.max_episode_steps=5", "trainer.eval_episodes=20")
    status, out, err = cli("train", *job, "run_dir=run")
    assert status == 0
    assert "no number named word" in err
    for row in rows("run"):  # a lucky episode earns 5
        assert (row["success_rate"], row["task/age"]) == (pytest.approx(row["episode_return"] / 5), 3)
        assert [name for name in row if name.startswith("task/")] == ["task/age"]
    rate = summary("run")["eval_success_rate"]
    assert (
        0 < rate < 1
        and rate == pytest.approx(summary("run")["eval_return"] / 5) == rows("run")[-1]["eval_success_rate"]
    )
    assert f"({rate:.0%} success)" in out
    assert (
        json.loads(cli("eval", "checkpoint=run", "episodes=20", "trust=true", "json=true", "seed=0")[1])["success_rate"]
        == rate
    )
    assert f"{rate:.0%}" in cli("compare", "run")[1]


def test_best_by_success_keeps_the_most_successful_policy_across_a_resume():
    job = tiny(*hosted("Greedy"), "trainer.eval_every=20", "agent.actor_lr=0.01", "trainer.eval_episodes=8", "seed=1")
    run([*job, "trainer.best_by=success_rate", "total_steps=120", "run_dir=run"])
    run(["resume=run", "trust=true", "total_steps=240"])
    scores = [(row["eval_success_rate"], row["eval_return"]) for row in rows("run")]
    best = evaluate("run/checkpoints/best.pt", 8, seed=1, trust=True)
    assert (best["success_rate"], best["mean_return"]) == max(scores) != max(scores, key=lambda score: score[1])


FAULTS = {
    "outside": (2, "obs holds 2, which is outside MultiDiscrete([2 3])"),
    "shape": (2, "obs has shape (2,)"),
    "fractions": (2, "holds float64 values that uint8 cannot"),
    "key": (2, "no obs['a']"),
    "sequence": (2, "obs['tail'] is a Sequence"),
    "dict action": (2, "It must be a Box, Discrete, MultiDiscrete or MultiBinary"),
    "old reset": (2, "must return (observation, info)"),
    "old step": (2, "returns 4 values"),
    "rewards": (2, "the reward as [1, 2]"),
    "raises": (1, "OSError: the robot is [unplugged] (" + str(FILE)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_one_line_from_train_and_from_check_env(cli, fault):
    job = tiny(*hosted("Faulty"), f"env.kwargs.fault={fault}")
    status, _, err = cli("train", *job)
    assert status == FAULTS[fault][0]
    assert FAULTS[fault][1] in err and len(err.splitlines()) == 1
    status, out, err = cli("check-env", *job)
    assert status == 2
    assert FAULTS[fault][1] in out + err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "env.id has no value"),
        ({"id": "CartPole-v1", "entry_point": "a:b"}, "Drop one"),
        ({"entry_point": f"{FILE}:Wolk"}, "Did you mean Walk?"),
        ({"entry_point": f"{FILE}:Relay"}, "Use env=pettingzoo"),
        ({"id": "CartPole-v1", "wrappers": ["ClipRewards"]}, "Did you mean ClipReward?"),
        ({"id": "CartPole-v1", "wrappers": [3]}, "Each entry must be a name"),
        ({"id": "CartPole-v1", "workers": 2}, "must be at most env.num_envs"),
    ],
)
def test_bad_settings_name_the_fix(settings, message):
    with pytest.raises(UsageError, match=message.replace("?", r"\?")):
        make_env("gymnasium", **settings)


def test_check_env_passes_sound_environments_and_finds_one_that_ignores_its_seed(cli):
    for job in (["env.id=CartPole-v1", "agent=dqn"], hosted("Globals"), hosted("Locks")):
        status, out, _ = cli("check-env", *job)
        assert status == 0, out
    status, out, _ = cli("check-env", *hosted("Unseeded"))
    assert status == 2
    assert "one seed gave two different rollouts" in out
