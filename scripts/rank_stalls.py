"""Runs two compiled ranks many times, in the way that is likeliest to deadlock them, and counts the stalls.

Each run collects eagerly and updates in a compiled kernel, so an eager exchange comes just before every compiled one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = "env=pendulum agent=sac device=cpu logger=none trainer.processes=2 trainer.compile=true env.num_envs=4"
JOB += " network.hidden=[16,16] network.normalize_obs=true agent.batch_size=16 trainer.learning_starts=80"
JOB += " trainer.updates_per_step=2 trainer.eval_every=0 total_steps=16000"

EAGER_COLLECTING = """
from noeira_cli.training.engine import Engine
worth_compiling = Engine._worth_compiling
Engine._worth_compiling = lambda self, steps: worth_compiling(self, steps) - {"collect"}
"""


def main(runs: int, patience: float, root: Path) -> int:
    """Return how many runs stalled or failed. Both ranks run `EAGER_COLLECTING` as they start."""
    at_start = f"import sys\nif 'noeira_cli' in str(sys.orig_argv): exec({EAGER_COLLECTING!r})"
    (root / "sitecustomize.py").write_text(at_start)
    environment, stalls = os.environ | {"PYTHONPATH": str(root)}, 0
    for seed in range(runs):
        folder, began = root / str(seed), time.monotonic()
        command = [sys.executable, "-m", "noeira_cli", "train", *JOB.split(), f"seed={seed}", f"run_dir={folder}"]
        try:
            subprocess.run(command, env=environment, check=True, capture_output=True, timeout=patience)
            summary = json.loads((folder / "summary.json").read_text())
            outcome = f"{summary['updates']:,} updates, {summary['steps_per_second']:.0f} steps/s"
        except subprocess.SubprocessError as error:
            stalls, outcome = stalls + 1, f"{type(error).__name__}\n{(error.stderr or b'').decode()[-1000:]}"
        print(f"seed {seed}, {time.monotonic() - began:.0f} s: {outcome}", flush=True)
    print(f"{stalls} of {runs} runs stalled or failed")
    return stalls


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--patience", type=float, default=300, help="seconds for each run")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(1 if main(flags.runs, flags.patience, Path(scratch)) else 0)
