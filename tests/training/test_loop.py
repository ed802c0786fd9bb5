import os

import pytest
import torch
import yaml
from support import (
    AGENTS,
    TASKS,
    assert_same,
    assert_same_run,
    custom,
    last,
    make_collector,
    make_engine,
    resumed_equals_whole,
    rows,
    run,
    summary,
    tiny,
)
from tasks import Counter, Match
from torch import nn

from noeira_cli import RunError, UsageError, evaluate, load_policy, make_env
from noeira_cli.envs.env import Env
from noeira_cli.evaluation.episodes import run_episodes
from noeira_cli.system.randomness import stream


def test_a_time_limit_bootstraps_from_the_true_last_observation():
    collector = make_collector(tiny(*custom("Counter"), "env.ends=[2,9]", "env.num_envs=2", "env.max_episode_steps=3"))
    for _ in range(4):
        collector.collect()
    stored = collector.learner.replay_tensors()[0][:, [0, 3, 4]].tolist()  # obs, next_obs, whether it bootstraps
    assert stored[0::2] == [[0, 1, 1], [1, 2, 0], [0, 1, 1], [1, 2, 0]]
    assert stored[1::2] == [[0, 1, 1], [1, 2, 1], [2, 3, 1], [0, 1, 1]]


def test_a_run_writes_its_folder():
    result = run(tiny("env=half_cheetah", "total_steps=230"))
    (folder,) = os.listdir("outputs")
    folder = f"outputs/{folder}"
    assert result == summary(folder) | {"rows": rows(folder)}
    assert (result["status"], result["steps"], result["updates"]) == ("done", 232, 2 * (232 - 36) // 4)
    assert result["devices"] == {"physics": "mujoco on cpu", "replay": "cpu", "learner": "cpu"}
    assert result["versions"]["torch"] == torch.__version__
    assert [row["step"] for row in result["rows"]] == [40, 80, 120, 160, 200, 232]
    scores = {row["step"]: row["eval_return"] for row in result["rows"] if "eval_return" in row}
    assert list(scores) == [80, 160, 232]
    assert {"policy_loss", "critic_loss", "alpha", "mean_q", "episode_return"} <= result["rows"][1].keys()
    assert result["rows"][1]["episode_length"] == 13
    assert last(folder, "best.pt")["progress"]["steps"] == max(scores, key=scores.get)
    assert evaluate(folder, episodes=2, seed=0)["mean_return"] == result["eval_return"] == scores[232]
    with open(f"{folder}/config.yaml") as file:
        assert yaml.safe_load(file)["trainer"]["updates_per_step"] == 2
    assert os.listdir() == ["outputs"]


@pytest.mark.parametrize("agent", AGENTS)
def test_one_seed_gives_one_result_whatever_else_draws_or_evaluates(agent, logged):
    job = tiny("total_steps=160", agent=agent)
    run([*job, "run_dir=a"])
    torch.manual_seed(99)
    generator = torch.get_rng_state()
    busy = [*job, "run_dir=b", "trainer.eval_every=40", "trainer.log_every=8"]
    run(busy)
    assert torch.equal(generator, torch.get_rng_state())
    assert_same(last("a")["state"], last("b")["state"])
    if agent in ("sac", "ppo"):  # one for each learner
        run([*job, "run_dir=c"], should_stop=lambda row: bool(torch.rand(1) > 2))
        assert_same_run("a", "c")
        run([*job, "run_dir=d", "seed=1"])
        assert not torch.equal(last("a")["state"]["env.obs"], last("d")["state"]["env.obs"])
    assert not [line for line in logged if "not estimated" in line]


def test_neighbouring_seeds_and_streams_share_no_draws():
    draws = []
    for seed in range(3):
        for name in ("exploration", "resets", "replay", "evaluation"):
            for counter in range(50):
                with stream(seed, name, counter):
                    draws += torch.randint(2**62, (32,)).tolist()
    assert len(set(draws)) == len(draws)


def test_evaluation_does_not_favour_short_episodes():
    env = Env(Counter(2, ends=(1, 20)), 2)
    result = run_episodes(lambda obs: obs, env, episodes=5, seed=0)
    assert result["lengths"] == result["returns"] == [1, 20, 1, 20, 1]
    assert (result["mean_return"], round(result["std_return"], 3)) == (8.6, 9.308)


@pytest.mark.parametrize(
    ("setting", "status", "steps"),
    [("trainer.stop_at_return=-1e6", "done", 80), ("trainer.max_minutes=1e-9", "stopped", 4)],
)
def test_early_stops_evaluate_and_save(setting, status, steps):
    result = run(tiny(setting, "run_dir=run"))
    assert (result["status"], result["steps"], last("run")["progress"]["steps"]) == (status, steps, steps)
    assert result["eval_return"] == rows("run")[-1]["eval_return"]


def test_a_non_finite_loss_fails_the_run_and_spares_the_checkpoint(cli):
    status, _, err = cli("train", *tiny(*custom("Overflows"), "run_dir=run", "trainer.log_every=1000"))
    assert status == 1
    assert "critic_loss" in err
    assert any(f"non-finite at step {step}" in err for step in (120, 124, 128))
    assert summary("run")["status"] == "failed"
    checkpoint = last("run")
    assert checkpoint["progress"]["steps"] == 80
    assert all(tensor.isfinite().all() for tensor in checkpoint["state"].values())


def test_a_diverged_step_is_counted_and_never_stored():
    collector = make_collector(tiny(*custom("Explodes")))
    for _ in range(9):
        collector.collect()
    stored = collector.learner.replay_tensors()[0]
    assert len(stored) == 9 * 4 - 3
    assert torch.equal(stored[:, 3], stored[:, 0] + 1)
    assert run(tiny(*custom("Explodes"), "env.age=10"))["diverged"] == 6


def test_frequent_divergence_fails_the_run():
    with pytest.raises(RunError, match="10 of the 40 steps up to step 40 diverged"):
        run(tiny(*custom("Explodes"), "env.age=1"))


def test_ready_made_parts():
    class Keeps(list):
        log = list.append

    def network(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))

    logger = Keeps()
    result = run(tiny("run_dir=run"), env=Match(8), network=network, logger=logger)
    assert logger == result["rows"]
    assert last("run")["state"]["learner.agent.actor.body.0.weight"].shape == (5, 1)
    assert load_policy("run", network=network)(torch.zeros(3, 1)).shape == (3, 1)
    assert (
        evaluate(load_policy("run", network=network), 2, env=Match(8), seed=0)["mean_return"] == result["eval_return"]
    )
    with pytest.raises(UsageError, match="given in Python"):
        load_policy("run")
    assert run(["resume=run", "total_steps=320"], env=Match(8), network=network)["steps"] == 320


