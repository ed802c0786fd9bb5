import errno
import itertools
import os
import re
import resource
import shlex
import shutil
import signal
import time
import types
from pathlib import Path

import pytest
import torch
from support import (
    AGENT_CLASSES,
    ROOT,
    VARIANTS,
    assert_same,
    assert_same_run,
    cases,
    custom,
    interrupt_at,
    last,
    resumed_equals_whole,
    rows,
    run,
    spawn,
    summary,
    tiny,
    wait_for,
)

from noeira_cli import RunError, evaluate, load_policy, settings
from noeira_cli.evaluation.episodes import run_episodes
from noeira_cli.runs import checkpoints
from noeira_cli.runs.checkpoints import Store
from noeira_cli.runs.folder import find_runs
from noeira_cli.training import loop, scores
from noeira_cli.training.engine import Engine

JOBS = VARIANTS | {name: tiny(f"env={name}") for name in ("ant", "humanoid", "reacher")}
JOBS["hopper"] = tiny("env=hopper", "trainer.learning_starts=44")
JOBS["hopper ppo"] = tiny("env=hopper", agent="ppo")
JOBS["gymnasium"] = tiny("env=gymnasium", "env.id=Acrobot-v1", agent="dqn")
JOBS["knapsack"] = tiny(*custom("Knapsack", ROOT / "examples/knapsack.py"), agent="dqn")


@pytest.mark.parametrize("name", cases(JOBS))
def test_a_stopped_and_resumed_run_is_the_unbroken_one(name):
    resumed_equals_whole(JOBS[name])


@pytest.mark.slow
def test_a_run_that_is_stopped_while_its_model_is_pretrained_resumes_exactly(monkeypatch):
    run(tiny("run_dir=whole", agent="tdmpc2"))
    learn = Engine.learn

    def interrupted(engine, iteration, updates):
        if updates in (10, 20):
            os.kill(os.getpid(), signal.SIGUSR1)
        return learn(engine, iteration, updates)

    monkeypatch.setattr(Engine, "learn", interrupted)
    results = [run(tiny("run_dir=parts", agent="tdmpc2")), run(["resume=parts"]), run(["resume=parts"])]
    assert [(result["steps"], result["updates"]) for result in results] == [(40, 12), (40, 22), (240, 140)]
    assert_same_run("whole", "parts")


def test_a_signal_does_not_wait_for_a_slow_evaluation(monkeypatch):
    def signalled(*arguments, **options):
        os.kill(os.getpid(), signal.SIGTERM)
        return run_episodes(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(scores, "run_episodes", signalled)
        patch.setattr(scores, "EVALUATION_GRACE_SECONDS", 0)
        result = run(tiny("run_dir=run", "total_steps=48"), raise_on_interrupt=False)
    assert (result["status"], result["eval_return"], last("run")["progress"]["steps"]) == ("stopped", None, 48)
    assert run(["resume=run"])["eval_return"] == evaluate("run", episodes=2, seed=0)["mean_return"]


@pytest.mark.parametrize("name", ["prioritised", "tdmpc2", "pufferlib", "tag"])
def test_every_kind_of_replay_resumes_from_weights_alone(name, capsys):
    run([*VARIANTS[name], "run_dir=run", "total_steps=104"])
    result = run(["resume=run/checkpoints/best.pt", "total_steps=200"])
    assert result["updates"] > last("run")["progress"]["updates"]
    assert "not an exact continuation" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("agent", "change"), [("redq", "agent.critics=5"), ("dqn", "agent.dueling=true"), ("ppo", "agent.bptt_horizon=12")]
)
def test_a_setting_that_shapes_an_agent_cannot_change(cli, agent, change):
    run(tiny("run_dir=run", "total_steps=48", agent=agent))
    status, _, err = cli("train", "resume=run", change)
    assert status == 2, err
    assert f"{change} cannot apply" in err


