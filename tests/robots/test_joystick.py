import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from robot_models import CALM, FLOOR, biped, cart, dog, key
from support import ROOT, last, resumed_equals_whole, run, tiny

from noeira_cli import UsageError, load_config, load_policy, make_env
from noeira_cli.envs.tasks.joystick import QUADRUPED
from noeira_cli.envs.tasks.joystick_commands import Commands
from noeira_cli.envs.terms.disturbances import ActionDelay
from noeira_cli.evaluation import player

ENDS, SIDES = ("front", "rear"), ("left", "right")
JOB = tiny("env=joystick", agent="ppo")


def build(count=1, physics="mujoco", **settings):
    env = make_env("joystick", count, physics, **CALM | settings)
    env.reset(0)
    return env


def home(env):
    return env.task.home_pose.expand(env.num_envs, -1)


def test_observations_and_errors_are_those_of_plain_mujoco():
    env = build(command=[0.5, -0.2, 0.3])
    task, rng = env.task, np.random.default_rng(0)
    model, data = task.model, mujoco.MjData(task.model)
    data.qpos[:], data.qvel[:6] = task.init_qpos, [0.4, -0.3, 0, 0.5, 0.2, 1]
    mujoco.mju_euler2Quat(data.qpos[3:7], np.array([0.1, -0.1, 2.0]), "xyz")
    data.qpos[2] += 0.05
    env.set_state(torch.tensor(data.qpos[None]), torch.tensor(data.qvel[None]))
    for _ in range(8):
        action = (home(env) + torch.tensor(rng.uniform(-0.3, 0.3, 12))).float()
        obs, data.ctrl[:] = env.step(action).obs, action[0]
        mujoco.mj_step(model, data, 4)
    local = np.zeros(6)
    mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_XBODY, task.root, local, 1)
    soles = [data.geom(name).xpos[2] - 0.022 for name in ("front_left", "front_right", "rear_left", "rear_right")]
    expected = {
        "angular_velocity": local[:3],
        "gravity": -data.xmat[task.root, 6:],
        "joint_offsets": data.qpos[7:] - [0, 0.8, -1.6] * 4,
        "joint_speeds": data.qvel[6:],
        "last_action": data.ctrl - [0, 0.8, -1.6] * 4,
        "command": [0.5, -0.2, 0.3],
    }
    for name, value in expected.items():
        np.testing.assert_allclose(obs[name][0], value, atol=1e-4, err_msg=name)
    np.testing.assert_allclose(obs["truth"][0, 30:38], [*local[3:], data.xpos[task.root, 2], *soles], atol=1e-4)
    metrics = task.metrics()
    assert metrics["speed_error"].item() == pytest.approx(math.hypot(local[3] - 0.5, local[4] + 0.2), abs=1e-4)
    assert metrics["yaw_error"].item() == pytest.approx(abs(local[2] - 0.3), abs=1e-4)
    assert metrics["reward_speed"].item() == pytest.approx(
        2 * math.exp(-(metrics["speed_error"] ** 2) / 0.25), rel=1e-4
    )


def test_the_actor_gets_noise_and_no_velocity_and_the_critic_the_truth():
    scales = {"angular_velocity": 0.2, "gravity": 0.05, "joint_offsets": 0.03, "joint_speeds": 1.5}
    env = build(200, noise=scales)
    assert env.observation_space.critic_only == ("truth",)
    obs = env.step(home(env)).obs
    for (name, scale), true in zip(scales.items(), obs["truth"].split([3, 3, 12, 12, 12], 1), strict=False):
        assert 0.97 * scale < (obs[name] - true).abs().max() <= 1.001 * scale
        assert (true - true[0]).abs().max() == 0
    assert sum(part.shape[1] for name, part in obs.items() if name != "truth") == 47


def test_a_robot_that_faces_another_way_feels_the_same():
    turned = f'<key name="home" qpos="0 0 .285 .70710678 0 0 .70710678 {"0.5 -1 " * 4}"/>'
    seen = []
    for keys in (None, turned):
        env = build(model=dog(keys=keys))
        seen.append([env.step(home(env) + 0.3).obs["truth"] for _ in range(5)][-1])
    torch.testing.assert_close(*seen, atol=1e-3, rtol=1e-3)
    sideways = build(model=dog(keys=turned), forward="+x")
    sideways.task.physics.qvel[:, 0] = 1
    assert sideways.step(home(sideways)).obs["truth"][0, 22] > 0.5


