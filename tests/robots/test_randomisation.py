import copy
import json
import os

import mujoco
import numpy as np
import pytest
import torch
from robot_models import FLOOR, cart, dog, write
from support import PAYLOAD, last, resumed_equals_whole, run, slow, tiny

from noeira_cli import UsageError, load_config, make_env

SERVO = '<position joint="{}" kp="60" kv="1" inheritrange="1"/>'


def scale_mass(model, bodies):
    model.body_mass[bodies] *= 1.4
    model.body_inertia[bodies] *= 1.4


def scale(array):
    array *= 1.4


EDITS = {
    "mass": lambda model: scale_mass(model, slice(None)),
    "trunk_mass": lambda model: scale_mass(model, model.body("trunk").id),
    "com": lambda model: model.body("trunk").ipos.__iadd__(0.04),
    "friction": lambda model: scale(model.geom_friction),
    "damping": lambda model: scale(model.dof_damping),
    "armature": lambda model: scale(model.dof_armature),
    "gains": lambda model: (scale(model.actuator_gainprm), scale(model.actuator_biasprm)),
    "gravity": lambda model: scale(model.opt.gravity),
}


def plain_rollout(model, qpos, actions, substeps):
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    mujoco.mj_resetData(model, data)
    data.qpos[:] = qpos
    for action in actions:
        data.ctrl[:] = action
        mujoco.mj_step(model, data, substeps)
    return data.qpos


def compare(physics, names, tolerance):
    ranges = {name: 0.04 if name == "com" else 1.4 for name in names}
    settings = {"reset_noise_scale": 0, "terminate_when_unhealthy": False, "randomize": ranges}
    env = make_env("locomotion", 2, physics, model=dog(SERVO), **settings)
    env.reset(0), env.reset(1)  # draws must not compound
    actions = env.task.centre.float() + 0.4 * torch.randn(10, 8, generator=torch.Generator().manual_seed(0))
    for action in actions:
        env.step(action.expand(2, 8))
    nominal = mujoco.MjModel.from_xml_path("robot.xml")
    edited = copy.copy(nominal)
    for name in names:
        EDITS[name](edited)
    ends = [plain_rollout(one, env.task.init_qpos, actions.numpy(), env.task.frame_skip) for one in (edited, nominal)]
    np.testing.assert_allclose(env.task.physics.qpos[1], ends[0], atol=tolerance)
    assert np.abs(ends[0] - ends[1]).max() > 10 * tolerance


