"""How long each job of a grid takes to start: from the end of the one before, until its kernels are ready to run."""

import subprocess
import sys
import tempfile
import time

GRID = "seed=0,1,2 agent.actor_lr=1e-3,3e-4 total_steps=1200 trainer.learning_starts=1000 trainer.compile=true"
COMMON = "device=cpu trainer.threads=1 trainer.eval_episodes=1 logger=none"


def starts(job: list[str]) -> list[float]:
    """Each job's seconds. The first's are from the command."""
    command, seconds = [sys.executable, "-m", "noeira_cli", "train", "-m", *job, *GRID.split(), *COMMON.split()], []
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as grid:
            for line in grid.stdout or ():
                if line.startswith("kernels: "):
                    seconds.append(time.monotonic() - began)
                elif line.startswith("Done at"):
                    began = time.monotonic()
    if grid.returncode:
        sys.exit("The grid failed.")
    return seconds


if __name__ == "__main__":
    print("seconds:", *(f"{one:.2f}" for one in starts(sys.argv[1:] or ["env=pendulum", "agent=sac"])))
