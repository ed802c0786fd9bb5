"""Kept checkpoints, callbacks, `best_by`, quiet runs and Ctrl-C in Python."""

import json
import os
import signal
from pathlib import Path

import pytest
from support import custom, interrupt_at, last, rows, run, summary, tiny

from noeira_cli import SAC, UsageError, evaluate
from noeira_cli.evaluation.episodes import UNSEEN_SEED


def test_kept_checkpoints_score_as_the_run_did_then(cli):
    result = run(tiny("trainer.keep_every=80", "run_dir=run"))
    assert last("run", "step-160.pt")["replay"] is None
    logged = [(row["step"], row["eval_return"]) for row in result["rows"] if "eval_return" in row]
    for named in (["checkpoint=run", "kept=true"], ["checkpoint=run/checkpoints/step-*.pt"]):
        scored = json.loads(cli("eval", *named, "episodes=2", "json=true", "seed=0")[1])["checkpoints"]
        assert [(one["steps"], one["mean_return"]) for one in scored] == logged
    assert [line.split()[0] for line in cli("eval", "checkpoint=run", "kept=true")[1].splitlines()[1:4]] == [
        "80",
        "160",
        "240",
    ]
    Path("run/checkpoints/last.pt").unlink()
    run(["resume=run", "total_steps=164"])
    assert Path("run/set-aside/step-240/step-240.pt").is_file() and not Path("run/checkpoints/step-240.pt").exists()


def test_callbacks_see_the_agent_add_to_the_row_and_can_pick_the_best(capsys):
    def distance(agent, row):
        assert isinstance(agent, SAC)
        return {"distance": abs(row["step"] - 150), "step": -1}

    def weight(agent, row):
        row["weight"] = next(agent.actor.parameters()).detach().norm()

    job = tiny("trainer.best_by=-distance", "run_dir=run", "total_steps=160")
    run(job, callbacks=[distance, weight], quiet=True)
    assert capsys.readouterr() == ("", "")
    run(["resume=run", "total_steps=240"], callbacks=[distance, weight])
    assert [(row["step"], row["distance"]) for row in rows("run")][:2] == [(40, 110), (80, 70)]
    assert rows("run")[0]["weight"] != rows("run")[-1]["weight"]
    assert last("run", "best.pt")["progress"]["steps"] == 160


def test_a_callback_that_raises_loses_nothing():
    with pytest.raises(ZeroDivisionError):
        run(tiny("run_dir=run"), callbacks=[lambda agent, row: 1 / (row["step"] - 120)])
    assert (summary("run")["status"], last("run")["progress"]["steps"]) == ("failed", 120)


def test_best_by_takes_a_tasks_metric_from_the_evaluation_and_refuses_an_unknown_one():
    result = run(tiny("env=hopper", "trainer.best_by=-reward_forward", "trainer.eval_every=40", "run_dir=run"))
    lowest = min(result["rows"], key=lambda row: (row["eval_task/reward_forward"], -row["eval_return"]))
    assert last("run", "best.pt")["progress"]["steps"] == lowest["step"]
    with pytest.raises(UsageError, match="Did you mean reward_forward"):
        run(tiny("env=hopper", "trainer.best_by=reward_foward"))


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_ctrl_c_ends_a_loop_over_seeds_once_the_run_is_saved(number, raised):
    def stop(row):
        os.kill(os.getpid(), number)

    with pytest.raises(raised):
        for seed in range(2):
            run(tiny(f"seed={seed}", f"run_dir={seed}x"), should_stop=stop)
    assert last("0x")["progress"]["steps"] == 40 and not Path("1x").exists()
    assert summary("0x")["signal"] == run(tiny(), should_stop=stop, raise_on_interrupt=False)["signal"] == number


def test_a_schedulers_warning_returns_unless_it_is_asked_to_raise():
    assert run(tiny(), should_stop=interrupt_at(40))["signal"] == signal.SIGUSR1
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        run(tiny(), should_stop=interrupt_at(40), raise_on_interrupt=True)


def test_a_task_that_cannot_be_filmed_is_refused_and_a_failed_film_only_warns(cli, monkeypatch):
    assert "cannot be drawn" in cli("train", *tiny(*custom("Match"), "trainer.video_every=40"))[2]
    monkeypatch.setattr("noeira_cli.evaluation.video.find_opengl", lambda: None)
    status, _, err = cli("train", *tiny("env=hopper", "trainer.video_every=40", "total_steps=120"))
    assert status == 0, err
    assert err.count("Filming is switched off") == 1


def test_eval_by_default_plays_none_of_the_episodes_that_picked_the_best(cli):
    """The task's return tells its start, since no update is made."""
    result = run(tiny(*custom("Match"), "trainer.eval_episodes=8", "total_steps=8", "run_dir=run"))
    best = "run/checkpoints/best.pt"
    picked = evaluate(best, 8, seed=0, trust=True)
    assert picked["mean_return"] == result["best_eval_return"]
    fresh = json.loads(cli("eval", f"checkpoint={best}", "episodes=8", "json=true", "trust=true")[1])["returns"]
    assert fresh == evaluate(best, 8, trust=True)["returns"] and set(fresh).isdisjoint(picked["returns"])
    with pytest.raises(UsageError, match="seed must be"):
        run(tiny(f"seed={UNSEEN_SEED}"))
