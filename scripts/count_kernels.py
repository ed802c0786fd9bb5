"""Counts the GPU kernels in one update, with no GPU. Arguments are those of noeira train.

Eagerly, it counts the operators that are not views. Compiled, it asks Inductor's Triton scheduler for its
plan and stops there. That plan is made for CPU tensors, so a real GPU's can differ by a few kernels.
"""

import collections
import contextlib
import sys

import torch
from torch._inductor import config, ir, scheduler

from noeira_cli import load_config
from noeira_cli.config.assembly import Assembly
from noeira_cli.config.validate import to_plain
from noeira_cli.report.display import Silent
from noeira_cli.training.kernels.compiler import for_gpu
from noeira_cli.training.kernels.trace import Program, trace


class Planned(BaseException):
    """Leaves Inductor before it generates code, which would need Triton."""


def eager(program: Program) -> int:
    """At least this many, since a `foreach` operator counts as one."""
    targets = (node.target for node in program.graph.graph.nodes)
    return sum(isinstance(target, torch._ops.OpOverload) and not target.is_view for target in targets)


def compiled(program: Program) -> collections.Counter[str]:
    """By kind."""
    kinds: collections.Counter[str] = collections.Counter()

    def count(nodes: list[scheduler.BaseSchedulerNode]) -> None:
        for node in nodes:
            if isinstance(node, scheduler.NopKernelSchedulerNode) or isinstance(node.node, ir.MultiOutput):
                continue
            if isinstance(node.node, ir.ExternKernelOut):
                kinds["matrix products"] += 1
            else:
                kinds["from torch, such as random draws" if node.is_extern() else "fused loops"] += 1
        raise Planned

    as_on_a_gpu = {"cpu_backend": "triton", "force_pointwise_cat": True, "force_disable_caches": True}
    with config.patch(as_on_a_gpu | {"_post_fusion_custom_pass": count}), contextlib.suppress(Planned):
        for_gpu(program)
    return kinds


if __name__ == "__main__":
    engine, _ = Assembly(to_plain(load_config([*sys.argv[1:], "device=cpu"])), Silent()).build()
    for name, work in engine.learner.work().items():
        if work.repaid_after is not None:
            program = trace(engine.collector, work.kernel)
            before, after = eager(program), compiled(program)
            parts = "; ".join(f"{count} {kind}" for kind, count in after.most_common())
            print(f"{name}: {before} eager, {after.total()} compiled ({parts})")