def test_the_manual_lists_the_keys_that_cannot_change():
    manual = (ROOT / "docs/runs.md").read_text()
    table = [re.findall(r"`(\w+)`", part) for part in re.findall(r"\|([^|\n]*)", manual.split("That cannot change")[1])]
    listed = {name: tuple(keys) for names, keys in itertools.pairwise(table) for name in names}
    assert {name: listed[name] for name in AGENT_CLASSES} == {
        name: agent.fixed for name, agent in AGENT_CLASSES.items()
    }
    assert listed["trainer"] == ("learning_starts", "processes", "action_masks", "dataset_share")


@pytest.fixture
def whole():
    run(tiny("run_dir=whole"))
    return "whole"


@pytest.fixture
def part():
    run(tiny("run_dir=part", "total_steps=160"))
    return Path("part")


def test_total_steps_extends_a_finished_run(cli, whole, part):
    assert cli("train", "resume=part")[0] == 0
    assert summary(part)["steps"] == 160
    assert cli("train", *tiny("resume=part"))[0] == 0  # the first command again, with resume= added
    assert_same_run(whole, part)


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "env.num_envs=2",
        "network.hidden=[8]",
        "replay.capacity=999",
        "env=hopper",
        "agent=dqn",
        "total_steps=80",
    ],
)
def test_a_change_that_cannot_apply_is_refused_by_name(cli, part, change):
    before = {file: file.read_bytes() for file in part.rglob("*.*")}
    status, _, err = cli("train", "resume=part", change)
    assert status == 2, err
    assert f"{change} cannot apply" in err
    assert before == {file: file.read_bytes() for file in part.rglob("*.*")}


def test_a_run_that_is_declared_finished_where_it_stopped_is_scored():
    assert run(tiny("run_dir=run"), should_stop=interrupt_at(40))["eval_return"] is None
    result = run(["resume=run", "total_steps=40"])
    assert (result["status"], result["eval_return"]) == ("done", evaluate("run", episodes=2, seed=0)["mean_return"])


@pytest.mark.parametrize(("save_seconds", "saved"), [(0, [40, 80, 120, 160, 200, 240]), (0.5, [40, 240])])
def test_automatic_saves_are_skipped_while_they_would_cost_too_much(monkeypatch, save_seconds, saved):
    steps, clock = [], itertools.count()

    def save(store, checkpoint, rows):
        steps.append(checkpoint["progress"]["steps"])

    def now():
        """Each row takes a second to train."""
        return len(steps) * save_seconds + next(clock) * 1e-6 + len(logged)

    logged = []
    monkeypatch.setattr(settings, "AUTO_SAVE_STEPS", 40)
    monkeypatch.setattr(Store, "save", save)
    monkeypatch.setattr(loop, "time", types.SimpleNamespace(monotonic=now))
    run(tiny("trainer.checkpoint_every=auto"), should_stop=logged.append)
    assert steps == saved


def test_a_change_that_can_apply_does(part):
    before = last(part)["state"]
    run(["resume=part", "total_steps=200", "agent.alpha_lr=0", "trainer.updates_per_step=5"])
    assert torch.equal(last(part)["state"]["learner.agent.alpha.log_alpha"], before["learner.agent.alpha.log_alpha"])
    assert summary(part)["updates"] == before["learner.agent.actor_adam.count"] + 50


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    weights = last("part")["state"]["learner.agent.actor.body.weights.1"].numpy().tobytes()
    data[max(data.find(weights), 0) + 9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["last.pt", "replay-160.bin"])
@pytest.mark.parametrize(
    "damage", [flip_a_byte, lambda path: os.truncate(path, 999), lambda path: path.write_bytes(b"")]
)
def test_a_damaged_newest_file_falls_back_and_says_so(cli, whole, part, name, damage):
    damage(part / "checkpoints" / name)
    with (part / "metrics.jsonl").open("a") as file:
        file.write('{"step": 200, "ti')
    status, out, err = cli("train", "resume=part", "total_steps=240")
    assert status == 0
    assert "damaged" in err and "previous.pt" in err and "at step 80" in out
    assert (part / "set-aside/step-160/last.pt").exists()
    assert_same_run(whole, part)


