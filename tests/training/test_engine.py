"""The order of a step's work, and the GPU's launches, with a stand-in for the capture."""

import re

import pytest
import torch
from support import VARIANTS, assert_same, make_engine, play, resumed_equals_whole, run, tiny

from noeira_cli.errors import SILENT
from noeira_cli.kernels.runner import warm_up
from noeira_cli.report.display import Display
from noeira_cli.system.files import cache_dir
from noeira_cli.training import preparation


def graphed(monkeypatch, job, refuses=lambda kernel: False):
    """An engine that takes the GPU's path, the list of its launches, and its warnings."""
    launches, display = [], Display(SILENT)

    def capture(owner, kernel):
        if refuses(kernel):
            raise RuntimeError("no memory for it")
        warm_up(owner, kernel)
        return lambda: (launches.append(kernel), kernel())

    monkeypatch.setattr(preparation, "capture", capture)
    engine = make_engine(job)
    engine.preparer.graphs = True
    engine.prepare(240, display)
    engine.reset()
    return engine, launches


@pytest.mark.parametrize(("agent", "updates", "graphs"), [("sac", 32, 1), ("td3", 3, 1), ("redq", 70, 2)])
def test_a_steps_updates_are_one_launch_wherever_the_actors_turn_falls(capsys, monkeypatch, agent, updates, graphs):
    job = tiny(f"trainer.updates_per_step={updates}", "trainer.learning_starts=8", agent=agent)
    engine, launches = graphed(monkeypatch, job)
    said = capsys.readouterr().err.splitlines()
    assert_same(play(engine, 4), play(make_engine(job), 4))
    assert (len(launches), said) == (2 + 3 * graphs, [])  # two of the steps are past the warm-up, and three learn


def test_updates_that_cannot_be_joined_are_launched_one_by_one(capsys, monkeypatch):
    job = tiny("trainer.learning_starts=8")
    engine, launches = graphed(monkeypatch, job, refuses=lambda kernel: not hasattr(kernel, "graph"))
    said = capsys.readouterr().err.splitlines()
    assert_same(play(engine, 4), play(make_engine(job), 4))
    assert len(launches) == 2 + 3 * 2
    assert len(said) == 1 and "one CUDA graph" in said[0] and "no memory for it" in said[0]


@pytest.mark.parametrize(
    ("overlap", "starts", "expected"),
    [("auto", 8, [8, 12, 16, 20]), ("true", 8, [8, 12, 12, 16]), ("true", 0, [4, 4, 8, 12, 16])],
)
def test_overlapped_updates_miss_only_the_newest_step_and_never_find_the_replay_empty(overlap, starts, expected):
    job = tiny("env=hopper", f"trainer.overlap={overlap}", f"trainer.learning_starts={starts}")
    engine, seen = make_engine([*job, "trainer.updates_per_step=1"]), []
    engine.kernels["update"] = lambda: seen.append(int(engine.learner.replay.added))
    assert play(engine, 5)["learner.replay.added"] == 20
    assert seen == expected


@pytest.mark.parametrize("job", [tiny("env=hopper", agent="ppo"), VARIANTS["sac"]], ids=["on-policy", "torch task"])
def test_overlap_changes_nothing_where_it_cannot_apply(job):
    assert_same(play(make_engine([*job, "trainer.overlap=true"]), 14), play(make_engine(job), 14))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_long_run_is_compiled_by_default_on_any_number_of_ranks(monkeypatch, processes):
    monkeypatch.setattr(preparation, "missing_tool", lambda device: None)
    monkeypatch.setattr(preparation, "prepare", lambda owner, kernel, **_: kernel)
    engine = make_engine(tiny("trainer.compile=auto", f"trainer.processes={processes}"))
    engine.prepare(10**7, Display(SILENT))
    assert set(engine.execution_modes.values()) == {"compiled"}


def test_a_kernel_that_fails_to_build_is_reported_and_runs_eagerly(monkeypatch, capsys, tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *-shared*) echo "fatal error: math.h: No such file" >&2; exit 1; esac\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    ended = run(tiny("trainer.compile=true", "total_steps=80"))
    assert [(each["kernel"], each["ran"]) for each in ended["fallbacks"]] == [("update", "eager"), ("collect", "eager")]
    assert "math.h" in ended["fallbacks"][0]["cause"] and "math.h" in capsys.readouterr().err
    assert ended["eval_return"] == run(tiny("total_steps=80"))["eval_return"]


def test_a_cache_folder_that_cannot_be_written_is_reported(monkeypatch, capsys, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NOEIRA_CACHE_DIR", str(tmp_path / "file"))
    assert cache_dir("kernels").is_dir()
    assert "NOEIRA_CACHE_DIR" in capsys.readouterr().err


def test_ranks_share_the_agents_tensors_and_none_of_a_task_that_has_an_agent_of_its_own():
    collector = make_engine(tiny("env=tag", agent="ppo")).collector
    collector.env.task.agent = torch.nn.Linear(1, 1)
    expected = [name for name in collector.state_dict() if re.match(r"learner\.policies\.\d\.agent\.", name)]
    assert list(collector.agent_state()) == expected


def test_an_overlapped_run_resumes_exactly():
    resumed_equals_whole(tiny("env=hopper", "trainer.overlap=true", "replay=prioritised", "replay.n_step=3"))
