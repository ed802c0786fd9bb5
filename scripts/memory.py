"""Resident memory through a run, and the cost of its saves. It takes train's arguments. Linux only.

With none, it runs 1,000,000 steps with a small network, and a replay that is full at 200,000.
"""

import re
import sys
import tempfile
from pathlib import Path

from noeira_cli import load_config, train

LONG_RUN = (
    "total_steps=1e6 replay.capacity=2e5 network.hidden=[32,32] trainer.updates_per_step=4 trainer.eval_every=5e4"
)


def megabytes(field: str) -> float:
    """A line of this process's status."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


if __name__ == "__main__":
    samples = []
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        config = load_config([*(sys.argv[1:] or LONG_RUN.split()), f"run_dir={scratch}", "logger=none"])
        summary = train(config, lambda row: samples.append((row["step"], megabytes("VmRSS"), megabytes("VmHWM"))))
    print(f"{'step':>10} {'resident MB':>12} {'peak MB':>8}")
    for step, resident, peak in samples[:: -max(1, len(samples) // 10)][::-1]:
        print(f"{step:>10,} {resident:>12.0f} {peak:>8.0f}")
    print(f"peak after the last save: {megabytes('VmHWM'):.0f} MB")
    print("seconds:", ", ".join(f"{name} {value:.2f}" for name, value in summary["phase_seconds"].items()))
