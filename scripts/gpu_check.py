"""Checks noeira on a real GPU, with the most important answer first. It needs no installed noeira.

  job      the default job as users get it: its steps a second, and whether every kernel ran as asked
  graphs   the speeds of eager code, graphs, Inductor, generated kernels and any peers, and then the tests of graphs
  tiles    the generated update's time with each tiling, and then the tests of generated kernels
  sweep    native physics against MJX and Warp at several sizes, which decides the thresholds of env.physics=auto
  profile  the time by phase and by GPU function
  nccl     a compiled update, captured with NCCL's calls in it, on one rank

With no part named, it runs them all in this order. Each has its own time limit, and rewrites PART.json as
it learns more. Any key=value goes to the job. The status is 0 only if every part passed.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from gpu_check_parts import PARTS, Report  # noqa: E402

from noeira_cli.errors import UsageError  # noqa: E402


def run_part(name: str, options: argparse.Namespace, settings: list[str]) -> str:
    """Run one part in a process of its own, since a GPU's faults outlast an exception. Returns its status."""
    path = options.out / f"{name}.json"
    Report(path).update(status="starting")
    command = [sys.executable, __file__, name, *settings, "--inside", f"--out={options.out}"]
    command += [f"--minutes={options.minutes}", f"--seconds={options.seconds}", f"--sizes={options.sizes}"]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, start_new_session=True) as child:
        try:
            ending = f"crashed with status {child.wait(60 * options.minutes)}"
        except subprocess.TimeoutExpired:
            ending = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    report = Report(path, json.loads(path.read_text()))
    if report.found["status"] not in ("passed", "failed"):
        report.update(status=ending)
    return report.found["status"]


def inside(name: str, options: argparse.Namespace, settings: list[str]) -> None:
    """The work of one part's process."""
    deadline = time.monotonic() + 60 * options.minutes
    import torch

    report = Report(options.out / f"{name}.json")
    machine = {"gpu": torch.cuda.get_device_name(), "cpu_cores": os.cpu_count(), "torch": torch.__version__}
    report.update(status="running", settings=settings, **machine)
    report.update(status="passed" if PARTS[name](report, settings, options, deadline) else "failed")


def main() -> int:
    """The exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="PART | key=value")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check"), help="the folder for the results")
    parser.add_argument("--minutes", type=float, default=7.5, help="each part's limit")
    parser.add_argument("--seconds", type=float, default=5, help="how long each speed is measured")
    parser.add_argument("--sizes", default="2048,32,8192,512,4096,1024", help="the sweep's numbers of environments")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    settings = [word for word in options.words if "=" in word]
    names = [word for word in options.words if word not in settings] or list(PARTS)
    if unknown := set(names) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}. Choose from: {', '.join(PARTS)}")
    if options.inside:
        inside(names[0], options, settings)
        return 0

    from noeira_cli.system.devices import choose

    try:
        choose("cuda")
    except UsageError as error:
        print(f"gpu-check needs a GPU. {error} Without one, run make gpu-dry-run.", file=sys.stderr)
        return 2
    statuses = {}
    if importlib.util.find_spec("pytest") is None:
        statuses = dict.fromkeys({"graphs", "tiles", "nccl"}.intersection(names), "left out")
        for name in statuses:
            print(f"{name} is left out, because it needs pytest. Run: {sys.executable} -m pip install pytest")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a part's processes end with this one
    options.out.mkdir(parents=True, exist_ok=True)
    for name in (name for name in names if name not in statuses):
        print(f"== {name}", flush=True)
        statuses[name] = run_part(name, options, settings)
        print(f"== {name}: {statuses[name]} ({options.out / name}.json)\n", flush=True)
    return int(any(status != "passed" for status in statuses.values()))


if __name__ == "__main__":
    sys.exit(main())
