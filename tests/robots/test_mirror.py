"""Mirror symmetry: that it is true of the simulation, that what breaks it is refused, and that agents train on it."""

from pathlib import Path

import pytest
import torch
from robot_models import CALM, biped
from support import make_engine, play, tiny

from noeira_cli import UsageError, make_env
from noeira_cli.envs.tasks.joystick import QUADRUPED


@pytest.mark.parametrize("two_legs", [False, True])
def test_a_mirrored_episode_has_the_mirrored_observations_and_the_same_rewards(two_legs):
    settings = {"model": biped(), "kp": 300, "kd": 5} if two_legs else {}
    rewards = dict.fromkeys(["speed", "gait", "march", "clearance", "splay", "narrow_stance", "foot_tilt"], 1)
    env = make_env("joystick", 2, **CALM, **settings, mirror=True, rewards=rewards, command_seconds=1e9)
    env.reset(0)
    task, symmetry = env.task, env.task.find_symmetry()
    task.commands.current[:], task.phase[:] = (
        torch.tensor([[0.5, 0.2, 0.4], [0.5, -0.2, -0.4]]),
        torch.tensor([0.1, 0.6]),
    )
    for _ in range(12):
        offsets = 0.4 * (env.random_action() - task.home_pose)[:1]
        step = env.step(task.home_pose + torch.cat([offsets, symmetry.actions(offsets)]))
        for name, swap in symmetry.observations.items():
            torch.testing.assert_close(swap(step.obs[name][:1]), step.obs[name][1:], atol=2e-3, rtol=0, msg=name)
        assert step.reward[0].item() == pytest.approx(step.reward[1].item(), abs=2e-3)
    assert (step.obs["joint_offsets"][0] - step.obs["joint_offsets"][1]).abs().max() > 0.01


def test_a_height_scan_is_mirrored_across_the_robot():
    task = make_env("joystick", mirror=True, observations={"height_scan": "actor"}).task
    mirrored = task.find_symmetry().observations["height_scan"](task.scan_points.T)
    torch.testing.assert_close(mirrored.T, task.scan_points * torch.tensor([1, -1]))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kp": {"front_left": 60}}, "in a mirrored step, the speed of front_"),
        ({"hold": ["rear_left"]}, "rear_right_roll has no partner"),
        ({"action_scale": {"left": 0.3}}, "actions of front_left_roll and front_right_roll have other ranges"),
        ({"model": "lame.xml"}, "has no partner"),
        ({"task": "mine.py:Mine", "rewards": {"left": 1}}, "env.rewards.left tells left from right"),
        (
            {"task": "mine.py:Mine", "rewards": {"speed": 1, "left": 0}, "observations": {"spin": "actor"}},
            "observation spin .* mirror_spin",
        ),
    ],
)
def test_what_is_not_symmetric_is_refused(settings, words):
    Path("lame.xml").write_text(QUADRUPED.read_text().replace('pos="0.17 0.07 0"', 'pos="0.12 0.07 0"'))
    Path("mine.py").write_text(MINE)
    with pytest.raises(UsageError, match=words):
        make_env("joystick", mirror=True, **settings)


MINE = """
from noeira_cli import Joystick

class Mine(Joystick):
    def reward_left(self, motion):
        return motion.foot_heights[:, 0]

    def observe_spin(self, motion):
        return self.physics.qvel[:, 3:6]

    def observe_effort(self, motion):
        return motion.torques.abs()

    def observe_slide(self, motion):
        return self.physics.qvel[:, :2]

    def mirror_slide(self, values):
        return values * values.new_tensor([1, -1])
"""


def test_a_users_observation_is_mirrored_by_itself_or_as_the_user_says():
    Path("mine.py").write_text(MINE)
    chosen = {"observations": {"effort": "actor", "slide": "critic"}, "rewards": {"speed": 1, "left": 0}}
    swaps = make_env("joystick", task="mine.py:Mine", mirror=True, **chosen).task.find_symmetry().observations
    assert swaps["effort"].sources.tolist() == [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8]
    assert (set(swaps["effort"].signs), swaps["slide"].signs.tolist()) == ({1}, [1, -1])


@pytest.mark.parametrize("agent", ["ppo", "sac", "tdmpc2", "recurrent"])
def test_half_of_each_batch_is_mirrored_with_its_actions(agent):
    """Every step is told to go left, and its action is the next observation's `last_action`."""
    more = ["agent.use_rnn=true", "agent.bptt_horizon=2", "agent.burn_in=2"] if agent == "recurrent" else []
    job = ["env=joystick", "env.mirror=true", "env.command=[0.1,0.3,0]", "env.history=2", "network.normalize_obs=true"]
    engine = make_engine(tiny(*job, *more, "env.action_scale=0.5", agent="sac" if more else agent))
    learner, batches, method = engine.learner, [], "loss" if agent == "ppo" else "update"
    original = getattr(learner.agent, method)
    setattr(learner.agent, method, lambda batch, *rest: (batches.append(batch), original(batch, *rest))[1])
    play(engine, 12)
    batch, undo = batches[-1], learner.agent.normaliser.undo
    leftward = undo(batch.obs)[..., [43, 47 + 43]].reshape(len(batch.obs), -1)
    expected = torch.tensor([0.3, -0.3]).repeat(len(leftward) // 2)[:, None].expand_as(leftward)
    torch.testing.assert_close(leftward, expected, atol=0.01, rtol=0)
    if agent == "ppo":
        stored = learner.replay.fields(learner.replay.records).action.flatten(0, 1)
        assert torch.cdist(learner.mirror.actions(batch.action[1::2, 0]), stored).amin(1).max() < 1e-2
    else:
        following, first = undo(batch.next_obs)[..., 47 + 30 : 47 + 42], 0 if agent == "tdmpc2" else ...
        torch.testing.assert_close(following[first], 0.5 * batch.action[first], atol=1e-3, rtol=0)


def test_ppos_lstm_is_refused():
    with pytest.raises(UsageError, match="no mirror image"):
        make_engine(tiny("env=joystick", "env.mirror=true", "agent.use_rnn=true", agent="ppo"))
