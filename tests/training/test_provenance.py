import argparse
import functools
import hashlib
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from support import run, tiny
from tasks import Match, Tiny

from noeira_cli.runs.provenance import describe_git
from noeira_cli.system.fingerprints import Fingerprint
from noeira_cli.system.secrets_filter import without_secrets

TASK = """from tasks import Match
import {helper}
API_KEY = "abcd1234efgh"
class Mine(Match):
    def __init__(self, num_envs, token=None):
        super().__init__(num_envs, {helper}.SCALE)
"""
SHORT = ["total_steps=4", "env=custom"]


@pytest.fixture
def own_task(request, monkeypatch):
    """A task that imports a module beside it. Returns that module's file."""
    helper = f"helper_{hashlib.sha256(request.node.name.encode()).hexdigest()[:8]}"
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(TASK.format(helper=helper))
    Path(f"{helper}.py").write_text("SCALE = 1.0\n")
    return Path(f"{helper}.py")


def read(folder):
    return json.loads(Path(folder, "provenance.json").read_text())


def git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, check=True).stdout.strip()


def groups(cli, *arguments):
    assert cli("compare", *arguments, "out=t.json")[0] == 0
    return {one["group"]: one["seeds"] for one in json.loads(Path("t.json").read_text())["groups"]}


def test_a_run_records_its_command_commit_and_files_and_no_secret(cli, own_task, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    Path(".env").write_text("MY_PASSWORD=hunter2hunter2\n")
    Path("exp.yaml").write_text(f"seed: 3  # {'k' * 40} hunter2hunter2\n")
    git("init"), git("add", "mine.py", own_task, "exp.yaml"), git("commit", "-m", "first")
    job = [*tiny(*SHORT, "env.task=mine.py:Mine"), "experiment=exp.yaml"]
    assert cli("train", *job, "run_dir=clean")[0] == 0
    record = read("clean")
    assert record["command"].startswith("noeira train agent=sac") and record["command"].endswith("run_dir=clean")
    assert (record["git_commit"], record["git_dirty"]) == (git("rev-parse", "HEAD"), False)
    by_base = {Path(name).name: name for name in record["files"]}
    assert by_base.keys() == {"mine.py", own_task.name, "exp.yaml", "tasks.py"}
    assert record["files"][by_base["mine.py"]] == hashlib.sha256(Path("mine.py").read_bytes()).hexdigest()
    assert Path("clean/source", by_base[own_task.name]).read_text() == "SCALE = 1.0\n"
    kept = b"".join(file.read_bytes() for file in Path("clean").rglob("*") if file.is_file())
    assert [secret for secret in (b"k" * 40, b"hunter2", b"abcd1234") if secret in kept] == []
    own_task.write_text("SCALE = 2.0\n")
    assert "edited after it was imported" in cli("train", *job, "run_dir=dirty", "env.token=sesame")[2]
    assert read("dirty")["files"] == record["files"]
    assert read("dirty")["git_dirty"] is True and "sesame" not in read("dirty")["command"]


def repository(folder, *names):
    """Commits these files in a new repository. Returns the commit, and the files with their names."""
    git("init", folder)
    for name in names:
        Path(folder, name).write_text(name)
    git("-C", folder, "add", "."), git("-C", folder, "commit", "-m", "first")
    return git("-C", folder, "rev-parse", "HEAD"), {Path(folder, name).resolve(): name for name in names}


@pytest.mark.parametrize("library", ["a library", "z library"])
def test_the_recorded_commit_does_not_depend_on_where_a_second_repository_lies(library, monkeypatch):
    own_commit, own = repository("project", "mine.py")
    library_commit, shared = repository(library, "robots.py", "rewards.py")
    Path(library, "robots.py").write_text("edited")
    Path("loose.py").touch()
    names = dict(sorted((own | shared | {Path("loose.py").resolve(): "loose.py"}).items()))
    assert describe_git(names) == {
        "git_commit": library_commit,
        "git_dirty": True,
        "git_others": [{"commit": own_commit, "dirty": False, "files": ["mine.py"]}],
    }
    monkeypatch.chdir("project")
    assert describe_git(names) == {
        "git_commit": own_commit,
        "git_dirty": False,
        "git_others": [{"commit": library_commit, "dirty": True, "files": ["rewards.py", "robots.py"]}],
    }
    assert describe_git(shared) == {"git_commit": library_commit, "git_dirty": True}
    assert describe_git({}) == {"git_commit": own_commit, "git_dirty": False}


@pytest.mark.parametrize("ignored", ["", "scratch/"])
def test_a_file_that_the_commit_lacks_makes_it_dirty_only_if_the_run_uses_it(ignored):
    assert describe_git({}) == {"git_commit": None, "git_dirty": None}
    Path(".gitignore").write_text(ignored)
    _, names = repository(".", "mine.py")
    Path("scratch").mkdir(), Path("scratch/idea.py").touch()
    assert describe_git(names)["git_dirty"] is False
    assert describe_git(names | {Path("scratch/idea.py").resolve(): "idea.py"})["git_dirty"] is True


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a.py\0--api-key\0abc\0n=1", "a.py\0--api-key\0<hidden>\0n=1"),
        ("uri=https://me:pw@host/x\0env.tokens=5", "uri=https://me:<hidden>@host/x\0env.tokens=5"),
    ],
)
def test_secrets_in_a_command_are_hidden(text, kept):
    assert without_secrets(text, assignments=True) == kept


