"""Every built-in task against Gymnasium's own."""

import functools
import os
from itertools import product

import gymnasium
import mujoco
import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

from noeira_cli import make_env
from noeira_cli.envs.physics.backends import BACKENDS
from noeira_cli.envs.physics.models import quiet

pytestmark = pytest.mark.filterwarnings("ignore:.*(settotalmass|out of date|precision lowered)")

MUJOCO = {
    "half_cheetah": "HalfCheetah-v5",
    "hopper": "Hopper-v5",
    "walker2d": "Walker2d-v5",
    "ant": "Ant-v5",
    "humanoid": "Humanoid-v5",
    "humanoid_v4": "Humanoid-v4",
    "swimmer": "Swimmer-v5",
    "reacher": "Reacher-v5",
    "inverted_pendulum": "InvertedPendulum-v5",
    "inverted_double_pendulum": "InvertedDoublePendulum-v5",
}
IDS = MUJOCO | {"cartpole": "CartPole-v1", "pendulum": "Pendulum-v1"}
FALLERS = ["hopper", "walker2d", "ant", "humanoid", "humanoid_v4"]


def oracle(name, **options):
    with quiet():
        env = gymnasium.make(IDS[name], **options).unwrapped
    env.reset(seed=0)
    env.action_space.seed(0)
    return env


def put(reference, qpos, qvel):
    mujoco.mj_resetData(reference.model, reference.data)
    reference.set_state(qpos, qvel)
    return reference._get_obs()


@pytest.mark.parametrize("name", IDS)
def test_spaces_time_limit_and_start_states(name):
    env, reference = make_env(name, 250), oracle(name)
    assert env.action_space == reference.action_space
    assert env.observation_space.shape == reference.observation_space.shape
    assert env.max_episode_steps == gymnasium.spec(IDS[name]).max_episode_steps
    env.max_episode_steps = 1
    action = torch.tensor(np.stack([reference.action_space.sample()] * 250))
    ours = torch.cat([env.reset(seed=0), *(env.step(action).obs for _ in range(3))]).numpy()
    theirs = np.stack([reference.reset()[0] for _ in range(1000)]).astype(np.float32)
    assert len(np.unique(ours, axis=0)) == 1000
    assert ks_2samp(ours.round(6), theirs.round(6)).pvalue.min() > 1e-3 / ours.shape[1]


@pytest.mark.parametrize(
    ("name", "terminate"), [*((name, True) for name in MUJOCO), *((name, False) for name in FALLERS)]
)
def test_native_follows_gymnasium_through_whole_episodes(name, terminate):
    options = {"terminate_when_unhealthy": terminate} if name in FALLERS else {}
    env, references = make_env(name, 3, "mujoco", **options), [oracle(name, **options) for _ in range(3)]
    env.max_episode_steps = 120
    obs, ends, contacts = env.reset(seed=0), 0, 0
    fresh, physics = np.ones(3, bool), env.task.physics
    for _ in range(300):
        for index in np.flatnonzero(fresh):
            start = put(references[index], physics.qpos[index].numpy(), physics.qvel[index].numpy())
            np.testing.assert_allclose(obs[index], start, rtol=2e-7, atol=1e-9)
        actions = np.stack([references[0].action_space.sample() for _ in range(3)])
        step, terms = env.step(torch.tensor(actions)), env.task.metrics()
        if name in [*FALLERS, "half_cheetah", "swimmer"]:
            torch.testing.assert_close(sum(terms.values()), step.reward)
        for index, reference in enumerate(references):
            wanted, reward, terminated, _, info = reference.step(actions[index])
            for key, value in terms.items() if name != "humanoid_v4" else ():  # its info has other names
                assert value[index].item() == pytest.approx(info[key], rel=1e-6, abs=1e-6)
            np.testing.assert_allclose(step.final_obs[index], wanted, rtol=2e-7, atol=1e-9)
            assert step.reward[index].item() == pytest.approx(reward, rel=1e-6, abs=1e-6)
            assert step.terminated[index] == terminated
            contacts += reference.data.ncon
        obs, fresh = step.obs, (step.terminated | step.truncated).numpy()
        ends += step.terminated.sum()
    assert (ends > 0) == (terminate and (name in FALLERS or "inverted" in name))
    assert contacts > 0 or name not in [*FALLERS, "half_cheetah"]


@pytest.mark.parametrize("name", ["cartpole", "pendulum"])
def test_torch_tasks_follow_gymnasium(name):
    env, reference = make_env(name), oracle(name)
    env.reset(seed=0)
    ends = 0
    for _ in range(600):
        reference.state, reference.steps_beyond_terminated = env.task.state[0].double().numpy(), None
        action = reference.action_space.sample()
        step = env.step(torch.tensor(action)[None])
        obs, reward, terminated, _, _ = reference.step(action)
        np.testing.assert_allclose(step.final_obs[0], obs, atol=2e-6)
        assert (step.reward.item(), step.terminated.item()) == (pytest.approx(reward, abs=1e-5), terminated)
        ends += terminated
    assert (ends > 0) == (name == "cartpole")


