"""Kills a run with SIGKILL at random instants, resumes it each time, and compares it with an unbroken run.

It saves at every step, so that many of the kills land in the middle of a save.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

JOB = "env=hopper env.num_envs=8 network.hidden=[32,32] agent.batch_size=32 replay.capacity=3000 logger=none"
JOB += " trainer.learning_starts=200 trainer.updates_per_step=2 trainer.log_every=80 trainer.eval_every=800"
JOB += " trainer.eval_episodes=2 trainer.checkpoint_every=8 trainer.compile=false device=cpu"
TRAIN = [sys.executable, "-m", "noeira_cli", "train"]


def same(a: object, b: object) -> bool:
    """Bit for bit, through nested dicts."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def outcome(folder: Path) -> dict:
    """All of a finished run that should not depend on the clock."""
    last = torch.load(folder / "checkpoints" / "last.pt", weights_only=True)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {
        "weights and state": last["state"],
        "best.pt": torch.load(folder / "checkpoints" / "best.pt", weights_only=True)["state"],
        "replay": (folder / "checkpoints" / last["replay"]["file"]).read_bytes(),
        "metrics": [{k: v for k, v in row.items() if k not in ("time", "steps_per_second")} for row in rows],
    }


def main(kills: int, seed: int, root: Path) -> bool:
    """Whether the two runs ended the same."""
    chance, broken, fallbacks, mid_save = random.Random(seed), root / "broken", 0, 0
    for index in range(kills):
        arguments = [f"resume={broken}"] if index else [*JOB.split(), f"run_dir={broken}", "total_steps=1e9"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([*TRAIN, *arguments], text=True, **pipes) as process:
            # One kill in five is timed from the end of its imports, and the rest from the start of training.
            said, mark = "", "device:" if index % 5 == 4 else "kernels:"
            while mark not in said:
                said += process.stdout.readline() or sys.exit(f"The run did not start:\n{said}")
            time.sleep(chance.uniform(0, 1))
            if process.poll() is not None:
                sys.exit(f"The run ended by itself:\n{said}{process.stdout.read()}")
            process.kill()
            fallbacks += "Falling back" in said + process.stdout.read()
        mid_save += any((broken / "checkpoints").glob(".*.partial"))
        print(f"kill {index + 1} of {kills}", end="\r", flush=True)

    files = (broken / "checkpoints").glob("*.pt")
    total = max(torch.load(file, weights_only=True)["progress"]["steps"] for file in files) + 400
    for arguments in ([f"resume={broken}"], [*JOB.split(), f"run_dir={root / 'unbroken'}"]):
        subprocess.run([*TRAIN, *arguments, f"total_steps={total}"], check=True, capture_output=True)
    print(f"{kills} kills over {total:,} steps: {mid_save} left a half-written file, {fallbacks} resumes fell back")
    ours, theirs = outcome(broken), outcome(root / "unbroken")
    for name in ours:
        print(f"{name}: {'identical' if same(ours[name], theirs[name]) else 'DIFFERENT'}")
    return same(ours, theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(flags.kills, flags.seed, Path(scratch)) else 1)
