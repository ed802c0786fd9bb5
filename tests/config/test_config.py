import os
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import assume, given
from hypothesis import strategies as st
from support import AGENT_CLASSES, AGENTS, ROOT, TASKS, assert_same_run, custom, run, spawn, tiny

from noeira_cli import UsageError, load_config, make_env
from noeira_cli.config import load, overrides
from noeira_cli.config.sources import SearchPath
from noeira_cli.job.learner import fitting_agents
from noeira_cli.system import yaml_files


def test_the_defaults_are_the_main_job():
    config = load_config([])
    assert (config.env.name, config.env.num_envs, config.total_steps, config.seed) == ("half_cheetah", 32, 600_000, 0)
    assert (config.replay.capacity, config.network.hidden, config.trainer.learning_starts) == (
        10**6,
        [256, 256],
        10_000,
    )
    agent = config.agent
    assert (agent.actor_lr, agent.critic_lr, agent.gamma, agent.tau, agent.batch_size) == (3e-4, 3e-4, 0.99, 0.005, 256)
    assert config.trainer.updates_per_step == 32
    config.env.num_envs = 1024
    assert config.trainer.updates_per_step == 1024


@pytest.mark.parametrize("name", list(SearchPath().files("experiment")))
def test_every_experiment_trains_on_another_task(name):
    small = ["env=pendulum", "env.num_envs=4", "total_steps=256", "trainer.compile=false", "trainer.eval_episodes=1"]
    if name == "pufferlib":
        small += ["agent.minibatch_size=64"]
    else:
        small += ["agent.batch_size=16", "trainer.learning_starts=248"]
    summary = run([f"experiment={name}", *small])
    assert summary["status"] == "done"
    assert summary["updates"] > 0


def test_the_parallel_experiment_scales_its_replay_and_warm_up_but_not_its_updates():
    config = load_config(["experiment=half_cheetah_parallel", "env.num_envs=4096"])
    assert (config.replay.capacity, config.trainer.learning_starts) == (4096 * 1024, 4096 * 10)
    assert config.trainer.updates_per_step == 8


def test_the_manual_names_every_trainer_key_and_experiment():
    manual = (ROOT / "docs/usage.md").read_text()
    names = [*(f"trainer.{key}" for key in load_config([]).trainer), *list(SearchPath().files("experiment"))]
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("text", ["1e6", "1_000_000", "1000000", "1.0e6", "1E6"])
def test_counts_take_every_spelling(text):
    total = load_config([f"total_steps={text}"]).total_steps
    assert (total, type(total)) == (1_000_000, int)


