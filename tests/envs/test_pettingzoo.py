"""PettingZoo's parallel environments."""

import pytest
import torch
from support import ROOT, assert_same_run, resumed_equals_whole, rows, run, tiny

from noeira_cli import UsageError, make_env

RELAY = f"{ROOT / 'tests' / 'hosted_envs.py'}:Relay"
SHIFTS = RELAY.replace("Relay", "Shifts")
JOB = tiny("env=pettingzoo", f"env.entry_point={RELAY}", agent="ppo")


def test_agents_are_grouped_and_only_a_termination_takes_one_out_of_the_game():
    env = make_env("pettingzoo", 1, entry_point=RELAY)
    assert {name: group.size for name, group in env.groups.items()} == {"runner": 2, "coach": 1}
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


def test_a_cycle_may_take_several_steps_and_a_wrapper_does_not_change_the_score():
    taxed = SHIFTS.replace("Shifts", "Taxed")
    env = make_env("pettingzoo", 1, entry_point=SHIFTS, wrappers=[taxed])
    env.reset(seed=0)
    steps = [env.step(env.random_action()) for _ in range(6)]
    assert [bool(step.truncated) for step in steps] == [False] * 5 + [True]
    assert sum(step.reward for step in steps).tolist() == [[6, 4]]
    assert env.take_totals().by_agent[1] == [12, 8]


@pytest.mark.parametrize("masked", ["[early,late]", "[late]"])
def test_an_agent_that_joins_late_keeps_to_its_mask(masked):
    job = tiny("env=pettingzoo", f"env.entry_point={SHIFTS}", f"env.kwargs.masked={masked}", agent="ppo")
    run([*job, "total_steps=48", "run_dir=run"])  # it raises at an illegal action
    assert rows("run")[-1]["late/eval_return"] == 8


def test_a_mask_that_comes_too_late_to_be_used_is_refused():
    env = make_env("pettingzoo", 1, entry_point=SHIFTS, kwargs={"masks_from": 5})
    env.reset(seed=0)
    with pytest.raises(UsageError, match="gives early an action mask, but gave none at the start"):
        for _ in range(6):
            env.step(env.random_action())
