"""Makes Hopper and HalfCheetah datasets by D4RL's recipe (Fu et al., 2020). They are ours, and not D4RL's files.

SAC trains until a medium score, and then on until an expert's. TASK-medium-replay is the run as it stood at the first.
TASK-medium.npz and TASK-expert.npz are episodes sampled from its policy at each. What exists already is kept.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from result_cases import DATASETS, SCORES, TEACHER

SEED, EPISODES = 10, 1000


def noeira(*arguments: object) -> None:
    """Run a command, and stop if it fails."""
    subprocess.run([sys.executable, "-m", "noeira_cli", *map(str, arguments)], check=True)


def make(task: str, folder: Path) -> None:
    """Write the task's three datasets."""
    teacher = folder / f"{task}-teacher"
    for level, score in SCORES[task].items():
        if not (file := folder / f"{task}-{level}.npz").exists():
            job = [f"env={task}", *TEACHER.split(), f"seed={SEED}", "device=cpu", "trainer.threads=1", "logger=none"]
            noeira("train", *job, f"trainer.stop_at_return={score}", f"run_dir={teacher}", "resume=auto")
            if level == "medium":
                shutil.copytree(teacher, folder / f"{task}-medium-replay", dirs_exist_ok=True)
            noeira("eval", f"checkpoint={teacher}", f"episodes={EPISODES}", "sample=true", f"record={file}")


def main() -> None:
    """Make the datasets of the tasks that are named, or of both."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(SCORES), default=list(SCORES))
    parser.add_argument("--out", type=Path, default=Path(DATASETS))
    flags = parser.parse_args()
    for task in flags.tasks:
        make(task, flags.out)


if __name__ == "__main__":
    main()
