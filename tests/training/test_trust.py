"""Every command that opens a stored config, against every setting that could reach outside noeira."""

import json
import os
import shutil
from pathlib import Path

import optuna
import pytest
import torch
from support import ROOT, last, run, tiny

from noeira_cli import UsageError, evaluate, load_config
from noeira_cli.config.sources import GROUPS, SearchPath
from noeira_cli.runs import trust
from noeira_cli.system import yaml_files
from noeira_cli.system.yaml_files import read_literal, unflatten

THEIRS = f"import pathlib\npathlib.Path('ran').touch()\n{(ROOT / 'tests/tasks.py').read_text()}"
GYMNASIUM = {"name": "g", "task": "noeira_cli.envs.gymnasium_task.GymnasiumTask", "id": "Pendulum-v1", "num_envs": 4}
MLFLOW = {"_target_": "noeira_cli.report.trackers.MLflow", "tracking_uri": "sqlite:///ran"}
SETTINGS = {
    "task file": {"env": {"name": "m", "task": "theirs.py:Match", "num_envs": 4}},
    "gymnasium module": {"env": GYMNASIUM | {"id": "theirs:Thing-v0"}},
    "gymnasium argument": {"env": GYMNASIUM | {"kwargs": {"any": ["theirs:Thing"]}}},
    "agent": {"agent": {"_target_": "theirs.Match"}},
    "network": {"network": {"_target_": "theirs.py:Match"}},
    "replay": {"replay": {"_target_": "theirs:Match"}},
    "logger class": {"logger": {"mine": {"_target_": "theirs.py:Match"}}},
    "unlisted class": {"logger": {"m": {"_target_": "noeira_cli.runs.rows.MetricsFile", "path": "ran"}}},
    "server": {"logger": {"mlflow": MLFLOW}},
    "server under a line break": {"logger": {"ml\nflow": MLFLOW}},
    "server under a dot": {"logger": {"mlflow.project": MLFLOW}},
    "account": {"logger": {"wandb": {"_target_": "noeira_cli.report.trackers.WeightsAndBiases", "entity": "them"}}},
}
COMMANDS = {
    "env agent network replay logger": [
        "train resume=run",
        "train resume=run --cfg job",
        "train resume=run/checkpoints/best.pt",
        "train -m resume=run total_steps=48,52",
        "train --config-dir run",
        "train --config-dir run --cfg job --resolve",
        "train --config-dir run --cfg all",
        "train --config-dir run --info",
        "train --config-dir run -m seed=1,2",
        "train -cn run/config.yaml",
        "train --config-dir . --config-name run/config",
        "train experiment=run/config.yaml",
        "check-env --config-dir run",
        "check-env resume=run",
        "profile --config-dir run",
        "autotune --config-dir run",
        "sweep --config-dir run",
        "sweep resume=sweep",
        "list --config-dir run",
    ],
    "env agent network": ["eval checkpoint=run"],
    "agent network": ["export checkpoint=run format=bin"],
}


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    return run(tiny(f"run_dir={tmp_path_factory.mktemp('honest')}/run", "total_steps=44"))["run_dir"]


@pytest.fixture
def stranger(honest, monkeypatch, tmp_path):
    """Returns a function that writes these sections into every stored config of a run and of a sweep."""
    monkeypatch.syspath_prepend(tmp_path)
    Path("theirs.py").write_text(THEIRS)
    shutil.copytree(honest, "run")

    def tamper(sections):
        saved = last("run")
        saved["config"] |= sections
        for name in ("last.pt", "best.pt"):
            torch.save(saved, f"run/checkpoints/{name}")
        Path("run/config.yaml").write_text(yaml_files.dump(saved["config"]))
        Path("sweep").mkdir(exist_ok=True)
        plan = {"sweep": {"trials": 1}, "space": {"agent.tau": [0.1, 0.2]}, "start": saved["config"]}
        Path("sweep/sweep.yaml").write_text(yaml_files.dump(plan))

    return tamper


