"""Evaluation beside training gives what a run that waits gives, whatever the timing."""

import concurrent.futures
import contextlib
import os
import shutil
import signal
import threading
from pathlib import Path

import psutil
import pytest
from support import ROOT, VARIANTS, assert_same, assert_same_run, custom, last, rows, run, summary, tiny
from tasks import Match
from torch import nn

from noeira_cli import RunError, make_env
from noeira_cli.config.sources import SearchPath
from noeira_cli.evaluation.episodes import run_episodes
from noeira_cli.evaluation.workers import _packed, _reply
from noeira_cli.job import workers
from noeira_cli.training import backlog
from noeira_cli.training.engine import Engine

BESIDE, WAITS = "trainer.eval_workers=2", "trainer.eval_workers=0"
OFTEN = tiny(
    "trainer.eval_every=24", "trainer.log_every=16", "trainer.best_by=mean_reward", "trainer.updates_per_step=1"
)
NEVER = 10**6


@pytest.fixture
def paced(monkeypatch):
    """Workers in this process, which get the real copies. `paced.lags` are the iterations that evaluations take.

    One ends sooner only if the loop waits for it, and then only while `paced.obliging`.
    """

    class Paced:
        lags, obliging, signal_at, now, waits, flying = (0,), True, None, 0, [], []

        def __init__(self, module, recipe, count, max_minutes):
            self.count, self.stack, self.submitted = count, contextlib.ExitStack(), 0
            self.env = self.stack.enter_context(workers._open_env(recipe))

        def submit(self, *request):
            future, lag = concurrent.futures.Future(), self.lags[self.submitted % len(self.lags)]
            self.flying.append((self.now + lag, future, self, _packed(request)))
            self.submitted += 1
            return future

        def close(self):
            self.flying.clear()
            self.stack.close()

    def finish(chosen):
        for due, future, paced, message in Paced.flying:
            if not future.done() and chosen(due, future):
                future.set_result(_reply(message, paced.env))

    def iterate(engine, iteration, *arguments, real=Engine.iterate):
        Paced.now = iteration + 1
        finish(lambda due, _: due <= iteration)
        if Paced.now * engine.stride == Paced.signal_at:
            os.kill(os.getpid(), signal.SIGUSR1)
        return real(engine, iteration, *arguments)

    def wait(futures, timeout, real=concurrent.futures.wait):
        Paced.waits += [Paced.now] * (not futures[0].done())
        finish(lambda _, future: Paced.obliging and future in futures)
        return real(futures, 0)

    monkeypatch.setattr(workers, "EvaluationWorkers", Paced)
    monkeypatch.setattr(Engine, "iterate", iterate)
    monkeypatch.setattr(backlog.concurrent.futures, "wait", wait)
    monkeypatch.setattr(backlog, "EVALUATION_GRACE_SECONDS", 0)
    return Paced


def timeless(record):
    return {
        key: value
        for key, value in record.items()
        if "second" not in key and key not in ("time", "learning_steps", "run_dir")
    }


def assert_same_outcome(a, b):
    assert_same_run(a, b)
    assert [list(row) for row in rows(a)] == [list(row) for row in rows(b)]
    assert timeless(summary(a)) == timeless(summary(b))
    for name in ("last.pt", "best.pt"):
        first, second = (
            one | {"config": 0, "progress": timeless(one["progress"])} for one in (last(a, name), last(b, name))
        )
        assert_same(first, second)


@pytest.fixture(scope="module")
def waited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waited") / "run"
    run([*OFTEN, WAITS, f"run_dir={folder}"])
    assert last(folder, "best.pt")["progress"]["steps"] == 120  # which the tests keep in flight
    return folder


@pytest.mark.parametrize(
    ("lags", "waits"),
    # Ten evaluations, six iterations apart. Two workers and the queue hold six of them.
    [((0,), [60]), ((15, 0, 7), [60, 60]), ((NEVER,), [42, 48, 54, *[60] * 7])],
    ids=["fast", "out of order", "slow"],
)
def test_any_timing_gives_the_run_that_waits(waited, paced, lags, waits):
    paced.lags = lags
    run([*OFTEN, BESIDE, "run_dir=run"])
    assert_same_outcome(waited, "run")
    assert paced.waits == waits


