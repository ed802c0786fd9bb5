"""Learning curves against wall-clock time: experiment=fast beside SBX, for the time T that SBX takes for 100,000 steps.

budget: measures T, on every core. That run is also SBX's curve on HalfCheetah.
gym:    three seeds on each Gymnasium task, and SBX on the other four.
dmc:    one seed on each DeepMind Control task, until it reaches its goal.
race:   the three small trunks, on seeds that the others do not use.
report: prints the tables, and draws docs/images/fast.png.

After `budget`, each core runs one job at a time. A finished curve is kept under outputs/curves and not run again.
"""

import argparse
import json
import os
import queue
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from noeira_cli.runs.rows import read_rows

ROOT = Path(__file__).parents[1]
OUT = ROOT / "outputs" / "curves"
SEEDS, RACE_SEED = (0, 1, 2), 10
GYM = {
    "half_cheetah": ("HalfCheetah-v5", 8_500),
    "hopper": ("Hopper-v5", 3_000),
    "walker2d": ("Walker2d-v5", 4_500),
    "ant": ("Ant-v5", 4_500),
    "humanoid": ("Humanoid-v5", 3_000),
}
DMC = {"walker-walk": 900, "cheetah-run": 650, "finger-spin": 800, "cartpole-swingup": 850}
TRUNKS = {  # a cheaper trunk makes more updates, so that all three take about as long
    "wide": "trainer.updates_per_step=2 network.hidden=[128] network.actor_hidden=[64] network.widening=2",
    "narrow": "trainer.updates_per_step=3 network.hidden=[64] network.actor_hidden=[64] network.widening=4",
    "plain": "trainer.updates_per_step=4 network.hidden=[128,128] network.actor_hidden=[64,64] network.widening=null",
}
RACE_TASKS, RACE_STEPS = ("half_cheetah", "hopper"), 300_000

Curve = list[tuple[float, int, float]]
"""Each evaluation's seconds since the command, step and return."""


def ours(arguments: str, pin: list[str]) -> Curve:
    """Run the recipe to its end, after a short run that fills the cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*pin, sys.executable, "-m", "noeira_cli", "train", "experiment=fast", *arguments.split()]
        command += ["device=cpu", "logger=none"]
        if arguments.endswith(f"seed={SEEDS[0]}"):
            warm_up = [f"run_dir={folder}/warm", "trainer.max_minutes=0.001", "trainer.compile=true"]
            subprocess.run([*command, *warm_up], stdout=subprocess.DEVNULL, check=True)
        began, curve, status = time.monotonic(), [], None
        with subprocess.Popen([*command, f"run_dir={folder}/run"], stdout=subprocess.DEVNULL) as run:
            while status is None:
                time.sleep(1)
                status, seconds = run.poll(), time.monotonic() - began
                rows = [row for row in read_rows(Path(folder, "run", "metrics.jsonl")) if "eval_return" in row]
                curve += [(seconds, row["step"], row["eval_return"]) for row in rows[len(curve) :]]
    if status:
        raise subprocess.CalledProcessError(status, command)
    return curve


def sbx(arguments: str, pin: list[str]) -> Curve:
    """Run sbx_curve.py."""
    return json.loads(
        subprocess.check_output([*pin, sys.executable, ROOT / "scripts/sbx_curve.py", *arguments.split()])
    )


def saved(name: str) -> Curve:
    """Read a finished curve."""
    return json.loads((OUT / f"{name}.json").read_text())


def budget() -> float:
    """T, in seconds."""
    return saved("sbx-half_cheetah")[-1][0]


def jobs(what: str) -> dict[str, str]:
    """Each curve's name and arguments."""
    if what == "budget":
        return {"sbx-half_cheetah": "HalfCheetah-v5 --steps 100000"}
    if what == "dmc":
        return {f"{task}-0": f"env=dmc env.id={task} trainer.stop_at_return={DMC[task]} seed=0" for task in DMC}
    if what == "race":
        common = f"total_steps={RACE_STEPS} agent.tau=0.1 seed={RACE_SEED}"
        return {f"{task}-{trunk}": f"env={task} {TRUNKS[trunk]} {common}" for task in RACE_TASKS for trunk in TRUNKS}
    runs = {f"{task}-{seed}": f"env={task} seed={seed}" for seed in SEEDS for task in reversed(GYM)}
    return runs | {f"sbx-{task}": f"{env_id} --seconds {budget()}" for task, (env_id, _) in GYM.items()}


