"""Multiruns and the cluster launcher, on real processes."""

import itertools
import os
import pickle
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_run, custom, last, refusing_slurm, rows, run, spawn, summary, tiny, wait_for

from noeira_cli.config.compose import read_hydra_block
from noeira_cli.config.sources import SearchPath
from noeira_cli.studies import multirun
from noeira_cli.studies.cluster import Launcher
from noeira_cli.studies.pool import gpus_for

ENDLESS = ["total_steps=1e7", "trainer.checkpoint_every=0", "trainer.eval_every=0"]


def holder(folder):
    """The process that has a run's folder locked."""
    inode = (Path(folder) / ".lock").stat().st_ino
    return next(int(line.split()[4]) for line in Path("/proc/locks").read_text().splitlines() if f":{inode} " in line)


def training(*folders):
    return lambda: all((path := Path(folder, "metrics.jsonl")).exists() and path.stat().st_size for folder in folders)


@pytest.mark.slow
def test_jobs_run_at_once_in_their_own_processes_and_ctrl_c_saves_them_all():
    parent = spawn(
        "train",
        "-m",
        *tiny("seed=0,1,2", "jobs=2", "run_dir=many", *ENDLESS),
        env=os.environ | {"OMP_NUM_THREADS": "2"},
    )
    folders = ["many/0-seed-0", "many/1-seed-1"]
    wait_for(training(*folders))
    children = {holder(folder) for folder in folders} - {parent.pid}
    assert [b"OMP_NUM_THREADS=1\0" in Path(f"/proc/{pid}/environ").read_bytes() for pid in children] == [True] * 2
    parent.send_signal(signal.SIGINT)
    output = parent.communicate(timeout=60)[0]
    assert parent.returncode == 130, output
    assert "Not started: seed=2" in output
    assert "failed" not in output
    for folder in folders:
        assert (summary(folder)["status"], last(folder)["progress"]["steps"]) == ("stopped", summary(folder)["steps"])
        assert f"To continue: noeira train resume={folder}" in output


@pytest.mark.slow
def test_a_killed_job_is_reported_and_the_next_saves_itself_when_the_parent_is_killed():
    parent = spawn("train", "-m", *tiny("seed=0,1", "run_dir=many", *ENDLESS))
    wait_for(training("many/0-seed-0"))
    os.kill(holder("many/0-seed-0"), signal.SIGKILL)
    wait_for(training("many/1-seed-1"))
    parent.kill()
    assert "Job 1 (seed=0) failed: It was killed by SIGKILL" in parent.communicate()[0]
    wait_for(Path("many/1-seed-1/summary.json").exists)
    assert summary("many/1-seed-1")["steps"] == last("many/1-seed-1")["progress"]["steps"]


def test_each_slot_gets_its_own_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")

    def given(device, processes):
        config = {"device": device, "trainer": {"processes": processes}}
        return [gpus_for(slot, config).get("CUDA_VISIBLE_DEVICES") for slot in (0, 1, 4)]

    assert (given("auto", 1), given("cuda", 2)) == (["7", "5", "7"], ["7,5", "3,1", "7,5"])
    assert given("cpu", 1) == given("cuda:2", 1) == [None] * 3


@pytest.mark.slow
def test_a_preempted_job_requeues_and_resumes_its_own_folder():
    job = tiny(*custom("Preempted"), "total_steps=400")
    launcher = spawn("train", "-m", *job, "env.at=35,0", "hydra/launcher=submitit_local", "hydra.sweep.dir=cluster")
    output = launcher.communicate(timeout=120)[0]
    assert launcher.returncode == 1, output
    assert "(env.at=0) failed: " in output and "it cannot step" in output
    log = "".join(file.read_text() for file in Path("cluster/.submitit").rglob("*.out"))
    assert "Requeued job" in log and "at step 140" in log
    run([*job, "env.at=1000", "run_dir=whole"])
    assert_same_run("whole", "cluster/0-env.at-35")
    assert rows("whole")[-1]["step"] == 400


def test_slurm_is_given_the_launchers_settings(monkeypatch, cli):
    settings = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu", "hydra.launcher.gpus_per_node=2"]
    assert "login node" in cli("train", "-m", *tiny("seed=0,1"), *settings)[2]
    refusing_slurm(monkeypatch)
    status, _, err = cli("train", "-m", *tiny("seed=0,1"), *settings)
    assert status == 2, err
    assert "invalid partition" in err
    script = Path("submitted.sh").read_text()
    assert all(line in script for line in ("--partition=gpu", "--gpus-per-node=2", "--array=0-1", "--signal=USR2@120"))
    assert Launcher(read_hydra_block(settings, SearchPath())).hydra.launcher.max_num_timeout > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("jobs=2", "Add -m"),
        ("-m jobs=0", "at least 1"),
        ("-m hydra/launcher=joblib", "submitit_slurm"),
        ("-m hydra/launcher=submitit_slurm jobs=2", "array_parallelism"),
        ("-m hydra/launcher=submitit_slurm hydra.launcher.nodes=2", "torchrun"),
        ("-m hydra/launcher=submitit_slurm hydra.launcher.partiton=a", "partiton"),
        ("-m hydra.launcher.partition=gpu", "must be chosen on the command line"),
        ("-m hydra/sweeper=optuna", "noeira sweep"),
        ("-m env=pendulum,cartpole", "does not fit env=cartpole"),
        ("-m seed=range(1000000000)", "1,000,000,000 jobs"),
        ("-m seed=shuffle(range(1000000000))", "1,000,000,000 jobs"),
        ("-m agent.tau=range(0,1,1e-12)", "a multirun may have 100,000"),
        ("-m seed=range(1000) total_steps=range(1,1001)", "1,000,000 jobs"),
        ("-m seed=range(0,5,0)", "not a list of values"),
        ("-m seed=range(5,0)", "not a list of values"),
        ("-m seed=range(5000) agent.gamma=0.5,7,0.6", "agent.gamma must be"),
        ("experiment=absent.yaml", "absent.yaml cannot be read"),
    ],
)
def test_bad_input_is_refused(cli, arguments, cause):
    status, _, err = cli("train", *arguments.split())
    assert status == 2, err
    assert cause in err
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["50%j", "a\n#SBATCH --uid=0", "back\\slash"])
def test_a_folders_name_never_reaches_sbatch_as_syntax(cli, monkeypatch, name):
    refusing_slurm(monkeypatch)
    command = ["train", "-m", *tiny("seed=0,1"), "hydra/launcher=submitit_slurm"]
    status, _, err = cli(*command, f"run_dir={name}")
    assert status == 2, err
    assert "submitit_folder" in err
    assert not os.path.exists("submitted.sh")
    assert "invalid partition" in cli(*command, f"run_dir={name}", "hydra.launcher.submitit_folder='logs/%j'")[2]
    assert name not in Path("submitted.sh").read_text()
    assert "line break" in cli(*command, "hydra.launcher.comment='a\nb'")[2]

    Path(name).mkdir(exist_ok=True)
    monkeypatch.chdir(name)
    assert "submitit_folder" in cli(*command)[2]