@pytest.mark.parametrize(
    "job",
    [
        VARIANTS["tag"],
        VARIANTS["masked pixels"],
        VARIANTS["tdmpc2"],
        tiny("env=joystick", "env.randomize.mass=[0.5,2]"),
    ],
    ids=["tag", "masked pixels", "tdmpc2", "joystick"],
)
@pytest.mark.slow
def test_every_kind_of_policy_is_scored_as_it_was_at_its_step(paced, job):
    paced.lags, job = (11, 0), [*job, "total_steps=96", "trainer.eval_every=32"]
    run([*job, WAITS, "run_dir=waited"])
    run([*job, BESIDE, "run_dir=run"])
    assert_same_outcome("waited", "run")


@pytest.mark.parametrize("step", [140, 240])
def test_a_signal_leaves_unfinished_evaluations_to_the_resume(waited, paced, capsys, step):
    paced.lags, paced.obliging, paced.signal_at = (0, 0, 0, 0, NEVER), False, step
    assert run([*OFTEN, BESIDE, "run_dir=run"])["status"] == "stopped"
    assert "step 120 is unfinished" in capsys.readouterr().out
    assert (rows("run")[-1]["step"], last("run")["progress"]["steps"]) == (112, step)
    paced.obliging, paced.signal_at = True, None
    run(["resume=run"])
    assert_same_outcome(waited, "run")


def test_a_checkpoint_does_not_wait_and_resumes_exactly_after_a_kill(waited, paced):
    class Kills:
        """A copy of the folder is what a kill leaves."""

        def log(self, row):
            if row["step"] in (120, 144):
                shutil.copytree("run", f"killed-{row['step']}")

    paced.lags = (11,)
    run([*OFTEN, BESIDE, "run_dir=run"], logger=Kills())
    assert min(paced.waits) == 60
    for folder in ("killed-120", "killed-144"):  # the second has logged some of what its checkpoint holds back
        assert [one["row"]["step"] for one in last(folder)["held"]] == [120, 128, 144, 160]
    assert run(["resume=killed-120", "run_dir=branch", "total_steps=164"])["steps"] == 164
    assert last("branch", "best.pt")["progress"]["steps"] == 164
    for folder in ("killed-120", "killed-144"):
        run([f"resume={folder}"])
        assert_same_outcome(waited, folder)


def test_a_run_that_fails_keeps_the_scores_before_the_failure(paced):
    paced.lags = (NEVER,)
    for folder, choice in (("waited", WAITS), ("run", BESIDE)):
        with pytest.raises(RunError, match="non-finite"):
            run(tiny(*custom("Overflows"), "trainer.eval_every=40", choice, f"run_dir={folder}"))
    assert list(map(timeless, rows("run"))) == list(map(timeless, rows("waited"))) != []
    assert_same(last("run", "best.pt")["state"], last("waited", "best.pt")["state"])


def test_a_policy_that_cannot_be_sent_is_scored_in_the_run(paced, capsys):
    class Locked(nn.Linear):
        lock = threading.Lock()

    for folder, choice in (("waited", WAITS), ("run", BESIDE)):
        run(tiny("total_steps=160", choice, f"run_dir={folder}"), network=Locked)
    assert_same_outcome("waited", "run")
    assert "Training waits for each evaluation from now on, because something cannot be sent" in capsys.readouterr().err


@pytest.mark.parametrize("name", sorted(set(SearchPath().files("env")) - {"custom", "gymnasium", "none", "pettingzoo"}))
@pytest.mark.slow
def test_a_built_in_task_forgets_its_earlier_evaluations(name, monkeypatch):
    """So it does not matter which worker plays which."""
    monkeypatch.setattr("noeira_cli.envs.tasks.dmc.task.POOL_SIZE", 8)
    settings = {"dmc": {"id": "cheetah-run"}, "locomotion": {"model": ROOT / "examples/quadruped/scene.xml"}}
    env = make_env(name, 2, max_episode_steps=6, **settings.get(name, {}))
    first, _, again = (run_episodes(lambda obs: env.random_action(), env, 3, seed) for seed in (0, 1, 0))
    assert first == again


LONG = ["total_steps=1e5", "trainer.max_minutes=1e-9", "trainer.threads=1"]