def test_a_run_on_an_env_from_make_env_opens_by_its_path_alone():
    result = run(tiny("run_dir=run"), env=make_env("hopper", 2, max_episode_steps=9))
    assert evaluate("run", episodes=2, seed=0)["mean_return"] == result["eval_return"]


def test_a_failing_logger_does_not_stop_training(capsys):
    class Broken:
        def log(self, row):
            raise ConnectionError("gone")

    assert run(tiny(), logger=Broken())["status"] == "done"
    assert capsys.readouterr().err.count("Broken failed") == 1


@pytest.mark.parametrize("agent", ["sac", "td3", "redq", "crossq", "flashsac", "dqn", "ppo"])
def test_a_users_network_class_serves_every_agent(agent):
    job = [argument for argument in tiny("run_dir=run", agent=agent) if not argument.startswith("network.")]
    result = run([*job, f"network._target_={TASKS}:Tiny", "network.width=7", "network.normalize_obs=true"])
    state = last("run")["state"]
    assert any(name.endswith("0.weight") and len(tensor) == 7 for name, tensor in state.items())
    assert state["learner.agent.normaliser.count"] == pytest.approx(240, abs=1e-3)
    assert evaluate("run", episodes=2, trust=True, seed=0)["mean_return"] == result["eval_return"]
    with pytest.raises(UsageError, match="trust=true"):
        load_policy("run")


def test_the_actor_takes_one_turn_in_each_delay():
    run(tiny("run_dir=run", "trainer.updates_per_step=5", agent="crossq"))
    state = last("run")["state"]
    assert (state["learner.agent.critic_adam.count"], state["learner.agent.actor_adam.count"]) == (255, 85)


def with_ratio(ratio, *more):
    return [one for one in tiny(f"trainer.update_ratio={ratio}", *more, agent="td3") if "updates_per_step" not in one]


@pytest.mark.parametrize(("ratio", "envs"), [(0.1, 4), (0.3, 5), (0.5, 8)])
def test_an_update_ratio_holds_for_any_number_of_environments(ratio, envs):
    engine, updates = make_engine(with_ratio(ratio, f"env.num_envs={envs}")), 0
    for iteration in range(200 // envs):
        names, count = engine.learner.due_work(iteration, updates)
        assert names in (*engine.learner.usual_work(), [])
        updates += count
    assert updates == round(200 * ratio)


def test_a_run_with_a_fraction_of_an_update_a_step_resumes_exactly():
    resumed_equals_whole(with_ratio(0.15))


def test_redq_keeps_its_ratio_on_a_ready_made_env():
    job = [argument for argument in tiny("total_steps=42", agent="redq") if "updates_per_step" not in argument]
    assert run(job, env=Match(2))["updates"] == 2 * 20 * 2
