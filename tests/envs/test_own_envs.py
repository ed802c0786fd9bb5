"""Users' tasks, robots and Gymnasium ids."""

import re
import shlex
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, TASKS, custom, run, summary, tiny

from noeira_cli import UsageError, evaluate, load_policy, make_env
from noeira_cli.envs.actions import actions_for
from noeira_cli.spaces.parts import from_plain, to_plain

KNAPSACK = custom("Knapsack", ROOT / "examples/knapsack.py")
SCENE = ROOT / "examples/quadruped/scene.xml"


def test_check_env_names_the_line_of_every_fault(cli):
    status, out, _ = cli("check-env", *custom("Faulty"))
    marked = [
        (n, line.split("# fault: ")[1])
        for n, line in enumerate(TASKS.read_text().splitlines(), 1)
        if "  # fault: " in line
    ]
    assert (status, len(marked)) == (2, 8)
    for number, words in marked:
        assert re.search(rf"tasks\.py:{number}: .*{re.escape(words)}", out), (number, words, out)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ResetsAll", "a masked reset changed other environments"),
        ("Unseeded", "two different rollouts"),
        ("Unseeded", "numpy"),
        ("WrongShape", "the reward has shape [7, 1], not [7]"),
        ("WrongDtype", "not torch.bool"),
        ("Explodes", "non-finite"),
        ("Raises", "ZeroDivisionError"),
        ("UsesGlobal", "cannot be traced"),
        ("Clocked", "self.steps is Python state that changes, which a kernel would freeze and a checkpoint miss"),
        ("SavesItsClock", "self.steps is Python state that changes, which a CUDA graph would freeze"),
        ("WaitsOnAGpu", "a number assigned through an index"),
        ("WaitsOnAGpu", "torch.normal checks its std"),
        ("SetsOneElement", "a number assigned through an index"),
        ("NoDevice", "without a device"),
        ("CopiesIn", "copy from the host (new_tensor)"),
        ("CopiesIn", "copy from the host (a list as an index)"),
    ],
)
def test_check_env_finds(cli, name, words):
    status, out, _ = cli("check-env", *custom(name))
    assert status == 2, out
    assert words in out


@pytest.mark.parametrize(
    "env",
    [KNAPSACK, custom("Stand", ROOT / "examples/stand.py"), custom("Pair"), ["env=locomotion", f"env.model={SCENE}"]]
    + [[f"env={name}"] for name in ("cartpole", "pendulum", "hopper", "ant", "humanoid", "reacher")],
)
def test_check_env_passes_sound_tasks(cli, env):
    status, out, _ = cli("check-env", *env)
    assert status == 0, out
    assert "No faults" in out


def test_a_task_that_reads_the_host_trains_eagerly_with_one_warning(cli):
    status, _, err = cli("train", *tiny(*custom("Faulty"), "run_dir=run"))
    assert status == 0, err
    assert err.count("warning") == 1
    assert "eagerly" in err
    assert "collect" not in summary("run")["kernels"]
    assert summary("run")["fallbacks"] == []  # this run asked for nothing faster


def test_a_missing_device_is_no_fault_on_a_cpu(cli):
    assert cli("train", *tiny(*custom("NoDevice"), "run_dir=run"))[::2] == (0, "")
    assert "collect" in summary("run")["kernels"]


@pytest.mark.parametrize("name", ["WrongShape", "Raises"])
def test_a_broken_task_is_refused_before_training(cli, name):
    status, _, err = cli("train", *tiny(*custom(name)))
    assert status == 2, err
    assert "tasks.py:" in err
    assert not Path("outputs").exists()


def test_a_tasks_arguments_come_from_yaml_or_the_command():
    Path("conf/env").mkdir(parents=True)
    Path("conf/env/mine.yaml").write_text(f"task: {TASKS}:Counter\nends: [3]\n")
    from noeira_cli import load_config, train

    assert train(load_config(tiny("env=mine"), config_dir="conf"))["eval_return"] == 3
    assert train(load_config(tiny("env=mine", "env.ends=[5]"), config_dir="conf"))["eval_return"] == 5


@pytest.mark.slow
def test_the_knapsack_agent_beats_taking_everything():
    job = "agent=dqn total_steps=16000 trainer.updates_per_step=4 network.hidden=[32,32] agent.critic_lr=3e-3"
    run([*KNAPSACK, *job.split(), "agent.target_every=32", "run_dir=run", "device=cpu"])
    env = make_env("custom", 64, task=KNAPSACK[1].partition("=")[2])

    class TakeAll(torch.nn.Module):
        def forward(self, obs):
            return torch.ones(len(obs), dtype=torch.int64)

    policy = load_policy("run")
    assert evaluate(policy, 256, env=env)["mean_return"] > 1.2 * evaluate(TakeAll(), 256, env=env)["mean_return"]
    assert torch.equal(policy(env.task.observe()), policy(env.obs))


