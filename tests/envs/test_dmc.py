"""Every DeepMind Control task against dm_control's own."""

import copy
import functools
import importlib.util
import os
from unittest import mock

import mujoco
import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from support import prepared_engine, resumed_equals_whole, tiny

from noeira_cli import UsageError, make_env
from noeira_cli.envs.physics.base import STATE
from noeira_cli.envs.physics.models import quiet
from noeira_cli.envs.tasks.dmc import task as dmc
from noeira_cli.envs.tasks.dmc.suite import IDS

pytestmark = pytest.mark.filterwarnings("ignore:.*(settotalmass|deprecated)")

ONE_OF_EACH_DOMAIN = list({domain: id for id, domain in IDS.items()}.values())
COLLIDING = ("ball_in_cup", "cheetah", "dog", "finger", "hopper", "humanoid", "quadruped", "walker")
END = {"reacher": "finger", "fish": "mouth"}


@functools.cache
def suite():
    with mock.patch.dict(os.environ, MUJOCO_GL="disable"):
        return importlib.import_module("dm_control.suite")


def oracle(id):
    with quiet():
        return suite().load(*id.split("-"), {"random": 0}, {"flat_observation": True})


def seen(timestep):
    return timestep.observation["observations"]


def copy_state(reference, task, index=0):
    for name in STATE:
        getattr(task.physics, name)[index] = torch.tensor(getattr(reference.physics.data, name))
    if marker := task.domain.target_marker:
        task.domain.target[index] = torch.tensor(getattr(reference.physics.model.ptr, marker)("target").pos)


def random_actions(env, count):
    space = env.action_space
    return np.random.default_rng(0).uniform(space.low, space.high, (count, *space.shape)).astype(np.float32)


def test_there_are_28_tasks():
    assert len(IDS) == 28


@pytest.mark.parametrize("id", IDS)
def test_native_follows_dm_control_through_contact(id):
    env, reference, contacts = make_env("dmc", id=id), oracle(id), 0
    spec = reference.action_spec()
    np.testing.assert_allclose([env.action_space.low, env.action_space.high], [spec.minimum, spec.maximum], rtol=1e-6)
    assert (env.max_episode_steps, env.task.dt) == pytest.approx((reference._step_limit, reference.control_timestep()))
    env.reset(seed=0)
    for actions in random_actions(env, 12 if "dog" in id else 72).repeat(4, axis=0).reshape(6, -1, *spec.shape):
        start, data = seen(reference.reset()), reference.physics.data
        copy_state(reference, env.task)
        if not data.act.any():
            np.testing.assert_allclose(env.set_state(data.qpos[None], data.qvel[None])[0], start, rtol=1e-6, atol=1e-6)
            copy_state(reference, env.task)
        for action in actions:
            step, wanted = env.step(action[None]), reference.step(action)
            np.testing.assert_allclose(step.final_obs[0], seen(wanted), rtol=1e-6, atol=1e-7)
            assert step.reward.item() == pytest.approx(wanted.reward, rel=1e-5, abs=1e-9)
            assert not step.terminated
            contacts += data.ncon
    assert contacts > 0 or not id.startswith(COLLIDING)


@pytest.mark.parametrize("id", IDS)
@pytest.mark.slow
def test_rewards_agree_in_states_that_random_actions_never_reach(id):
    """Near the model's own pose and near the goal, at any speed, so that every reward's slopes and edges are met."""
    count, random = 150 if "dog" in id else 600, np.random.default_rng(0)
    env, reference = make_env("dmc", count, id=id), oracle(id)
    reference.reset()
    physics, model, states, wanted = reference.physics, reference.physics.model.ptr, [], []
    for index in range(count):
        physics.reset()
        if id.startswith("ball_in_cup"):
            physics.data.qpos[3] = 0.35
        spread = random.choice([0.03, 0.3, 3])
        mujoco.mj_integratePos(model, physics.data.qpos, random.normal(size=model.nv), spread * random.random())
        physics.data.qvel[:] = random.choice([1, 15]) * random.normal(size=model.nv)
        with quiet(), physics.suppress_physics_errors():
            physics.after_reset()
        if marker := env.task.domain.target_marker:
            end = physics.data.ptr.site("tip") if marker == "site" else physics.data.ptr.geom(END[id.split("-")[0]])
            getattr(model, marker)("target").pos[:] = end.xpos + 0.04 * random.normal(size=3)
            with quiet(), physics.suppress_physics_errors():
                physics.after_reset()
        copy_state(reference, env.task, index)
        states.append((physics.data.qpos.copy(), physics.data.qvel.copy()))
        wanted.append(reference.task.get_reward(physics))
    env.simulator.set_state(*(torch.tensor(np.array(part)) for part in zip(*states, strict=True)))
    np.testing.assert_allclose(env.task.domain.reward(env.task.physics).double(), wanted, atol=1e-9)
    assert max(wanted) > 0.8 and min(wanted) < 0.3


@pytest.mark.parametrize("id", [*ONE_OF_EACH_DOMAIN, "cartpole-balance"])
def test_start_states_have_dm_controls_distribution(id):
    count = 150 if id.startswith(("dog", "quadruped", "cheetah")) else 600
    env, reference = make_env("dmc", count, id=id), oracle(id)
    ours = np.hstack([env.reset(seed=0), env.task.physics.qpos, env.task.physics.time[:, None]])
    data = reference.physics.data
    theirs = np.stack([np.hstack([seen(reference.reset()), data.qpos, data.time]) for _ in range(count)])
    assert len(np.unique(ours, axis=0)) == count
    assert ks_2samp(ours.round(4), theirs.round(4)).pvalue.min() > 1e-3 / ours.shape[1]


