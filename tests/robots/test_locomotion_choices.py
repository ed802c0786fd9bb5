import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from robot_models import BENT, FLOOR, as_released, cart, dog, key, write
from support import last, run, tiny

from noeira_cli import UsageError, evaluate, load_policy, make_env
from noeira_cli.envs.robots.ground import Ground
from noeira_cli.export.run_bin import BinPolicy

STANDING = 0.283
HOME = torch.tensor([0.5, -1.0] * 4)


def build(model, **settings):
    env = make_env("locomotion", 1, model=model, **{"reset_noise_scale": 0} | settings)
    env.reset(0)
    return env


def hold(env, steps, action=None):
    action = env.task.centre.float()[None] if action is None else torch.full((1, env.task.model.nu), action)
    return [env.step(action) for _ in range(steps)]


def survives(env, steps=40):
    return not any(step.terminated for step in hold(env, steps))


def place(env, x, z):
    env.set_state(torch.tensor([[x, 0, z, 1, 0, 0, 0, *HOME]]), torch.zeros(1, 14))


CROUCH = key("a", 0.13, "1.2 -2.4 " * 4)


@pytest.mark.parametrize(
    ("keys", "asked", "chosen", "height"),
    [
        (CROUCH + key("Stand", 0.285), None, "keyframe Stand", STANDING),
        (key("stand", 0.32, "0 " * 8) + key("home", 0.285), None, "keyframe home", STANDING),
        (CROUCH + key("b", 0.285), None, "the model's own pose, which stands tallest", 0.32),
        (CROUCH, None, "the model's own pose, which stands tallest", 0.32),
        (key("only", 0.285), None, "keyframe only", STANDING),
        (CROUCH + key("home", 0.285), "a", "keyframe a", 0.129),
        (key("home", 0.285), "qpos0", "the model's own pose", 0.32),
        (key("home", 1.5), None, "keyframe home, lowered 1.22 m to the ground", STANDING),
        (key("home", 0), None, "keyframe home, raised 0.283 m to the ground", STANDING),
    ],
)
def test_the_robot_is_judged_from_a_settled_standing_pose(capsys, keys, asked, chosen, height):
    env = build(dog(keys=keys), keyframe=asked)
    out, err = capsys.readouterr()
    assert f"home: {chosen} (env.keyframe)" in out
    assert env.task.healthy_z_range == pytest.approx((0.3 * height, 2 * height), rel=0.06)
    assert survives(env)
    assert err == ""


@pytest.mark.parametrize(
    ("ground", "level"),
    [
        (FLOOR + '<geom type="box" pos="4 0 .4" size="2 2 .4"/>', 0.8),
        (FLOOR + '<geom type="box" pos="4 0 1.5" size="2 2 .1"/>', 0),  # a roof
        (FLOOR + '<geom type="box" pos="4 0 .4" size="2 2 .4" contype="0" conaffinity="0"/>', 0),
        ('<geom type="box" pos="0 0 -3.1" size="9 9 .1" rgba="0 0 0 0"/>', -3),
        ('<geom type="plane" size="0 0 .1" euler="0 -.1 0"/>', 4 * np.tan(0.1)),
    ],
)
def test_height_is_measured_from_the_ground_under_the_robot(ground, level):
    env = build(dog(ground=ground))
    place(env, 4, level + STANDING + 0.02)
    assert survives(env, 20)
    assert env.obs[0, 0] == pytest.approx(STANDING, abs=0.02)
    place(env, 4, level + 1)
    assert not survives(env, 1)


def test_the_edge_of_a_step_does_not_end_an_episode():
    env = build(dog(ground=FLOOR + '<geom type="box" pos="4 0 .4" size="2 2 .4"/>'))
    place(env, 1.95, 0.8 + STANDING)
    assert survives(env, 1)


def test_the_map_of_the_ground_agrees_with_mujocos_rays():
    solids = '<geom type="box" pos="1 0 .2" size="1 1 .2" euler="0 .2 .3"/><geom pos="-1 1 0" size=".6"/>'
    solids += '<geom type="box" size="3 3 .5" contype="2" conaffinity="2" group="5"/>'  # which the robot passes through
    solids += (
        '<geom type="box" pos="0 0 2" size="1 1 .1"/><body pos="0 -2 0"><geom type="cylinder" size=".7 .3"/></body>'
    )
    model = mujoco.MjModel.from_xml_path(
        write(FLOOR + solids + '<body pos="9 9 9"><freejoint/><geom size=".1"/></body>', "")
    )
    data, rng = mujoco.MjData(model), np.random.default_rng(0)
    mujoco.mj_forward(model, data)
    points = np.column_stack([rng.uniform(-4, 4, (600, 2)), rng.choice([1.2, 3], 600)])
    solid = np.eye(6, dtype=np.uint8)[0]
    exact = [p[2] - mujoco.mj_ray(model, data, p, np.array([0.0, 0, -1]), solid, 1, -1, None) for p in points]
    errors = np.abs(Ground(model, [2])(torch.tensor(points)).numpy() - exact)
    assert (errors < 0.02).mean() > 0.99  # the rest are within a cell of an edge
    assert np.count_nonzero(np.array(exact) > 0.1) > 50