@pytest.mark.parametrize("steps", [0, 0.25, 1, 2.5])
def test_a_delay_is_the_mean_of_the_delayed_signal_over_each_step(steps):
    delay, actions = ActionDelay(1, 1, steps), torch.randn(9)
    delay.reset(torch.tensor([True]), steps, steps)
    fine = np.concatenate([np.zeros(round(4 * steps)), actions.repeat_interleave(4)])[:36]
    np.testing.assert_allclose([delay(a.view(1, 1)).item() for a in actions], fine.reshape(9, 4).mean(1), atol=1e-6)


def test_commands_cover_their_ranges_and_change_at_their_rate():
    torch.manual_seed(0)
    ranges = [(0.2, 1), (-0.5, 0.5), (-1, 1)]
    commands = Commands(20_000, ranges)
    commands.draw(torch.ones(20_000, dtype=torch.bool), ranges)
    before = commands.current.clone()
    assert before.amin(0).tolist() == pytest.approx([0.2, -0.5, -1], abs=0.01)
    assert before.amax(0).tolist() == pytest.approx([1, 0.5, 1], abs=0.01)
    assert (before == 0).float().mean(0).tolist() == pytest.approx([0, 0.5, 0.5], abs=0.02)
    env = build(400, command_seconds=0.08, forward_speed=[0.2, 1])
    before = env.observe()["command"].clone()
    assert (env.step(home(env)).obs["command"] != before).any(1).float().mean() == pytest.approx(0.25, abs=0.06)


def test_pushes_change_the_trunks_velocity_at_their_rate():
    env = build(400, push_speed=1.0, push_seconds=0.08)
    env.step(home(env))
    speeds = env.task.physics.qvel[:, :2].norm(dim=1)
    assert (speeds > 0.03).float().mean() == pytest.approx(0.25, abs=0.06)
    assert 0.9 < speeds.max() < 1.5


def test_the_clock_runs_only_under_a_command():
    walking, standing = build(command=[0.5, 0, 0], gait_frequency=2.5), build(command=[0, 0, 0])
    angles = [math.atan2(*walking.step(home(walking)).obs["clock"][0]) for _ in range(2)]
    assert (angles[1] - angles[0]) % math.tau == pytest.approx(math.tau * 2.5 * 0.02, abs=1e-4)
    for _ in range(30):
        step = standing.step(home(standing))
    assert step.obs["clock"].abs().max() == 0
    assert standing.task.metrics()["reward_gait"].item() == pytest.approx(2.5, abs=0.08)


@pytest.mark.parametrize("pose", [[0, 0, 0.6, 0.7, 0.7, 0, 0], [0, 0, 0.05, 1, 0, 0, 0]])
def test_a_fall_ends_the_episode(pose):
    env = build(2)
    qpos = env.task.init_qpos.repeat(2, 1)
    qpos[1, :7] = torch.tensor(pose)
    env.set_state(qpos, torch.zeros(2, 18))
    assert env.step(home(env)).terminated.tolist() == [False, True]
    assert env.metric_sums.success[1] == 0


def test_four_feet_trot_and_two_alternate(capsys):
    for settings, feet in (
        ({}, "front_right + rear_left, then front_left + rear_right"),
        ({"model": dog()}, "shin1 + shin2, then shin0 + shin3"),
    ):
        build(**settings)
        assert f"feet: {feet}" in capsys.readouterr().out
    build(model=dog(), feet=["shin0", "shin1"])
    assert "feet: shin1, then shin0" in capsys.readouterr().out
    env = build(model=biped(), kd=5, kp={"default": 300, "toe": 50, "left_toe": 40})
    assert "feet: right_foot, then left_foot" in capsys.readouterr().out
    assert env.task.hardware()["robot"]["kp"] == [300, 300, 40, 300, 300, 50]
    assert np.count_nonzero(env.task.model.geom_contype) == 1 + 4  # the floor, heels and toes
    assert [env.step(home(env)) for _ in range(25)][-1].obs["truth"][0, -2:].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("actuator", "kp", "kd", "torque", "limits"),
    [
        ('<motor joint="{}" gear="20" ctrlrange="-.5 1"/>', 30, 0.6, [-10, 20], [-1, 2]),
        ('<pid joint="{}" kp="60" kv="2" velrange="-4 4" inheritrange="1"/>', 60, 2, [None, None], [-1, 2]),
        (
            '<position joint="{}" kp="15" kv=".25" gear="-2" ctrlrange="-3 5" forcerange="-4 4"/>',
            60,
            1,
            [-8, 8],
            [-1, 1.5],
        ),
        ('<position joint="{}" kp="60" kv="2" timeconst=".2" ctrlrange="-2 1"/>', 60, 2, [None, None], [-1, 1]),
        ('<position joint="{}" kp="60" kv="2" delay=".02" nsample="20"/>', 60, 2, [None, None], [-1, 2]),
    ],
)
def test_any_actuator_becomes_a_servo_in_its_joints_units(actuator, kp, kd, torque, limits):
    task = build(model=dog(actuator)).task
    described = task.hardware()["robot"]
    assert [described["kp"][0], described["kd"][0], *described["torque_limits"][0]] == pytest.approx([kp, kd, *torque])
    assert task.hardware()["control_limits"][0] == pytest.approx(limits)
    data = mujoco.MjData(task.model)
    data.qpos[:], data.qvel[6:], data.ctrl[:] = task.init_qpos, 0.5, task.home_pose + 0.1
    mujoco.mj_forward(task.model, data)
    np.testing.assert_allclose(data.qfrc_actuator[6:], 0.1 * kp - 0.5 * kd, rtol=1e-4)


