"""The pretend GPU catches planted faults, and lets their mended forms through."""

import pytest
import torch
from pretend_cuda import StreamRace, counting
from support import ON_MJX, make_engine, play, tiny

from noeira_cli.system.transfers import Download

CUDA = torch.device("cuda", 0)


def captured(function):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side), torch.cuda.graph(graph, stream=side):
        result = function()
    return graph, result


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.zeros(len(x))]),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.nn.Linear(3, 1)(x),
    ],
)
def test_a_device_mismatch(fault):
    with pytest.raises(RuntimeError, match="same device"):
        fault(torch.ones(3, device=CUDA))


def test_devices_follow_cudas_rules():
    layer, x = torch.nn.Linear(3, 2).to(CUDA), torch.ones(4, 3, device=CUDA)
    loss = torch.where(x[:, :2] > 0, layer(x), 0)[0].sum() * torch.tensor(2.0)
    results = [loss, x.new_zeros(1), torch.rand_like(x), *torch.autograd.grad(loss, list(layer.parameters()))]
    assert {result.device for result in results} == {CUDA}
    assert x.cpu().numpy().sum() == 12
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: bool(x.any()),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor([1.0]),
        lambda x: x.__setitem__(x.long(), 1.0),
        lambda x: torch.normal(x, x),
    ],
)
def test_a_host_read_or_a_blocking_copy_in_a_capture(read):
    x = torch.ones(3, device=CUDA)
    with pytest.raises(RuntimeError, match="during capture") as raised:
        captured(lambda: read(x))
    assert "not permitted when stream is capturing" in str(raised.value.__context__)
    with counting() as counts:
        read(x)
    assert counts["waits"] == 1


def test_a_capture_runs_nothing_and_a_replay_runs_no_python():
    x, calls = torch.zeros(2, device=CUDA), []

    def kernel():
        calls.append(None)
        return x.add_(len(calls)) * 10

    graph, result = captured(kernel)
    assert x.tolist() == [0, 0]
    assert result.isnan().all()
    graph.replay()
    graph.replay()
    assert result.tolist() == [20, 20]


@pytest.mark.parametrize("second", [lambda x: x.sum(), lambda x: x.zero_()], ids=["read", "write"])
def test_a_race_between_streams(second):
    side, x = torch.cuda.Stream(), torch.ones(3, device=CUDA)
    with torch.cuda.stream(side), pytest.raises(StreamRace):
        second(x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        second(x)
    with pytest.raises(StreamRace):
        x.add_(1)


def test_a_race_between_the_host_and_a_copy():
    x, pinned = torch.ones(3, device=CUDA), torch.zeros(3, pin_memory=True)
    x.copy_(pinned, non_blocking=True)
    with pytest.raises(StreamRace):
        pinned.fill_(2)
    torch.cuda.synchronize()
    pinned.fill_(2)
    pinned.copy_(x, non_blocking=True)
    with pytest.raises(StreamRace):
        pinned.numpy()


def test_a_mismatch_planted_in_an_agent(monkeypatch):
    engine = make_engine(tiny(), CUDA)
    monkeypatch.setattr(engine.learner.agent, "gamma", torch.full((16,), 0.99))
    with pytest.raises(RuntimeError, match="same device"):
        play(engine, 12)


def test_a_race_planted_in_the_overlap_with_mjx(monkeypatch):
    engine = make_engine(tiny(*ON_MJX, "trainer.learning_starts=4"), CUDA)
    monkeypatch.setattr(engine._physics_stream, "wait_stream", lambda other: None)
    with pytest.raises(StreamRace):
        play(engine, 4)


def test_a_race_planted_in_the_overlap_with_native_physics(monkeypatch):
    engine = make_engine(tiny("env=half_cheetah"), CUDA)
    monkeypatch.setattr(Download, "wait", lambda download: download.on_host)
    with pytest.raises(StreamRace):
        play(engine, 1)