def test_the_robot_is_the_driven_tree_and_nothing_else_is_observed():
    link = '<geom size=".03"/><body pos=".1 0 0"><joint type="ball"/>'
    rope = f'<body name="rope" pos="0 3 .03"><freejoint/>{link * 5}<geom size=".03"/>{"</body>" * 6}'
    env, alone = build(cart(before=rope)), build(cart())
    assert env.task.model.body(env.task.root).name == "cart"
    assert env.observation_space == alone.observation_space
    assert hold(env, 60, 8.0)[-1].reward > 0.9
    assert env.task.scene().follow == env.task.root
    assert build(cart(before=rope), body="rope").task.root == 1


def test_root_joints_may_lie_on_several_bodies():
    frame = '<inertial pos="0 0 0" mass=".01" diaginertia="1e-4 1e-4 1e-4"/>'
    leg = '<body><joint name="leg" axis="0 1 0" range="-1 1"/><geom type="box" pos="0 0 -.3" size=".2 .1 .05"/></body>'
    torso = f'<body name="torso"><joint axis="0 1 0"/><geom size=".1"/>{leg}</body>'
    lift = f'<body><joint type="slide" axis="0 1 0"/>{frame}<body euler="-1.5707963 0 0">{frame}{torso}</body></body>'
    rail = f'<body pos="0 0 2" euler="1.5707963 0 0"><joint type="slide" axis="1 0 0"/>{frame}{lift}</body>'
    env = build(write(FLOOR + rail, '<position joint="leg" kp="500" kv="10" inheritrange="1"/>'))
    assert env.task.model.body(env.task.root).name == "torso"
    assert env.task.robot.height == pytest.approx(0.35, abs=0.01)
    assert env.task.robot.tree.floor_qpos == [0]
    assert survives(env)


DEGREES = '<general joint="{}" gainprm="1.0471976" biastype="affine" biasprm="0 -60" ctrlrange="-170 170"/>'


@pytest.mark.parametrize(
    ("servo", "home"),
    [
        ('<pid joint="{}" kp="60" input="pos" inheritrange="1"/>', HOME),
        ('<pid joint="{}" kp="60" kv="1" velrange="-4 4" inheritrange="1"/>', torch.stack([HOME, 0 * HOME], 1)),
        ('<position joint="{}" kp="60" timeconst=".2" inheritrange="1"/>', HOME),
        ('<position joint="{}" kp="60" delay=".1" nsample="60" inheritrange="1"/>', HOME),
        ('<position joint="{}" kp="15" gear="-2" ctrlrange="-5 5"/>', -2 * HOME),
        ('<general joint="{}" gainprm="120" biastype="affine" biasprm="-30 -60" ctrlrange="-1 1"/>', HOME / 2 + 0.25),
        (DEGREES, HOME.rad2deg()),
        ('<intvelocity joint="{}" kp="60" actrange="-3 3" ctrlrange="-2 2"/>', 0 * HOME),
    ],
)
def test_a_servo_is_known_by_what_it_does_and_starts_without_a_lurch(servo, home):
    env = build(dog(servo))
    torch.testing.assert_close(env.task.centre.float(), home.flatten(), atol=1e-4, rtol=1e-4)
    for _ in range(2):
        joints = torch.cat([step.obs[:, 5:13] for step in hold(env, 15)])
        assert (joints - HOME).abs().max() < 0.06
        env.reset(1)


def test_a_keyframes_activations_are_kept():
    servo = '<position joint="{}" kp="60" timeconst=".2" inheritrange="1"/>'
    env = build(dog(servo, keys=key("home", 0.285, more=f'act="{"0.45 -0.9 " * 4}"')))
    assert env.task.physics.act[0].tolist() == [0.45, -0.9] * 4


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-2, 0), (-1, 3), (-2, 2)])
def test_off_costs_nothing_and_full_power_costs_the_whole_weight(low, high):
    env = build(cart(f'<motor joint="{{}}" gear=".1" ctrlrange="{low} {high}"/>'))
    assert (env.action_space.low[0], env.action_space.high[0]) == (low, high)
    for action, cost in ((0, 0), (max(low, high, key=abs), -0.1)):
        hold(env, 1, float(action))
        assert env.task.metrics()["reward_ctrl"].item() == pytest.approx(cost)


STRAIGHT = key("home", 0.32, "0 " * 8)


