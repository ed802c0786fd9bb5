"""What a joystick run reports, the edits that it makes to a model, and which version of them a run gets."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from robot_models import as_released, dog, edited
from support import ROOT, last, run, tiny

from noeira_cli import Joystick, MujocoTask, evaluate, load_config, make_env, train
from noeira_cli.envs.tasks.joystick import QUADRUPED
from noeira_cli.envs.tasks.joystick_commands import Following
from noeira_cli.runs import upgrade

CALM = {"noise": {}, "push_speed": 0, "randomize": None, "reset_noise_scale": 0}
OPTION = '<option timestep="0.005" integrator="implicitfast"/>'
ONE_ITERATION = '<option timestep="0.004" iterations="1" ls_iterations="5"><flag eulerdamp="disable"/></option>'


def quadruped(*edits):
    return edited(QUADRUPED, *edits)


def stand(env, steps):
    env.reset(0)
    return [env.step(env.task.home_pose.expand(env.num_envs, -1)) for _ in range(steps)]


def falls(env):
    return int(torch.stack([step.terminated | step.diverged for step in stand(env, 50)]).any(0).sum())


@pytest.mark.parametrize(("command", "success"), [([0, 0, 0], 1), ([0.1, 0, 0], 0), ([0, 0, 0.1], 0), ([1, 0, 0], 0)])
def test_standing_succeeds_only_when_it_is_commanded(command, success):
    env = make_env("joystick", 1, command=command, max_episode_steps=40, **CALM)
    assert stand(env, 40)[-1].truncated
    assert env.metric_sums.success.tolist() == [success]


def test_success_is_judged_over_the_whole_episode():
    """The robots follow, follow only at the end, drift sideways, fail to turn, and fall at the last step."""
    following, command = Following(5), torch.tensor([0.8, 0, 0.4]).repeat(5, 1)
    for step in range(10):
        actual = 0.9 * command
        actual[1] *= step == 9
        actual[2, 1], actual[3, 2] = 0.3, 0
        fell = torch.tensor([False] * 4 + [step == 9])
        fields = {"command": command, "velocity": actual, "angular_velocity": actual, "fell": fell}
        errors = actual - command
        verdict = following(SimpleNamespace(**fields), errors[:, :2].norm(dim=1), errors[:, 2].abs())
    assert verdict.tolist() == [True, False, False, False, False]
    following.reset(torch.arange(5) == 1)
    assert following.margins.any(1).tolist() == [True, False, True, True, True]


class Mine(Joystick):
    pass


def test_a_robot_that_always_falls_logs_no_success_and_its_terms_add_up():
    env = make_env("joystick", 4, task=f"{__file__}:Mine", kp=1, command=[0, 0, 0], **CALM)
    steps, sums = stand(env, 40), env.metric_sums.take()
    ends = sum(int(step.terminated.sum()) for step in steps)
    assert ends >= 4
    assert (sums["is_success"], sums["fell"][0]) == ([0, ends], ends)

    rewards = []
    for _ in range(30):
        rewards.append(env.step(env.random_action()).reward)
    terms = {name: total for name, (total, _) in env.metric_sums.take().items() if name.startswith("reward_")}
    assert terms["reward_floor"] > 1
    assert math.fsum(terms.values()) == pytest.approx(float(torch.stack(rewards).sum()), abs=1e-3)


def test_a_solver_of_one_iteration_is_not_left_under_an_implicit_integrator(capsys):
    model = quadruped((OPTION, ONE_ITERATION))
    assert falls(make_env("joystick", 8, model=model, version=1)) > 0
    env = make_env("joystick", 8, model=model)
    assert falls(env) == 0
    assert "implicitfast, not euler, with iterations 100 (from 1)" in capsys.readouterr().out


def test_an_edit_that_would_make_the_robot_fall_is_left_out_and_named(capsys):
    """Only their dry friction holds these joints."""
    settings = {
        "model": quadruped(('armature="0.01"', 'armature="0.01" frictionloss="8" solimpfriction=".999 .999 .001"')),
        "kp": 1,
    } | CALM
    assert falls(make_env("joystick", 1, version=1, **settings)) > 0
    env = make_env("joystick", 1, **settings)
    assert falls(env) == 0
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "simplified: only the feet collide, with the ground (env.simplify)",
        "not simplified, since the robot would fall: joints have no dry friction",
    ]


def test_the_time_step_is_not_rounded_up_to_one_on_which_the_robot_falls():
    model = quadruped(('timestep="0.005"', 'timestep="0.0135"'), (' forcerange="-22 22"', ""))
    settings = {"model": model, "kp": 400} | CALM
    settings["feet"] = ["front_left", "front_right", "rear_left", "rear_right"]
    assert falls(make_env("joystick", 1, version=1, **settings)) > 0
    env = make_env("joystick", 1, **settings)
    assert (env.task.frame_skip, falls(env)) == (2, 0)


def test_a_stored_joystick_run_keeps_the_model_that_it_was_trained_on():
    model = quadruped((OPTION, ONE_ITERATION.replace('"1"', '"2"')))
    job = tiny("env=joystick", f"env.model={model}", "total_steps=24", "run_dir=run", agent="ppo")
    score = run([*job, "env.version=1"])["eval_return"]
    as_released("run")
    assert evaluate("run", episodes=2, seed=0)["mean_return"] == score
    assert load_config(["resume=run"]).env.version == 1
    for total in (48, 72):
        assert run([*job, "resume=auto", f"total_steps={total}"])["steps"] == total
    assert last("run")["config"]["env"]["version"] == 1


def test_a_copy_of_locomotion_yaml_without_a_version_gets_the_newest_and_keeps_it(capsys):
    lines = (ROOT / "conf/env/locomotion.yaml").read_text().splitlines()
    Path("conf/env").mkdir(parents=True)
    Path("conf/env/mine.yaml").write_text("\n".join(line for line in lines if not line.startswith("version")))
    config = load_config(tiny("env=mine", f"env.model={dog()}", "total_steps=8", "run_dir=run"), config_dir="conf")
    train(config)
    assert last("run")["config"]["env"]["version"] == load_config(["resume=run"]).env.version == 2
    assert "older runs" not in capsys.readouterr().out


def test_a_users_own_version_argument_is_left_alone():
    class Own(Joystick):
        def __init__(self, num_envs, version=7, **keys): ...

    class Closed(Joystick):
        def __init__(self, num_envs): ...

    assert [upgrade.newest_version(task) for task in (Own, Closed, MujocoTask, Mine)] == [None, None, None, 2]
