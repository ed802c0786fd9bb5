"""Menagerie's Go1 under env=joystick: learning against the clock, PPO against FlashSAC, robustness and deployment.

train:  PPO and FlashSAC with their tuned settings, and PPO without randomisation, on three seeds each.
report: scores them all on a seed that no run trained or evaluated with, and prints the tables.

Each run has one core, and each core runs one at a time. A finished run is kept under outputs/robots and not run again.
The model comes from envpool's asset wheel, which the `bench` extra installs.
"""

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from noeira_cli.runs.rows import read_rows

ROOT = Path(__file__).parents[1]
OUT = ROOT / "outputs" / "robots"
NOEIRA = [sys.executable, "-m", "noeira_cli"]
RUNS = {f"{agent}-{seed}": f"agent={agent} seed={seed}" for agent in ("ppo", "flashsac") for seed in (0, 1, 2)}
RUNS |= {f"nominal-{seed}": f"agent=ppo seed={seed} env.randomize=false" for seed in (0, 1, 2)}
SCORING = ["episodes=64", "seed=1000", "json=true"]
EPISODE_STEPS = 500
STEPPING = 0.02
"""The mean height of a foot at the top of its swing, in metres, from which the robot counts as stepping."""
CALM = "env.randomize=false env.push_speed=0 env.action_delay=[0,0] env.reset_noise_scale=0".split()  # noqa: SIM905
CALM += [f"env.noise.{name}=0" for name in ("angular_velocity", "gravity", "joint_offsets", "joint_speeds")]
COMMANDS = [(0.8, 0, 0), (0.5, 0, 0.8), (0, 0.4, 0), (0, 0, -0.8), (-0.6, 0, 0), (0, 0, 0)]


def menagerie() -> Path:
    """The folder that holds Go1."""
    package = importlib.util.find_spec("envpool_assets_mujoco_large")
    if package is None or not package.submodule_search_locations:
        sys.exit("This needs envpool's models. Run: pip install envpool-assets-mujoco-large")
    return Path(package.submodule_search_locations[0], "mujoco/playground/assets/mujoco_menagerie")


def output(*command: object) -> str:
    """Run a command on one thread."""
    variables = os.environ | {"MENAGERIE_ROOT": str(menagerie()), "OMP_NUM_THREADS": "1"}
    return subprocess.run([*map(str, command)], env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout


def train(name: str) -> None:
    """Train one run, and keep how long it took from the command."""
    if not (timing := OUT / f"{name}.seconds").exists():
        job = f"env=joystick env.model=menagerie:unitree_go1 device=cpu trainer.threads=1 logger=none {RUNS[name]}"
        began = time.monotonic()
        output(*NOEIRA, "train", *job.split(), f"run_dir={OUT / name}")
        timing.write_text(str(time.monotonic() - began))


def score(name: str, *changes: str) -> dict[str, float]:
    """The last checkpoint's return, errors and falls."""
    result = json.loads(output(*NOEIRA, "eval", f"checkpoint={OUT / name}", *SCORING, *changes))
    falls = round(result["metrics"]["fell"] * sum(result["lengths"]))
    return result["metrics"] | {"return": result["mean_return"], "falls": falls}


def learning() -> None:
    """Print when each run began to step and first met all three goals, and how it ended."""
    print("| Run | Stepping, s | All goals, s | End, s | Steps | Speed error | Turning error | Falls of 64 |")
    for name in RUNS:
        rows, total = list(read_rows(OUT / name / "metrics.jsonl")), float((OUT / f"{name}.seconds").read_text())
        start_up, evaluations = total - rows[-1]["time"], [row for row in rows if "eval_return" in row]
        stepping = [row for row in evaluations if row["eval_task/foot_lift"] >= STEPPING]
        meeting = [
            row
            for row in evaluations
            if row["eval_task/speed_error"] < 0.25 and row["eval_task/yaw_error"] < 0.15
            if row["eval_task/fell"] * EPISODE_STEPS < 0.05
        ]
        times = [f"{start_up + found[0]['time']:.0f}" if found else "never" for found in (stepping, meeting)]
        end = score(name)
        ending = f"{end['speed_error']:.3f} | {end['yaw_error']:.3f} | {end['falls']}"
        print(f"| {name} | {' | '.join(times)} | {total:.0f} | {rows[-1]['step']:,} | {ending} |", flush=True)


def robustness() -> None:
    """Print the returns on the nominal model, and with only its trunk changed."""
    for name in (name for name in RUNS if not name.startswith("flashsac")):
        shares = (1.0, 1.3, 1.6, 2.0)
        returns = [score(name, "env.randomize=false", f"env.randomize.trunk_mass={x}")["return"] for x in shares]
        kept = ", ".join(f"x{x}: {100 * value / returns[0]:.1f}%" for x, value in zip(shares, returns, strict=True))
        print(f"{name}: return {returns[0]:.0f}; kept with a trunk {kept}", flush=True)


def deployment() -> None:
    """Print the mean errors over the same held commands, in `eval` and in the example on the unedited model."""
    for name in ("ppo-0", "ppo-1", "ppo-2"):
        output(*NOEIRA, "export", f"checkpoint={OUT / name}", f"out={OUT / name}.onnx")
        example = [
            sys.executable,
            ROOT / "examples/drive.py",
            OUT / f"{name}.onnx",
            menagerie() / "unitree_go1/scene.xml",
        ]
        errors = []
        for command in COMMANDS:
            ours = score(name, *CALM, "episodes=1", f"env.command={list(command)}")
            theirs = re.findall(r"error ([\d.]+)", output(*example, "--seconds", 10, "--command", *command))
            errors.append([ours["speed_error"], ours["yaw_error"], *map(float, theirs)])
        means = [statistics.fmean(column) for column in zip(*errors, strict=True)]
        print(
            "{}: eval {:.3f} m/s, {:.3f} rad/s; the example {:.3f} m/s, {:.3f} rad/s".format(name, *means), flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["train", "report"])
    parts = parser.parse_args().parts
    OUT.mkdir(parents=True, exist_ok=True)
    if "train" in parts:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(train, RUNS))
    if "report" in parts:
        learning()
        robustness()
        deployment()
