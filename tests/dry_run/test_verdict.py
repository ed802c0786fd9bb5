"""A generated kernel is tried before it is trusted, and a run keeps the back end that it took."""

import os
from pathlib import Path

import pytest
import torch
from programs import Cases
from support import assert_same, custom, last, make_collector, summary, tiny

from noeira_cli.kernels.gpu import expressions, verdict
from noeira_cli.kernels.gpu.kernel import TritonKernel
from noeira_cli.kernels.runner import capture, prepare

CUDA = torch.device("cuda", 0)
SMALL = "device=cuda trainer.compile=true trainer.learning_starts=8 trainer.updates_per_step=1 network.hidden=[8]"
JOB = tiny(*SMALL.split(), "total_steps=12", "env.max_episode_steps=2", agent="dqn")


@pytest.fixture(autouse=True)
def times(monkeypatch, tmp_path):
    """The microseconds that trials report, which on this device are equal. `trials` counts them."""
    monkeypatch.setenv("NOEIRA_CACHE_DIR", str(tmp_path / "cache"))
    given, trial = {"generated": 1, "eager": 2, "trials": 0}, verdict.trial

    def with_given_times(*arguments):
        given["trials"] += 1
        return trial(*arguments)._replace(generated=given["generated"], eager=given["eager"])

    monkeypatch.setattr(verdict, "trial", with_given_times)
    return given


def prepared(text="x.add_(x * y)", capture=capture, **options):
    cases = Cases([text], x=torch.zeros(5), y=torch.arange(5.0)).to(CUDA)
    return prepare(cases, cases.forward, compiled=True, capture=capture, **options)


def test_both_ways_are_timed_on_the_device(monkeypatch, tmp_path):
    """Outside a graph, the pretend device takes a millisecond for each launch."""
    monkeypatch.undo()
    monkeypatch.setenv("NOEIRA_CACHE_DIR", str(tmp_path))
    call = TritonKernel.__call__
    monkeypatch.setattr(
        TritonKernel, "__call__", lambda kernel: [call(kernel), *(kernel.temporaries + 1 for _ in "1234")]
    )
    assert prepared(capture=None).because == "it takes 5,000 µs, and eager code 3,000"


def test_a_fault_shows_even_in_state_that_is_still_zero(monkeypatch):
    assert prepared().backend == "triton"
    monkeypatch.setitem(expressions._FORMS, "*", "{} * {} * 1.1")
    kernel = prepared()
    assert (kernel.backend, kernel.because) == ("inductor", "it gives another x than eager code does")
    with pytest.raises(RuntimeError, match="The generated kernel is wrong: it gives another x"):
        prepared(backend="triton")


def test_a_kernel_that_cannot_be_built_gives_way(monkeypatch):
    monkeypatch.setitem(expressions._FORMS, "*", "tl.no_such_function({}, {})")
    kernel = prepared()
    assert kernel.backend == "inductor"
    assert "it cannot be built" in kernel.because


def test_the_verdict_is_cached_for_each_build_and_card(monkeypatch, times):
    assert prepared().backend == "triton"
    times["generated"] = 3
    assert (prepared().backend, times["trials"]) == ("triton", 1)
    assert prepared("x.sub_(x * y)").backend == "inductor"
    assert prepared("x.sub_(x * y)", backend="triton").backend == "triton"
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "another card")
    assert (prepared().backend, times["trials"]) == ("inductor", 3)
    for path in Path(os.environ["NOEIRA_CACHE_DIR"]).rglob("*.verdict"):
        path.write_text("[")
    assert (prepared().backend, times["trials"]) == ("inductor", 4)


@pytest.mark.parametrize(
    "job",
    [
        tiny("replay=prioritised", "replay.n_step=2", "network.hidden=[8]", agent="dqn"),
        tiny(*custom("Bits"), "replay=her", "network.hidden=[8]", agent="dqn"),
        tiny("network.hidden=[8]", "network.actor_hidden=[8]", agent="crossq"),
        tiny("network.hidden=[8]", agent="ppo"),
    ],
    ids=["prioritised", "her", "crossq", "ppo"],
)
def test_a_sound_update_passes_and_leaves_the_state_and_the_generator_alone(job):
    collector = make_collector(job, CUDA)
    before = {name: tensor.clone() for name, tensor in collector.state_dict().items() if torch.is_tensor(tensor)}
    generator = torch.cuda.get_rng_state()
    kernel = prepare(collector, collector.learner.work()["update"].kernel, compiled=True)
    assert (kernel.backend, kernel.because) == ("triton", None)
    assert_same({name: collector.state_dict()[name] for name in before}, before)
    assert torch.equal(torch.cuda.get_rng_state(), generator)


def test_a_fault_in_reading_the_replay_shows_though_it_is_empty(monkeypatch):
    collector, call = make_collector(tiny("network.hidden=[8]", agent="dqn"), CUDA), TritonKernel.__call__

    def reads_the_wrong_rows(kernel):
        for stored in collector.learner.replay_tensors():
            stored.copy_(stored.flip(0))
        call(kernel)
        for stored in collector.learner.replay_tensors():
            stored.copy_(stored.flip(0))

    monkeypatch.setattr(TritonKernel, "__call__", reads_the_wrong_rows)
    assert "it gives another" in prepare(collector, collector.learner.update, compiled=True).because


def backends(folder):
    return set(summary(folder)["kernel_backends"].values())


def test_a_slower_kernel_gives_way_and_a_resume_makes_the_same_choice(cli, monkeypatch, times):
    times["generated"] = 3
    _, out, _ = cli("train", *JOB, "run_dir=run")
    assert "The update kernel is compiled by Inductor, not generated, because it takes 3 µs, and eager code 2." in out
    assert backends("run") == {"inductor"}
    monkeypatch.setenv("NOEIRA_CACHE_DIR", "another")
    times["generated"] = 1
    assert "because it was so before this resume" in cli("train", "resume=run", "total_steps=16")[1]
    assert backends("run") == {"inductor"}


def test_a_generated_run_resumes_exactly_even_where_its_kernels_are_slower(cli, monkeypatch, times):
    assert cli("train", *JOB, "total_steps=16", "trainer.log_every=4", "run_dir=whole")[::2] == (0, "")
    assert cli("train", *JOB, "trainer.log_every=4", "trainer.eval_every=0", "run_dir=parts")[0] == 0
    monkeypatch.setenv("NOEIRA_CACHE_DIR", "another")
    times["generated"] = 3
    assert cli("train", "resume=parts", "total_steps=16")[0] == 0
    assert backends("parts") == {"triton"}
    assert_same(last("whole")["state"], last("parts")["state"])


def test_the_setting_forces_inductor_with_no_trial(cli, times):
    assert "not generated" not in cli("train", *JOB, "trainer.kernels=inductor", "run_dir=run")[1]
    assert (backends("run"), times["trials"]) == ({"inductor"}, 0)
