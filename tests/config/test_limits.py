"""Input that would hang, or exhaust memory."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny

from noeira_cli import load_config
from noeira_cli.system import cgroups, memory, progress
from noeira_cli.system.devices import CPU
from noeira_cli.system.yaml_files import flatten, unflatten


def tower(first, level):
    return "\n".join([first, *(level(n) for n in range(1, 12))])


RUNAWAY = {
    "aliases": (tower("k0: &k0 [1, 1]", lambda n: f"k{n}: &k{n} [{f'*k{n - 1},' * 9}]"), "repeats over 10,000"),
    "merges": (tower("k0: &k0 {a: 1}", lambda n: f"k{n}: &k{n} {{<<: [{f'*k{n - 1},' * 9}]}}"), "repeats over"),
    "interpolations": (tower("k0: x", lambda n: f"k{n}: " + f"${{k{n - 1}}}" * 9), "repeats over"),
    "relative ones": (tower("k0: x", lambda n: f"k{n}: [" + f"'${{..k{n - 1}}}'," * 9 + "]"), "repeats over"),
    "own mapping": ("agent: &a\n  gamma: *a", "refers to itself"),
    "own list": ("network: {hidden: &a [*a]}", "refers to itself"),
    "each other": ("agent: {x: '${network}'}\nnetwork: {y: '${agent}'}", "refers to itself"),
    "deep": ("seed: " + "[" * 40 + "]" * 40, "32 levels"),
    "very deep": ("seed: " + "{a: " * 5000 + "}" * 5000, "32 levels"),
}


@pytest.mark.parametrize("name", RUNAWAY)
def test_yaml_that_runs_away_is_refused_in_one_line(cli, name):
    text, words = RUNAWAY[name]
    Path("mine.yaml").write_text(text)
    status, _, err = cli("train", "experiment=mine.yaml")
    assert status == 2, err
    assert words in err
    assert err.count("\n") == 1


def test_so_are_a_defaults_list_and_an_argument(cli):
    Path("conf/agent").mkdir(parents=True)
    Path("conf/agent/loop.yaml").write_text("defaults: [loop]")
    assert "back to itself" in cli("train", "--config-dir", "conf", "agent=loop")[2]
    for depth in (40, 400):
        assert "32 levels" in cli("train", "network.hidden=" + "[" * depth + "]" * depth)[2]


def test_ordinary_aliases_and_interpolations_work():
    Path("mine.yaml").write_text(
        "network: {hidden: &wide [9, 9], actor_hidden: *wide}\nagent: {actor_lr: 0.5, critic_lr: '${.actor_lr}'}"
    )
    config = load_config(["experiment=mine.yaml"])
    assert (config.network.actor_hidden, config.agent.critic_lr) == ([9, 9], 0.5)


KEYS = st.sampled_from(["a", "b", "c"])


@given(st.dictionaries(KEYS, st.recursive(st.integers(), lambda inner: st.dictionaries(KEYS, inner, min_size=1))))
def test_unflatten_undoes_flatten(nested):
    assert unflatten(flatten(nested)) == nested


@pytest.mark.parametrize(
    ("setting", "agent"),
    [
        ("network.hidden=[100000000]", "sac"),
        ("network.hidden=[100000000]", "ppo"),
        ("network.hidden=[1000000,1000000]", "dqn"),
        ("network.actor_hidden=[100000000]", "sac"),
        ("agent.rnn_size=1000000 agent.use_rnn=true", "ppo"),
        ("agent.batch_size=100000000 replay.capacity=100000000", "sac"),
        ("replay.capacity=1e12", "sac"),
    ],
)
def test_the_memory_estimate_blames_the_key_that_is_huge(cli, monkeypatch, setting, agent):
    monkeypatch.setattr("noeira_cli.job.memory.available", lambda device: 4e9)
    status, _, err = cli(
        "train", f"env={'cartpole' if agent == 'dqn' else 'pendulum'}", f"agent={agent}", *setting.split()
    )
    assert status == 2, err
    assert f"Lower {setting.partition('=')[0]}," in err


@pytest.mark.parametrize(
    ("line", "mount", "names", "prefix"),
    [
        ("0::/slurm/job/step", "", ("memory.max", "memory.current"), ""),
        ("4:memory:/slurm/job/step", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
    ids=["version 2", "version 1"],
)
def test_free_memory_is_what_the_jobs_own_cgroup_has_left(monkeypatch, tmp_path, line, mount, names, prefix):
    for folder, limit in {"": "max", "slurm": 9000, "slurm/job": 5000, "slurm/job/step": "max", "other": 1}.items():
        cgroup = tmp_path / "cgroups" / mount / folder
        cgroup.mkdir(parents=True, exist_ok=True)
        for name, value in zip(names, (limit, 3000), strict=True):
            (cgroup / name).write_text(f"{value}\n")
        (cgroup / "memory.stat").write_text(f"anon 1000\n{prefix}active_file 500\n{prefix}inactive_file 1500\n")
    Path("own").write_text(f"7:cpu,cpuacct:/other\n{line}\n")
    monkeypatch.setattr(cgroups, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(cgroups, "_CGROUP_ROOT", tmp_path / "cgroups")
    assert memory.available(CPU) == 4000


def test_a_long_evaluation_shows_its_progress(cli, monkeypatch):
    monkeypatch.setattr(progress, "FIRST_REPORT_SECONDS", 0)
    assert "evaluating: 0 of 2 episodes" in cli("train", *tiny("total_steps=4", "run_dir=run"))[1]
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0)
    _, out, err = cli("eval", "checkpoint=run", "episodes=1100")
    assert "evaluating: 1,088 of 1,100 episodes, 0:00:00 left" in err
    assert "json=true prints them all" in out