@pytest.mark.parametrize("name", EDITS)
def test_each_key_gives_what_the_same_edit_gives_in_plain_mujoco(name):
    compare("mujoco", [name], 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("physics", ["mjx", *["warp"] * ("EVERY_MODEL" in os.environ)])
def test_gpu_physics_gives_the_same(physics):
    compare(physics, EDITS, 3e-3)


@pytest.mark.parametrize("grip", ["priority", "pair"])
def test_friction_reaches_whatever_the_contact_takes_it_from(grip):
    """A block slows at its friction times gravity."""
    own = 'priority="1" friction=".2"' if grip == "priority" else ""
    pair = '<contact><pair geom1="floor" geom2="block" friction=".2 .2"/></contact>' * (grip == "pair")
    block = f'<body pos="0 0 .05"><freejoint name="j"/><geom name="block" type="box" size=".3 .3 .05" {own}/></body>'
    model = write(FLOOR.replace("<geom", '<geom name="floor"') + block, '<motor joint="j" ctrlrange="-1 1"/>', pair)
    env = make_env("locomotion", 4, model=model, reset_noise_scale=0, randomize={"friction": [0.5, 2]})
    env.reset(0)
    env.task.physics.qvel[:, 0] = 3
    for _ in range(20):
        env.step(torch.zeros(4, 1))
    shares = env.task.physics.model_fields["geom_friction"][:, 0, 0]
    assert shares.std() > 0.1
    torch.testing.assert_close(3 - env.task.physics.qvel[:, 0], 0.2 * shares * 9.81 * 0.4, rtol=0.05, atol=0)


def test_each_episode_draws_anew_within_the_range_and_leaves_the_others_alone():
    env = make_env("hopper", 64, randomize={"mass": [0.5, 1.5]}, terminate_when_unhealthy=False, max_episode_steps=9)
    env.reset(0)
    fields, model = env.task.physics.model_fields, env.task.model
    shares = fields["body_mass"][:, 1:].numpy() / model.body_mass[1:]
    assert 0.5 <= shares.min() < 0.53 and 1.47 < shares.max() <= 1.5
    assert len(np.unique(shares)) == shares.size
    np.testing.assert_allclose(fields["body_inertia"][:, 1:], model.body_inertia[1:] * shares[..., None])
    before, env.episode_length[:10] = fields["body_mass"].clone(), 8
    env.step(torch.zeros(64, 3))
    assert (fields["body_mass"] != before).any(1).tolist() == [True] * 10 + [False] * 54


@pytest.mark.parametrize("task", ["env=half_cheetah", *slow("env=reacher", "env=dmc env.id=cartpole-swingup")])
def test_a_randomised_run_resumes_exactly(task):
    resumed_equals_whole(tiny(*task.split(), "env.randomize.mass=[0.5,2]", "env.randomize.gravity=[0.8,1.2]"))
    saved = last("whole")["state"]["env.task._extra_state"]
    assert len(saved["model.opt.gravity"][:, 2].unique()) == 4


def test_eval_runs_with_it_without_it_or_with_one_value_fixed(cli):
    trained = run(tiny("env=hopper", "env.randomize.gravity=[0.2,3]", "total_steps=44", "run_dir=run"))

    def score(*changes):
        status, out, err = cli("eval", "checkpoint=run", "episodes=2", "json=true", "seed=0", *changes)
        assert status == 0, err
        return json.loads(out)

    assert score()["mean_return"] == trained["eval_return"]
    off, heavy = score("env.randomize=false"), score("env.randomize=null", "env.randomize.trunk_mass=1.3")
    assert off["mean_return"] == score("env.randomize.gravity=null")["mean_return"] != trained["eval_return"]
    assert heavy["mean_return"] != off["mean_return"]
    assert heavy["overrides"] == {"env.randomize": None, "env.randomize.trunk_mass": 1.3}
    assert set(off["metrics"]) >= {"reward_forward"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["env=hopper", "env.randomize.mas=[1,2]"], "no setting env.randomize.mas.*env.randomize.mass"),
        (["env=hopper", "env.randomize.mass=[2,1]"], "lower first"),
        (["env=hopper", "env.randomize.mass=[0,1]"], "env.randomize.mass must be"),
        (["env=hopper", "env.randomize=true"], "takes ranges"),
        (["env=hopper", "env.randomise.mass=1"], "Did you mean env.randomize"),
        (["env=pendulum", "env.randomize.mass=[1,2]"], "no setting env.randomize"),
    ],
)
def test_bad_ranges_are_refused(arguments, words):
    with pytest.raises(UsageError, match=words):
        load_config(arguments)


def test_an_array_that_the_task_sets_itself_is_refused_and_others_are_not():
    with pytest.raises(UsageError, match=r"env.randomize.mass would change body_\w+, which Payload sets itself"):
        run(tiny(*PAYLOAD, "env.randomize.mass=[1,2]"))
    assert run(tiny(*PAYLOAD, "env.randomize.gains=[1,2]", "total_steps=8"))["status"] == "done"


def test_scaling_zeros_is_warned_of(capsys, cli):
    job = tiny("env=locomotion", f"env.model={cart()}", "env.randomize.damping=[0.5,2]", "total_steps=8")
    assert "env.randomize.damping has no effect" in cli("train", *job)[2]
    make_env("reacher", randomize={"friction": 2})
    assert "env.randomize.friction has no effect" in capsys.readouterr().err


def test_a_task_with_its_own_randomize_argument_still_gets_it(tmp_path):
    (tmp_path / "own.py").write_text(
        "from noeira_cli import MujocoTask\n"
        "class Own(MujocoTask):\n"
        "    def __init__(self, num_envs, model, randomize=False):\n"
        "        super().__init__(num_envs, model)\n"
        "        self.given = randomize\n"
        "    def observe(self): return self.physics.qpos\n"
    )
    assert make_env("custom", task="own.py:Own", model=cart(), randomize=True).task.given is True
