"""The tuned tables: who inherits an entry, what wins over it, and what a run says of it."""

import re
from pathlib import Path

import pytest
from support import AGENTS, TASKS, tiny

from noeira_cli import UsageError, load_config
from noeira_cli.config.compose import compose
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import to_plain, validate
from noeira_cli.system.files import CONF
from noeira_cli.system.yaml_files import flatten, read_literal


def resolved(arguments, **files):
    """`files` are written to a config folder: `agent__mine` is agent/mine.yaml."""
    Path("conf").mkdir(exist_ok=True)
    for name, text in files.items():
        file = Path("conf", *name.split("__")).with_suffix(".yaml")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return flatten(to_plain(compose(arguments.split(), SearchPath(Path("conf")))))


@pytest.mark.parametrize("agent", AGENTS)
def test_a_file_that_only_extends_an_agent_is_that_agent(agent):
    env = "env=cartpole" if agent == "dqn" else "env=pendulum"
    assert resolved(f"{env} agent=mine", agent__mine=f"defaults: [{agent}]") == resolved(f"{env} agent={agent}")


def test_tuning_is_inherited_through_several_files_and_their_own_settings_win():
    files = {
        "agent__base": "defaults: [sac, _self_]\nname: base\nactor_lr: 3e-4",
        "agent__mine": "defaults: [base, _self_]\nname: mine\n_target_: mine.py:Mine",
        "env__heavy": "defaults: [pendulum, _self_]\nname: heavy\ntask: mine.py:Heavy",
    }
    config = resolved("env=heavy agent=mine agent.alpha_lr=0.5", **files)
    assert (config["tuned"], config["total_steps"]) == ("sac/pendulum", 15_000)
    assert [config[f"agent.{part}_lr"] for part in ("actor", "critic", "alpha")] == [3e-4, 1e-3, 0.5]


@pytest.mark.parametrize(
    ("text", "entry", "steps"),
    [
        (f"name: reach\ntask: {TASKS}:Match\nnum_envs: 16", "sac/custom", 100_000),
        ("task: noeira_cli.envs.tasks.classic.Pendulum\nnum_envs: 8", "sac/pendulum", 15_000),
        ("defaults: [hopper, _self_]\ntask: mine.py:Hopper", None, 600_000),
    ],
)
def test_an_env_file_gets_the_entry_of_the_task_that_it_runs(text, entry, steps):
    config = resolved("env=mine", env__mine=text)
    assert (config["tuned"], config["total_steps"]) == (entry, steps)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("env=half_cheetah agent=ddpg", {"total_steps": 10**6, "trainer.learning_starts": 10_000}),
        ("env=hopper agent=td3", {"tuned": "td3/default", "trainer.learning_starts": 25_000}),
        ("env=ant agent=redq env.num_envs=3", {"agent.target_entropy": -4, "trainer.updates_per_step": 60}),
        ("env=cartpole agent=dqn replay=prioritised", {"replay.n_step": 3, "trainer.updates_per_step": 4}),
        ("env=cartpole agent=ppo", {"agent.update_epochs": 4, "agent.learning_rate": 1e-3, "total_steps": 300_000}),
        ("env=pendulum experiment=smoke", {"total_steps": 2_048, "trainer.eval_every": 1_000}),
        ("env=pendulum agent=crossq", {"network.hidden": [256, 256]}),
        ("env=reacher agent=redq", {"network.hidden": [64, 64]}),
        ("env=inverted_pendulum agent=tdmpc2", {"network.latent": 32, "network.critics": 2}),
        ("env=hopper agent=crossq", {"network.hidden": [2048, 2048]}),
        ("env=pendulum agent=crossq network=wide_critics", {"network.hidden": [2048, 2048]}),
        ("env=pendulum agent=redq experiment=mine", {"network.hidden": [256, 256], "total_steps": 5_000}),
        ("env=pendulum tuned=null", {"tuned": None, "total_steps": 600_000, "agent.actor_lr": 3e-4}),
        ("env=pendulum agent=ppo tuned=null", {"tuned": "ppo/default", "total_steps": 2_000_000}),
        ("env=pendulum experiment=plain", {"tuned": None, "total_steps": 600_000}),
        ("env=hopper tuned=swimmer", {"tuned": "sac/swimmer", "agent.gamma": 0.9999}),
    ],
)
def test_what_applies(arguments, expected):
    config = resolved(arguments, experiment__mine="network: mlp", experiment__plain="tuned: null")
    assert {key: config[key] for key in expected} == expected


