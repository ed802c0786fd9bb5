"""Generated ground, the height scan, and where robots start."""

import math
import os

import mujoco
import numpy as np
import pytest
import torch
from robot_models import CALM, FLOOR, dog
from support import resumed_equals_whole, tiny

from noeira_cli import UsageError, make_env


def by_rays(model, points):
    """MuJoCo's own answer for the ground's height under each point."""
    data, down = mujoco.MjData(model), np.array([0.0, 0, -1])
    data.qpos[2] = 100
    mujoco.mj_forward(model, data)
    return np.array([5 - mujoco.mj_ray(model, data, np.append(xy, 5), down, None, 1, -1, None) for xy in points])


def test_the_ground_is_where_mujoco_has_it_and_rises_by_row_to_the_sizes_asked_for():
    task = make_env("joystick", terrain="all", terrain_rows=2, stair_height=0.1, slope_degrees=15).task
    ground, points = task.robot.ground, np.random.default_rng(0).uniform((-5, -5), (13, 29), (1500, 2))
    errors = np.abs(ground(torch.tensor(np.c_[points, points[:, 0]])).numpy() - by_rays(task.model, points))
    assert errors.max() < 0.008 and np.quantile(errors, 0.99) < 0.002

    def steps(row, column):
        line = ground.middles[row, column] + np.outer(np.arange(40) / 10 + 0.05, [1, 0])
        return np.diff(by_rays(task.model, line))

    for row, rise in enumerate((0.05, 0.1)):
        assert steps(row, 0)[np.abs(steps(row, 0)) > 1e-6].tolist() == pytest.approx([rise] * 5 + [-rise] * 5)
        assert math.degrees(math.atan(steps(row, 1).max() / 0.1)) == pytest.approx(150 * rise, abs=0.01)
        assert steps(row, 1).min() == pytest.approx(-steps(row, 1).max(), abs=1e-4)


def test_a_seed_fixes_the_terrain():
    first, again, other = (
        make_env("joystick", terrain=["stairs", "boxes"], terrain_rows=1, terrain_seed=seed).task.robot.ground.heights
        for seed in (0, 0, 1)
    )
    assert first.equal(again) and not first.equal(other)


def test_robots_start_on_their_feet_on_the_hardest_row_and_scan_the_ground_around_them():
    env = make_env("joystick", 32, **CALM, terrain=["stairs", "slopes"], terrain_rows=2, stair_height=0.06)
    obs, task = env.reset(0), env.task
    assert env.observation_space.critic_only == ("truth", "height_scan")
    assert task.physics.qpos[:, 0].min() >= 4 and task.physics.qpos[:, 1].std() > 3
    assert task.measure().foot_heights.amin(1).abs().max() < 0.01
    for qpos, scan in zip(task.physics.qpos[:8].numpy(), obs["height_scan"].numpy(), strict=False):
        yaw = 2 * math.atan2(qpos[6], qpos[3])
        points = qpos[:2] + task.scan_points.numpy() @ [[math.cos(yaw), math.sin(yaw)], [-math.sin(yaw), math.cos(yaw)]]
        assert np.median(np.abs(scan - (qpos[2] - by_rays(task.model, points) - task.robot.height))) < 1e-4
    assert not any(env.step(task.home_pose.expand(32, -1)).terminated.any() for _ in range(15))


def test_a_robot_moves_up_when_it_makes_progress_and_down_when_it_does_not_or_falls():
    env = make_env(
        "joystick", 3, **CALM, terrain="stairs", terrain_rows=3, spread=0, command=[1, 0, 0], max_episode_steps=1
    )
    env.task.set_training_stride(3)
    env.reset(0)
    assert env.task.physics.qpos[:, :2].abs().max() == 0
    env.task.starts.row[:] = 1
    qpos, qvel = env.task.init_qpos.repeat(3, 1), torch.zeros(3, 18)
    qpos[2, 3:7], qpos[:, 2], qvel[::2, 0] = torch.tensor([0, 1.0, 0, 0]), 0.5, 1
    env.set_state(qpos, qvel)
    env.step(env.task.home_pose.expand(3, -1))
    assert env.task.physics.qpos[:, 0].tolist() == [16, 0, 0]


def test_on_a_users_scene_they_start_all_over_it_but_not_in_a_wall_or_on_the_roof(capsys):
    box = '<geom type="box" pos="{}" size="{}"/>'
    scene = FLOOR + box.format("2 0 .1", "1 2 .1") + box.format("-2 0 1", ".5 2 1") + box.format("0 0 2.1", "3 2 .1")
    env = make_env("joystick", 128, **CALM, model=dog(ground=scene))
    env.reset(0)
    x, _, z = env.task.physics.qpos[:, :3].T
    assert "starts: spread over 6" in capsys.readouterr().out
    inside = env.task.physics.qpos[:, 1].abs() < 1.7
    assert z[inside & (x > 1.3) & (x < 2.7)].tolist() == pytest.approx(
        [0.485] * int((inside & (x > 1.3) & (x < 2.7)).sum())
    )
    assert (z[inside & (x.abs() < 0.7)] - 0.285).abs().max() < 1e-6
    assert not (inside & ((x + 2).abs() < 0.5)).any() and z.max() < 1
    assert make_env("joystick", model=dog(ground=scene), spread=0).task.starts is None
    with pytest.raises(UsageError, match=r"env.terrain .* only ground"):
        make_env("joystick", model=dog(ground=scene), terrain="stairs")


def test_a_run_on_terrain_resumes_exactly():
    job = tiny("env=joystick", "env.terrain=boxes", "env.terrain_rows=2", "env.mirror=true", "env.history=2")
    rows = resumed_equals_whole(job)["rows"]
    assert rows[-1]["eval_task/terrain_row"] == 2 > rows[-1]["task/terrain_row"]


@pytest.mark.slow
@pytest.mark.parametrize("physics", ["warp", "mjx"] if "EVERY_MODEL" in os.environ else ["mjx"])
def test_gpu_physics_stands_on_the_same_stairs_and_scans_them_alike(physics):
    settings = {"terrain": ["stairs", "slopes"], "terrain_rows": 1, "stair_height": 0.06, "command": [0, 0, 0]}
    native, other = (make_env("joystick", 8, name, **CALM, **settings) for name in ("mujoco", physics))
    native.reset(0)
    start, ends = (native.task.physics.qpos.clone(), native.task.physics.qvel.clone()), []
    for env in (native, other):
        env.set_state(*start)
        ends.append([env.step(env.task.home_pose.expand(8, -1)) for _ in range(10)][-1].obs)
    assert ends[0]["height_scan"].std(1).max() > 0.02
    for name in ("height_scan", "gravity"):
        assert (ends[0][name] - ends[1][name]).abs().quantile(0.9) < 0.01
