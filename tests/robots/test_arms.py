"""env=reach and env=lift: what they find in a model, where episodes start, and that their goals can be met."""

import re
import subprocess
import sys

import mujoco
import numpy as np
import pytest
import torch
from robot_models import CALM, dog, edited
from support import ROOT, resumed_equals_whole, run, tiny

from noeira_cli import UsageError, load_policy, make_env
from noeira_cli.envs.robots.arm import reach_down_to
from noeira_cli.envs.tasks.reach import ARM

GRIPPER = '<position name="gripper" joint="left_finger" kp="300" kv="0"/>'
HALVES = '<joint joint="left_finger" coef=".5"/><joint joint="right_finger" coef=".5"/>'
TENDON = f'<tendon><fixed name="t">{HALVES}</fixed></tendon>'
BY_TENDON = '<general tendon="t" ctrlrange="0 255" gainprm="-.047" biastype="affine" biasprm="12 -300 0"/>'
RIGHT_FINGER = re.search(r'<body name="right_finger".*?</body>', ARM.read_text(), re.DOTALL)[0]
EQUALITY = re.search(r"<equality>.*</equality>", ARM.read_text(), re.DOTALL)[0]
TABLE = re.search(r'<geom name="table".*', ARM.read_text())[0]
BLOCK = '<body name="{}" pos=".4 0 .015"><freejoint/><geom type="box" size=".02 .015 .015" conaffinity="1"/></body>'
VARIANTS = {
    "as it is": [],
    "a tendon that opens at 0": [(GRIPPER, BY_TENDON), ("<actuator>", f"{TENDON}<actuator>")],
    "a servo for each finger": [
        (GRIPPER, GRIPPER + '<position joint="right_finger" kp="300" kv="0"/>'),
        (EQUALITY, ""),
    ],
    "motors": [
        (f'<position joint="{name}"/>', f'<motor joint="{name}" ctrlrange="-200 200"/>')
        for name in ("swivel", "shoulder")
    ],
    "no floor": [(TABLE, "")],
    "a raised table": [(TABLE, TABLE + '<geom type="box" pos=".4 0 .025" size=".3 .3 .025" conaffinity="1"/>')],
    "its own block": [("</worldbody>", BLOCK.format("block") + "</worldbody>")],
}


def arm(*edits):
    return edited(ARM, *edits)


def move_to(env, place, grip, steps):
    """A scripted policy, which solves for the joints."""
    task, data = env.task, mujoco.MjData(env.task.model)
    data.qpos[:] = task.init_qpos
    assert reach_down_to(task.model, data, task.arm, task.grip, np.asarray(place))
    wanted = torch.tensor([*(data.qpos[:5] - task.home_pose.numpy()), *grip], dtype=torch.float32)
    low, high = (torch.tensor(bound) for bound in (env.action_space.low, env.action_space.high))
    return [env.step((wanted - task.delay.latest()).clamp(low, high)) for _ in range(steps)][-1]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_scripted_arm_lifts_the_object_from_the_table_to_the_goal(variant):
    settings = {
        "sideways": [0, 0],
        "object_yaw": [0, 0],
        "ahead": [0.55, 0.55],
        "max_episode_steps": 95,
        "easy_starts": 0,
    }
    env = make_env("lift", model=arm(*VARIANTS[variant]), **CALM, **settings, kd=25)
    obs, task = env.reset(0), env.task
    place = (obs["grip_position"] + obs["object_offset"])[0].numpy()
    assert place[2] == pytest.approx({"a raised table": 0.07, "its own block": 0.015}.get(variant, 0.02), abs=1e-6)
    assert obs["gripper"].tolist() == [pytest.approx([1, 1])]
    move_to(env, place + np.array([0, 0, 0.06]), [0], 20)
    move_to(env, place + np.array([0, 0, 0.005]), [0], 20)
    assert task.metrics()["reward_grasp"] == 0 == task.metrics()["is_success"]
    move_to(env, place + np.array([0, 0, 0.005]), [-1], 10)
    assert task.metrics()["reward_grasp"] > 0.3
    assert move_to(env, task.goal[0].tolist(), [-1], 45).truncated
    assert env.metric_sums.success.tolist() == [1]