@pytest.mark.slow
def test_the_guides_code_and_commands_work(cli):
    guide = (ROOT / "docs/own-tasks.md").read_text()
    Path("my_task.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    Path("my_conf/env").mkdir(parents=True)
    Path("my_conf/env/reach.yaml").write_text(re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1])
    shutil.copytree(ROOT / "examples", "examples")
    commands = [shlex.split(line)[1:] for line in re.findall(r"^noeira (?:train|check-env) .*", guide, re.MULTILINE)]
    assert len(commands) >= 5
    for command in commands:
        short = ["total_steps=128", "trainer.learning_starts=64", "env.max_episode_steps=5", "device=cpu"]
        status, out, err = cli(*command, *short)
        assert (status, err) == (0, ""), (command, out)


@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.floats(1e-2, 1e3)), min_size=1, max_size=4))
def test_plus_and_minus_one_reach_a_boxs_bounds_and_no_further(sides):
    low, width = np.array(sides, np.float32).T
    space = Box(low, low + width)
    actions = actions_for(space)(torch.tensor([[-1.0], [0.0], [1.0]]).expand(3, len(sides))).numpy()
    np.testing.assert_allclose(actions, [low, low + width / 2, low + width], atol=2e-4)
    assert all(space.contains(action) for action in actions)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-3, 3)), min_size=1, max_size=3))
def test_random_actions_cover_a_multi_discrete_space(dimensions):
    torch.manual_seed(0)
    sizes, starts = zip(*dimensions, strict=True)
    space = MultiDiscrete(sizes, start=starts)
    actions = actions_for(space)
    drawn = np.unique(actions(actions.random(2000)).numpy(), axis=0)
    assert len(drawn) == np.prod(sizes)
    assert all(space.contains(action) for action in drawn)


def test_spaces_survive_a_checkpoint_in_order():
    nested = Dict([("z", Box(-np.inf, 1, (2, 3))), ("a", Dict({"b": Box(0, 255, (2,), np.uint8)}))])
    for space in (nested, Discrete(3, start=-1), MultiDiscrete([2, 3]), Box(0, 1, ())):
        assert from_plain(to_plain(space)) == space
    assert list(from_plain(to_plain(nested))) == ["z", "a"]


class Ages(gymnasium.Env):
    observation_space = Dict({"age": Box(0, 99, (1,)), "sign": Discrete(2)})
    action_space = Box(np.float32([2, -np.inf, 1]), np.float32([6, np.inf, np.inf]))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return {"age": np.float32([0]), "sign": 0}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.age += 1
        return {"age": np.float32([self.age]), "sign": 1}, 1.0, bool(action[0] > 5.9), self.age == 4, {}


gymnasium.register("Ages-v0", Ages, max_episode_steps=3)


def test_the_gymnasium_adapter_keeps_final_observations_and_both_kinds_of_ending():
    env = make_env("gymnasium", 2, id="Ages-v0")
    assert env.reset(seed=0).tolist() == [[0, 1, 0]] * 2
    calm = torch.tensor([[2.0, 0, 1]] * 2)
    first = env.step(torch.tensor([[6.0, 0, 1], [2.0, 0, 1]]))
    assert (first.terminated.tolist(), first.obs[:, 0].tolist(), first.final_obs[:, 0].tolist()) == (
        [1, 0],
        [0, 1],
        [1, 1],
    )
    third = [env.step(calm) for _ in range(2)][-1]
    assert (third.truncated.tolist(), third.obs[:, 0].tolist(), third.final_obs[:, 0].tolist()) == (
        [0, 1],
        [2, 0],
        [2, 3],
    )

    longer = make_env("gymnasium", 2, id="Ages-v0", max_episode_steps=50)
    longer.reset(seed=0)
    assert [longer.step(calm).truncated[0].item() for _ in range(4)] == [False, False, False, True]


@pytest.mark.parametrize(
    ("name", "agent"), [("Ages-v0", "sac"), ("FrozenLake-v1", "dqn"), ("Blackjack-v1", "dqn"), ("Pusher-v5", "sac")]
)
def test_gymnasium_ids_train_and_evaluate(name, agent):
    result = run(tiny("env=gymnasium", f"env.id={name}", "run_dir=run", agent=agent))
    assert evaluate("run", episodes=2, seed=0)["mean_return"] == result["eval_return"]


def robot(*edits):
    """A copy of the example robot, with its hull in a mesh file of its own."""
    folder = Path("my robots/é,1")
    shutil.copytree(SCENE.parent, folder)
    (folder / "meshes").mkdir()
    (folder / "meshes/hull.obj").write_text(
        "v 0 0 0\nv .2 0 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
    )
    for file in folder.glob("*.xml"):
        text = re.sub(r'vertex="[^"]*"', 'file="meshes/hull.obj"', file.read_text())
        for old, new in edits:
            text = text.replace(old, new)
        file.write_text(text)
    return folder / "scene.xml"


