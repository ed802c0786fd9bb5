"""Environments in subprocesses, and closing them however a run ends."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import ROOT, assert_same_run, hosted, interrupt_at, last, run, spawn, tiny, wait_for

from noeira_cli.envs.hosted import pool


def assert_all_closed(at_least=1):
    assert list(Path().glob("*.open")) == []
    assert len(list(Path().glob("*.closed"))) >= at_least
    assert multiprocessing.active_children() == []


@pytest.mark.slow
def test_workers_give_the_run_of_one_process_and_may_change_at_a_resume():
    job = tiny(*hosted("Globals"), "trainer.eval_episodes=5")
    run([*job, "run_dir=alone"])
    run([*job, "env.workers=3", "run_dir=shared"], should_stop=interrupt_at(120))
    run(["resume=shared", "trust=true", "env.workers=1"])
    assert_same_run("alone", "shared")


def test_a_simulator_that_allows_one_instance_trains_with_workers_and_is_told_of_them(cli):
    job = tiny(*hosted("Counted"), "env.kwargs.alone=true", "env.num_envs=2", "trainer.eval_episodes=5")
    status, _, err = cli("train", *job)
    assert status == 2
    assert "already running" in err and "set env.workers to env.num_envs" in err
    assert_all_closed()
    assert cli("train", *job, "env.workers=2", "total_steps=48")[0] == 0
    assert_all_closed(5)


@pytest.mark.parametrize(
    ("crash", "workers", "message"), [("kill", 2, "was ended by SIGKILL"), ("raise", 0, "ZeroDivisionError")]
)
def test_a_crash_is_one_line_leaves_the_checkpoint_and_closes_the_rest(cli, crash, workers, message):
    job = tiny(*hosted("Counted"), f"env.kwargs.crash={crash}", f"env.workers={workers}", "env.num_envs=2")
    status, out, err = cli("train", *job, "trainer.eval_every=0", "run_dir=run")
    assert status == 1
    assert message in err and len(err.splitlines()) == 1
    assert "To continue" in out and last("run")["progress"]["steps"] == 80
    assert_all_closed(3)


def test_eval_and_check_env_close_what_they_open(cli):
    run(tiny(*hosted("Counted"), "total_steps=48", "run_dir=run"))
    assert cli("eval", "checkpoint=run", "trust=true")[0] == cli("check-env", *hosted("Counted"))[0] == 0
    assert_all_closed()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_saves_first_and_even_kill_leaves_no_environment_open(number):
    job = tiny(*hosted("Counted"), "env.workers=2", "total_steps=1e9", "run_dir=run")
    with spawn("train", *job, start_new_session=True) as process:
        wait_for(Path("run/checkpoints/last.pt").exists)
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        out = process.communicate(timeout=60)[0]
    assert_all_closed(6)
    assert number == signal.SIGKILL or ("To continue" in out and "Traceback" not in out)


@pytest.mark.slow
def test_a_script_with_no_main_guard_can_use_workers_and_need_not_close_them():
    Path("script.py").write_text(
        f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n"
        "import gymnasium, hosted_envs, noeira_cli\n"
        "class Mine(hosted_envs.Counted): pass\n"
        "gymnasium.register('Mine-v0', Mine)\n"
        "env = noeira_cli.make_env('gymnasium', 2, id='Mine-v0', workers=2)\n"
        "print(len(env.reset()))\n"
    )
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr) == ("2\n", "")
    assert_all_closed(2)


@pytest.fixture
def impatient(monkeypatch):
    for name, seconds in {"TICK_SECONDS": 0.02, "WARNING_SECONDS": 0.2, "GRACE_SECONDS": 0.5, "_SLOWER": 0}.items():
        monkeypatch.setattr(pool, name, seconds)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("workers", "agent", "named"),
    [(0, "ppo", "an environment in the main process"), pytest.param(2, "sac", "(process ", marks=pytest.mark.slow)],
)
def test_a_signal_saves_and_ends_a_run_whose_environment_hangs(cli, workers, agent, named):
    job = tiny(*hosted("Hangs"), "env.kwargs.how=signal", f"env.workers={workers}", "env.num_envs=2", agent=agent)
    status, out, err = cli("train", *job, "trainer.eval_every=0", "run_dir=run")
    assert status == 128 + signal.SIGTERM
    assert named in err and "was given up" in err and "To continue" in out
    assert last("run")["progress"]["steps"] == 58
    assert not workers or (f"(process {Path('hung').read_text()})" in err and multiprocessing.active_children() == [])
    status, _, err = cli("train", "resume=run", "trust=true", "env.workers=0", "total_steps=120")
    assert (status, last("run")["progress"]["steps"]) == (0, 120)
    assert "had hung" in err


@pytest.mark.usefixtures("impatient")
def test_max_minutes_ends_a_run_whose_evaluation_hangs(capsys):
    job = tiny(*hosted("Hangs"), "trainer.eval_every=8", "trainer.eval_episodes=99", "trainer.max_minutes=0.03")
    result = run([*job, "run_dir=run"])
    assert (result["status"], result["reason"]) == ("stopped", "reached trainer.max_minutes")
    assert last("run")["progress"]["steps"] == result["steps"] > 0
    assert "was given up" in capsys.readouterr().err


@pytest.mark.slow
def test_a_worker_that_hangs_in_native_code_does_not_outlive_a_killed_run():
    job = tiny(*hosted("Hangs"), "env.kwargs.how=native", "env.workers=1", "env.num_envs=1", "trainer.eval_every=0")
    with spawn("train", *job) as process:
        wait_for(lambda: Path("hung").exists() and Path("hung").read_text())
        worker = psutil.Process(int(Path("hung").read_text()))
        process.kill()
        process.communicate(timeout=30)  # its output stays open while any worker lives
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 5)


def test_a_worker_starts_without_torch():
    script = (
        "import sys, noeira_cli.envs.hosted.block, noeira_cli.envs.hosted.adapters; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