def test_reach_measures_to_the_fingertips_or_to_a_site():
    site = ('<body name="left_finger"', '<site name="tool" pos="0 0 .2"/><body name="left_finger"')
    for gripper, depth in ((None, 0.045), ("tool", 0.2)):
        env = make_env("reach", model=arm(site), gripper=gripper, **CALM)
        obs, data = env.reset(0), mujoco.MjData(env.task.model)
        data.qpos[:] = env.task.init_qpos
        mujoco.mj_kinematics(env.task.model, data)
        np.testing.assert_allclose(obs["grip_position"][0], data.body("hand").xpos - (0, 0, depth), atol=1e-4)
    env = make_env("reach", **CALM, goal_height=[0.2, 0.2], max_episode_steps=40)
    env.reset(0)
    move_to(env, env.task.goal[0].tolist(), [], 40)
    assert env.metric_sums.success.tolist() == [1]


def test_a_single_jaw_closes_on_the_hand():
    fixed = '<geom type="box" pos="0 -.005 .045" size=".012 .005 .02"/>'
    task = make_env("reach", model=arm((RIGHT_FINGER, fixed), (EQUALITY, ""), (" 0.04 0.04", " 0.04"))).task
    assert task.model.body(task.root).name == "hand" and task.grip.width == pytest.approx(0.04, abs=1e-3)


def test_only_training_has_easy_starts_and_those_that_hold_the_cube_keep_it():
    env = make_env("lift", 64, **CALM, easy_starts=1)
    assert env.reset(0)["joint_offsets"].abs().max() == 0 and env.task.measure().object_height.abs().max() < 1e-6
    env.task.set_training_stride(64)
    holding = env.reset(0)["gripper"][:, 1] == 0
    for _ in range(10):
        env.step(torch.zeros(64, 6))
    state = env.task.measure()
    assert 16 < holding.sum() < 48 and env.task.held(state).round().bool().equal(holding)
    assert state.object_height[holding].max() > 0.15


@pytest.mark.parametrize(
    ("edits", "settings", "words"),
    [
        ([], {"gripper": "hnd"}, "no site or body named 'hnd'.*hand"),
        ([], {"gripper": "turret"}, "not an arm's hand"),
        ([], {"cube_size": 0.09}, "open by only 0.08 m"),
        ([], {"object": "hand"}, "cannot be lifted"),
        ([], {"ahead": [1.5, 2]}, "cannot point down at the table"),
        ([(GRIPPER, "")], {}, "no fingers that an actuator closes"),
        ([("</worldbody>", BLOCK.format("a") + BLOCK.format("b") + "</worldbody>")], {}, "2 loose bodies.*env.object"),
    ],
)
def test_what_cannot_work_is_named(edits, settings, words):
    with pytest.raises(UsageError, match=words):
        make_env("lift", model=arm(*edits), **settings)


def test_a_legged_robot_is_sent_to_its_own_task():
    with pytest.raises(UsageError, match="env=joystick"):
        make_env("reach", model=dog())


def test_a_run_resumes_exactly():
    assert "task/reward_grasp" in resumed_equals_whole(tiny("env=lift", "env.push_speed=0.1"))["rows"][-1]


@pytest.mark.slow
def test_the_plain_mujoco_example_runs_an_export_with_a_history_as_the_task_does(cli):
    fixed = {"ahead": [0.5, 0.5], "sideways": [0.1, 0.1], "goal_height": [0.3, 0.3], "object_yaw": [0.3, 0.3]}
    job = [f"env.{key}={value}" for key, value in fixed.items()] + ["env.history=2", "env.hold=[wrist_roll]"]
    run(tiny("env=lift", *job, "env.easy_starts=0", "total_steps=80", "run_dir=run", "agent.actor_lr=0.01"))
    assert cli("export", "checkpoint=run")[0] == 0
    env, policy = make_env("lift", **CALM, **fixed, hold=["wrist_roll"], easy_starts=0), load_policy("run")
    obs = env.reset(0)
    for _ in range(13):
        obs = env.step(policy(obs)).obs
    script = f"import sys; sys.modules.update(torch=None, noeira_cli=None); sys.path[0] = {str(ROOT / 'examples')!r}\n"
    script += "import onnxruntime; onnxruntime.disable_telemetry_events(); import grasp, numpy\n"
    script += f"arm = grasp.Arm('policy.onnx', {str(ARM)!r}); arm.episode(numpy.random.default_rng(0))\n"
    script += "print(*numpy.concatenate([arm.observe()[k].ravel() for k in sys.argv[1:]]))"
    names = ["grip_position", "grip_axes", "gripper", "object_offset", "object_axes", "goal_offset"]
    out = subprocess.check_output([sys.executable, "-c", script, *names], text=True)
    assert obs["joint_offsets"].abs().max() > 0.04
    np.testing.assert_allclose([*map(float, out.split())], torch.cat([obs[name][0] for name in names]), atol=5e-3)