def run_all(wanted: dict[str, str], places: list[list[str]]) -> None:
    """Run the missing curves. Each of `places` is the command prefix that pins a job to its cores."""
    free: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
    for pin in places:
        free.put(pin)

    def run(name: str) -> None:
        pin = free.get()
        try:
            if not (file := OUT / f"{name}.json").exists():
                file.write_text(json.dumps((sbx if name.startswith("sbx") else ours)(wanted[name], pin)))
                print(name, "ends at {:.0f} s, step {:,}, return {:,.0f}".format(*saved(name)[-1]), flush=True)
        finally:
            free.put(pin)

    OUT.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(places)) as pool:
        list(pool.map(run, wanted))


def best_in_time(curve: Curve) -> float:
    """The best evaluation within T."""
    return max(score for seconds, _, score in curve if seconds <= budget())


def cell(values: list[float]) -> str:
    """The median, and each seed's value."""
    shown = ["never" if value == float("inf") else f"{value:,.0f}" for value in (statistics.median(values), *values)]
    return f"**{shown[0]}**" + (f" ({'; '.join(shown[1:])})" if len(values) > 1 else "")


def print_tables() -> None:
    """Print a Markdown row for each task, and for each entry of the race."""
    print(f"T = {budget():.0f} s")
    print("| Task | Goal | Best within T | Seconds to the goal | Final | Seconds to the end | SBX's best |")
    for task, goal in ({task: goal for task, (_, goal) in GYM.items()} | DMC).items():
        curves = [saved(f"{task}-{seed}") for seed in (SEEDS if task in GYM else SEEDS[:1])]
        reached = [next((seconds for seconds, _, score in one if score >= goal), float("inf")) for one in curves]
        columns = [list(map(best_in_time, curves)), reached, *([one[-1][part] for one in curves] for part in (2, 0))]
        peer = f"{max(score for _, _, score in saved(f'sbx-{task}')):,.0f}" if task in GYM else ""
        print(f"| `{task}` | {goal:,} | {' | '.join(map(cell, columns))} | {peer} |")
    for name in jobs("race"):
        if (OUT / f"{name}.json").exists():
            print(f"| {name} | {saved(name)[-1][2]:,.0f} in {saved(name)[-1][0]:.0f} s |")


def draw(file: Path) -> None:
    """Plot every seed's curve, and SBX's."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 2.8), layout="constrained")
    for axes, (task, (env_id, _)) in zip(figure.subplots(1, len(GYM)), GYM.items(), strict=True):
        lines = {f"{task}-{seed}": ("C0", "noeira, 3 seeds" * (seed == SEEDS[0])) for seed in SEEDS}
        for name, (colour, label) in (lines | {f"sbx-{task}": ("C1", "SBX's SAC")}).items():
            seconds, _, scores = zip(*saved(name), strict=True)
            axes.plot([second / 60 for second in seconds], scores, colour, linewidth=1.2, label=label)
        axes.set(title=env_id, xlabel="minutes from the command", xlim=(0, budget() / 60))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("evaluation return")
    figure.axes[0].legend(frameon=False, loc="lower right")
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="+", choices=["budget", "gym", "dmc", "race", "report"])
    for step in parser.parse_args().steps:
        if step == "report":
            print_tables()
            draw(ROOT / "docs" / "images" / "fast.png")
        else:
            cores = [["taskset", "--cpu-list", str(core)] for core in os.sched_getaffinity(0)]
            run_all(jobs(step), [[]] if step == "budget" else cores)
