"""Builds every agent's kernels for an H100, with no GPU, and counts what each launches. It needs Triton.

usage: build_kernels.py [train's arguments]. With arguments, it builds that one job.
The status is 1 if a kernel would fall back, or would do something that a CUDA graph cannot repeat.
"""

import logging
import os
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

import offline_inductor
import torch

from noeira_cli.build.engine import EngineBuilder
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import Sources
from noeira_cli.kernels.trace import Program, trace
from noeira_cli.report.display import Silent

TASKS = Path(__file__).parents[1] / "tests" / "tasks.py"
# Each agent at its defaults, but for these. A further layer, or pass of the planner, would only repeat the same code.
SPECIAL = {
    "crossq": "network.hidden=[2048] network.actor_hidden=[256]",
    "ddpg": "network.hidden=[256] trainer.precision=bfloat16",
    "dqn": "env=cartpole",
    "flashsac": "experiment=fast tuned=fast_gpu_untuned network.hidden=[256] network.actor_hidden=[128]",
    "redq": "network.hidden=[256]",
    "tdmpc2": "network.hidden=[512] agent.iterations=1 agent.horizon=1",
}
LAUNCHES = {
    "fused loops": r"\btriton_\w+\.run\(",
    "matrix products": r"\bextern_kernels\.\w+\(",
    "torch operators": r"\baten\.\w+(?:\.\w+)?\(",
}


def faults(build: offline_inductor.Build, call: str, program: Program) -> list[str]:
    """What is wrong with a kernel that did compile. `call` is the code that launches it."""
    replays = [tuple(tensor.shape) for tensor in program.tensors if tensor.dim() and len(tensor) > 1_000_000]
    copied = any(f"empty_strided_cuda({shape}" in call for shape in replays)
    checks = {
        "it has no Triton kernel": not re.search(LAUNCHES["fused loops"], call),
        "Triton gave no cubin": not all(binary.startswith(b"\x7fELF") for binary in build.binaries),
        "part of it runs on the host": re.search(r"cpp_fused|empty_strided_cpu|\.item\(\)", call),
        "compiling would allocate a copy of its inputs": build.tuned_while_compiling,
        "each call copies the replay": copied,
    }
    return [fault for fault, found in checks.items() if found]


def check(label: str, program: Program) -> bool:
    """Build one kernel, and print a line on it."""
    began, targets = time.monotonic(), (node.target for node in program.graph.graph.nodes)
    eager = sum(isinstance(target, torch._ops.OpOverload) and not target.is_view for target in targets)
    try:
        build = offline_inductor.build(program)
    except Exception:  # whatever a run would catch, before it fell back
        print(f"{label}: FAILED to compile\n{traceback.format_exc(-4)}", flush=True)
        return False
    call = re.sub(r"#.*|assert_\w+\(.*", "", build.source.partition("def call(")[2].partition("\ndef ")[0])
    counts = {kind: len(re.findall(pattern, call)) for kind, pattern in LAUNCHES.items()}
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    found = faults(build, call, program)
    verdict = f"FAILED: {'; '.join(found)}" if found else f"{time.monotonic() - began:.0f} s"
    print(f"{label}: {eager} operators as {sum(counts.values())} launches ({kinds}); {verdict}", flush=True)
    return not found


def main(jobs: list[list[str]]) -> int:
    """The exit status."""
    results: dict[str, bool] = {}
    for job in jobs:
        engine, _ = EngineBuilder(resolve([*job, "device=cpu"], Sources()), Silent()).build()
        for name in (name for name in engine.execution_modes if name != "step"):  # only a CPU compiles that one
            program = trace(engine.collector, engine.kernels[name])
            code = repr((program.graph.code, [tensor.shape for tensor in program.tensors]))
            if code not in results:  # agents share some kernels, such as `store`
                results[code] = check(f"torch {torch.__version__}, {' '.join(job)}, {name}", program)
    passed = sum(results.values())
    print(f"sm_90: {passed} passed, {len(results) - passed} failed")
    return int(passed < len(results))


if __name__ == "__main__":
    every_agent = [[f"agent={name}", *SPECIAL.get(name, "").split()] for name in Sources().files("agent")]
    every_agent.append([f"env.task={TASKS}:Secret", "replay=n_step", "network.hidden=[8]"])  # observation groups
    every_agent.append(
        [f"env.task={TASKS}:Dot", "env.discrete=true", "agent=dqn", "network.frame_stack=2"]
    )  # and masks
    every_agent.append([f"env.task={TASKS}:Bits", "agent=dqn", "replay=her", "network.hidden=[8]"])
    with tempfile.TemporaryDirectory() as cache:  # a real run must never find what was built for a pretend card
        os.environ |= {"NOEIRA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        offline_inductor.pretend_h100()
        logging.getLogger("torch._inductor.standalone_compile").disabled = True  # it misses the caches
        sys.exit(main([sys.argv[1:]] if sys.argv[1:] else every_agent))