def test_the_fast_recipe_is_the_same_for_every_task():
    implied = {"env.id=Pendulum-v1": "gymnasium", "env.model=robot.xml": "locomotion", "env.task=a.py:A": "custom"}
    tasks = {f"env={name}": name for name in SearchPath().files("env")} | implied
    settings = []
    for task, name in tasks.items():
        config = resolved(f"experiment=fast device=cpu {task}")
        assert config["env.name"] == name
        settings.append({key: value for key, value in config.items() if key == "env.num_envs" or key[:4] != "env."})
    assert all(each == settings[0] for each in settings)


@pytest.mark.parametrize(
    ("device", "has_gpu", "entry", "batch"),
    [
        ("auto", False, "fast_cpu", 128),
        ("cpu", True, "fast_cpu", 128),
        ("auto", True, "fast_gpu", 256),
        ("cuda:1", False, "fast_gpu", 256),
    ],
)
def test_the_fast_recipe_follows_the_device(monkeypatch, device, has_gpu, entry, batch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    config = resolved(f"experiment=fast device={device}")
    assert (config["tuned"], config["agent.batch_size"]) == (f"flashsac/{entry}", batch)


def test_an_unknown_entry_is_refused():
    with pytest.raises(UsageError, match="Did you mean tuned=pendulum"):
        load_config(["tuned=pendulm"])
    with pytest.raises(UsageError, match="tuned= cannot apply"):
        resolved("tuned=null", train="seed: 0")


MAIN = (CONF / "train.yaml").read_text()
SAC = (CONF / "agent" / "sac.yaml").read_text()


@pytest.mark.parametrize(
    ("arguments", "files", "expected"),
    [
        ("env=pendulum", {"train": MAIN}, {"total_steps": 600_000, "agent.actor_lr": 1e-3}),
        ("env=pendulum agent=mine", {"agent__mine": SAC}, {"total_steps": 15_000, "agent.actor_lr": 3e-4}),
        ("env=pendulum total_steps=600000", {}, {"total_steps": 600_000}),
        ("env=custom", {"train": MAIN.replace("600_000", "5e6")}, {"total_steps": 5e6, "trainer.eval_every": 5_000}),
        ("env=custom", {"trainer__default": "learning_starts: 50_000"}, {"trainer.learning_starts": 50_000}),
        ("env=pendulum agent=redq", {"network__mlp": "hidden: [400, 300]"}, {"network.hidden": [400, 300]}),
    ],
)
def test_what_a_user_sets_wins_even_if_it_is_the_default(arguments, files, expected):
    config = resolved(arguments, **files)
    assert {key: config[key] for key in expected} == expected


def test_a_project_with_a_config_and_a_checkpoints_folder_is_not_taken_for_a_run():
    Path("conf/checkpoints").mkdir(parents=True)
    assert resolved("env=pendulum", config="anything: 1")["total_steps"] == 15_000


def test_a_robots_preset_picks_the_entry_of_the_preset_that_it_extends_and_yields_to_the_user():
    found = resolved(
        "env=joystick agent=flashsac env.model=menagerie:unitree_g1 env.rewards.tilt=-1 env.rewards.alive=0"
    )
    assert (found["tuned"], found["env.mirror"]) == ("flashsac/joystick_humanoid", True)
    assert [found[f"env.rewards.{name}"] for name in ("tilt", "alive", "foot_tilt", "speed")] == [-1, 0, -2, 2]


@pytest.mark.parametrize("agent", SearchPath().files("tuned"))
def test_a_table_names_only_real_tasks_and_real_settings(agent):
    known = resolved(f"agent={agent} env=dmc env.id=cheetah-run")
    for name, entry in read_literal(SearchPath().files("tuned")[agent]).items():
        task = re.sub(r"^paper(_ddpg)?_?|(?<=joystick)_humanoid$", "", name) or "default"
        assert task in {"default", "fast_cpu", "fast_gpu", "fast_gpu_untuned", "robot_gpu", *SearchPath().files("env")}
        assert entry.keys() <= known.keys()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("agent=sac env=pendulum", {"agent.actor_lr": 3e-4, "agent.initial_alpha": 1, "trainer.updates_per_step": 1}),
        ("agent=td3 env=hopper", {"agent.actor_delay": 2, "agent.batch_size": 100, "trainer.learning_starts": 1_000}),
        ("agent=ddpg env=ant", {"agent.actor_delay": 1, "agent.critics": 1, "trainer.learning_starts": 10_000}),
        ("agent=mine env=hopper", {"tuned": "td3/paper_ddpg", "network.hidden": [400, 300]}),
        ("agent=redq env=hopper", {"agent.target_entropy": -1, "trainer.updates_per_step": 20}),
        ("agent=ppo total_steps=5000", {"agent.gamma": 0.99, "agent.learning_rate": [[0, 3e-4], [5000, 0]]}),
        ("agent=crossq env=reacher env.num_envs=4", {"network.hidden": [2048, 2048], "trainer.updates_per_step": 4}),
        ("agent=tdmpc2 env=dmc env.id=cheetah-run", {"env.action_repeat": 2, "trainer.learning_starts": 2_500}),
        ("agent=flashsac", {"agent.batch_size": 512, "replay.floor": 1, "env.num_envs": 1}),
        ("agent=dqn env=cartpole", {"agent.batch_size": 32, "replay.n_step": 1}),
    ],
)
def test_the_papers_settings_take_the_place_of_the_tuned_ones(arguments, expected):
    config = resolved(f"experiment=paper {arguments}", agent__mine="defaults: [ddpg]")
    assert {key: config[key] for key in expected} == expected