def test_with_every_checkpoint_damaged_nothing_is_overwritten(cli, part):
    for file in (part / "checkpoints").glob("*.pt"):
        file.write_bytes(b"junk")
    status, _, err = cli("train", "resume=part")
    assert status == 2, err
    assert "damaged" in err
    assert len(rows(part)) == 4


@pytest.mark.slow
def test_a_crash_at_any_rename_of_a_save_loses_nothing(whole, part, monkeypatch):
    """Copies the folder as a kill would leave it, before and after each step of a save."""
    copies, replace = [], Path.replace

    def snapshot():
        copies.append(shutil.copytree("part", f"crash{len(copies)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *paths: (snapshot(), replace(*paths), snapshot()))
        run(["resume=part", "total_steps=240"])
    assert len(copies) >= 12
    for copy in copies:
        run([f"resume={copy}", "total_steps=240"])
        assert_same_run(whole, copy)


def test_a_full_disk_warns_then_fails_and_keeps_the_last_good_checkpoint(whole, monkeypatch, capsys):
    run(tiny("run_dir=part", "total_steps=80"))

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"step 240 could not be saved.*No space"):
        patch.setattr(checkpoints, "write_replay", full)
        run(["resume=part", "total_steps=240"])
    out, err = capsys.readouterr()
    assert "step 160 could not be saved" in err
    assert "Its checkpoint is from step 80" in out
    assert "weights of step 240" in out
    newer, all_rows = Path("part/checkpoints/last.pt").read_bytes(), rows("part")

    run(["resume=part"], should_stop=lambda row: True)
    out, err = capsys.readouterr()
    assert "previous.pt at step 80" in out
    assert Path("part/set-aside/step-240/last.pt").read_bytes() == newer
    assert rows("part/set-aside/step-240") == all_rows
    command = shlex.split(re.search(r"from step 80\..* from step 240 instead.*: noeira train (.*)", err)[1])
    assert run([*command, "total_steps=280"])["rows"][:-1] == all_rows

    run(["resume=part"])
    assert os.listdir("part/set-aside") == ["step-240"]
    assert_same(last(whole)["state"], last("part")["state"])


def test_rows_after_the_checkpoint_are_kept_aside_each_time(part):
    for attempt in ("step-200", "step-200-2"):
        with (part / "metrics.jsonl").open("a") as file:
            file.write(f'{{"step": 200, "time": 1, "attempt": "{attempt}"}}\n')
        run(["resume=part"])
        assert rows(part)[-1]["step"] == 160
        assert rows(part / "set-aside" / attempt)[-1]["attempt"] == attempt
    assert find_runs(Path()) == [part]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.slow
def test_writes_that_the_system_cuts_short_leave_whole_files():
    job, whole, part = tiny("trainer.log_every=8"), "whole", Path("part")  # rows enough to outgrow config.yaml
    run([*job, "run_dir=whole"])
    run([*job, "run_dir=part", "total_steps=160"])
    limit = (part / "metrics.jsonl").stat().st_size + 50
    process = spawn(
        *("train", "resume=part", "total_steps=240"),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))  # it is still importing
    output, _ = process.communicate(timeout=90)
    assert process.returncode == 1, output
    assert "Traceback" not in output
    assert rows(part)[-1]["step"] == last(part)["progress"]["steps"] == 160
    run(["resume=part", "total_steps=240"])
    assert_same_run(whole, part)


def test_a_checkpoint_file_alone_is_small_evaluates_and_resumes_with_a_warning(cli, part):
    shutil.copy(part / "checkpoints/last.pt", "shared.pt")
    assert "rows" not in " ".join(torch.load("shared.pt", weights_only=True)["state"])
    assert evaluate("shared.pt", episodes=2, seed=0)["mean_return"] == summary(part)["eval_return"]
    status, _, err = cli("train", "resume=shared.pt", "total_steps=240", "run_dir=next")
    assert status == 0, err
    assert "no replay" in err
    assert summary("next")["updates"] == summary(part)["updates"] + 2 * 11
    assert last("next")["replay"]["shapes"][0][0] == 80


