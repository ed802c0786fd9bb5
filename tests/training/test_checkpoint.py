import os
from pathlib import Path

import pytest
import torch
from support import ROOT, last, run, tiny

from noeira_cli import UsageError, load_policy

TASK = f"""
import pathlib
pathlib.Path("ran").touch()
{(ROOT / "tests" / "tasks.py").read_text()}
"""


def tampered(change):
    run(tiny("run_dir=run", "total_steps=44"))
    checkpoint = last("run")
    change(checkpoint)
    torch.save(checkpoint, "theirs.pt")
    return "theirs.pt"


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_pickled_objects_are_refused(cli):
    path = tampered(lambda checkpoint: checkpoint.update(extra=Payload()))
    for command in (["eval", f"checkpoint={path}"], ["train", f"resume={path}"]):
        status, _, err = cli(*command, "trust=true")
        assert status == 2, err
        assert "pickled" in err
        assert not os.path.exists("ran")


@pytest.mark.parametrize(
    ("section", "values"),
    [
        ("env", {"task": "theirs.py:Match"}),
        ("env", {"task": "theirs:Match"}),
        ("env", {"task": "noeira_cli.envs.gymnasium_task.GymnasiumTask", "id": "theirs:Thing-v0"}),
        ("agent", {"_target_": "theirs.Match"}),
        ("agent", {"_target_": "noeira_cli.agents.x.py.Match"}),
        ("network", {"_target_": "theirs.py:Match"}),
        ("network", {"_target_": "noeira_cli.networks.mlp.Sequence"}),
        ("network", {"_target_": "noeira_cli.networks.mlp.nn.Linear"}),
    ],
)
def test_stored_class_paths_are_not_followed(cli, monkeypatch, tmp_path, section, values):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("theirs.py", "noeira_cli.agents.x.py"):
        Path(name).write_text(TASK)
    path = tampered(
        lambda checkpoint: checkpoint["config"][section].update(values) or checkpoint["config"].update(trust=True)
    )
    for command in (["eval", f"checkpoint={path}"], ["train", f"resume={path}"]):
        assert cli(*command)[0] == 2
        assert not os.path.exists("ran")


def test_a_dotted_key_cannot_hide_a_class_path(cli):
    def hide(checkpoint):
        config = checkpoint["config"]
        config["agent._target_"], config["agent"]["_target_"] = config["agent"]["_target_"], "theirs.py:Match"

    Path("theirs.py").write_text(TASK)
    assert cli("eval", f"checkpoint={tampered(hide)}")[0] == 2
    assert not os.path.exists("ran")


def test_a_stored_server_is_not_contacted_under_any_name(cli):
    logger = {"m": {"_target_": "noeira_cli.report.trackers.MLflow", "tracking_uri": "http://127.0.0.1:1"}}
    status, _, err = cli("train", f"resume={tampered(lambda checkpoint: checkpoint['config'].update(logger=logger))}")
    assert status == 2, err
    assert "logger.m.tracking_uri" in err


def test_stored_interpolations_stay_text(cli, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    path = tampered(lambda checkpoint: checkpoint["config"]["env"].update(name="${oc.env:SECRET}"))
    for command in (["eval", f"checkpoint={path}"], ["train", f"resume={path}", "run_dir=next", "total_steps=48"]):
        status, out, err = cli(*command)
        assert status == 0, err
        assert "${oc.env:SECRET}" in out
        assert "hunter2" not in out + err
    assert "hunter2" not in Path("next/config.yaml").read_text()


def test_a_task_file_runs_once_it_is_trusted_or_named(cli):
    Path("mine.py").write_text(TASK)
    _, out, _ = cli("train", *tiny("env=custom", "env.task=mine.py:Match", "run_dir=run"))
    assert "env.task=" in out.split("To score it")[1]
    assert load_policy("run")(torch.zeros(1, 1)).shape == (1, 1)
    for command in (["eval", "checkpoint=run"], ["train", "resume=run"]):
        status, _, err = cli(*command)
        assert status == 2, err
        assert "trust=true" in err
        assert cli(*command, "trust=true")[0] == cli(*command, "env.task=mine.py:Match")[0] == 0


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(UsageError, match=r"format 3.*Upgrade"):
        load_policy(tampered(lambda checkpoint: checkpoint.update(format_version=3)))


def test_another_programs_file_is_named_as_such():
    torch.save({"weight": torch.zeros(3)}, "other.pt")
    with pytest.raises(UsageError, match="not a noeira checkpoint"):
        load_policy("other.pt")