def test_a_robot_starts_at_home_and_its_servos_hold_it_there():
    env = make_env("locomotion", 2, model=robot(), reset_noise_scale=0)
    centre = actions_for(env.action_space)(torch.zeros(2, 8))
    torch.testing.assert_close(centre[0], torch.tensor([0.6, -1.2] * 4))
    np.testing.assert_allclose(env.action_space.high - env.action_space.low, 1, rtol=1e-6)
    assert env.reset(seed=0)[0, :7].tolist() == pytest.approx([0.275, 1, 0, 0, 0, 0.6, -1.2])
    steps = [env.step(centre) for _ in range(100)]
    assert not any(step.terminated.any() for step in steps)
    assert steps[-1].reward.tolist() == pytest.approx([0.5, 0.5], abs=0.02)


def test_a_robot_is_paid_for_speed_and_ends_when_it_tips():
    env = make_env("locomotion", 2, model=SCENE, healthy_reward=0, forward_reward_weight=2, healthy_z_range=[0, 9])
    qpos, qvel = env.task.init_qpos.repeat(2, 1), torch.zeros(2, 14)
    qpos[:, 2], qvel[:, 0], qpos[1, 3:7] = 2, 1.5, torch.tensor([0.0, 1, 0, 0])
    env.set_state(qpos, qvel)
    steps = [env.step(actions_for(env.action_space)(torch.zeros(2, 8))) for _ in range(2)]
    assert steps[0].terminated.tolist() == [False, True]
    assert steps[1].reward[0] == pytest.approx(3.0, abs=0.02)


def test_a_robots_run_opens_from_another_folder(monkeypatch):
    result = run(tiny("env=locomotion", f"env.model={robot()}", "run_dir=run"))
    monkeypatch.chdir("my robots")
    assert evaluate("../run", episodes=2, seed=0)["mean_return"] == result["eval_return"]


@pytest.mark.parametrize(
    ("edit", "options", "words"),
    [
        ((' inheritrange="1"', ""), {}, "no control range: front_left_hip, front_left_knee"),
        (("<freejoint/>", "<freejiont/>"), {}, "cannot load.*freejiont"),
        (("hull.obj", "absent.obj"), {}, "absent.obj"),
        (('timestep="0.004"', 'integrator="implicit"'), {"physics": "mjx"}, "MJX lacks.*IMPLICIT.*env.physics=mujoco"),
        (("", ""), {"action_scale": [1, 1]}, "2 entries, but the model has 8"),
        (("", ""), {"healthy_z_range": [1, 2]}, "starts at height 0.275"),
    ],
)
def test_a_robots_faults_are_named(edit, options, words):
    with pytest.raises(UsageError, match=words):
        make_env("locomotion", model=robot(edit), **options)


def test_a_robot_without_a_floor_or_a_way_to_travel_is_refused():
    with pytest.raises(UsageError, match="no floor"):
        make_env("locomotion", model=SCENE.with_name("robot.xml"))
    Path("arm.xml").write_text(
        '<mujoco><worldbody><body name="arm"><joint name="j"/><geom size="1"/></body></worldbody>'
        '<actuator><motor joint="j" ctrlrange="-1 1"/></actuator></mujoco>'
    )
    with pytest.raises(UsageError, match=r"cannot travel.*arm"):
        make_env("locomotion", model="arm.xml")


def test_evaluation_scores_the_task_that_was_trained():
    result = run(tiny(*custom("SharedGoal"), "run_dir=run"))
    scores = [result["eval_return"], evaluate("run", episodes=3, trust=True, seed=0)["mean_return"]]
    assert scores == pytest.approx([result["rows"][-1]["episode_return"]] * 2)


@pytest.mark.parametrize("name", ["Forgetful", "OwnGenerator", "Faulty"])
def test_state_that_a_checkpoint_misses_is_announced(cli, name):
    status, _, err = cli("train", *tiny(*custom(name)))
    assert status == 0, err
    assert "will not resume exactly" in err


def test_a_constructors_edits_to_its_model_take_effect():
    task = make_env("custom", task=f"{TASKS}:Weightless").task
    for _ in range(20):
        task.simulate(torch.zeros(1, 8))
    assert (task.dt, task.physics.time.item()) == pytest.approx((0.002, 0.04))
    assert task.physics.xpos[0, 1, 2] == pytest.approx(0.33, abs=3e-3)  # it would have fallen 8 mm


def test_a_field_that_was_not_listed_is_named(cli):
    status, _, err = cli("check-env", *custom("Weightless"), "env.fields=[]")
    assert status == 2, err
    assert "no field 'xpos'" in err
    assert "tasks.py:" in err