REFUSALS = {
    "env=half_chetah": "Did you mean half_cheetah?",
    "env=HalfCheetah": "half_cheetah",
    "agent=sca": "sac",
    "experiment=smok": "Did you mean smoke?",
    "logger=neptune": "closed in March 2026. Use logger=wandb",
    "logger=[wandb,tensorbord]": "Did you mean tensorboard?",
    "agnet=sac": "Did you mean agent?",
    "agent.gama=0.9": "Did you mean agent.gamma?",
    "+agent.gama=0.9": "Did you mean agent.gamma?",
    "env.numenvs=4": "Did you mean env.num_envs?",
    "trainer.compiel=true": "Did you mean trainer.compile?",
    "lr=1e-3": "agent.actor_lr or agent.critic_lr",
    "num_envs=4": "env.num_envs",
    "agent.gamma=1.5": "at least 0 and at most 1, not 1.5",
    "agent.actor_lr=-1": "above 0",
    "agent.actor_lr=nan": "agent.actor_lr must be",
    "agent.actor_lr=inf": "agent.actor_lr must be",
    "agent.actor_lr=[]": "rising steps",
    "agent.actor_lr=[[5,0.1],[2,0.2]]": "rising steps",
    "agent.actor_lr=[cosine,[0,0.1]]": "rising steps",
    "agent.actor_lr=[[0,0.1],cosine,[9,0]]": "rising steps",
    "agent.alpha=[[0,-1]]": "at least 0",
    "network.activation=rellu": "relu or tanh",
    "network=lstm": "agent.use_rnn=true",
    "network=custom": "network._target_ has no value",
    f"network._target_={TASKS}:Lopsided": "maps [3, 17] to [3, 13]",
    "network=tdmpc2_1m": "agent=sac does not fit network=tdmpc2_1m",
    "agent=tdmpc2 network=mlp": "network=tdmpc2_5m",
    "agent=tdmpc2 network.latent=12": "multiple of 8",
    "agent=tdmpc2 agent.num_samples=32": "agent.num_elites",
    "agent=tdmpc2 replay=prioritised": "Use replay=sequence",
    "agent=ppo network.dropout=0.1": "differ from the one that acted",
    "agent=ppo replay=uniform": "Use replay=rollout",
    "replay=rollout": "replay=uniform",
    "agent=redq agent.target_critics=11": "at most agent.critics",
    "agent=ppo agent.bptt_horizon=auto": "cannot both be auto",
    "agent=ppo agent.batch_size=5000": "agent.batch_size=4096",
    "agent=ppo agent.minibatch_size=4096": "at most the batch (2,048)",
    "agent=ppo agent.use_rnn=true agent.minibatch_size=100": "multiple of agent.bptt_horizon",
    "agent=ppo agent.minibatch_size=1000 agent.max_minibatch_size=300": "Use 900",
    "agent=ppo agent.bptt_horizon=1e9": "Lower agent.batch_size or agent.bptt_horizon",
    "agent=ppo trainer.cpu_offload=true": "Did you mean agent.cpu_offload?",
    "agent=ppo policies={a:[0]}": "many agents",
    "env=tag": "Use agent=ppo",
    "env=tag agent=ppo env.num_taggers=5": "below env.num_agents",
    "env=tag agent=ppo policies={a:[0,1],b:[3]}": "misses agents 2, 4",
    "env=tag agent=ppo policies={a:[0,1],b:[runners]}": "repeats agent 1, in policies.a and policies.b",
    "env=tag agent=ppo policies={a:[0-5]}": "agents are 0 to 4",
    "env=tag agent=ppo policies={a:[0,1],b:[4-2]}": "runs backwards. Write 2-4.",
    "env=tag agent=ppo policies.runers.frozen=true": "Did you mean policies.runners?",
    "env=tag agent=ppo policies.runners.frozn=true": "policies.runners.frozen",
    "env=tag agent=ppo policies.runners.agent.gama=0.9": "policy runners: There is no setting agent.gama",
    "env=tag agent=ppo policies.runners.frozen=true policies.taggers.frozen=true": "nothing would learn",
    " ".join([*custom("Market"), "agent=ppo", "policies={all:[0-4]}"]): "sellers and of buyers",
    "agent.tau=0": "above 0 and at most 1",
    "agent.batch_size=true": "whole number",
    "env.num_envs=0": "at least 1",
    "env.num_envs=2.5": "whole number",
    "env.physics=isaac": "auto or mujoco or mjx or warp",
    "env.warp.max_contact=9": "Did you mean env.warp.max_contacts",
    "total_steps=lots": "total_steps must be a whole number",
    "total_steps=": "total_steps must be",
    "seed=-1": "at least 0",
    "seed=${nothing}": "seed: Interpolation key 'nothing' not found",
    "device=gpu": "auto, cpu, cuda or cuda:N",
    "network.hidden=256": "a list",
    "network.hidden=[64,0]": "at least 1",
    "network.hidden=[64": "cannot be parsed",
    "network.hidden=64,64": "network.hidden=[64,64]",
    "trainer.compile=maybe": "true or false, or auto",
    "replay.capacity=100": "at least agent.batch_size",
    "replay.capacity=1e11": "Lower replay.capacity",
    "network.hidden=[1e6,1e6]": "Lower network.hidden",
    "network.hidden=[1e14,1e14]": "Lower network.hidden",
    "agent.batch_size=1e9 replay.capacity=1e9": "Lower agent.batch_size",
    "env=humanoid env.num_envs=1e6": "Lower env.num_envs",
    "trainer.cuda_graph=true device=cpu": "needs a GPU",
    "env=cartpole": "Use agent=dqn",
    "agent=dqn": "agent=sac",
    "env=pendulum env.physics=mjx": "needs a MuJoCo task",
    "env=hopper env.healthy_z_range=[2,1]": "lower first",
    "env=custom": "env.task has no value",
    "env=custom env.task=absent.py:Task": "no file absent.py",
    "env=custom env.task=absent.py": "like env.task=my_file.py:MyClass",
    " ".join(custom("Mach")): "Did you mean Match?",
    " ".join([*custom("Match"), "env.scael=2"]): "Did you mean env.scale?",
    f"env.task={TASKS}:Endless": "max_episode_steps must be a whole number",
    "env.name=hopper": "write env=hopper",
    "env=locomotion": "env.model has no value",
    "env=locomotion env.model=absent.xml": "no model file",
    "env=gymnasium env.id=Acrobat-v1": "Acrobot",
    "agent.actor_lr=0,001": "write agent.actor_lr=0.001. For a sweep with one run for each value, add -m",
    "total_steps=1,000,000": "write total_steps=1000000",
    "seed=0,1": "add -m",
    "hopper": "not key=value",
    "--seed=1": "Settings have no dashes: seed=1",
    "--multirn": "Did you mean --multirun?",
    "--config-dir absent": "does not exist",
    "resume=absent": "does not exist",
    "run_dir=/dev/null/run": "cannot be written",
    "-m seed=0,-1": "seed must be",
}


