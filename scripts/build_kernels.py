"""Builds every agent's kernels for a GPU that is not there, and counts what each launches. It needs Triton.

  generated  noeira's own kernels, for an A100 (sm_80) and an H100 (sm_90)
  inductor   Inductor's, for an H100, and how their launches compare

With train's arguments, it builds that one job. The status is 1 if a kernel would fall back, would do something that a
CUDA graph cannot repeat, or has more launches than it may.
"""

import argparse
import gc
import logging
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import offline_inductor
import offline_triton
import torch
from torch import nn

from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.errors import SILENT
from noeira_cli.job.build import built
from noeira_cli.kernels.gpu.kernel import TILING, generate
from noeira_cli.kernels.runner import Kernel, traced_for_plan
from noeira_cli.kernels.trace import Program, trace
from noeira_cli.report.display import Display

ROOT = Path(__file__).parents[1]
TASKS = ROOT / "tests" / "tasks.py"
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
"""The most that a program may have, by compute capability."""
MOST_TO_ACT = 3
FROM_DATA = "env=pendulum dataset=DATA network.hidden=[256]"


class Job(NamedTuple):
    """Train's arguments, and the limits on its generated kernels."""

    arguments: str
    share: float | None = None
    """Of Inductor's launches in an update. Inductor is slow to build, so it builds only the jobs that have one."""
    most: int | None = None
    """Launches in an update."""
    may_spill: bool = True
    built: str = ""
    """Further arguments for what is built. A further layer, or pass of the planner, would only repeat the same code."""
    cards: tuple[int, ...] = (80, 90)
    """The compute capabilities to build for. The older has less shared memory, and the newer its own instructions."""


JOBS = {
    "sac": Job("agent=sac", 1 / 3, most=16, may_spill=False),
    "dqn": Job("agent=dqn env=cartpole", 1 / 3),
    "ppo": Job("agent=ppo", 1 / 3),
    "td3": Job("agent=td3", 1 / 3, built="network.hidden=[256]", cards=(80,)),
    "tqc": Job(f"agent._target_={ROOT}/examples/tqc.py:TQC", 1 / 3, built="network.hidden=[256]", cards=(90,)),
    "crossq": Job("agent=crossq", 1 / 2, built="network.hidden=[2048] network.actor_hidden=[256]", cards=(80,)),
    "flashsac": Job("agent=flashsac", 1 / 2, built="experiment=fast tuned=fast_gpu", cards=(90,)),
    "ddpg": Job("agent=ddpg network.hidden=[256] trainer.precision=bfloat16", cards=(80,)),
    "redq": Job("agent=redq network.hidden=[256]", cards=(90,)),
    "tdmpc2": Job("agent=tdmpc2 network.hidden=[512] agent.iterations=1 agent.horizon=1", cards=(90,)),
    "bc": Job(f"agent=bc {FROM_DATA}", cards=(80,)),
    "td3_bc": Job(f"agent=td3_bc {FROM_DATA} agent.actor_delay=1", cards=(90,)),
    "rebrac": Job(f"agent=rebrac {FROM_DATA} agent.actor_delay=1", cards=(80,)),
    "iql": Job(f"agent=iql {FROM_DATA}", cards=(90,)),
    "rlpd": Job(f"agent=rlpd {FROM_DATA} agent.actor_delay=1", cards=(80,)),
    "recurrent": Job("agent=dqn env=cartpole agent.use_rnn=true agent.bptt_horizon=2 agent.burn_in=1", cards=(90,)),
    "groups": Job(f"env.task={TASKS}:Secret replay=n_step network.hidden=[8]", cards=(80,)),
    "masks": Job(f"env.task={TASKS}:Dot env.discrete=true agent=dqn network.frame_stack=2", cards=(90,)),
    "hindsight": Job(f"env.task={TASKS}:Bits agent=dqn replay=her network.hidden=[8]", cards=(80,)),
}
FEW = ("sac", "dqn", "ppo")
INDUCTORS_LAUNCHES = r"\btriton_\w+\.run\(|\bextern_kernels\.\w+\(|\baten\.\w+(?:\.\w+)?\("
DRAWS = r"\baten\.(?:rand|randn|randint|randperm)\b"


def kernels(arguments: str) -> Iterator[tuple[str, nn.Module, Kernel]]:
    """Yield those that a job compiles for a GPU, each with its name and its owner."""
    data = Path(os.environ["NOEIRA_CACHE_DIR"], "data.npz")
    rows = dict.fromkeys(["obs", "next_obs"], np.zeros((999, 3))) | dict.fromkeys(["action", "reward"], np.zeros(999))
    np.savez(data, terminated=np.ones(999), **rows)
    words = [f"dataset={data}" if word == "dataset=DATA" else word for word in arguments.split()]
    with built(resolve([*words, "device=cpu"], SearchPath()), Display(SILENT)) as (_, engine, _):
        yield from ((name, engine.collector, engine.kernels[name]) for name in engine.execution_modes if name != "step")


