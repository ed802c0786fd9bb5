"""The default job beside Stable-Baselines3 and SBX, on the same settings.

Each runs in a process of its own, and they take turns of about 1,000 steps while the others wait,
so a noisy machine slows all three alike. Compiling, warm-up and evaluation are not timed.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX"}
LEARNING_STARTS, FIRST_TIMED, TURN = 10_000, 11_000, 1_000


class Turns:
    """A worker's side: it reports a rate after each turn, and waits to be told to go on."""

    def __init__(self) -> None:
        self.pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # the libraries' own output goes to the log
        self.step, self.began = 0, time.perf_counter()

    def reached(self, step: int) -> None:
        if step < FIRST_TIMED or step // TURN == self.step // TURN:
            return
        rate = (step - self.step) / (time.perf_counter() - self.began)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(rate, peak, file=self.pipe, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self.step, self.began = step, time.perf_counter()


def work(name: str, device: str) -> None:
    """Train the default job with one library."""
    turns = Turns()
    if name == "noeira":
        from noeira_cli import load_config, train

        train(
            load_config(["trainer.eval_every=0", "logger=none", f"device={device}"]),
            lambda row: turns.reached(row["step"]),
        )
        return

    from stable_baselines3.common.env_util import make_vec_env

    if name == "sbx":
        from sbx import SAC
    else:
        from stable_baselines3 import SAC
    model = SAC(
        "MlpPolicy",
        make_vec_env("HalfCheetah-v5", 32, seed=0),
        learning_rate=3e-4,
        buffer_size=1_000_000,
        learning_starts=LEARNING_STARTS,
        batch_size=256,
        tau=0.005,
        gamma=0.99,
        train_freq=1,
        gradient_steps=32,
        ent_coef="auto_0.2",
        policy_kwargs={"net_arch": [256, 256]},
        seed=0,
        device=device,
    )
    model.learn(600_000, callback=lambda *_: turns.reached(model.num_timesteps) or True)


def help_seconds() -> float:
    """The median time of `noeira --help`."""
    times = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "noeira_cli", "--help"], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def compare(rounds: int, device: str, folder: Path) -> None:
    """Start the workers one by one, then let them take turns."""
    workers: dict[str, subprocess.Popen[str]] = {}

    def turn(name: str) -> tuple[float, float]:
        line = workers[name].stdout.readline()
        if not line:
            sys.exit(f"{name} failed:\n{(folder / name).read_text()[-2000:]}")
        rate, peak = map(float, line.split())
        return rate, peak

    rates: dict[str, list[float]] = {name: [] for name in ("noeira", *PEERS)}
    peaks = {}
    try:
        for name in rates:
            print(f"warming up {name} ...", flush=True)
            command = [sys.executable, __file__, "--worker", name, "--device", device]
            with (folder / name).open("w") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                workers[name] = subprocess.Popen(command, cwd=folder, text=True, **pipes)
            turn(name)
        for index in range(rounds):
            for name, worker in workers.items():
                time.sleep(0.3)  # idle threads spin for a moment before they sleep
                print(file=worker.stdin, flush=True)
                rate, peaks[name] = turn(name)
                rates[name].append(rate)
            print(f"round {index + 1}:", *(f"{name} {values[-1]:.0f}" for name, values in rates.items()), flush=True)
    finally:
        for worker in workers.values():
            worker.kill()
            worker.wait()

    print(f"\n{'':18} {'steps/s':>8} {'peak GB':>8}  noeira's ratio: median (range)")
    for name, values in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates["noeira"], values, strict=True)]
        ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})" if name in PEERS else ""
        print(f"{PEERS.get(name, name):18} {statistics.median(values):8.0f} {peaks[name] / 1e9:8.2f}  {ratio}")
    print(f"noeira --help: {help_seconds():.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.worker:
        work(flags.worker, flags.device)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(flags.rounds, flags.device, Path(scratch))