@pytest.mark.parametrize(
    "line",
    [
        "setup: [export WANDB_API_KEY={}]",
        "api_key: {}  # mine",
        'API_KEY: str = "{}"',
        "os.getenv('HF_TOKEN', '{}')",
        'os.environ["HF_TOKEN"] = "{}"',
        "git clone https://{}@host/x.git",
    ],
)
def test_secrets_in_a_file_are_hidden_and_code_is_left(line):
    code = "\ntoken=tokenizer2.encode(text)\nself.secret = other_secret\n"
    assert without_secrets(line.format("sk-0123456789abc") + code) == line.format("<hidden>") + code


def test_a_setting_that_a_resume_changed_keeps_the_run_apart(cli):
    run(tiny("total_steps=8", "agent.tau=0.5", "run_dir=s/0"))
    run(tiny("total_steps=4", "seed=1", "run_dir=s/1"))
    run(["resume=s/1", "total_steps=8", "agent.tau=0.5"])
    assert list(groups(cli, "s")) == ["agent.tau=0.5", "agent.tau=0.005 until step 4, then 0.5"]


def test_an_agent_that_was_edited_between_environments_has_no_aggregate(cli):
    for version, env in enumerate(["pendulum", "reacher"]):
        Path("mine.py").write_text(f"from noeira_cli import SAC\nclass Mine(SAC):\n    version = {version}\n")
        run(tiny("total_steps=4", f"env={env}", "agent._target_=mine.py:Mine", f"run_dir=s/{env}"))
    assert len(groups(cli, "s")) == 2
    again = tiny("total_steps=4", "agent._target_=mine.py:Mine", "resume=auto", "run_dir=s/pendulum")
    assert cli("train", *again)[0] == 0 and "mine.py changed since" in cli("train", *again)[2]
    assert "done, but with other settings: agent.tau was 0.005" in cli("train", *again, "agent.tau=0.5")[2]


ARGS = argparse.Namespace(width=4, out="a")


class ReadsArgs(Tiny):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, ARGS.width)


def test_only_the_globals_that_a_class_reads_count_and_so_do_a_callbacks_arguments(cli):
    seen = []

    def note(agent, row, by):
        seen.append(by + s)

    for s, (ARGS.width, by) in enumerate([(4, 1), (4, 1), (5, 1), (4, 2)]):
        ARGS.out = f"s/{s}"
        job = tiny("total_steps=4", f"seed={s}", f"run_dir={ARGS.out}")
        run(job, network=ReadsArgs, callbacks=[functools.partial(note, by=by)])
    assert list(groups(cli, "s").values()) == [2, 1, 1]