@pytest.mark.parametrize("arguments", REFUSALS, ids=lambda text: text[-50:])
def test_bad_input_is_refused_with_its_cause_and_leaves_nothing(cli, arguments):
    status, _, err = cli("train", *arguments.split())
    assert status == 2, err
    assert REFUSALS[arguments] in err
    assert REFUSALS[arguments] not in arguments  # or echoing the input would pass
    assert len(err.splitlines()) == 1
    assert os.listdir() == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu_is_an_error_and_auto_says_why(cli):
    status, _, err = cli("train", "device=cuda")
    assert status == 2, err
    assert "device=cuda cannot be used" in err
    assert "GPU" in err
    _, out, err = cli("train", *tiny("device=auto"))
    assert "cpu" in (out + err).lower() and "GPU" in out + err


BUILT_IN_ENVS = sorted(set(SearchPath().files("env")) - {"custom", "gymnasium", "locomotion", "none", "pettingzoo"})
ONE_OF_A_KIND = ("cartpole", "joystick", "pendulum", "tag")
"""Discrete actions, observation groups, plain torch, many agents. The others are all MuJoCo tasks with flat spaces."""


@pytest.mark.parametrize("name", BUILT_IN_ENVS)
@pytest.mark.slow
def test_every_env_trains_and_every_agent_on_each_kind_of_env(name):
    settings = {"id": "walker-walk"} if name == "dmc" else {}
    job = [f"env={name}", *(f"env.{key}={value}" for key, value in settings.items())]
    agents = [agent for agent in fitting_agents(make_env(name, **settings)) if agent in AGENTS]
    if name not in ONE_OF_A_KIND:  # they share out the agents
        alike = [other for other in BUILT_IN_ENVS if other not in ONE_OF_A_KIND]
        agents = agents[alike.index(name) % len(agents) :: len(alike)]
    assert agents
    for agent in agents:
        assert run(tiny(*job, "total_steps=48", "env.max_episode_steps=3", agent=agent))["updates"] >= 6, agent


def test_every_agent_fits_a_built_in_env():
    assert {agent for name in ("cartpole", "pendulum") for agent in fitting_agents(make_env(name))} == set(
        AGENT_CLASSES
    )


TEXT = st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from(list("\\${}'\",=[] ")), min_size=1)


@given(TEXT)
def test_any_path_reaches_the_config_unchanged(text):
    assume(text not in ("null", "???") and overrides.unquote(text) == text)
    assert load.apply({"run_dir": None}, [f"run_dir={text}"])["run_dir"] == text


@given(TEXT)
def test_any_text_survives_config_yaml(text):
    assume(text != "???")
    file, content = Path("config.yaml"), yaml_files.dump({"key": text})
    file.write_text(content, encoding="utf-8")
    assert yaml_files.parse(content, file).key == yaml_files.read_literal(file)["key"] == text


@pytest.mark.parametrize(
    "folder", ["a b", "lr=3e-4,seed=1", "[bold]x[red]", "é ü 日本", "it's", "~nobody-at-all", "${x}", "2024", "true"]
)
def test_odd_paths_work_in_every_command(cli, folder):
    assert cli("train", *tiny(f"run_dir={folder}", "total_steps=44"))[0] == 0
    assert cli("train", f"resume={folder}", "total_steps=48")[0] == 0
    status, out, _ = cli("eval", f"checkpoint={folder}/checkpoints/last.pt")
    assert status == 0, out
    assert f"step 48 ({folder}/" in out