def test_a_large_multirun_checks_a_few_jobs_and_the_rest_are_as_their_files_were(cli, planned, monkeypatch):
    monkeypatch.setattr(multirun, "CHECKING_SECONDS", 0)
    monkeypatch.setattr(multirun, "ALWAYS_CHECKED", 3)
    Path("mine.yaml").write_text("agent: {tau: 0.25}")
    status, out, err = cli("train", "-m", "env=pendulum", "experiment=mine.yaml", "seed=range(10000)", "run_dir=many")
    assert status == 0, err
    assert "3 of the 10,000 jobs are checked" in out
    assert [index for index, job in enumerate(planned) if job.checked] == [0, 1, 9999]
    Path("mine.yaml").write_text("agent: {tau: 0.5}")
    config = pickle.loads(pickle.dumps(planned[5000])).config()
    assert (config["seed"], config["agent"]["tau"], config["run_dir"]) == (5000, 0.25, "many/5000-seed-5000")


@given(st.lists(st.integers(1, 6), max_size=4))
def test_jobs_are_checked_once_each_and_every_value_comes_first(sizes):
    order, jobs = list(multirun._checking_order(sizes)), list(itertools.product(*map(range, sizes)))
    assert sorted(order) == list(range(len(jobs)))
    first = [jobs[index] for index in order[: max(sizes, default=1)]]
    assert [len(set(values)) for values in zip(*first, strict=True)] == sizes


def test_a_job_that_is_found_invalid_at_its_turn_fails_alone(capsys):
    bad = multirun.Planned("gamma=7", ["agent.gamma=7"], SearchPath(), {})
    tally = multirun.Tally([bad, bad])
    assert multirun.run_here(tally, 1) is None
    assert tally.failed == ["gamma=7"] * 2
    assert "agent.gamma must be" in capsys.readouterr().err


def test_srun_does_not_run_copies_of_one_job(cli, monkeypatch, tmp_path):
    def task(number, *arguments):
        monkeypatch.setenv("SLURM_PROCID", str(number))
        return cli("train", *tiny("total_steps=4", *arguments))

    monkeypatch.setenv("NOEIRA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert "srun" not in task(0)[2]  # a batch script
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    status, _, err = task(2)
    assert status == 0, err
    assert "srun started 4 tasks" in err
    status, _, err = task(0, "run_dir=elsewhere")
    assert status == 2, err
    assert "task 2 is running this same job" in err
    assert task(1, "seed=1")[0] == 0
    monkeypatch.setenv("SLURM_STEP_ID", "1")
    assert task(0)[0] == 0


LEAKY = """
import atexit, os
from noeira_cli import SAC
from noeira_cli.kernels import runner

assert not hasattr(runner, "touched"), "It sees an earlier job."
runner.touched, plain_trace, SCALE = True, runner.trace, []
traces = open(f"traces-{os.getpid()}.txt", "a")  # never closed
runner.trace = lambda *given: traces.write("x") and plain_trace(*given)
atexit.register(traces.write, "!")


class Leaky(SAC):
    def __init__(self, problem, networks, scale=1.0, **rest):
        super().__init__(problem, networks, **rest)
        SCALE[:] = [scale]

    def update(self, batch, step, actor_turn=True):
        return super().update(batch._replace(reward=SCALE[0] * batch.reward), step, actor_turn)
"""


@pytest.mark.slow
def test_a_grids_jobs_are_isolated_share_only_equal_plans_and_give_the_bits_of_lone_runs(cli):
    Path("leaky.py").write_text(LEAKY)
    job = tiny("env=hopper", "agent._target_=leaky.py:Leaky", "trainer.compile=true", "total_steps=80")
    grid = spawn("train", "-m", *job, "agent.scale=1,2", "agent.actor_lr=0.1,0.01", "run_dir=many")
    output = grid.communicate(timeout=300)[0]
    assert grid.returncode == 0, output
    assert sorted(file.read_text() for file in Path().glob("traces-*")) == ["!"] * 3 + ["xxxx!"] * 2  # with the parent
    alone = spawn("train", *job, "agent.scale=2", "agent.actor_lr=0.01", "run_dir=alone")
    assert "Done" in alone.communicate(timeout=300)[0]
    assert_same_run("alone", next(Path("many").glob("3-*")))