# After one step, each observation's error is |ours - theirs| / (1 + |theirs|), and a state's is its worst.
# These bound the median, the 90th percentile and the worst state. docs/performance.md has what is measured.
MJX_BOUNDS = (2e-5, 2e-4, 2e-2)
STATES = 256 if os.environ.get("EVERY_MODEL") else 64
# Planar contacts under Euler, a free body's under RK4, and a fluid without contact. test_dmc.py has tendons.
ON_MJX = MUJOCO if os.environ.get("EVERY_MODEL") else ["half_cheetah", "ant", "swimmer"]
ON_WARP = MUJOCO if os.environ.get("EVERY_MODEL") else ["half_cheetah"]


@functools.cache
def env_on(physics, name):
    return make_env(name, STATES, physics)


@pytest.mark.parametrize(("physics", "name"), [*product(["mjx"], ON_MJX), *product(["warp"], ON_WARP)])
@pytest.mark.slow
def test_gpu_physics_follows_gymnasium_step_by_step(physics, name):
    follows_step_by_step(name, env_on(physics, name))


def test_the_solver_that_humanoid_gets_on_mjx_follows_gymnasiums():
    env = make_env("humanoid", STATES)
    env.task.model = env.task.model_for(BACKENDS["mjx"])
    assert env.task.model.opt.solver != oracle("humanoid").model.opt.solver
    env.simulator.place_on(env.device, BACKENDS["mujoco"])
    follows_step_by_step("humanoid", env)


def follows_step_by_step(name, env):
    reference, records = oracle(name), []
    for _ in range(STATES):
        qpos, qvel, action = reference.data.qpos.copy(), reference.data.qvel.copy(), reference.action_space.sample()
        records.append((qpos, qvel, action, put(reference, qpos, qvel), *reference.step(action)[:3]))
        if records[-1][-1]:
            reference.reset()
    qpos, qvel, action, start, obs, reward, terminated = (torch.tensor(np.array(x)) for x in zip(*records, strict=True))
    env.reset(seed=0)
    first = env.set_state(qpos, qvel)
    step = env.step(action)

    def errors(ours, theirs):
        worst = ((ours - theirs).abs() / (1 + theirs.abs())).reshape(STATES, -1).amax(1)
        return worst.quantile(torch.tensor([0.5, 0.9, 1.0], dtype=worst.dtype)).tolist()

    measured = [errors(first, start), errors(step.final_obs, obs), errors(step.reward, reward.double())]
    disagreements = int((step.terminated != terminated).sum())
    cells = [" / ".join(f"{error:.0e}" for error in row) for row in measured[1:]]
    cells.append(f"{disagreements} of {int(terminated.sum())}")
    print(f"\n| {name} on {env.simulator.backend.name} | {' | '.join(cells)} |")
    assert (np.array(measured) < MJX_BOUNDS).all(), measured
    assert disagreements <= 1
    done = step.terminated | step.truncated
    assert torch.equal(step.obs[~done], step.final_obs[~done])
    assert not step.diverged.any()


@pytest.mark.slow
def test_the_mjx_step_lowers_for_cuda():
    import jax

    physics = env_on("mjx", "half_cheetah").task.physics
    rows = jax.ShapeDtypeStruct(tuple(physics._rows.shape), np.float32)
    with jax.default_matmul_precision("highest"):
        exported = jax.export.export(physics.jitted_step, platforms=["cuda"])(rows, 5, {})
    module = exported.mlir_module()
    assert exported.platforms == ("cuda",)
    assert "lapack" not in module and "callback" not in module


@pytest.mark.parametrize(
    ("physics", "name"),
    [
        *product(["mujoco"], ["half_cheetah", "reacher"]),
        *(pytest.param(physics, "half_cheetah", marks=pytest.mark.slow) for physics in ("mjx", "warp")),
    ],
)
def test_a_blown_up_simulation_is_reset_and_spares_its_neighbours(name, physics, capfd, tmp_path):
    env = make_env(name, 4, physics) if physics == "mujoco" else env_on(physics, name)
    action = torch.zeros(env.num_envs, *env.action_space.shape)
    env.reset(seed=0)
    calm = env.step(action)
    env.reset(seed=0)
    env.task.physics.qvel[1], env.task.physics.qpos[2, 1] = 1e30, torch.nan
    step = env.step(action)
    assert step.diverged.nonzero().flatten().tolist() == step.truncated.nonzero().flatten().tolist() == [1, 2]
    assert all(field.isfinite().all() for field in step if field is not None)
    assert torch.equal(step.obs[~step.diverged], calm.obs[~step.diverged])
    assert not env.step(action).diverged.any()
    assert env.take_totals().diverged == 2
    assert (capfd.readouterr().err, list(tmp_path.iterdir())) == ("", [])


@pytest.mark.filterwarnings("error")
def test_half_cheetah_weighs_14_kg_and_loads_silently(capfd, tmp_path):
    assert make_env("half_cheetah").task.model.body_mass.sum() == pytest.approx(14)
    assert (tuple(capfd.readouterr()), list(tmp_path.iterdir())) == (("", ""), [])
