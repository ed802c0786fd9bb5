"""A compiled run equals the eager one whatever Python state it keeps, and a resume keeps the run's choices."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, assert_same, custom, last, make_engine, resumed_equals_whole, rows, run, tiny

from noeira_cli.errors import RunError
from noeira_cli.kernels.runner import GpuKernel
from noeira_cli.kernels.trace import trace
from noeira_cli.networks import replicas
from noeira_cli.report.display import Display
from noeira_cli.runs import upgrade
from noeira_cli.training import preparation

FILE = ROOT / "tests" / "stateful.py"


@pytest.fixture(autouse=True)
def traced_for_compiled(monkeypatch):
    """A traced program freezes all that a compiled one does, and gives eager's very bits."""
    monkeypatch.setattr(preparation, "missing_tool", lambda device: None)
    monkeypatch.setattr(preparation, "prepare", lambda owner, kernel, **_: trace(owner, kernel))


def job(agent, *more):
    return tiny(f"agent._target_={FILE}:{agent}", *more)


def both_ways(capsys, arguments, **options):
    """Returns the compiled run's summary, and the warnings of the eager and of the compiled run."""
    said = []
    for compiled in (False, True):
        np.random.seed(0)
        ended = run([*arguments, f"trainer.compile={compiled}", f"run_dir={compiled}"], **options)
        said.append(capsys.readouterr().err)
    assert_same(last("False")["state"], last("True")["state"])
    assert [row.get("x") for row in rows("False")] == [row.get("x") for row in rows("True")]
    return ended, *said


@pytest.mark.parametrize(
    ("arguments", "name", "compiled"),
    [
        (job("Late"), "agent.calls", ["collect"]),
        (job("Noisy"), "numpy.random", ["collect"]),
        (job("MovesWhileActing"), "agent.goal", []),
        (
            job("Pull", "network=custom", f"network._target_={FILE}:Fading", "~network.hidden"),
            "agent.actor.scale",
            ["update"],
        ),
        (job("Pull", *custom("Curriculum", FILE)), "task.clock.ticks", ["update", "act", "store"]),
    ],
    ids=["counter", "numpy", "another kernel", "network", "task"],
)
def test_python_state_is_named_and_never_frozen(capsys, arguments, name, compiled):
    arguments = [one for one in arguments if "network=custom" not in arguments or "network.hidden" not in one]
    ended, eager_said, compiled_said = both_ways(capsys, arguments)
    assert [kernel for kernel, mode in ended["kernels"].items() if mode == "compiled"] == compiled
    assert any(name in entry["cause"] for entry in ended["fallbacks"])
    for said in (eager_said, compiled_said):
        assert sum(name in line and "no checkpoint holds" in line for line in said.splitlines()) == 1


def test_a_callbacks_change_takes_effect_and_slows_only_the_kernel_that_reads_it(capsys):
    def anneal(agent, row):
        agent.latest = row
        if row["step"] >= 120:
            agent.tau = row["step"] / 2400

    ended, _, said = both_ways(capsys, job("Pull"), callbacks=[anneal])
    left = 0.99**42 * np.prod([(1 - step / 2400) ** 20 for step in (120, 160, 200)])
    assert last("True")["state"]["learner.agent.x"].item() == pytest.approx(1 - left, rel=1e-5)
    assert ended["kernels"] == {"update": "eager", "collect": "compiled"}
    assert said.count("The update kernel runs eagerly from now on, and so slower. It reads agent.tau,") == 1


def test_a_buffer_that_a_callback_fills_costs_nothing(capsys):
    ended, *said = both_ways(capsys, job("Pull"), callbacks=[lambda agent, row: agent.x.fill_(-1)])
    assert (set(ended["kernels"].values()), said) == ({"compiled"}, ["", ""])


@pytest.mark.parametrize(
    ("change", "name"),
    [(lambda agent: setattr(agent, "tau", 1), "agent.tau"), (lambda agent: agent.x.zero_(), "agent.x")],
)
def test_with_several_ranks_a_callback_may_not_change_the_leaders_agent(change, name):
    engine = make_engine(job("Pull", "trainer.processes=2"))
    with engine.on_one_rank():
        engine.learner.agent.note = "unread"
    with pytest.raises(RunError, match=f"A callback changed {name},"), engine.on_one_rank():
        change(engine.learner.agent)


def test_torchs_adam_trains_and_resumes_exactly(capsys):
    ended = resumed_equals_whole(job("WithTorchAdam", "trainer.compile=true"))
    assert last("parts")["optimisers"]["agent.optimiser"][0]["step"] == ended["updates"] == 102
    assert "agent.optimiser" in ended["fallbacks"][0]["cause"]
    assert "no checkpoint holds" not in capsys.readouterr().err
    saved = last("whole")
    torch.save({key: value for key, value in saved.items() if key != "optimisers"}, "whole/checkpoints/last.pt")
    run(["resume=whole", "trust=true", "total_steps=244"])
    assert "lacks the state of agent.optimiser" in capsys.readouterr().err


