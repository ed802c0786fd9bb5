import json
import os
import signal
from pathlib import Path
from unittest import mock

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import AGENTS, DATA_AGENTS, ROOT, custom, last, spawn, summary, tiny, wait_for

from noeira_cli import load_config
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import to_plain, validate
from noeira_cli.studies import search_space, sweep
from noeira_cli.studies.experiment import write_experiment
from noeira_cli.studies.sweep import hopeless
from noeira_cli.studies.sweep_plan import Options, new_plan

optuna.logging.set_verbosity(optuna.logging.ERROR)
POOR = "agent=ppo device=cpu env.num_envs=64 agent.update_epochs=2 agent.bptt_horizon=4 network.hidden=[16]"
POOR += " total_steps=5000 agent.learning_rate=1e-7 trainer.eval_episodes=32"


def draws(entry, count=200):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [search_space.parse_space({"a": entry})["a"].suggest(study.ask(), "a") for _ in range(count)]


@pytest.mark.parametrize(
    ("kind", "low", "high", "middle"),
    [
        ("uniform", 0, 8, 4),
        ("integer", 1, 8, 4.5),
        ("pow2", 4, 512, 45),
        ("log", 1e-6, 1, 1e-3),
        ("logit", 0.5, 0.9999, 0.99),
    ],
)
def test_half_of_a_distributions_draws_lie_on_each_side_of_its_middle(kind, low, high, middle):
    values = draws({"distribution": kind, "min": low, "max": high})
    assert low <= min(values) and max(values) <= high
    assert 75 < sum(value < middle for value in values) < 125
    assert kind != "pow2" or set(values) == {2**power for power in range(2, 10)}
    assert all(isinstance(value, int) == (kind in ("integer", "pow2")) for value in values)


@given(
    st.lists(st.floats(1e-9, 1 - 1e-9), min_size=2, max_size=2, unique=True),
    st.sampled_from(["uniform", "log", "logit"]),
)
def test_rounding_never_leaves_the_range(ends, kind):
    low, high = sorted(ends)
    assert all(low <= value <= high for value in draws({"distribution": kind, "min": low, "max": high}, 3))


@pytest.mark.parametrize(
    ("entry", "start", "nearest"),
    [
        ({"distribution": "log", "min": 1e-5, "max": 1e-2}, 3e-4, 3e-4),
        ({"distribution": "log", "min": 1e-5, "max": 1e-2}, 0, 1e-5),
        ({"distribution": "logit", "min": 0.9, "max": 0.999}, 0.99, 0.99),
        ({"distribution": "logit", "min": 0.9, "max": 0.999}, 1, 0.999),
        ({"distribution": "uniform", "min": 0, "max": 2}, 1, 1),
        ({"distribution": "pow2", "min": 64, "max": 1024}, 200, 256),
        ({"distribution": "integer", "min": 1, "max": 4}, 9, 4),
        ([[8], [8, 8]], [8, 8], [8, 8]),
        ([1, 10.0], 8, 10),
        ([None, 3], None, None),
    ],
)
def test_the_start_is_told_to_optuna_as_the_nearest_point_of_the_space(entry, start, nearest):
    dimensions, study = search_space.parse_space({"a": entry}), optuna.create_study()
    study.enqueue_trial(search_space.nearest_point(dimensions, {"a": start}))
    assert dimensions["a"].suggest(study.ask(), "a") == nearest


def instantly(monkeypatch, score):
    """Each run ends at once, with the return that `score` gives its config and label. Returns the configs so far."""
    configs = []

    class InstantPool(sweep.Pool):
        def start(self, config, label, quiet):
            ending = {"eval_return": score(config, label), "eval_diverged": 2, "seconds": 1, "compile_seconds": 0}
            os.makedirs(config["run_dir"])
            Path(config["run_dir"], "summary.json").write_text(json.dumps(ending | {"status": "done"}))
            configs.append(config)
            self._slots[0] = mock.Mock(failure=None)
            return self._slots[0]

    monkeypatch.setattr(sweep, "Pool", InstantPool)
    return configs