@pytest.mark.parametrize("scale", [None, 3])
def test_actions_stay_inside_the_control_range(scale):
    env = build(dog(keys=STRAIGHT), action_scale=scale)
    low, high = env.task.model.actuator_ctrlrange.T
    assert (env.action_space.low >= low).all() and (env.action_space.high <= high).all()
    assert env.action_space.contains(env.task.centre.float().numpy())


@pytest.mark.parametrize(
    ("forward", "printed", "share"),
    [(None, "+y", 1), ("-y", "-y", -1), ("x", "+x", 0), ([1, 1], "[0.707,0.707]", 0.707)],
)
def test_forward_is_the_way_that_it_faces_unless_it_is_given(capsys, forward, printed, share):
    env = build(cart(turn=np.pi / 2), forward=forward)
    hold(env, 80, 8.0)
    assert f"forward: {printed} " in capsys.readouterr().out
    assert env.task.metrics()["reward_forward"].item() == pytest.approx(share * 8 * 0.08, abs=0.03)


def test_wheel_angles_are_bounded():
    env = build(cart())
    observed = torch.cat([step.obs for step in hold(env, 150, 8.0)])
    assert env.task.physics.qpos[0, -1] > 20
    assert observed.abs().max() < 9


def test_a_urdf_gets_a_command_that_converts_it():
    inertial = '<inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>'
    links = "".join(f'<link name="{name}">{inertial}</link>' for name in "ab")
    joint = '<joint name="j" type="continuous"><parent link="a"/><child link="b"/></joint>'
    Path("my arm.urdf").write_text(f'<robot name="arm">{links}{joint}</robot>')
    for name in ("locomotion", "joystick"):
        with pytest.raises(UsageError, match="is URDF") as refusal:
            make_env(name, model="my arm.urdf")
    command = re.search(r"python (-c .* > robot\.xml)", str(refusal.value))[1]
    subprocess.run(f"{shlex.quote(sys.executable)} {command}", shell=True, check=True)
    assert mujoco.MjModel.from_xml_path("robot.xml").joint(0).name == "j"


@pytest.mark.parametrize("command", ["train", "check-env"])
def test_the_choices_are_printed_with_a_warning_if_the_home_action_fails(cli, command):
    limp = dog('<motor joint="{}" ctrlrange="-1 1"/>')
    job = tiny(
        "env=locomotion", f"env.model={limp}", "env.healthy_z_range=[0.2,1]", "env.physics=mujoco", "total_steps=8"
    )
    status, out, err = cli(command, *job)
    assert status == 0, err
    assert "main body: trunk (env.body); forward: +x (env.forward)" in out
    assert "0 servos about the home pose, 8 others" in out
    assert "The home action ends an episode after" in err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"body": "trunc"}, "env.body: .* no body named 'trunc'.*trunk"),
        ({"body": "world"}, "fixed to the world"),
        ({"keyframe": "hom"}, "no keyframe named 'hom'.*home"),
        ({"forward": "z"}, "env.forward must be"),
        ({"forward": [0, 0, 1]}, "env.forward must be"),
        ({"forward": [0, 0]}, "not a level direction"),
        ({"version": 1, "body": "trunk"}, "need env.version=2"),
    ],
)
def test_a_wrong_override_is_named(settings, words):
    with pytest.raises(UsageError, match=words):
        build(dog(), **settings)


def test_a_run_from_before_the_version_key_keeps_its_spaces_and_exports_within_limits(cli):
    """Its first keyframe is home, and its actions reach past the knees' limits."""
    model = dog(keys=key("a", 0.32, "0 " * 8) + key("stand", 0.285, BENT))
    result = run(tiny("env=locomotion", f"env.model={model}", "env.version=1", "total_steps=80", "run_dir=run"))
    saved = as_released("run")
    assert saved["spaces"]["action"]["high"] == pytest.approx([0.75, 0.6] * 4)
    assert len(saved["spaces"]["observation"]["low"]) == 13 + 14
    assert evaluate("run", episodes=2, seed=0)["mean_return"] == result["eval_return"]
    assert "judged as in older runs" in cli("train", "resume=run", "total_steps=120")[1]

    saved = last("run")
    del saved["spaces"]["control_limits"]
    torch.save(saved, "old.pt")
    obs = 30 * torch.randn(200, 27, generator=torch.Generator().manual_seed(0))
    trained = load_policy("old.pt")(obs).numpy()
    assert cli("export", "checkpoint=old.pt", "format=bin")[::2] == (0, "")
    assert trained[:, 1::2].max() > 0.3
    np.testing.assert_allclose(BinPolicy("policy.bin")(obs.numpy()), trained.clip(None, [2, 0] * 4), atol=1e-5)
    assert json.loads(Path("policy.json").read_text())["control_limits"] == [[-1, 2], [-2.4, 0]] * 4
    Path(model).unlink()
    assert "may command past its robot's limits" in cli("export", "checkpoint=old.pt", "format=bin")[2]