def test_torchs_adam_steps_on_the_mean_of_the_ranks_gradients(monkeypatch):
    agent = make_engine(job("WithTorchAdam", "trainer.processes=2")).learner.agent
    monkeypatch.setattr(replicas, "average", lambda gradients: [(one - 5) / 2 for one in gradients])
    weight = next(agent.actor.parameters())
    before, weight.grad = weight.detach().clone(), torch.ones_like(weight)
    agent.optimiser.step()
    torch.testing.assert_close(weight.detach(), before + 1e-2)


def as_released(folder, summary):
    """Take from a run what the first release did not write."""
    saved = {key: value for key, value in last(folder).items() if key not in ("kernels", "optimisers")}
    del saved["config"]["trainer"]["kernels"]
    torch.save(saved, Path(folder, "checkpoints", "last.pt"))
    path = Path(folder, "summary.json")
    if summary is None:
        path.unlink()
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | summary))


def stop_soon(row):
    return True


@pytest.fixture
def only_pretend_to_compile(monkeypatch, traced_for_compiled):
    monkeypatch.setattr(preparation, "prepare", lambda owner, kernel, **_: kernel)


@pytest.mark.usefixtures("only_pretend_to_compile")
@pytest.mark.parametrize("stored", ["now", "released", "released and killed"])
@pytest.mark.parametrize(("first", "then", "mode"), [(80, 10**6, "eager"), (8000, 120, "compiled")])
def test_a_resume_keeps_what_auto_chose(stored, first, then, mode):
    begun = run(job("Pull", "trainer.compile=auto", f"total_steps={first}", "run_dir=run"), should_stop=stop_soon)
    assert begun["kernels"] == {"update": mode, "collect": "eager"}
    if stored != "now":
        as_released("run", {} if stored == "released" else None)
        Path("run/checkpoints/previous.pt").unlink(missing_ok=True)
    for _ in range(2):  # the second one reads what the first wrote, with the new total_steps
        assert (
            run(["resume=run", "trust=true", f"total_steps={then}"], should_stop=stop_soon)["kernels"]
            == begun["kernels"]
        )


@pytest.mark.usefixtures("only_pretend_to_compile")
def test_a_released_run_that_fell_back_stays_eager_until_the_user_chooses(capsys):
    run(job("Pull", "trainer.compile=auto", "total_steps=8000", "run_dir=run"), should_stop=stop_soon)
    fallback = {"kernel": "update", "asked": "compiled", "ran": "eager", "cause": "no compiler"}
    as_released("run", {"kernels": {"update": "eager", "collect": "eager"}, "fallbacks": [fallback]})
    assert run(["resume=run", "trust=true"], should_stop=stop_soon)["kernels"]["update"] == "eager"
    assert "update not compiled, as before this resume" in capsys.readouterr().out
    assert (
        run(["resume=run", "trust=true", "trainer.compile=true"], should_stop=stop_soon)["kernels"]["update"]
        == "compiled"
    )


@pytest.fixture
def verdicts(monkeypatch, traced_for_compiled):
    """Stands in for a GPU's compilers. Each kernel for which `auto` is asked takes the next back end in this list."""
    taken = []

    def prepare(owner, kernel, backend, **_):
        if backend != "auto":
            return GpuKernel(kernel, backend)
        return GpuKernel(kernel, taken[0], "it is slow" if taken.pop(0) == "inductor" else None)

    monkeypatch.setattr(preparation, "prepare", prepare)
    return taken


def test_a_resume_takes_the_back_ends_that_the_run_had_unless_the_user_chooses(verdicts, capsys):
    verdicts += ["triton", "inductor"]
    begun = run(job("Pull", "trainer.compile=true", "run_dir=run"), should_stop=stop_soon)
    out = capsys.readouterr().out
    assert begun["kernel_backends"] == {"update": "triton", "collect": "inductor"}
    assert "kernels: update compiled (triton), collect compiled (inductor)" in out
    assert [line for line in out.splitlines() if "Inductor" in line] == [
        "The collect kernel is compiled by Inductor, not generated, because it is slow."
    ]
    verdicts += ["inductor", "triton"]
    assert run(["resume=run", "trust=true"], should_stop=stop_soon)["kernel_backends"] == begun["kernel_backends"]
    forced = run(["resume=run", "trust=true", "trainer.kernels=triton"], should_stop=stop_soon)
    assert set(forced["kernel_backends"].values()) == {"triton"}


def test_several_ranks_all_take_inductor_and_say_so(verdicts, capsys):
    engine = make_engine(job("Pull", "trainer.compile=true", "trainer.processes=2"))
    with Display() as display:
        engine.prepare(240, display)
    assert set(engine.backends.values()) == {"inductor"}
    assert "all ranks must take the same back end" in capsys.readouterr().out


def test_a_released_run_that_compiled_on_a_gpu_used_inductor():
    checkpoint = {"kernels": None, "config": {"total_steps": 9, "trainer": {"compile": "auto"}}}
    ended = {"devices": {"learner": "cuda:0"}, "kernels": {"update": "compiled + CUDA graph", "act": "CUDA graph"}}
    assert upgrade.kernels(checkpoint, ended, "cpu", lambda *_: {"step"}) == {
        "device": "cuda",
        "compiled": {"update": "inductor"},
    }
