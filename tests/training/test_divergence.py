"""Evaluation episodes that diverge are counted wherever the score goes, and never raise it."""

import json
from pathlib import Path

import pytest
from support import custom, last, rows, run, summary, tiny

from noeira_cli import evaluate

JOB = tiny(*custom("Fragile"), "env.max_episode_steps=10", "trainer.eval_episodes=4", "total_steps=80")


@pytest.mark.parametrize(("pay", "returns"), [(-1, [-10] * 4), (1, [3, 10, 10, 10])])
def test_a_diverged_episode_is_no_better_than_it_was_or_than_the_worst_whole_one(cli, pay, returns):
    status, out, err = cli("train", *JOB, f"env.pay={pay}", "env.broken=1", "run_dir=run", "trainer.stop_at_return=10")
    assert status == 0, err
    assert "1 of the 4 evaluation episodes diverged" in err
    assert "(1 diverged)" in out.split("Done at")[1]
    for record in (rows("run")[-1], summary("run")):
        assert (record["eval_return"], record["eval_diverged"]) == (sum(returns) / 4, 1)
    assert run(["resume=run", "trust=true"])["best_eval_diverged"] == 1
    scores = evaluate("run", episodes=4, trust=True, seed=0)
    assert (scores["returns"], scores["lengths"], scores["diverged"]) == (returns, [4, 10, 10, 10], 1)
    assert "over 4 episodes (1 diverged)" in cli("eval", "checkpoint=run", "episodes=4", "trust=true", "seed=0")[1]
    assert cli("compare", "run")[1].count("(1 diverged)") == 2


def test_with_no_whole_episode_there_is_no_score(cli):
    def break_later(row):
        if row["step"] == 120:
            Path("broken").touch()

    result = run([*JOB, "total_steps=160", "trainer.stop_at_return=-5", "run_dir=run"], should_stop=break_later)
    assert (result["reason"], result["eval_return"], result["eval_diverged"]) == ("reached total_steps", None, 4)
    assert (result["best_eval_return"], last("run", "best.pt")["progress"]["steps"]) == (-10, 80)
    assert "eval_return" not in rows("run")[-1]
    assert "none (4 diverged)" in cli("compare", "run")[1]
    status, out, err = cli("eval", "checkpoint=run", "trust=true", "json=true")
    assert status == 1, err
    assert "There is no score" in err
    assert (json.loads(out)["mean_return"], json.loads(out)["diverged"]) == (None, 10)


def test_a_run_that_never_has_a_score_has_no_best_checkpoint_and_is_not_compared_by_training_episodes(cli):
    assert run([*JOB, "env.broken=3", "trainer.eval_episodes=2", "run_dir=run"])["best_eval_return"] is None
    assert not Path("run/checkpoints/best.pt").exists()
    status, out, err = cli("compare", "run", "out=curves.png")
    assert status == 0, err
    assert out.count("none (2 diverged)") == 2