def test_an_update_ratio_replaces_a_count_that_has_less_authority():
    files = {"experiment__ratio": "trainer: {update_ratio: 2}"}
    for arguments in ("agent=redq experiment=ratio", "experiment=smoke trainer.update_ratio=2"):
        assert resolved(arguments, **files)["trainer.updates_per_step"] is None
    with pytest.raises(UsageError, match="both set"):
        validate(to_plain(load_config(["trainer.update_ratio=2", "trainer.updates_per_step=3"])))


def test_an_agent_of_ones_own_has_no_paper():
    with pytest.raises(UsageError, match="No paper's settings are known for this agent"):
        resolved("experiment=paper agent=mine", agent__mine="name: mine\n_target_: mine.py:Mine")


def test_a_run_prints_its_entry_and_what_the_user_replaced(cli):
    out = cli("train", *tiny("total_steps=4", "agent.actor_lr=0.1"))[1]
    assert "tuned settings (sac/pendulum): agent.critic_lr=0.001 agent.alpha_lr=0.001; your own: total_steps" in out
    assert "tuned settings: none for this agent and env" in cli("train", *tiny("env=hopper", "total_steps=4"))[1]


@pytest.mark.parametrize(
    ("arguments", "agent", "entry"),
    [
        ("env=lift agent.gamma=0.9", "flashsac", "flashsac/lift"),
        ("env=rough env.model=menagerie:unitree_go1", "flashsac", "flashsac/rough"),
        ("env=joystick env.model=menagerie:unitree_g1", "flashsac", "flashsac/joystick_humanoid"),
        ("env=joystick env.model=biped.xml env.preset=humanoid", "flashsac", "flashsac/joystick_humanoid"),
        ("env=joystick env.model=menagerie:unitree_g1 env.preset=null", "sac", None),
        ("env=joystick env.model=menagerie:unitree_go1", "sac", None),
        ("env=lift agent=sac", "sac", None),
        ("env=lift agent._target_=mine.py:Mine", "mine", None),
    ],
)
def test_a_command_that_names_no_agent_gets_the_one_that_its_robot_is_tuned_for(arguments, agent, entry):
    found = resolved(arguments)
    assert (found["agent.name"], found["tuned"]) == (agent, entry)