def test_trials_are_scored_on_each_seed_and_task_and_fresh_seeds_pick_the_winner(cli, monkeypatch):
    """The wide task's returns are a thousand times the other's, and a large tau is lucky on seeds 0 and 1."""

    def score(config, _):
        tau, seed = config["agent"]["tau"], config["seed"]
        if config["env"]["name"] == "reacher":
            return {0.1: 1000, 0.2: 800, 0.3: 700, 0.4: 0}[tau]
        return {0.1: 0, 0.2: 0.8, 0.3: 1 if seed < 2 else 0.5, 0.4: 0.1}[tau] + seed

    configs = instantly(monkeypatch, score)
    taus = iter([0.2, 0.3, 0.4])
    monkeypatch.setattr(search_space.Dimension, "suggest", lambda self, *given: self.parameter(*given) and next(taus))
    Path("space.yaml").write_text("agent.tau: [0.1, 0.2, 0.3, 0.4]")
    job = (
        "env=pendulum,reacher seed=0,1 agent.tau=0.1 sweep.space=space.yaml sweep.trials=4 sweep.finalists=2 run_dir=s"
    )
    status, out, err = cli("sweep", *job.split())
    assert status == 0, err
    assert "trial 2 (3 of 4): return 1.5 / 700" in out and "finals: 12 runs of trials 2, 1," in out
    assert "The winner is trial 1, with a return of 3.8 ± 1 / 800 ± 0." in out
    assert [config["seed"] for config in configs] == [0, 1] * 8 + [2, 3, 4] * 4
    best = load_config(["experiment=s/best-env-reacher.yaml"])
    assert (best.env.name, best.agent.tau) == ("reacher", 0.2)
    for again in (job.split(), ["resume=s"]):
        assert "The winner is trial 1" in cli("sweep", *again)[1] and len(configs) == 28
    assert "put it in sweep.space" in cli("sweep", "env=pendulum", "agent.tau=0.1,0.2")[2]


def test_an_agent_of_ones_own_gets_a_space_and_a_best_file_that_runs(cli, monkeypatch):
    text = (ROOT / "docs/own-agents.md").read_text().split("```python")[1].split("```")[0]
    Path("plain.py").write_text(text.replace("gamma: float", "own_lr: float = 0.01, gamma: float"))
    configs = instantly(monkeypatch, lambda config, _: config["agent"].get("own_lr", 0))
    job = "env=pendulum agent=td3 agent._target_=plain.py:Plain sweep.trials=2 sweep.finalists=0 run_dir=s"
    assert "over agent.gamma, agent.batch_size, agent.own_lr" in cli("sweep", *job.split())[1]
    assert validate(to_plain(load_config(["experiment=s/best.yaml"])))["agent"] == configs[1]["agent"]


def test_trial_0_has_its_parameters_and_a_trial_with_no_score_cannot_win(cli, monkeypatch):
    instantly(monkeypatch, lambda config, label: None if label == "trial 1" else -config["agent"]["tau"])
    Path("space.yaml").write_text("agent.tau: {distribution: log, min: 0.001, max: 0.5}\nagent.alpha: [0.1, 0.2]")
    status, out, err = cli("sweep", *tiny("sweep.space=space.yaml", "sweep.trials=3", "agent.tau=0.001", "run_dir=s"))
    assert status == 0, err
    first = optuna.load_study(study_name="sweep", storage="sqlite:///s/study.db").trials[0]
    assert (first.params, first.user_attrs["settings"]) == ({"agent.tau": 0.001}, {})
    assert "trial 1 (2 of 3): failed: its last evaluation has no score (2 diverged)" in out
    assert "return of -0.001 (2 diverged)" in Path("s/best.yaml").read_text()


def test_a_choice_may_hold_lists():
    assert {json.dumps(value) for value in draws([[64, 64], None, "tanh"], 30)} == {"[64, 64]", "null", '"tanh"'}


@pytest.mark.parametrize("agent", AGENTS)
def test_every_agent_has_a_space_and_a_key_that_is_given_is_held_fixed(agent):
    env = "env=cartpole" if agent == "dqn" else "env=pendulum"
    plan = new_plan(Options(method="pareto"), [env, f"agent={agent}", "agent.gamma=0.5"], SearchPath())
    assert len(plan.space) > 3 and "total_steps" in plan.space and "agent.gamma" not in plan.space


@pytest.mark.parametrize("agent", DATA_AGENTS)
def test_so_has_each_that_learns_from_data(agent):
    assert len(new_plan(Options(), tiny(agent=agent), SearchPath()).space) >= 1


def test_only_a_trial_that_is_well_under_way_and_behind_is_hopeless():
    peers = [[(x, x + lead) for x in (1, 5, 10)] for lead in (0, 1, 2)]
    assert hopeless([(1, 5.5), (5, 5.5)], peers)
    assert not hopeless([(1, 0), (5, 5.5)], peers)
    assert not hopeless([(1, 7), (5, 0)], peers)
    assert not hopeless([(1, 0), (4, 0)], peers)
    assert not hopeless([(1, 0), (5, 0)], peers[:2])


