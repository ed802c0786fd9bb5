"""What every robot task has: terms, held joints, changes of target, schedules and curricula."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from robot_models import CALM, dog
from support import resumed_equals_whole, run, tiny

from noeira_cli import UsageError, load_config, make_env
from noeira_cli.envs.terms.curriculum import Curriculum

OWN_TERMS = """
import torch
from noeira_cli import {base}

class Mine({base}):
    def prepare_terms(self):
        self.kicks = torch.nn.Buffer(torch.zeros(self.num_envs))

    def event_kick(self, mask):
        self.kicks = self.kicks + mask

    def observe_kicks(self, state):
        return self.kicks[:, None]

    def reward_kicks(self, state):
        return self.kicks

    def ending_tired(self, state):
        return self.kicks % 3 == 2

    def reward_wide(self, state):
        return self.physics.qvel

    def observe_flat(self, state):
        return self.kicks

    def ending_vague(self, state):
        return self.kicks
"""
CHOSEN = {"events": {"kick": "step"}, "observations": {"kicks": "critic", "flat": None}}
CHOSEN |= {"rewards": {"kicks": 0.5, "wide": 0}, "endings": {"tired": True, "vague": False}}


def mine(name="joystick", count=2, **changes):
    Path("mine.py").write_text(OWN_TERMS.format(base=name.title()))
    settings = {key: terms | changes.pop(key, {}) for key, terms in CHOSEN.items()} | changes
    env = make_env(name, count, task="mine.py:Mine", **settings, **({"model": dog()} if name == "locomotion" else {}))
    env.reset(0)
    return env


@pytest.mark.parametrize("name", ["joystick", "locomotion", "reach", "lift"])
def test_a_users_terms_of_each_kind_work_on_every_robot_task(name):
    env = mine(name, reward_floor=None)
    assert "kicks" in env.observation_space.critic_only
    first, second = (env.step(env.random_action()) for _ in range(2))
    assert first.obs["kicks"].tolist() == [[1], [1]]
    assert (first.terminated.tolist(), second.terminated.tolist()) == ([False] * 2, [True] * 2)
    metrics = env.task.metrics()
    assert metrics["reward_kicks"].tolist() == metrics["tired"].tolist() == [1, 1]
    torch.testing.assert_close(sum(value for key, value in metrics.items() if key[:7] == "reward_"), second.reward)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rewards": {"wide": 1}}, r"Mine.reward_wide returned shape \[2, 18\]. It must be \[2\]"),
        ({"observations": {"flat": "actor"}}, r"Mine.observe_flat returned shape \[2\].*width"),
        ({"endings": {"vague": True}}, "Mine.ending_vague returned torch.float32.*booleans"),
        ({"events": {"kik": 3}}, "no method event_kik.*env.events.kick"),
        ({"observations": {"kicks": "both"}}, "env.observations must be.*actor or critic"),
        ({"push_speed": [[5, 1], [2, 0]]}, r"env.push_speed must be.*\[curriculum, EASY, HARD\]"),
        ({"forward_speed": ["curriculum", [0, 1], [1, 0]]}, "env.forward_speed must be.*lower first"),
        ({"hold": ["elbow"]}, "env.hold: 'elbow' is part of no driven joint's name"),
        ({"hold": ["_"]}, "nothing to move"),
        ({"home": {"knee": 1}}, "env.home puts front_left_knee at 1"),
        ({"push_sped": 1}, "no setting env.push_sped.*env.push_speed"),
    ],
)
def test_a_bad_term_or_setting_is_named(changes, words):
    with pytest.raises(UsageError, match=words):
        env = mine(**changes)
        env.step(env.random_action())


@pytest.mark.parametrize(
    "job", ["env=lift", "env=joystick env.terrain=bumps env.terrain_rows=1 env.push_speed=[curriculum,0,1]"]
)
def test_a_subclass_inherits_no_fault_that_check_env_finds(cli, job):
    status, out, _ = cli("check-env", *job.split())
    assert status == 0, out


def test_events_run_at_starts_or_at_their_rate():
    env = mine(count=300, events={"kick": 0.08})
    assert env.step(env.random_action()).obs["kicks"].mean() == pytest.approx(0.25, abs=0.08)
    env = mine(events={"kick": "start"}, endings={"tired": False})
    before = env.task.kicks.clone()
    env.step(env.random_action())
    assert env.task.kicks.equal(before)
    assert env.reset(0)["kicks"][:, 0].equal(before + 1)


def test_noise_delay_and_pushes_serve_locomotion_too():
    def stepped(**settings):
        env = make_env("locomotion", 100, model=dog(), reset_noise_scale=0, **settings)
        env.reset(0)
        return env.step(env.task.centre.expand(100, -1) + 0.1).obs, env.task.physics

    plain, _ = stepped()
    noise = stepped(noise={"speeds": 0.5})[0] - plain
    assert noise[:, :13].abs().max() == 0 and 0.48 < noise[:, 13:].abs().max() <= 0.5001
    assert stepped(action_delay=[0.02, 0.02])[1].ctrl[0].tolist() == pytest.approx([0.5, -1] * 4)
    assert stepped(push_speed=1, push_seconds=0.01)[1].qvel[:, :2].std() > 0.4


def test_held_joints_stay_at_home_and_the_others_have_their_own_scales():
    settings = {"hold": ["roll"], "action_scale": {"default": 0.2, "knee": 0.4}, "home": {"hip": 0.7, "knee": -1.4}}
    env = make_env("joystick", **CALM, **settings)
    assert env.reset(0)["joint_offsets"].tolist() == [[0] * 8]
    assert env.action_space.high.tolist() == pytest.approx([0.9, -1.0] * 4)
    env.step(torch.tensor(env.action_space.high)[None])
    assert env.task.physics.ctrl[0].tolist() == pytest.approx([0, 0.9, -1.0] * 4)
    robot = env.describe()["robot"]
    assert robot["joints"][:2] == ["front_left_hip", "front_left_knee"] and robot["held"]["home_pose"] == [0] * 4


def test_changes_add_up_within_the_joints_limits_and_start_afresh():
    env = make_env("joystick", **CALM, action_mode="change", action_scale=0.3, max_episode_steps=4)
    env.reset(0)
    targets = []
    for _ in range(5):
        env.step(torch.full((1, 12), 0.3))
        targets.append(env.task.physics.ctrl[0, 0].item())
    assert targets == pytest.approx([0.3, 0.6, 0.8, 0, 0.3])  # the fourth step ends an episode
    assert env.describe()["control_limits"] is None


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), max_size=12))
def test_a_curriculum_moves_by_the_lengths_of_episodes_and_a_schedule_by_the_step(episodes):
    curriculum, difficulty, step = Curriculum(1, 40), 0, 0
    assert curriculum.add("range", ["curriculum", 1, [-1, 5]], is_range=True) == (-1, 5)
    assert curriculum.add("weight", [[0, 0], [100, -2]]) == -2
    curriculum.stride = 2
    for length, success in episodes:
        for count in range(1, length + 1):
            curriculum.count_step(torch.tensor([success == (count == length)]))
        curriculum.end_episodes(torch.tensor([True]))
        difficulty, step = min(1, max(0, difficulty + (length if success else -length) / 20)), step + 2 * length
    assert [*map(float, curriculum["range"])] == pytest.approx([1 - 2 * difficulty, 1 + 4 * difficulty], abs=1e-6)
    assert float(curriculum["weight"]) == pytest.approx(-2 * min(1, step / 100))
    curriculum.stride = None
    assert (curriculum["range"], curriculum["weight"]) == ((-1, 5), -2)


def test_training_follows_them_and_resumes_exactly_and_evaluation_is_at_the_end(cli):
    job = ["env=reach", "env.success_distance=5", "env.curriculum_steps=400", "env.rewards.alive=[[0,0],[400,4]]"]
    job += ["env.randomize.mass=[curriculum,1,[2,3]]", "env.noise.joint_speeds=[curriculum,0,1]"]
    job += ["env.action_delay=[cosine,[0,[0,0]],[200,[0.04,0.08]]]", "env.reset_noise_scale=[curriculum,0,0.1]"]
    rows = resumed_equals_whole(tiny(*job, agent="ppo"))["rows"]
    assert [row["task/reward_alive"] for row in rows] == pytest.approx([(row["step"] - 22) / 100 for row in rows])
    assert rows[0]["task/difficulty"] == 0 and 0.39 < rows[-1]["task/difficulty"] < 0.53
    assert (rows[-1]["eval_task/reward_alive"], rows[-1]["eval_task/difficulty"]) == (4, 1)
    assert json.loads(cli("eval", "checkpoint=whole", "episodes=1", "json=true")[1])["metrics"]["reward_alive"] == 4


def test_randomisation_follows_a_curriculum_only_on_a_robot_task():
    env = make_env("reach", 4, randomize={"mass": ["curriculum", 1, [2, 3]]})
    for stride, (least, most) in ((4, (1, 1)), (None, (2, 3))):
        env.task.set_training_stride(stride)
        env.reset(0)
        shares = env.task.physics.model_fields["body_mass"][:, 1:] / torch.tensor(env.task.model.body_mass[1:])
        assert least <= shares.min() <= shares.max() <= most
    with pytest.raises(UsageError, match="only on a robot task"):
        load_config(["env=hopper", "env.randomize.mass=[curriculum,1,2]"])


def test_an_env_that_was_given_in_python_is_back_at_its_final_difficulty_afterwards():
    env = make_env("reach", 4, rewards={"alive": [[0, 1], [10_000, 7]]})
    assert run(tiny("total_steps=40", "env=reach"), env=env)["rows"][-1]["task/reward_alive"] < 1.1
    assert env.step(env.random_action()).reward.tolist() == [7] * 4
