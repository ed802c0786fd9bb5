"""Each tracker, read back through its own library."""

import json
import os
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import requests
from hypothesis import example, given
from hypothesis import strategies as st
from server import Server
from support import NOEIRA, custom, rows, run, tiny, wait_for

from noeira_cli.report import trackers

LABELS = ["name=first try", "tags=[v2,a/b]", "note=lr, then [tau]"]
ODD_NAMES = ["speed (m/s)", "speed [m/s]", "../a//b/", "x" * 300]
FILMED = [*custom("Grey"), "trainer.video_every=120"]


def series(folder, name):
    return [(row["step"], pytest.approx(row[name], rel=1e-6)) for row in rows(folder) if name in row]


def crash_and_resume(*arguments, **options):
    """Steps 80 to 160 are logged twice."""
    run(tiny("run_dir=run", *arguments), should_stop=lambda row: row["step"] == 160, **options)
    Path("run/checkpoints/last.pt").unlink()
    run(["resume=run", "total_steps=280", "trust=true"], **options)


def test_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    crash_and_resume("logger=tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    for name in ("critic_loss", "eval_return"):
        assert [(event.step, event.value) for event in events.Scalars(name)] == series("run", name)
    assert b"agent.gamma: 0.99" in events.Tensors("config/text_summary")[0].tensor_proto.string_val[0]


def test_videos_go_to_the_runs_folder_and_to_tensorboard_and_change_nothing():
    import imageio.v2 as imageio
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    filmed, plain = run(tiny(*FILMED, "logger=tensorboard", "run_dir=run")), run(tiny(*FILMED, "trainer.video_every=0"))
    assert [row.get("critic_loss") for row in filmed["rows"]] == [row.get("critic_loss") for row in plain["rows"]]
    assert sorted(os.listdir("run/videos")) == ["step-120.mp4", "step-240.mp4"]
    assert imageio.mimread("run/videos/step-240.mp4")[0].mean() == pytest.approx(200, abs=3)
    images = EventAccumulator("run/tensorboard").Reload().Images("video")
    assert [(image.step, image.encoded_image_string[:3]) for image in images] == [(120, b"GIF"), (240, b"GIF")]


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = file.read_bytes(), 7, b""  # LevelDB's log format, after a 7-byte header
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.slow
def test_wandb_offline_beside_tensorboard_with_one_run_for_each_job(tmp_path):
    homes = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    command = [
        *NOEIRA,
        "train",
        "-m",
        *tiny("seed=0,1", "run_dir=sweep", "logger=[wandb,tensorboard]", *LABELS, *FILMED),
    ]
    result = subprocess.run(command, env=os.environ | homes, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stderr
    for seed, folder in enumerate(sorted(Path("sweep").iterdir())):
        (file,) = folder.glob("wandb/offline-run-*/*.wandb")
        records = list(wandb_records(file))
        start = next(record.run for record in records if record.HasField("run"))
        assert start.run_id == json.loads((folder / "run.json").read_text())["id"]
        assert {item.key: item.value_json for item in start.config.update}["seed"] == str(seed)
        history = [record.history for record in records if record.HasField("history")]
        logged = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item} for row in history]
        assert [(row["_step"], row["mean_q"]) for row in logged if "mean_q" in row] == series(folder, "mean_q")
        assert (start.display_name, list(start.tags), start.notes) == ("first try", ["v2", "a/b"], "lr, then [tau]")
        assert sum("video" in row for row in logged) == len(list(file.parent.glob("files/media/videos/*.mp4"))) == 2
        assert len(list(folder.glob("tensorboard/events.*"))) == 1


@pytest.mark.slow
def test_wandb_resumes_offline_with_a_nested_config_and_a_stopped_run_is_not_finished(tmp_path):
    homes = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    job = tiny("run_dir=run", "logger=wandb", f"tags=[{'t' * 70},ok]", "logger.wandb.project=a/b")
    script = f"""
from noeira_cli import load_config, train
train(load_config({job}), lambda row: True)
train(load_config(["resume=run"]))
"""
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | homes, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stderr.lower()
    records = [one for file in sorted(Path("run").glob("wandb/offline-run-*/*.wandb")) for one in wandb_records(file)]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [255, 0]
    start = [record.run for record in records if record.HasField("run")][-1]
    assert json.loads({item.key: item.value_json for item in start.config.update}["agent"])["gamma"] == 0.99
    assert start.resume
    assert [len(tag) for tag in start.tags] == [64, 2] and start.project.startswith("a_b-")