def test_changed_code_is_warned_of_on_resume_and_never_pooled(cli, own_task):
    job = tiny(*SHORT, "env.task=mine.py:Mine")
    for seed in range(3):
        own_task.write_text(f"SCALE = {1 + (seed == 2)}\n")
        if seed:
            importlib.reload(sys.modules[own_task.stem])
        run([*job, f"seed={seed}", f"run_dir=s/{seed}"])
    assert sorted(groups(cli, "s").values()) == [1, 2] and all("code.env=" in label for label in groups(cli, "s"))
    assert list(groups(cli, "s", "ignore=code").values()) == [3]
    assert "changed" not in cli("train", "resume=s/2", "trust=true", "total_steps=8")[2]
    assert f"{own_task.name} changed since" in cli("train", "resume=s/0", "trust=true", "total_steps=8")[2]
    assert [
        file.read_text() for file in sorted(Path("s/0/source").rglob(own_task.name), key=lambda f: len(f.parts))
    ] == ["SCALE = 1\n", "SCALE = 2\n"]
    assert len(groups(cli, "s", "ignore=total_steps")) == 3


def test_runs_whose_python_arguments_differ_are_not_pooled(cli):
    given = [(1.0, 5), (1.0, 5), (2.0, 5), (1.0, 6)]
    for seed, (scale, width) in enumerate(given):
        job = tiny("total_steps=4", f"seed={seed}", f"run_dir=s/{seed}")
        run(job, env=Match(4, scale=scale), network=functools.partial(Tiny, width=width))
    found = groups(cli, "s")
    assert list(found.values()) == [2, 1, 1]
    assert "python.env.scale=2.0" in list(found)[1] and "python.network.width=6" in list(found)[2]


GRAVITY = 9.0


def factory(g, seed=0):
    return lambda: gymnasium.make("Pendulum-v1", g=g + 0 * seed)


def test_a_fingerprint_follows_closures_globals_code_and_instances(monkeypatch):
    def described(value):
        (fingerprint := Fingerprint()).add("env", value)
        return fingerprint.values

    def from_global():
        return gymnasium.make("Pendulum-v1", g=GRAVITY)

    before = described(from_global)
    monkeypatch.setitem(globals(), "GRAVITY", 3.0)
    assert described(from_global) != before
    assert described(factory(9, seed=1)) == described(factory(9, seed=2)) != described(factory(3))
    assert described(lambda: gymnasium.make("A", g=1)) != described(lambda: gymnasium.make("A", g=2))
    assert described(factory(9)()) == described(factory(9)()) != described(factory(3)())
    assert described(factory(9)()) != described(gymnasium.wrappers.ClipAction(factory(9)()))


def test_seeds_that_start_from_their_own_runs_are_pooled_and_other_starts_are_not(cli):
    for seed, steps in enumerate([4, 4, 8]):
        run(tiny(f"seed={seed}", f"total_steps={steps}", f"run_dir=first/{seed}"))
        run(tiny(f"seed={seed}", "total_steps=4", f"init_from=first/{seed}", f"run_dir=second/{seed}"))
    assert list(groups(cli, "second").values()) == [2, 1]


def test_runs_lists_each_with_its_date_status_score_and_labels(cli):
    assert cli("runs", "json=true")[:2] == (0, "[]\n")
    labels, live = ["name=[bold]wide, v2", "tags=[a,7]", "note=${x} 50%, at last"], []
    done = run(tiny("total_steps=4", *labels), should_stop=lambda row: live.append(cli("runs", "json=true")[1]))
    assert json.loads(live[0])[0]["status"] == "running"
    killed = run(tiny("total_steps=4", "seed=1", "run_dir=outputs/deep/er"))
    os.remove(Path(killed["run_dir"], "summary.json"))
    first, second = sorted(json.loads(cli("runs", "json=true")[1]), key=lambda one: one["seed"])
    assert (first["status"], first["score"], first["path"]) == ("done", done["eval_return"], done["run_dir"])
    assert (first["name"], first["tags"], first["note"]) == ("[bold]wide, v2", ["a", "7"], "${x} 50%, at last")
    assert second["status"] == "unfinished" and "bold-wide" in first["path"]
    _, line = cli("runs", "outputs", "tags=[7]")[1].splitlines()
    assert line.startswith(first["date"][:10]) and all(
        words in line for words in ("done", "[bold]wide, v2", first["path"])
    )
    run([f"resume={first['path']}", "tags=[b]"])
    assert len(json.loads(cli("runs", "tags=b", "json=true")[1])) == 1