def test_resuming_an_older_file_branches_and_spares_the_run(whole, part):
    result = run(["resume=part/checkpoints/previous.pt", "total_steps=240"])
    assert_same_run(whole, result["run_dir"])
    assert summary(part)["steps"] == 160


@pytest.mark.parametrize("written", [[], ["best.pt"], ["best.pt", "last.pt"]])
def test_a_run_killed_before_its_first_save_is_whole_starts_again(whole, written):
    run(tiny("run_dir=part", "total_steps=80"))
    for file in [*Path("part/checkpoints").iterdir(), Path("part/summary.json")]:
        if file.name not in written:
            file.unlink()
    run(["resume=part", "total_steps=240"])
    assert_same_run(whole, "part")
    assert sorted(os.listdir("part/set-aside/step-80")) == [*written, "metrics.jsonl"]


def test_a_finished_run_without_checkpoints_is_not_wiped(cli, part):
    for file in (part / "checkpoints").iterdir():
        file.unlink()
    assert (cli("train", "resume=part")[0], len(rows(part))) == (2, 4)


@pytest.mark.parametrize("folder", ["part", "branch"])
def test_a_resume_that_is_stopped_while_it_compiles_keeps_its_place_and_its_changes(whole, part, monkeypatch, folder):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "prepare", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        stopped = run(["resume=part", f"run_dir={folder}", "total_steps=240"], raise_on_interrupt=False)
    assert stopped["status"] == "stopped"
    assert last(folder)["progress"]["steps"] == 160
    run([f"resume={folder}"])
    assert_same_run(whole, folder)


@pytest.mark.slow
def test_a_checkpoint_moves_between_physics_back_ends():
    run(tiny("env=inverted_pendulum", "run_dir=run", "total_steps=80", "env.terminate_when_unhealthy=false"))
    shutil.copytree("run", "native")
    assert run(["resume=run", "total_steps=84", "env.physics=mjx"])["devices"]["physics"] == "mjx on cpu"
    run(["resume=run", "total_steps=88", "env.physics=mujoco"])
    run(["resume=native", "total_steps=88"])
    torch.testing.assert_close(last("run")["state"]["env.obs"], last("native")["state"]["env.obs"], atol=1e-2, rtol=0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
@pytest.mark.slow
def test_a_signalled_process_resumes_with_the_command_it_printed(cli, number):
    folder = Path("my runs/lr=3e-4,seed=[1] é")
    process = spawn("train", *tiny("total_steps=1e9", f"run_dir={folder}"))
    try:
        wait_for((folder / "checkpoints/previous.pt").exists)
        status, _, err = cli("train", f"resume={folder}")
        assert status == 2, err
        assert "Another process" in err
        process.send_signal(number)
        output, _ = process.communicate(timeout=30)
    finally:
        process.kill()
    command = ["train", f"resume={folder}"]
    if number != signal.SIGKILL:
        assert (process.returncode, summary(folder)["status"]) == (128 + number, "stopped")
        assert last(folder)["progress"]["steps"] == summary(folder)["steps"]
        assert shlex.split(output.split("To continue: noeira")[1]) == command
    total = f"total_steps={torch.load(max(folder.glob('*/*.pt'), key=os.path.getmtime))['progress']['steps'] + 200}"
    assert cli(*command, total)[0] == 0
    run(tiny("run_dir=whole", total))
    assert_same_run("whole", folder)


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once():
    process = spawn("train", *tiny(*custom("Slow"), "total_steps=1e9", "run_dir=run"))
    try:
        wait_for(Path("run/checkpoints/previous.pt").exists)
        Path("hang").touch()
        wait_for(Path("hanging").exists)
        process.send_signal(signal.SIGINT)
        time.sleep(0.3)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=5) == 130
    finally:
        process.kill()
    assert load_policy("run")(torch.zeros(1, 1)).isfinite().all()


def test_a_new_run_never_overwrites_an_old_one(cli, part):
    status, _, err = cli("train", *tiny("run_dir=part"))
    assert status == 2, err
    assert "resume=" in err
    assert summary(part)["steps"] == 160
    assert len({run(tiny("total_steps=4"))["run_dir"] for _ in range(3)}) == 3
