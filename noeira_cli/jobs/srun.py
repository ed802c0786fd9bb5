"""Under `srun -n N`, Slurm starts N copies of one command. They are separate jobs to noeira, and not ranks."""

import contextlib
import hashlib
import os
import tempfile

from noeira_cli.distributed.ranks import under_torchrun
from noeira_cli.errors import UsageError, warn
from noeira_cli.paths import cache_dir

_FIX = "Give each task its own seed, or use srun -n1 with trainer.processes=N or torchrun."


def refuse_copies(job: object) -> None:
    """Raise if another task of this `srun` has begun the same job. Tasks with settings of their own get a warning."""
    task = os.environ.get("SLURM_PROCID", "0")
    # A batch script has SLURM_NTASKS too, but it runs once, as task 0.
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or (os.environ.get("SLURM_NTASKS", "1") if task != "0" else "1")
    if tasks == "1" or under_torchrun():
        return
    step = [os.environ.get(f"SLURM_{name}") for name in ("CLUSTER_NAME", "JOB_ID", "STEP_ID", "RESTART_COUNT")]
    claim = cache_dir("srun") / hashlib.sha256(repr((step, os.getcwd(), job)).encode()).hexdigest()[:32]
    with tempfile.NamedTemporaryFile("w", dir=claim.parent) as own, contextlib.suppress(OSError):
        print(task, end="", file=own, flush=True)
        os.link(own.name, claim)  # atomic even on NFS, so that exactly one task succeeds
    if claim.exists() and (first := claim.read_text()) != task:
        raise UsageError(f"srun started {tasks} tasks, and task {first} is running this same job already. {_FIX}")
    warn(f"srun started {tasks} tasks. Each is a separate job, and they do not train together. {_FIX}")