def test_an_actuators_damping_counts_as_its_joints():
    model = dog('<position joint="{}" kp="15" gear="2" damping=".5" ctrlrange="-5 5"/>')
    for given, total in ((None, 1 + 0.5 * 2**2), (0.25, 0.25)):
        task = build(model=model, joint_damping=given).task
        data = mujoco.MjData(task.model)
        data.qvel[6:] = 1
        mujoco.mj_forward(task.model, data)
        assert -data.qfrc_passive[6] == task.hardware()["robot"]["joint_damping"][0] == total


@pytest.mark.parametrize("kind", ["sphere", "capsule", "box", "cylinder", "ellipsoid", "mesh"])
def test_a_foots_height_is_that_of_its_lowest_point_however_it_tilts(kind):
    shape = 'type="mesh" mesh="wedge"' if kind == "mesh" else f'type="{kind}" size=".03 .04 .02"'
    wedge = '<asset><mesh name="wedge" vertex="-.05 -.03 -.03  .05 -.03 -.03  0 .04 -.03  0 0 .03"/></asset>'
    text = Path(biped()).read_text().replace('type="box" size=".07 .04 .02"', f'{shape} pos="0 0 -.03"')
    Path("robot.xml").write_text(text.replace("<worldbody>", f"{wedge}<worldbody>"))
    env, rng = build(model="robot.xml", kp=1e-3), np.random.default_rng(0)
    model, data = env.task.model, mujoco.MjData(env.task.model)
    for _ in range(8):
        data.qpos[:3], data.qpos[7:] = [0, 0, 0.6], 0
        mujoco.mju_euler2Quat(data.qpos[3:7], rng.uniform(-0.25, 0.25, 3), "xyz")
        mujoco.mj_forward(model, data)
        env.set_state(torch.tensor(data.qpos[None]), torch.zeros(1, model.nv))
        exact = mujoco.mj_geomDistance(model, data, 0, model.body("left_foot").geomadr[0], 1, None)
        assert env.observe()["truth"][0, -4].item() == pytest.approx(exact, abs=0.002)


def test_feet_are_found_on_a_height_field(capsys):
    field = '<asset><hfield name="h" nrow="2" ncol="2" size="3 3 .02 .1" elevation="0 1 1 0"/></asset>'
    build(model=dog(ground='<geom type="hfield" hfield="h"/>', more=field))
    out, err = capsys.readouterr()
    assert "feet: shin1 + shin2, then shin0 + shin3" in out
    assert err == ""


def test_a_fall_under_the_home_action_is_warned_of(capsys):
    build(kp=0.1)
    assert "must learn to balance" in capsys.readouterr().err


def test_bumps_take_the_floors_pairs_and_need_a_bare_floor():
    pairs = "".join(f'<pair geom1="floor" geom2="{end}_{side}" friction=".3 .3"/>' for end in ENDS for side in SIDES)
    text = QUADRUPED.read_text().replace("</mujoco>", f"<contact>{pairs}</contact></mujoco>")
    Path("paired.xml").write_text(text)
    model = build(model="paired.xml", rough_height=0.05).task.model
    data = mujoco.MjData(model)
    data.qpos[:] = model.key_qpos[0]
    mujoco.mj_forward(model, data)
    assert (data.contact.geom == model.geom("noeira_rough").id).any() and set(data.contact.friction[:, 0]) == {0.3}
    with pytest.raises(UsageError, match="only ground"):
        build(model=dog(ground=FLOOR + '<geom pos="3 0 0" size="1"/>'), rough_height=0.05)