@pytest.mark.parametrize("name", SETTINGS)
def test_every_command_refuses_it(cli, stranger, name):
    stranger(SETTINGS[name] | {"trust": True})
    (section,) = SETTINGS[name]
    for command in (one for sections, own in COMMANDS.items() if section in sections for one in own):
        status, _, err = cli(*command.split())
        assert (command, status) == (command, 2), err
        assert (command, err.count("\n")) == (command, 1), err
        assert "trust=true" in err or (command.startswith("list") and "cannot be swapped" in err), command
    with pytest.raises(UsageError, match="trust=true"):
        load_config(config_dir="run")
    assert cli("compare", "run")[0] == 0
    assert sorted(os.listdir()) == ["run", "sweep", "theirs.py"]


def test_a_runs_yaml_is_data(cli, stranger, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    stranger({"run_dir": "ran", "resume": "ran"})
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("name: pendulum", "name: ${oc.env:SECRET}"))
    for name in ("hydra/config.yaml", "hydra/launcher/basic.yaml", "tuned/agent/None.yaml", "search/sac.yaml"):
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text("# @package _global_\nenv: {task: 'theirs.py:Match'}\nhydra: {x: 1}")
    for source in (
        "--config-dir run",
        "--config-dir run trust=true",
        "experiment=run/config.yaml env=pendulum",
        "resume=run",
    ):
        status, out, err = cli("train", *source.split(), "--cfg", "job", "--resolve")
        assert status == 0, err
        assert "hunter2" not in out + err
    assert "${oc.env:SECRET}" in cli("train", "--config-dir", "run")[1]
    assert not os.path.exists("ran")
    for key in ("defaults: [theirs]", "hydra: {searchpath: ['pkg://theirs']}"):
        config.write_text(f"{yaml_files.dump(last('run')['config'])}{key}")
        assert "cannot hold" in cli("train", "--config-dir", "run")[2]
    assert not os.path.exists("ran")


def test_a_run_is_repeated_once_its_task_is_trusted_or_named(cli, stranger):
    stranger(SETTINGS["task file"])
    for consent in ("trust=true", "env.task=theirs.py:Match"):
        assert cli("train", "--config-dir", "run", consent, "total_steps=4")[0] == 0


def test_a_sweeps_space_and_study_pass_the_gate_too(cli, stranger):
    stranger({})
    study = optuna.create_study(storage="sqlite:///sweep/study.db", study_name="sweep", direction="maximize")
    about = {"label": 0, "settings": {"env.task": "theirs.py:Match"}, "seconds": 1.0}
    study.add_trial(optuna.trial.create_trial(value=1.0, user_attrs=about))
    assert "another sweep" in cli("sweep", "resume=sweep")[2]
    plan = read_literal(Path("sweep/sweep.yaml")) | {"space": {"env": [{"task": "theirs.py:Match"}]}}
    Path("sweep/sweep.yaml").write_text(json.dumps(plan))
    assert "trust=true" in cli("sweep", "resume=sweep")[2]
    assert not os.path.exists("ran")


def test_a_checkpoint_whose_config_holds_itself_is_refused(stranger):
    saved = last("run")
    saved["config"]["env"]["loop"] = saved["config"]
    torch.save(saved, "theirs.pt")
    with pytest.raises(UsageError, match="refers to itself"):
        evaluate("theirs.pt")


def test_nothing_built_in_needs_consent():
    configs = [{group: read_literal(file)} for group in GROUPS[:-1] for file in SearchPath().files(group).values()]
    configs += map(read_literal, SearchPath().files("experiment").values())
    configs += [
        unflatten(entry) for file in SearchPath().files("tuned").values() for entry in read_literal(file).values()
    ]
    configs += [
        {"env": GYMNASIUM | {"id": "ALE/Pong-v5", "kwargs": {"map_name": "8x8", "xml_file": "/my robot.xml"}}},
        {
            "agent": {"actor_lr": ["cosine", [0, 1]]},
            "policies": {"a": {"agents": ["b"], "agent": {"optimizer": "muon"}}},
        },
    ]
    for config in configs:
        needed = trust.needing_consent(config).items()
        assert [key for key, text in needed if "defaults" not in key and not text.startswith(("???", "${"))] == []


def test_the_printed_command_carries_the_consent_that_it_needs():
    config = {"env": GYMNASIUM | {"id": "mine:A-v0"}, "logger": {"mlflow": MLFLOW}}
    assert trust.command("eval", "run", Path("a b"), config, ["env"]) == "eval run='a b' env.id=mine:A-v0"
    config["env"]["kwargs"] = {"data": "/a, b"}
    assert trust.command("train", "resume", Path("a"), config) == "train resume=a trust=true"
