"""NCCL's calls inside a CUDA graph, on one rank. That tries torch's handling of them, but no data is exchanged."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support import make_engine, play, tiny

from noeira_cli.errors import SILENT
from noeira_cli.report.display import Display
from noeira_cli.training.distributed.ranks import Ranks
from noeira_cli.training.distributed.snapshots import replicated

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
CUDA = torch.device("cuda", 0)
JOB = tiny("network=layer_norm")


@contextlib.contextmanager
def on_one_rank(job):
    engine = make_engine(job, CUDA)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with replicated(engine, Ranks()):
            engine.prepare(240, Display(SILENT))
            engine.reset()
            yield engine
    finally:
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize(("compiled", "way"), [(False, "CUDA graph"), (True, "compiled + CUDA graph")])
def test_a_graph_with_collectives_equals_eager_code_without(compiled, way):
    with on_one_rank([*JOB, f"trainer.compile={compiled}", "trainer.kernels=inductor"]) as engine:
        assert set(engine.execution_modes.values()) == {way}
        replica = play(engine, 14)
    torch.testing.assert_close(replica, play(make_engine(JOB, CUDA), 14), atol=2e-3, rtol=2e-3, check_dtype=False)


def test_an_error_frees_the_graphs_without_waiting_so_that_the_group_can_end(monkeypatch):
    with pytest.raises(OSError, match="unplugged"), on_one_rank(JOB) as engine:
        held = engine.kernels["update"]  # as a traceback would hold it
        monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: pytest.fail("it waited, and a peer may be dead"))
        raise OSError("unplugged")
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        held()