EXPERIMENT = "# @package _global_\n# Café\nseed: 7\nagent:\n  actor_lr: 5e-4\ntotal_steps: 2e5\n"


def load_experiment(data):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_bytes(data)
    return load_config(["experiment=mine"], config_dir="conf")


@pytest.mark.parametrize(
    "data",
    [
        EXPERIMENT.encode(),
        EXPERIMENT.encode("utf-8-sig"),
        EXPERIMENT.replace("\n", "\r\n").encode("utf-8-sig"),
        EXPERIMENT.replace("\n", "\r\n").encode("utf-16"),
        EXPERIMENT.replace("\n", " \t\n").encode(),
        EXPERIMENT.replace("# @package _global_\n", "").encode(),
        f"---\n{EXPERIMENT}".encode(),
        EXPERIMENT.replace(": ", ":\xa0").replace("  ", "\xa0\xa0").encode(),
    ],
)
def test_yaml_reads_the_same_however_it_was_saved(data):
    config = load_experiment(data)
    assert (config.seed, config.agent.actor_lr, config.total_steps) == (7, 5e-4, 200_000)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (EXPERIMENT.replace("  actor", "\tactor").encode(), "mine.yaml, line 5: .*tab"),
        ((EXPERIMENT + "seed: 8\n").encode(), "line 7: the key 'seed' is repeated from line 3"),
        (EXPERIMENT.replace("5e-4", "1\n  actor_lr: 2").encode(), "line 6: the key 'actor_lr' is repeated"),
        (EXPERIMENT.encode("cp1252"), "line 2: .*UTF-8"),
        (EXPERIMENT.replace("5e-4", "0,0005").encode(), "agent.actor_lr must be"),
        (EXPERIMENT.replace("actor_lr", "actr_lr").encode(), "Did you mean agent.actor_lr"),
    ],
)
def test_faults_in_yaml_are_named(data, words):
    with pytest.raises(UsageError, match=words):
        load_experiment(data)


@pytest.mark.parametrize("text", ["env: ant", "defaults: [env: ant]", "defaults: [override /env: ant]"])
def test_an_experiment_chooses_groups_in_any_natural_way(text):
    config = load_experiment(f"{text}\nseed: 4\n".encode())
    assert (config.env.name, config.env.frame_skip, config.seed) == ("ant", 5, 4)


def test_a_yml_file_is_to_be_renamed(cli):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yml").write_text("seed: 1")
    assert cli("train", "--config-dir", "conf", "experiment=mine")[2].startswith("error: Rename")
    assert cli("list", "--config-dir", "conf")[0] == 0


def test_a_users_trainer_file_wins_over_tuned_values():
    Path("conf/trainer").mkdir(parents=True)
    Path("conf/trainer/mine.yaml").write_text("learning_starts: 77\n")
    trainer = load_config(["env=pendulum", "trainer=mine"], config_dir="conf").trainer
    assert (trainer.learning_starts, trainer.eval_every) == (77, 1000)


@pytest.mark.parametrize(
    "flags", ["--config-dir first", "--config-path first --config-name config", "-cn first/config.yaml"]
)
def test_a_runs_own_config_repeats_it(cli, flags):
    run(tiny("env=hopper", "run_dir=first", "seed=3"))
    file = Path("first/config.yaml")
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert cli("train", *flags.split(), "run_dir=second")[0] == 0
    assert_same_run("first", "second")


def test_cfg_job_prints_the_config_and_runs_nothing(cli):
    status, out, _ = cli("train", "--cfg", "job", "--resolve", "env=hopper", "env.num_envs=5")
    assert (status, yaml.safe_load(out)["trainer"]["updates_per_step"], os.listdir()) == (0, 5, [])
    assert "???" in cli("train", "--cfg", "job", "env=custom")[1]
    assert "gamma" in cli("train", "--cfg", "job", "--package", "agent")[1]
    # In a process of its own, because Hydra prints this by reconfiguring `logging`.
    assert "agent/sac" in spawn("train", "--info", "defaults").communicate()[0]
