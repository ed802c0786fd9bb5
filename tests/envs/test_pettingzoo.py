"""PettingZoo's parallel environments."""

import pytest
import torch
from support import ROOT, assert_same_run, resumed_equals_whole, rows, run, tiny

from noeira_cli import make_env

RELAY = f"{ROOT / 'tests' / 'hosted_envs.py'}:Relay"
JOB = tiny("env=pettingzoo", f"env.entry_point={RELAY}", agent="ppo")


def test_agents_are_grouped_and_only_a_termination_takes_one_out_of_the_game():
    env = make_env("pettingzoo", 1, entry_point=RELAY)
    assert ({name: group.size for name, group in env.groups.items()}, env.max_episode_steps) == (
        {"runner": 2, "coach": 1},
        4,
    )
    env.reset(seed=0)
    assert env.action_masks()[0, :2].tolist() == [[True, True, False]] * 2
    steps = [env.step(env.random_action()) for _ in range(4)]
    assert [step.acted[0].tolist() for step in steps] == [[1, 1, 1]] * 2 + [[1, 0, 1]] * 2
    assert [step.left[0].tolist() for step in steps] == [[0, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]]
    assert [(bool(step.terminated), bool(step.truncated)) for step in steps] == [(0, 0)] * 3 + [(0, 1)]
    assert torch.cat([step.reward[:, 2] for step in steps]).tolist() == [5] * 4
    assert (steps[-1].final_obs[0, 2, :2].tolist(), steps[-1].obs[0, 2, :2].tolist()) == ([4, 7], [0, 7])


@pytest.mark.slow
def test_it_resumes_exactly_and_workers_change_nothing():
    resumed_equals_whole(JOB)
    run([*JOB, "env.workers=2", "run_dir=workers"])
    assert_same_run("whole", "workers")


@pytest.mark.slow
def test_each_policy_of_the_map_learns():
    more = "policies={first:[0],second:[1],coach:[coach]}", "agent.learning_rate=0.01", "agent.gamma=0.1"
    run([*JOB, *more, "total_steps=480", "trainer.eval_every=0", "env.info_keys=[lap]", "run_dir=run"])
    final = rows("run")[-1]
    assert [final[f"{tag}/eval_return"] for tag in ("first", "second", "coach")] == [4, 2, 20]
    assert 2 < final["task/lap"] < 3
