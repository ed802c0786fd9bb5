"""Runs the GPU-only tests, then times the default job on each physics back end, with and without graphs.

It needs no installed noeira, and stops starting new work when its time is up. The status is 0 only
if everything ran and passed.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
ENVIRONMENT.setdefault("NOEIRA_CACHE_DIR", str(ROOT / ".pytest_cache" / "compiled"))  # shared with the tests
# Physics, graphs, compiled. The slowest to start come last, so that running out of time costs least.
WAYS = [("mujoco", False, False), ("mujoco", True, False), ("mjx", False, False), ("mjx", True, False)]
WAYS += [("mujoco", True, True), ("mjx", True, True)]


def run(arguments: list[str], deadline: float, **options: object) -> subprocess.CompletedProcess | None:
    """None if it ran out of time."""
    try:
        limit = max(deadline - time.monotonic(), 0.01)
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=ENVIRONMENT, timeout=limit, **options)
    except subprocess.TimeoutExpired:
        return None


def speed(device: str, physics: str, graphs: bool, compiled: bool, steps: int, deadline: float) -> tuple[str, bool]:
    """The measured rate or what went wrong, and whether the run went as asked."""
    with tempfile.TemporaryDirectory() as folder:
        job = [f"device={device}", f"env.physics={physics}", f"trainer.cuda_graph={graphs}", f"run_dir={folder}"]
        job += [f"trainer.compile={compiled}", "trainer.learning_starts=320", f"total_steps={320 + steps}"]
        job += ["trainer.eval_episodes=1", "env.max_episode_steps=100", "logger=none"]
        result = run(["-m", "noeira_cli", "train", *job], deadline, capture_output=True, text=True)
        if result is None:
            return "out of time", False
        if result.returncode:
            return f"failed: {result.stderr.strip()[-400:]}", False
        summary = json.loads((Path(folder) / "summary.json").read_text())
    way = summary["kernels"]["update"]
    as_asked = ("graph" in way, "compiled" in way) == (graphs, compiled)
    text = f"{summary['steps_per_second']:7,.0f} steps/s  ({way}; {summary['compile_seconds']:.0f} s to prepare)"
    return text + ("" if as_asked else f"\n{result.stderr.strip()}"), as_asked


def main(minutes: float) -> int:
    """The exit status."""
    deadline = time.monotonic() + 60 * minutes
    sys.path.insert(0, str(ROOT))
    from noeira_cli.errors import UsageError
    from noeira_cli.training.devices import choose

    try:
        print("GPU:", choose("cuda")[1], flush=True)
    except UsageError as error:
        print(f"gpu-check needs a GPU. {error}", file=sys.stderr)
        return 2
    if importlib.util.find_spec("pytest") is None:
        print("The GPU tests need pytest. Run: pip install pytest", file=sys.stderr)
    tests = run(["-m", "pytest", "-v", "-m", "gpu", "tests/gpu"], min(deadline, time.monotonic() + 35 * minutes))
    passed = tests is not None and tests.returncode == 0
    print(f"GPU tests: {'passed' if passed else 'FAILED' if tests else 'out of time'}\n", flush=True)
    for physics, graphs, compiled in WAYS:
        text, as_asked = speed("cuda", physics, graphs, compiled, 3200 if graphs else 960, deadline)
        print(
            f"{physics:7} {'graphs' if graphs else 'no graphs':10} {'compiled' if compiled else '':9} {text}",
            flush=True,
        )
        passed &= as_asked
    return 0 if passed else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.5)
    sys.exit(main(parser.parse_args().minutes))