def test_on_rough_ground_heights_are_from_the_local_ground():
    env = build(24, rough_height=0.08, command=[0, 0, 0])
    for _ in range(60):
        step = env.step(home(env))
    soles = env.task.soles_before[..., 2]
    assert soles.max() - soles.min() > 0.04
    assert step.obs["truth"][:, 34:38].abs().median() < 0.004
    assert (step.obs["truth"][:, 33] - env.task.robot.height).abs().median() < 0.02


def test_a_subclass_adds_a_term_with_its_own_weight_and_mean():
    Path("mine.py").write_text(
        "from noeira_cli import Joystick\n"
        "class Mine(Joystick):\n"
        "    def reward_alive(self, motion):\n"
        "        return (~motion.fell).float()\n"
    )
    job = [*JOB, "env.task=mine.py:Mine", "total_steps=40", "env.reward_floor=null", "env.rewards.tilt=0"]
    with pytest.raises(UsageError, match=r"Add env.rewards.alive="):
        run(job)
    row = run([*job, "env.rewards.alive=0.25"])["rows"][-1]
    assert row["task/reward_alive"] == 0.25 and "task/reward_tilt" not in row
    assert sum(value for name, value in row.items() if name[:12] == "task/reward_") == pytest.approx(row["mean_reward"])