@pytest.mark.parametrize(("key", "mode"), [("k" * 40, "online"), (None, "offline")])
def test_wandb_finds_the_login_beside_a_run_of_the_callers_own(monkeypatch, tmp_path, key, mode):
    """Its `login` is false then. The run is ended with the right code even though writing fails."""
    wandb = mock.Mock()
    wandb.login.return_value = False
    wandb.setup().settings = types.SimpleNamespace(api_key=key, identity_token_file=None, base_url="http://127.0.0.1:1")
    wandb.init().log.side_effect = OSError("full")
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.setattr(trackers, "importlib", mock.Mock(import_module=lambda name: wandb))
    run(tiny("logger=wandb", "logger.wandb.mode=online"), should_stop=lambda row: True)
    assert (wandb.init.call_args.kwargs["mode"], wandb.init.call_args.kwargs["resume"]) == (mode, "allow")
    wandb.init.return_value.finish.assert_called_once_with(exit_code=255)


@pytest.fixture
def mlflow_server(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (tmp_path / "server.log").open("w") as log:
        command.append("--backend-store-uri=sqlite:///mlflow.db")
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)

    def healthy():
        assert process.poll() is None, (tmp_path / "server.log").read_text()
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port)) and requests.get(f"{url}/health", timeout=60).ok

    try:
        wait_for(healthy, 120)
        yield url
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.slow
def test_mlflow_on_a_real_server(mlflow_server, cli):
    from mlflow import MlflowClient

    crash_and_resume(
        "logger=mlflow",
        f"logger.mlflow.tracking_uri={mlflow_server}",
        *LABELS,
        *FILMED,
        callbacks=[lambda agent, row: {name: index for index, name in enumerate(ODD_NAMES)}],
    )
    client = MlflowClient(mlflow_server)
    (tracked,) = client.search_runs([client.get_experiment_by_name("noeira").experiment_id])
    assert (tracked.info.status, tracked.data.params["agent.gamma"]) == ("FINISHED", "0.99")
    assert (tracked.data.params["total_steps"], tracked.data.tags["total_steps"]) == ("240", "280")
    labels = [tracked.data.tags[key] for key in ("mlflow.runName", "tag.v2", "tag.a_b", "mlflow.note.content")]
    assert labels == ["first try", "v2", "a/b", "lr, then [tau]"]
    assert [file.path for file in client.list_artifacts(tracked.info.run_id, "videos")] == [
        "videos/step-120.mp4",
        "videos/step-240.mp4",
    ]
    assert [tracked.data.metrics[trackers.mlflow_key(name)] for name in ODD_NAMES] == list(range(len(ODD_NAMES)))
    history = client.get_metric_history(tracked.info.run_id, "critic_loss")
    assert sorted((metric.step, metric.value) for metric in history) == series("run", "critic_loss")
    status, _, err = cli("train", "resume=run", *custom("Grey"))
    assert status == 2, err
    assert "tracking_uri" in err


@given(st.text(st.sampled_from("./ a(é") | st.characters(), max_size=12), st.sampled_from([1, 40]))
@example("..a", 1)
@pytest.mark.slow
def test_every_name_passes_the_services_own_checks(text, repeats):
    import wandb
    from mlflow.utils import validation

    name = text * repeats
    validation._validate_metric(key := trackers.mlflow_key(name), 1.0, 0, 0)
    validation._validate_param(key, "")
    assert key == trackers.mlflow_key(key)  # so a name that fits is left alone
    assert wandb.Settings.validate_run_tags([tag := trackers.fitted(name, trackers.WANDB_TAG)]) == (tag,)
    assert wandb.Settings.validate_project(project := trackers.wandb_project(name), None) == project


def test_a_tracker_that_fails_does_not_stop_training(cli):
    gone = Server()
    gone.stop()
    status, out, err = cli("train", *tiny("logger=mlflow", f"logger.mlflow.tracking_uri={gone.url}"))
    assert status == 0, err
    assert "Done at step 240" in out
    assert err.count("mlflow failed") == 1


def test_a_missing_library_is_named_before_training(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    status, _, err = cli("train", *tiny("logger=wandb"))
    assert status == 2, err
    assert "pip install wandb" in err
    assert os.listdir() == []