def test_a_repeated_action_sums_its_rewards_and_shortens_the_episode():
    env, reference = make_env("dmc", id="walker-walk", action_repeat=2), oracle("walker-walk")
    env.reset(seed=0), reference.reset()
    copy_state(reference, env.task)
    for action in random_actions(env, 20):
        step, wanted = env.step(action[None]), [reference.step(action) for _ in range(2)]
        np.testing.assert_allclose(step.obs[0], seen(wanted[1]), rtol=1e-6, atol=1e-7)
        assert step.reward.item() == pytest.approx(wanted[0].reward + wanted[1].reward, rel=1e-5)
    assert (env.max_episode_steps, env.describe()["control_period"]) == (500, 0.05)


def test_a_simulation_that_blows_up_in_a_repeat_is_reset_alone():
    env = make_env("dmc", 3, id="reacher-hard", action_repeat=2)
    env.reset(seed=0)
    calm, targets = copy.deepcopy(env).step(torch.zeros(3, 2)), env.task.domain.target.clone()
    env.task.physics.qvel[1] = 1e30
    step = env.step(torch.zeros(3, 2))
    assert step.diverged.tolist() == (env.task.domain.target != targets).any(1).tolist() == [False, True, False]
    assert torch.equal(step.obs[::2], calm.obs[::2])


@pytest.mark.parametrize("id", ["finger-turn_hard", "quadruped-walk"])
@pytest.mark.slow
def test_a_run_resumes_exactly(id):
    resumed_equals_whole(tiny("env=dmc", f"env.id={id}", "env.action_repeat=2", agent="flashsac"))


@pytest.mark.slow
@pytest.mark.parametrize("id", ["finger-turn_hard", "quadruped-walk", "cartpole-swingup"])
def test_the_compiled_step_equals_the_eager_one(id):
    job = tiny("env=dmc", f"env.id={id}", "env.action_repeat=2", "trainer.learning_starts=1000", "replay.capacity=2000")
    compiled = prepared_engine([*job, "trainer.compile=true", "total_steps=2000"], "cpu")
    assert compiled.execution_modes["step"] != "eager"
    envs = [compiled.collector.env, make_env("dmc", 4, id=id, action_repeat=2)]
    for iteration in range(10):
        envs[1].task.load_state_dict(envs[0].task.state_dict())
        compiled.iterate(iteration, 0, 1000)
        reward, _ = envs[1].task.step(envs[0].task.physics.ctrl.float())
        torch.testing.assert_close(envs[0].obs, envs[1].observe())
        torch.testing.assert_close(compiled.collector.reward, reward.float())


def test_the_scene_shows_the_episodes_own_target():
    env = make_env("dmc", id="reacher-easy")
    scenes, targets = [], []
    for seed in range(2):
        env.reset(seed)
        scenes.append(env.task.scene())
        targets.append(env.task.domain.target[0].tolist())
    assert [scene.model.geom("target").pos.tolist() for scene in scenes] == targets
    assert targets[0] != targets[1]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("env=dmc env.id=walker_walk", "Did you mean env.id=walker-walk?"),
        ("env=dmc env.id=cup-catch", "Did you mean env.id=ball_in_cup-catch?"),
        ("env=dmc env.id=finger-turn-easy", "Did you mean env.id=finger-turn_easy?"),
        ("env.id=walker-walk", "env=dmc"),
        ("env=dmc", "env.id"),
    ],
)
def test_a_wrong_id_gets_the_nearest(cli, arguments, advice):
    status, _, err = cli("train", *arguments.split())
    assert status == 2
    assert advice in err


def test_without_the_package_the_error_says_what_to_install(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "dm_control" else find_spec(name))
    with pytest.raises(UsageError, match="pip install --no-deps dm-control"):
        make_env("dmc", id="walker-walk")


# What Gymnasium's models lack: a tendon's limit, elliptic cones, touch sensors, and equalities with filtered actuators.
ON_MJX = "" if os.environ.get("EVERY_MODEL") else ("ball_in_cup", "finger", "quadruped")


@pytest.mark.slow
@pytest.mark.parametrize("id", [id for id in ONE_OF_EACH_DOMAIN if id.startswith(ON_MJX) and "dog" not in id])
@pytest.mark.parametrize("physics", ["mjx", "warp"] if os.environ.get("EVERY_MODEL") else ["mjx"])
def test_gpu_physics_follows_dm_control_step_by_step(id, physics, monkeypatch):
    monkeypatch.setattr(dmc, "POOL_SIZE", 16)
    env, reference, wanted = make_env("dmc", 100, physics, id=id), oracle(id), []
    assert len(env.reset(seed=0).unique(dim=0)) > 8
    actions = random_actions(env, 100)
    reference.reset()
    for index, action in enumerate(actions):
        copy_state(reference, env.task, index)
        timestep = reference.step(action)
        wanted.append([*seen(timestep), timestep.reward])
    step = env.step(actions)
    errors = (np.abs(np.hstack([step.obs, step.reward[:, None]]) - wanted) / (1 + np.abs(wanted))).max(1)
    print(f"\n| {id} on {physics} | {' / '.join(f'{error:.0e}' for error in np.quantile(errors, [0.5, 0.9, 1]))} |")
    assert (np.quantile(errors, [0.5, 0.9]) < (2e-4, 2e-3)).all()
    assert not step.diverged.any()


@pytest.mark.slow
def test_mjx_lacks_the_dogs_solver_and_says_so():
    with pytest.raises(UsageError, match=r"noslip solver.*env\.physics=mujoco"):
        make_env("dmc", 1, "mjx", id="dog-run")
