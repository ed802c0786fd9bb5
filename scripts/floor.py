"""How fast a job would run if it were nothing but its matrix products, at this machine's best rate."""

import time
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.errors import SILENT
from noeira_cli.job.build import built
from noeira_cli.job.choices import claimed_machine
from noeira_cli.kernels.runner import prepare
from noeira_cli.report.display import Display

SIDE, PAIRS, SECONDS = 256, 32, 0.7


class Products(nn.Module):
    """A chain of pairs of 256 x 256 x 256 products. Orthogonal weights keep its values ordinary."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("x", torch.randn(2, SIDE, SIDE))
        self.register_buffer("weight", torch.linalg.qr(torch.randn(2, SIDE, SIDE)).Q.contiguous())

    def forward(self) -> None:
        x = self.x
        for _ in range(PAIRS):
            x = torch.bmm(x, self.weight)
        self.x.copy_(x)


def flops(kernel: Callable[[], None]) -> int:
    """In the matrix products of one eager call, backward passes included."""
    with FlopCounterMode(display=False) as counter:
        kernel()
    return counter.get_total_flops()


class Floor:
    """Of the job that `arguments` describe."""

    def __init__(self, arguments: list[str]) -> None:
        self.config = resolve(arguments, SearchPath())
        with built(self.config, Display(SILENT)) as (_, engine, _):
            engine.reset()
            engine.collect(0)
            work = engine.learner.work().values()
            self.flops_per_step = sum(each.rate * flops(each.kernel) for each in work) / engine.stride
            self.products = Products().to(engine.device)
            # BLAS alone would flatter the share, since it is slower than products.cpp on some processors.
            self.execution_modes = [self.products.forward, prepare(self.products, self.products.forward, compiled=True)]

    def rates(self) -> list[float]:
        """FLOP a second, now: of torch's BLAS, and of noeira's compiled products."""
        with claimed_machine(self.config):
            return [self._rate(way) for way in self.execution_modes]

    def _rate(self, way: Callable[[], None]) -> float:
        calls, began = 0, time.perf_counter()
        while time.perf_counter() - began < SECONDS:
            way()
            float(self.products.x[0, 0, 0])  # waits for a GPU
            calls += 1
        return calls * PAIRS * 2 * 2 * SIDE**3 / (time.perf_counter() - began)
