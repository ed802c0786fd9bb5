"""The `hydra:` block of a user's YAML."""

import os
import time
from pathlib import Path

import pytest
from support import refusing_slurm, summary, tiny

from noeira_cli import UsageError, load_config
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath

JOB = tiny("total_steps=4")


def experiment(text, name="mine.yaml"):
    Path(name).write_text(text)
    return f"experiment={name}"


def main_file(text):
    Path("conf").mkdir(exist_ok=True)
    Path("conf/main.yaml").write_text(f"defaults: [train, _self_]\n{text}")
    return ["--config-dir", "conf", "--config-name", "main"]


@pytest.mark.parametrize("place", [lambda text: [experiment(text)], main_file], ids=["experiment", "main file"])
def test_run_dir_is_honoured_and_the_command_line_wins(cli, place):
    chosen = place("hydra:\n  run:\n    dir: runs/${env.name}-${seed}-${now:%Y}\n")
    assert cli("train", *chosen, *JOB, "seed=3")[0] == 0
    assert summary(f"runs/pendulum-3-{time.strftime('%Y')}")["status"] == "done"
    assert cli("train", *chosen, *JOB, "run_dir=other")[0] == 0
    assert len(os.listdir("runs")) == 1


BLOCK = """
hydra:
  mode: MULTIRUN
  run: {dir: alone}
  sweep: {dir: many}
  sweeper:
    params:
      seed: range(2)
      agent.tau: 0.1,0.2
"""


def test_mode_params_and_sweep_dir_make_a_multirun(cli, planned):
    assert cli("train", experiment(BLOCK), *JOB)[0] == 0
    configs = [job.config() for job in planned]
    assert [(one["seed"], one["agent"]["tau"]) for one in configs] == [(0, 0.1), (0, 0.2), (1, 0.1), (1, 0.2)]
    assert configs[3]["run_dir"] == "many/3-seed-1-agent.tau-0.2"
    planned.clear()
    assert cli("train", experiment(BLOCK), *JOB, "seed=7,8,9", "agent.tau=0.5", "run_dir=typed")[0] == 0
    assert [str(job.folder) for job in planned] == ["typed/0-seed-7", "typed/1-seed-8", "typed/2-seed-9"]


def test_a_multiruns_config_is_never_silently_one_job(cli):
    with pytest.raises(UsageError, match=r"hydra\.mode=RUN"):
        load_config([experiment(BLOCK)])
    assert "sweep.space" in cli("sweep", experiment(BLOCK))[2]
    assert cli("train", experiment(BLOCK), "--cfg", "job")[0] == 0
    status, _, err = cli("train", experiment(BLOCK), *JOB, "hydra.mode=RUN")
    assert status == 0, err
    assert "add -m" in err
    assert summary("alone")["status"] == "done"


def test_a_launcher_in_a_file_submits_the_jobs(cli, monkeypatch):
    refusing_slurm(monkeypatch)
    text = "defaults:\n  - override /hydra/launcher: submitit_slurm\nhydra:\n  launcher: {partition: long}\n"
    assert "invalid partition" in cli("train", experiment(text), *JOB, "seed=0,1,2", "hydra.launcher.mem_gb=7")[2]
    script = Path("submitted.sh").read_text()
    assert all(line in script for line in ("--partition=long", "--mem=7GB", "--array=0-2"))


def test_a_search_path_adds_groups():
    Path("more/experiment").mkdir(parents=True)
    Path("more/experiment/far.yaml").write_text("# @package _global_\nseed: 41\n")
    main_file(f"hydra:\n  searchpath: ['file://{Path('more').absolute()}']\n")
    assert resolve(["experiment=far"], SearchPath(Path("conf"), "main"))["seed"] == 41


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("hydra: {job: {chdir: true}}", "hydra.job.chdir"),
        ("hydra: {sweep: {subdir: x}}", "hydra.sweep.subdir"),
        ("hydra: {rnu: {dir: x}}", "hydra.rnu.dir"),
        ("hydra: {sweeper: {n_trials: 5}}", "hydra.sweeper.n_trials"),
        ("hydra: {launcher: submitit_slurm}", "override /hydra/launcher"),
        ("hydra: {launcher: {partition: gpu}}", "hydra.launcher.partition needs a launcher"),
        ("defaults: [{override /hydra/job_logging: disabled}]", "hydra/job_logging"),
        ("hydra: {run: {dir: '${nowhere}'}}", "nowhere"),
    ],
)
def test_the_rest_is_refused_by_name(cli, text, named):
    status, _, err = cli("train", experiment(text), *JOB)
    assert status == 2, err
    assert named in err
    assert os.listdir() == ["mine.yaml"]


def test_swept_experiments_must_agree_on_their_blocks(cli):
    experiment("hydra: {sweep: {dir: a}}", "a.yaml")
    experiment("seed: 1", "b.yaml")
    assert "different hydra: blocks" in cli("train", "-m", "experiment=a.yaml,b.yaml")[2]


def test_a_typed_key_with_no_effect_gets_a_warning(cli):
    status, _, err = cli("train", "--cfg", "job", "hydra.output_subdir=null")
    assert status == 0, err
    assert "hydra.output_subdir has no effect" in err
