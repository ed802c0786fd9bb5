import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import NOEIRA, ROOT, assert_same_run, custom, run, summary, tiny

from noeira_cli import __version__
from noeira_cli.cli import COMMANDS
from noeira_cli.evaluation import video


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_nothing_heavy(command):
    script = (
        "import sys; from noeira_cli.cli import main; main(); assert not {'torch', 'hydra', 'numpy'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script, *command.split(), "--help"], capture_output=True, text=True)
    assert result.returncode == 0
    assert f"usage: noeira {command}" in result.stdout


def test_version_and_unknown_commands(cli):
    assert cli("--version") == (0, f"noeira {__version__}\n", "")
    assert cli("trian") == (2, "", "error: There is no command 'trian'. Did you mean train?\n")
    assert "noeira train env=ant" in cli("env=ant")[2]


def test_list_says_what_fits(cli):
    status, out, _ = cli("list")
    lines = {line.split()[0]: line.split() for line in out.splitlines() if line[:1].strip()}
    assert status == 0
    assert lines["humanoid"][1:3] == ["348", "17"] and "sac" in " ".join(lines["humanoid"])
    assert "dqn" in lines["cartpole"] and "sac" not in lines["cartpole"]
    assert "smoke" in lines


def test_eval_needs_only_the_path(cli):
    run(tiny("env=hopper", "run_dir=run"))
    shutil.move("run", "moved")
    status, out, _ = cli("eval", "checkpoint=moved", "json=true", "episodes=70")
    result = json.loads(out)
    assert (status, len(set(result["returns"])), len(result["lengths"])) == (0, 70, 70)
    assert (result["mean_return"], result["std_return"]) == pytest.approx(
        (np.mean(result["returns"]), np.std(result["returns"]))
    )
    assert cli("eval", "checkpoint=moved", "json=true", "episodes=70")[1] == out
    assert cli("eval", "checkpoint=moved", "json=true", "episodes=70", "seed=1")[1] != out
    assert (
        "lengths: 3 3\n"
        in cli("eval", "checkpoint=moved/checkpoints/best.pt", "episodes=2", "env.max_episode_steps=3")[1]
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "checkpoint has no value"),
        ("checkpoint=runs/frist", "Did you mean runs/first?"),
        ("checkpoint=runs", "name one, such as runs/first"),
        ("checkpoint=runs/first/config.yaml", "not a noeira checkpoint"),
        ("checkpoint=runs/first episode=3", "Did you mean episodes?"),
        ("checkpoint=runs/first episodes=0", "at least 1"),
        ("checkpoint=runs/first video=gait.avi", ".mp4 or .gif"),
    ],
)
def test_eval_refuses_bad_input(cli, arguments, words):
    run(tiny("run_dir=runs/first", "total_steps=4"))
    status, out, err = cli("eval", *arguments.split())
    assert status == 2, err
    assert out == ""
    assert words in err


@pytest.mark.slow
def test_multirun_gives_each_job_its_own_folder_and_result(cli):
    status, out, _ = cli("train", "-m", *tiny("seed=0,2", "run_dir=a,b"))
    assert status == 0, out
    assert "final return" in out
    assert sorted(os.listdir("a,b")) == ["0-seed-0", "1-seed-2"]
    run(tiny("seed=2", "run_dir=alone"))
    assert_same_run("alone", "a,b/1-seed-2")


@pytest.mark.slow
def test_a_failed_job_spares_the_rest(cli):
    status, _, err = cli("train", "-m", *tiny(*custom("Explodes"), "env.age=1,99"))
    assert status == 1, err
    assert "1 of 2 jobs failed: env.age=1" in err
    assert "Job 1 (env.age=1) failed: 10 of the 40 steps" in err
    assert [summary(run)["status"] for run in sorted(Path("outputs").glob("*/*"))] == ["failed", "done"]


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout_and_imports_neither_jax_nor_dynamo(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "noeira_cli", source / "noeira_cli", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target=site",
    ]
    subprocess.run([*install, str(source)], check=True, capture_output=True)
    shipped = {path.relative_to(source) for path in (source / "noeira_cli").rglob("*.*")}
    assert [path for path in shipped if not ("site" / path).exists()] == []

    script = "import sys, noeira_cli.cli as c; assert '/site/' in c.__file__; assert c.main() == 0"
    script += "; assert 'jax' not in sys.modules; assert 'torch._dynamo' not in sys.modules"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-c", script, "train", "experiment=smoke", "device=cpu"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "step 2,048/2,048" in result.stdout and "\x1b" not in result.stdout


@pytest.mark.slow
def test_a_closed_pipe_does_not_end_a_run():
    process = subprocess.Popen([*NOEIRA, "train", *tiny("run_dir=run")], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    assert (process.stderr.read(), process.wait(), summary("run")["status"]) == (b"", 0, "done")


@pytest.fixture(scope="module")
def opengl():
    if video.find_opengl() is None:
        pytest.skip(video.NO_OPENGL)


@pytest.mark.parametrize(("env", "name", "count"), [("half_cheetah", "my gait,1.mp4", 13), ("pendulum", "a/b.gif", 13)])
@pytest.mark.slow
def test_a_video_shows_the_episode_moving(cli, opengl, env, name, count):
    import imageio.v2 as imageio

    run(tiny(f"env={env}", "run_dir=run"))
    status, out, _ = cli("eval", "checkpoint=run", f"video={name}", "json=true")
    assert (status, out) == cli("eval", "checkpoint=run", "json=true")[:2]
    with imageio.get_reader(name) as reader:
        frames = np.stack([frame[..., :3] for frame in reader]).astype(float)
    assert len(frames) == count
    assert frames[0].std() > 5 and np.abs(frames[0] - frames[-1]).max() > 50


def test_without_opengl_or_a_display_the_scores_still_print(cli, monkeypatch):
    run(tiny("run_dir=run"))
    monkeypatch.setattr(video, "find_opengl", lambda: None)
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    for option, words in (("video=gait.gif", "libosmesa6"), ("render=true", "needs a display")):
        status, out, err = cli("eval", "checkpoint=run", option)
        assert status == 0, err
        assert "mean return" in out
        assert words in err


@pytest.mark.parametrize("name", ["long.mp4", "long.gif"])
def test_frames_stream_to_the_encoder(cli, name):
    import imageio.v2 as imageio

    run(tiny(*custom("Painted"), "run_dir=run", "total_steps=4"))
    command = ["eval", "checkpoint=run", "trust=true", "episodes=1", f"video={name}"]
    assert cli(*command)[0] == 0  # so that nothing is left to import
    tracemalloc.start()
    status, _, err = cli(*command, "env.max_episode_steps=200")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 0, err
    assert peak < 50 * 240 * 320 * 3
    with imageio.get_reader(name) as reader:
        assert [frame[..., :3].mean() for frame in reader] == pytest.approx(list(range(200)), abs=3)


def test_on_macos_the_viewer_runs_under_mjpython(monkeypatch):
    monkeypatch.setattr(video.sys, "platform", "darwin")
    monkeypatch.setattr(video.shutil, "which", lambda name, path: f"/scripts/{name}")
    assert (video._python_for("show"), video._python_for("write")) == ("/scripts/mjpython", sys.executable)