def test_a_run_resumes_exactly_and_eval_gives_its_errors(cli):
    whole = resumed_equals_whole([*JOB, "env.push_seconds=0.1", "env.command_seconds=0.1"])
    scores = json.loads(cli("eval", "checkpoint=whole", "episodes=2", "json=true", "seed=0")[1])
    assert scores["metrics"]["speed_error"] == whole["rows"][-1]["eval_task/speed_error"] > 0
    assert scores["metrics"]["yaw_error"] > 0 and scores["metrics"]["fell"] == 0 and scores["overrides"] == {}
    assert scores["success_rate"] == 0

    def scored(*changes):
        _, out, err = cli("eval", "checkpoint=whole", "episodes=2", "json=true", "seed=0", *changes)
        return json.loads(out)["returns"], err

    nominal, heavy = "env.randomize=false", "env.randomize.trunk_mass=1.3"
    assert scored(nominal, "env.randomize.trunk_mass=1")[0] == pytest.approx(scored(nominal)[0], rel=1e-5)
    assert scored(heavy, nominal) == scored(nominal, heavy) != scored(nominal)
    assert "does not change the policy's actions" in scored("env.action_scale=0.2")[1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rewards": {"sped": 1}}, "no method reward_sped.*env.rewards.speed"),
        ({"rewards": {"speed": 0}}, "nothing to learn"),
        ({"rewards": {"speed": "high"}}, "env.rewards must be a mapping"),
        ({"noise": {"gyro": 1}}, "no setting env.noise.gyro"),
        ({"feet": ["front_left", "paw"]}, "env.feet: .* 'paw'"),
        ({"feet": ["front_left"]}, "two or more"),
        ({"feet": ["front_left", "front_left_shin"]}, "the same foot"),
        ({"kp": {"elbow": 3}}, "env.kp: 'elbow' is part of no driven joint's name"),
        ({"forward_speed": [1, -1]}, "lower first"),
        ({"preset": "unitree_go"}, "no env.preset named 'unitree_go'"),
        ({"model": "menagerie:unitree_go11"}, "unitree_go1"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(UsageError, match=words):
        build(**settings)


def test_a_robot_that_lies_on_its_trunk_or_has_no_gain_is_refused():
    with pytest.raises(UsageError, match=r"rests on .*cart.*env.feet"):
        build(model=cart(), kp=1)
    with pytest.raises(UsageError, match=r"Give env.kp"):
        build(model=dog('<motor joint="{}"/>', keys=key("home", 0.285)))


def test_a_menagerie_robot_comes_from_its_root_with_its_preset(monkeypatch, cli):
    monkeypatch.setenv("MENAGERIE_ROOT", str(Path("checkout").absolute()))
    Path("checkout/unitree_go1").mkdir(parents=True)
    shutil.copy(QUADRUPED, "checkout/unitree_go1/scene.xml")
    status, out, err = cli("train", *JOB, "env.model=menagerie:unitree_go1", "env.kd=0.7", "total_steps=8", "run_dir=r")
    assert status == 0, err
    assert "for env.kp, env.joint_damping, env.timestep" in out and "kp 35 and kd 0.7" in out
    assert "only to a new run" in cli("eval", "checkpoint=r", "env.preset=unitree_g1")[2]
    go1 = ["env=joystick", "env.model=menagerie:unitree_go1"]
    assert load_config([*go1, "env.kp.calf=50"]).env.kp == {"default": 35, "calf": 50}
    assert last("r")["config"]["env"]["model"] == "menagerie:unitree_go1"
    assert make_env("joystick", model="checkout/unitree_go1/scene.xml").recipe["kp"] == 35
    assert load_config([*go1, "env.preset=null"]).env.kp is None
    g1 = ["env=joystick", "env.model=menagerie:unitree_g1"]
    assert load_config([*g1, "env.kp=9"]).env.kp == 9
    assert load_config([*g1, "env.kp.ankle=9"]).env.kp == {
        "default": 40,
        "hip": 100,
        "knee": 120,
        "ankle": 9,
        "waist": 200,
        "wrist": 17,
    }
    assert "not found under MENAGERIE_ROOT" in cli("train", *g1)[2]
    monkeypatch.setitem(sys.modules, "mujoco_menagerie", None)
    assert "pip install mujoco-menagerie" in cli("eval", "checkpoint=r")[2]


def test_the_scene_follows_the_robot_and_draws_its_command():
    env = build(command=[1, 0, 0.5])
    qpos = env.task.init_qpos[None].clone()
    qpos[0, 3:7] = torch.tensor([0.5**0.5, 0, 0, 0.5**0.5])
    env.set_state(qpos, torch.zeros(1, 18))
    scene = env.task.scene()
    np.testing.assert_allclose(
        (scene.arrows[:, 3:6] - scene.arrows[:, :3])[:2], [[0, 0.5, 0], [-0.15, 0, 0]], atol=1e-6
    )
    camera, drawn = mujoco.MjvCamera(), mujoco.MjvScene(scene.model, 10)
    player.aim(camera, scene.model, scene.follow)
    player.add_arrows(drawn, scene.arrows)
    assert (camera.trackbodyid, drawn.ngeom) == (env.task.root, 2)


@pytest.mark.slow
def test_the_plain_mujoco_example_drives_an_export_as_the_task_does(cli):
    """The export's description is all that the example has, and it may import neither noeira nor torch."""
    run([*JOB, "run_dir=run", "agent.learning_rate=0.01"])
    assert cli("export", "checkpoint=run")[0] == 0
    env, policy, errors = build(command=[0.4, 0, 0.2]), load_policy("run"), []
    env.task.phase[:] = 0
    obs = env.observe()
    for _ in range(25):
        obs = env.step(policy(obs)).obs
        errors.append([env.task.metrics()[name].item() for name in ("speed_error", "yaw_error")])
    script = "import runpy, sys; sys.modules.update(torch=None, noeira_cli=None); sys.argv.pop(0)\n"
    script += (
        "import onnxruntime; onnxruntime.disable_telemetry_events(); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    arguments = [
        ROOT / "examples/drive.py",
        "policy.onnx",
        QUADRUPED,
        *["--command", ".4", "0", ".2", "--seconds", ".5"],
    ]
    out = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True).stdout
    assert [float(x) for x in re.findall(r"error ([\d.]+)", out)] == pytest.approx(np.mean(errors, 0), abs=0.004)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("physics", "rough"), [("mjx", 0), *[("mjx", 0.05), ("warp", 0), ("warp", 0.05)] * ("EVERY_MODEL" in os.environ)]
)
def test_gpu_physics_runs_the_same_task(physics, rough):
    native, other = (build(2, name, rough_height=rough, command=[0.5, 0, 0]) for name in ("mujoco", physics))
    other.task.phase.copy_(native.task.phase)
    start, ends = (native.task.physics.qpos.clone(), native.task.physics.qvel.clone()), []
    for env in (native, other):
        env.set_state(*start)
        ends.append([env.step(home(env) + 0.1 * math.sin(index)) for index in range(12)][-1].obs)
    for name in ("gravity", "joint_offsets", "clock"):
        torch.testing.assert_close(ends[0][name], ends[1][name], atol=0.05 if rough else 0.002, rtol=0)
    torch.testing.assert_close(*(end["truth"][:, 33:38] for end in ends), atol=0.01, rtol=0)