@pytest.mark.parametrize(
    "job",
    [
        "agent=redq env=hopper env.num_envs=3 agent.tau=0.1 replay=prioritised total_steps=999",
        f"env.task={ROOT}/examples/knapsack.py:Knapsack agent=dqn network=layer_norm agent.epsilon=0.5",
        "experiment=pufferlib env=tag policies.runners.frozen=true",
    ],
)
def test_an_experiment_file_repeats_its_config(job):
    config = validate(to_plain(load_config(job.split())))
    write_experiment(Path("my, ${best}.yaml"), config, "A test.")
    assert validate(to_plain(load_config(["experiment=my, ${best}.yaml"]))) == config


@pytest.mark.slow
def test_a_sweep_that_is_killed_goes_on_and_beats_a_poor_start(cli):
    Path("space.yaml").write_text("agent:\n  learning_rate: {distribution: log_normal, min: 3e-3, max: 3e-2}\n")
    command = [
        "sweep",
        *custom("Match"),
        *POOR.split(),
        "sweep.space=space.yaml",
        "sweep.trials=3",
        "sweep.finalists=1",
        "sweep.final_seeds=1",
        "run_dir=my sweep?",
    ]
    first, trial = spawn(*command), Path("my sweep?/trial-001")
    wait_for((trial / "metrics.jsonl").exists, 120)
    assert "Another process" in cli(*command)[2]
    first.send_signal(signal.SIGKILL)
    assert "trial 0 (1 of 3): return" in first.communicate()[0]
    before = (trial / "config.yaml").read_text()

    assert "trust=true" in cli("sweep", "resume=my sweep?")[2]
    assert "other settings" in cli(*command, "seed=5")[2]
    status, out, _ = cli("sweep", "resume=my sweep?", "trust=true", "jobs=2")
    assert status == 0, out
    assert "3 trials finished" in out and "The winner is trial" in out
    assert "trial 0 (" not in out
    assert (trial / "config.yaml").read_text() == before and Path("my sweep?/study.db").exists()
    scores = [summary(f"my sweep?/trial-00{index}")["eval_return"] for index in range(3)]
    assert max(scores) > scores[0] + 0.1
    assert cli("train", "experiment=my sweep?/best.yaml", "run_dir=again")[0] == 0
    assert summary("again")["eval_return"] == pytest.approx(max(scores), abs=0.01)


@pytest.mark.slow
def test_a_pareto_sweep_prunes_survives_failures_and_writes_its_front(cli, monkeypatch):
    """Trial 1 cannot be built, and trial 2 would run for hours."""
    settings = iter([("agent.batch_size", 140), ("total_steps", 10**8)])
    monkeypatch.setattr("noeira_cli.studies.sweep.PEERS_TO_PRUNE", 1)
    monkeypatch.setattr("noeira_cli.studies.sweep.hopeless", lambda curve, peers: len(curve) > 1 and len(peers) == 1)
    chosen = {}

    def suggest(dimension, trial, key):
        if trial.number not in chosen:
            chosen[trial.number] = dict([next(settings)])
        fallback = {"agent.batch_size": 16, "replay.capacity": 100, "total_steps": 240}
        return chosen[trial.number].get(key, fallback[key])

    monkeypatch.setattr(search_space.Dimension, "suggest", suggest)
    Path("space.yaml").write_text("agent.batch_size: [16, 140]\nreplay.capacity: [100, 200]\ntotal_steps: [240, 1e8]\n")
    status, out, _ = cli(
        "sweep",
        *tiny("sweep.space=space.yaml", "sweep.trials=3", "sweep.method=pareto", "sweep.finalists=0", "run_dir=s"),
    )
    assert status == 0, out
    assert "1 trials finished, 1 were pruned and 1 failed" in out
    assert "replay.capacity (100)" in out
    assert last("s/trial-002")["progress"]["steps"] < 10**6
    assert sorted(file.name for file in Path("s").glob("*.yaml")) == ["best.yaml", "pareto-000.yaml", "sweep.yaml"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no setting"),
        ("agent.tau: 0.1", "needs a distribution"),
        ("agent.tau: {distribution: normal, min: 0, max: 1}", "uniform or integer"),
        ("agent.tau: {distribution: log, min: 0, max: 1}", "above 0"),
        ("agent.tau: {distribution: uniform, min: 1, max: 0.5}", "a larger max"),
        ("agent.batch_size: {distribution: pow2, min: 30, max: 64}", "powers of two"),
        ("agent.gamma: {distribution: uniform, min: 0.5, max: 2}", "agent.gamma=2.0, which cannot run"),
        ("agent.gama: [0.9, 0.99]", "Did you mean agent.gamma?"),
        ("agent: [sac, td3]", "cannot vary agent"),
    ],
)
def test_a_bad_space_is_refused_before_any_trial(cli, text, cause):
    Path("space.yaml").write_text(text)
    status, _, err = cli("sweep", "env=pendulum", "sweep.space=space.yaml")
    assert status == 2, err
    assert cause in err
    assert os.listdir() == ["space.yaml"]