@pytest.mark.parametrize(
    ("arguments", "cores", "given", "said"),
    [
        (LONG, 2, {}, "on 1 worker (chosen by trainer.eval_workers=auto: 1 core free)"),
        ([*LONG, "total_steps=1e6"], 16, {}, "on 3 workers"),
        ([*LONG, *custom("Match")], 16, {}, "on 1 worker"),
        ([*LONG, "env=gymnasium", "env.id=Pendulum-v1"], 16, {}, "on 1 worker"),
        (LONG, 1, {}, "waits for it (no core is free)"),
        (LONG, 3, {}, "too little memory"),
        ([*LONG, "total_steps=240"], 16, {}, "too little of it"),
        ([*LONG, "trainer.eval_every=0"], 16, {}, "too little of it"),
        ([*LONG, BESIDE, "trainer.stop_at_return=1e9"], 16, {}, "stop_at_return needs each score"),
        ([*LONG, BESIDE], 16, {"should_stop": lambda row: False}, "should_stop needs each score"),
        ([*LONG, BESIDE], 16, {"callbacks": [lambda agent, row: None]}, "a callback needs each score"),
        ([*LONG, BESIDE], 16, {"env": Match(4)}, "given in Python"),
        ([*LONG, "env=gymnasium", "env.entry_point=mine.py:make"], 16, {}, "may share Python state"),
    ],
)
def test_the_choice_is_printed(paced, monkeypatch, capsys, arguments, cores, given, said):
    Path("mine.py").write_text("import gymnasium\ndef make(): return gymnasium.make('Pendulum-v1')")
    monkeypatch.setattr("noeira_cli.system.threads.usable_cores", lambda: cores)
    monkeypatch.setattr("noeira_cli.system.memory.available", lambda device: 2**29 if cores == 3 else 2**40)
    run(tiny("trainer.eval_every=40", *arguments), **given)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("evaluation: ")]
    assert said in line


TROUBLE = """
import os, sys, time
from tasks import Match
from torch import nn

IN_WORKER = sys.argv[0].endswith("workers.py")

class Counting(Match):
    "Its rewards depend on all the steps that it has ever taken. A worker's is slow. Its third step may fail."

    def __init__(self, num_envs, fault=""):
        super().__init__(num_envs)
        self.fault, self.steps = fault, 0
        assert not (IN_WORKER and fault == "building"), "the licence is taken"

    def step(self, action):
        reward, terminated = super().step(action)
        if len(action) == 2:
            self.steps += 1
            time.sleep(0.02 * IN_WORKER)
            if self.steps == 3 and self.fault == "raising":
                raise OSError("the robot is unplugged")
            if self.steps == 3 and self.fault == "dying":
                os.kill(os.getpid(), 9)
        return reward + self.steps, terminated

class Own(nn.Linear):
    pass
"""


def troubled(*more):
    Path("trouble.py").write_text(TROUBLE)
    job = tiny(*custom("Counting", "trouble.py"), "trainer.eval_every=40", "network._target_=trouble.py:Own", *more)
    return [argument for argument in job if "network.hidden" not in argument]


@pytest.mark.parametrize("fault", ["none", "building"])
@pytest.mark.slow
def test_a_real_worker_plays_a_users_task_in_order_or_leaves_it_to_the_run(capsys, fault):
    before = psutil.Process().children()
    for folder, choice in (("waited", WAITS), ("run", BESIDE)):
        run(troubled(f"env.fault={fault}", choice, f"run_dir={folder}"))
    assert_same_outcome("waited", "run")
    assert ("the licence is taken" in capsys.readouterr().err) == (fault == "building")
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("fault", "cause"), [("raising", "OSError: the robot is unplugged (/"), ("dying", "was ended by SIGKILL")]
)
@pytest.mark.slow
def test_a_failure_in_a_real_worker_stops_the_run_with_its_cause(cli, fault, cause):
    status, _, err = cli("train", *troubled(f"env.fault={fault}", BESIDE, "total_steps=1e6", "run_dir=run"))
    assert status == 1 and "error: The evaluation of step 120 failed" in err and cause in err
    assert (summary("run")["status"], rows("run")[-1]["step"]) == ("failed", 80)