def generated(job: Job, program: Program) -> tuple[str, list[str]]:
    """Build a kernel for the job's cards. Returns a line on it, and its faults."""
    faults, registers = [], 0
    for capability in job.cards:
        kernel, binaries = offline_triton.build(program, capability)
        room = SHARED_BYTES[capability]
        registers = max([registers, *(binary.registers for binary in binaries)])
        for binary in binaries:
            faults += [f"{binary} needs too much shared memory on sm_{capability}"] * (binary.shared_bytes > room)
            faults += [f"{binary} spills on sm_{capability}"] * (binary.spilled_bytes > 0 and not job.may_spill)
        faults += ["Triton built nothing"] * (not binaries)
    return f"{kernel.source.launches} launches, with up to {registers} registers", faults


def inductor(program: Program, with_binaries: bool) -> tuple[int, list[str]]:
    """Compile a kernel with Inductor. Returns its launches, random draws aside, and its faults."""
    build = offline_inductor.build(program, with_binaries)
    call = re.sub(r"#.*|assert_\w+\(.*", "", build.source.partition("def call(")[2].partition("\ndef ")[0])
    replays = [tuple(tensor.shape) for tensor in program.tensors if tensor.dim() and len(tensor) > 1_000_000]
    checks = {
        "it has no Triton kernel": not re.search(r"\btriton_\w+\.run\(", call),
        "Triton gave no cubin": not all(binary.startswith(b"\x7fELF") for binary in build.binaries),
        "part of it runs on the host": re.search(r"cpp_fused|empty_strided_cpu|\.item\(\)", call),
        "compiling would allocate a copy of its inputs": build.tuned_while_compiling,
        "each call copies the replay": any(f"empty_strided_cuda({shape}" in call for shape in replays),
    }
    launches = len(re.findall(INDUCTORS_LAUNCHES, call)) - len(re.findall(DRAWS, call))
    return launches, [fault for fault, found in checks.items() if found]


def compared(job: Job, name: str, owner: nn.Module, kernel: Kernel, with_binaries: bool) -> tuple[str, list[str]]:
    """Count both back ends' launches, and hold the generated kernel to the job's limits."""
    theirs, faults = inductor(trace(owner, kernel), with_binaries)
    ours, limits = generate(traced_for_plan(owner, kernel), TILING).launches, []
    if job.share and name == "act":
        limits = [MOST_TO_ACT]
    elif job.share and name.endswith("update"):
        limits = [job.share * theirs, job.most or theirs]
    faults += [f"at most {int(limit)} launches may be generated" for limit in limits if ours > limit]
    return f"{theirs} launches through Inductor, and {ours} generated", faults


def check(label: str, work: Callable[..., tuple[str, list[str]]], *arguments: object) -> bool:
    """Do one build, and print a line on it."""
    began = time.monotonic()
    try:
        line, faults = work(*arguments)
    except Exception:  # whatever a run would catch, before it fell back
        line, faults = "it does not compile", [traceback.format_exc(-4)]
    verdict = f"FAILED: {'; '.join(faults)}" if faults else f"{time.monotonic() - began:.0f} s"
    print(f"torch {torch.__version__}, {label}: {line}; {verdict}", flush=True)
    return not faults


def main(jobs: dict[str, Job], only: str | None, whole: bool) -> int:
    """The exit status. With `whole`, Inductor builds every kernel too."""
    results: dict[object, bool] = {}
    for label, job in jobs.items():
        for name, owner, kernel in kernels(f"{job.arguments} {job.built}") if only != "inductor" else ():
            program = traced_for_plan(owner, kernel)
            if (text := generate(program, TILING).text) not in results:  # agents share some kernels, such as `store`
                results[text] = check(f"{label}, {name}", generated, job, program)
        for name, owner, kernel in kernels(job.arguments) if only != "generated" and (job.share or whole) else ():
            if name == "critic update" and not whole:  # it is a part of `update`
                continue
            program = trace(owner, kernel)
            if (code := repr((program.graph.code, [tensor.shape for tensor in program.tensors]))) not in results:
                results[code] = check(f"{label}, {name}", compared, job, name, owner, kernel, not job.built)
    passed = sum(results.values())
    print(f"{passed} passed, {len(results) - passed} failed")
    return int(passed < len(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--only", choices=["generated", "inductor"])
    parser.add_argument("--few", action="store_true", help=f"only {', '.join(FEW)}, for an H100")
    options = parser.parse_intermixed_args()
    assert JOBS.keys() >= set(SearchPath().files("agent")), "Each agent needs a job here."
    chosen = {name: JOBS[name]._replace(cards=(90,)) for name in FEW} if options.few else JOBS
    gc.set_threshold(50_000)  # tracing makes many small objects, and the default collects after every 700
    with tempfile.TemporaryDirectory() as cache:  # a real run must never find what was built for a pretend card
        os.environ |= {"NOEIRA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        offline_inductor.pretend_h100()
        logging.getLogger("torch._inductor.standalone_compile").disabled = True  # it misses the caches
        given = " ".join(options.settings)
        sys.exit(main({given: Job(given)} if given else chosen, options.only, whole=bool(given)))
