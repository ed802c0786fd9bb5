"""What a task logs of its own, and what evaluation takes from the trained one."""

import shutil

import pytest
import torch
from support import ROOT, assert_same_run, custom, rows, run, tiny
from tasks import Counter, Explodes, Secret

from noeira_cli import UsageError
from noeira_cli.envs.tasks.runners import HalfCheetah


@pytest.mark.parametrize(
    ("job", "terms"),
    [
        (["env=half_cheetah"], ["forward", "ctrl"]),
        (["env=ant"], ["forward", "ctrl", "contact", "survive"]),
        (["env=locomotion", f"env.model={ROOT}/examples/quadruped/scene.xml"], ["forward", "ctrl", "survive"]),
    ],
)
def test_a_runners_reward_terms_are_logged_and_add_up_to_its_reward(job, terms):
    run(tiny(*job, "total_steps=80", "run_dir=run"))
    for row in rows("run"):
        logged = {name: value for name, value in row.items() if name.startswith("task/reward_")}
        assert list(logged) == [f"task/reward_{term}" for term in terms]
        assert sum(logged.values()) == pytest.approx(row["mean_reward"], abs=1e-6)


def test_means_leave_out_nan_and_diverged_steps():
    class Ages(Explodes):
        def metrics(self):
            age = self.x[:, 0]
            return {"age": age.nan_to_num(1e6), "late": torch.where(age > 10, age, torch.nan)}

    first, second = run(tiny("total_steps=80"), env=Ages(4, age=10))["rows"]
    assert first["task/age"] == pytest.approx((3 * sum(range(1, 11)) + sum(range(1, 10))) / 39)
    assert "task/late" not in first
    assert second["task/late"] == pytest.approx(15.5)  # three environments, at the ages 11 to 20


def test_a_checkpoint_between_two_rows_keeps_the_sums():
    job = tiny("env=hopper", "trainer.log_every=80", "trainer.checkpoint_every=60", "total_steps=160")
    run([*job, "run_dir=whole"])
    run([*job, "run_dir=parts"], should_stop=lambda row: shutil.copytree("parts", "killed") and True)
    run(["resume=killed"])
    assert_same_run("whole", "killed")


def test_a_task_may_gain_and_lose_metrics_between_resumes():
    class Changed(Secret):
        def metrics(self):
            return {"one": torch.ones_like(self.bonus)}

    run(tiny("total_steps=40", "run_dir=run"), env=Secret(4))
    last_row = run(["resume=run", "total_steps=80"], env=type("Secret", (Changed,), {})(4))["rows"][-1]
    assert {name: value for name, value in last_row.items() if name.startswith("task/")} == {"task/one": 1}


def test_a_subclass_with_its_own_step_logs_no_terms_and_gets_no_warning(capsys):
    class Still(HalfCheetah):
        def step(self, action):
            self.simulate(action)
            return -self.physics.qvel.abs().sum(1), ~self.healthy()

    for task_class, logged in (
        (Still, False),
        (type("Free", (HalfCheetah,), {"cost": lambda task, action: 0.0}), True),
    ):
        row = run(tiny("total_steps=40"), env=task_class(4, 5, 1.0, 0.1, 0.1, False))["rows"][0]
        assert ("task/reward_forward" in row) is logged
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        (lambda task: {"x": task.x}, "'x' has shape [4, 1]"),
        (lambda task: {"x": 1.0}, "is not a tensor"),
        (lambda task: {"x": task.effort}, "no attribute 'effort'"),
    ],
)
def test_metrics_that_cannot_be_logged_get_a_warning_since_the_method_may_have_another_purpose(capsys, metrics, words):
    assert run(tiny("total_steps=40"), env=type("Mine", (Counter,), {"metrics": metrics})(4))["status"] == "done"
    err = capsys.readouterr().err
    assert "Mine.metrics() is not logged" in err
    assert words in err


def test_metrics_whose_names_change_are_refused():
    task = type("Mine", (Counter,), {"metrics": lambda task: {"x": task.x[:, 0]} if task.x.any() else {}})(4)
    with pytest.raises(UsageError, match="same names every time"):
        run(tiny(), env=task)


def test_a_task_may_have_an_attribute_named_metrics():
    task = Counter(4)
    task.metrics = {"mine": 0}
    assert run(tiny("total_steps=40"), env=task)["status"] == "done"


def test_evaluation_takes_only_the_state_that_a_task_says_is_shared():
    """With as many environments as training has, the levels would pass for shared by their shape."""
    job = tiny(*custom("Levels"), "total_steps=40", "trainer.eval_episodes=4")
    assert run(job)["eval_return"] == 10
    for name in ("bonsu", "level"):
        with pytest.raises(UsageError, match=f"names '{name}', which is not a saved buffer"):
            run([*job, f"env.shared=[{name}]", "trainer.eval_episodes=2"])
