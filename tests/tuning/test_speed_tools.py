import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import custom, tiny

from noeira_cli import load_config
from noeira_cli.config.validate import to_plain, validate
from noeira_cli.studies import autotune
from noeira_cli.studies.autotune import OUT_OF_MEMORY, OUT_OF_TIME, Reading, probe


def config(*job):
    return validate(to_plain(load_config(tiny(*job))))


@given(st.integers(0, 10**6), st.integers(1, 5000), st.integers(1, 10**6))
def test_the_search_finds_the_limit_to_within_an_eighth_in_few_trials(limit, start, most):
    tried = []
    found = autotune.largest(lambda size: tried.append(size) or size <= limit, start, most)
    assert found <= min(limit, most) <= found + found // 8
    assert len(tried) == len(set(tried)) < 28 and all(1 <= size <= most for size in tried)


@pytest.mark.slow
def test_running_out_of_memory_or_time_is_a_result():
    fits = probe(config(*custom("Hungry")), 120, 1e9)
    assert fits.failure is None and fits.steps_per_second > 10 and 1e8 < fits.memory < 1e9
    assert probe(config(*custom("Hungry"), "env.num_envs=150"), 120, 7e8).failure == OUT_OF_MEMORY
    assert probe(config("replay.capacity=1e8"), 120, 1e9).failure == OUT_OF_MEMORY
    assert probe(config(), 0.2, 1e9).failure == OUT_OF_TIME


def test_it_recommends_the_fastest_and_not_the_largest(cli, monkeypatch):
    def machine(config, seconds, memory_cap):
        count, batch = config["env"]["num_envs"], config["agent"]["batch_size"]
        if count > 700 or batch > 3000:
            return Reading(OUT_OF_MEMORY)
        return Reading(None, min(count, 128**2 / count) * (1 if config["env"]["physics"] == "mujoco" else 0.1), 1e9)

    monkeypatch.setattr(autotune, "probe", machine)
    status, out, _ = cli("autotune", "env=hopper", "agent=redq", "device=cpu", "out=fast/mine.yaml")
    assert status == 0, out
    assert "env.num_envs=640 agent.batch_size=2816" in out
    assert "changes the learning" in out and "env.physics=warp" in out
    tuned = load_config(["experiment=fast/mine.yaml"])
    assert (tuned.env.name, tuned.env.num_envs, tuned.env.physics) == ("hopper", 128, "mujoco")
    assert (tuned.agent.batch_size, tuned.trainer.updates_per_step) == (256, 20 * 128)


def test_it_does_not_recommend_more_environments_than_the_run_can_use(cli, monkeypatch):
    monkeypatch.setattr(autotune, "probe", lambda config, *_: Reading(None, config["env"]["num_envs"]))
    assert cli("autotune", "env=pendulum", "agent=ppo", "autotune.max_envs=9000", "out=a.yaml")[0] == 0
    assert load_config(["experiment=a.yaml"]).env.num_envs == 128


@pytest.mark.slow
def test_autotune_runs_real_trials(cli):
    job = tiny("autotune.max_envs=4", "autotune.max_batch=6", "trainer.threads=1", "run_dir=tuned", agent="ppo")
    status, out, _ = cli("autotune", *job)
    assert status == 0, out
    assert "env.num_envs=4 agent.bptt_horizon=6" in out
    assert "steps/s" in out
    assert cli("train", "experiment=tuned/autotuned.yaml")[0] == 0


@pytest.mark.parametrize(
    ("job", "phases", "counts"),
    [
        (tiny("env=hopper"), ["act", "physics", "store", "update"], "12 steps and 6 updates"),
        (tiny(agent="ppo"), ["collect", "update"], "72 steps and 12 updates"),
    ],
)
def test_profile_shows_phases_and_operators_and_writes_a_trace(cli, job, phases, counts):
    status, out, _ = cli("profile", *job, "profile.iterations=3", "profile.rows=99")
    assert status == 0, out
    assert counts in out
    assert "aten::mm" in out
    assert [line.split()[0] for line in out.split("\nphase")[1].split("\n\n")[0].splitlines()[1:]] == phases
    (trace,) = Path("outputs").glob("*/trace.json")
    assert {f"phase: {name}" for name in phases} <= {
        event["name"] for event in json.loads(trace.read_text())["traceEvents"]
    }


@pytest.mark.slow
def test_profile_shows_the_stages_of_a_compiled_kernel(cli):
    status, out, _ = cli("profile", *tiny("trainer.compile=true"), "profile.iterations=3", "profile.rows=99")
    assert status == 0 and "stage 1:" in out and "aten::mm" not in out, out
