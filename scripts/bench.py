"""A job beside Stable-Baselines3, and the default one beside SBX too, on the same settings.

Each runs in a process of its own, and they take turns of equal steps while the others wait, so a
noisy machine slows all alike. Compiling, warm-up and evaluation are not timed. The floor is measured
in the same turns. With --late, the peer is a long run of the same job, resumed in a scratch folder.
"""

import argparse
import importlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX", "late": "noeira, late"}
STEPS = 100_000_000  # never reached
EARLY = 20_000  # where the turns start, beside a late run


class Job(NamedTuple):
    """One training job, as each library is told it."""

    arguments: str
    algorithm: str
    env_id: str
    num_envs: int
    settings: dict
    first_timed: int
    turn: int
    """For PPO, a whole number of batches."""
    peers: tuple[str, ...] = ("sb3",)


REPLAY = {"buffer_size": 1_000_000, "gamma": 0.99, "train_freq": 1, "policy_kwargs": {"net_arch": [256, 256]}}
ACTOR_CRITIC = REPLAY | {"learning_rate": 3e-4, "learning_starts": 10_000, "batch_size": 256, "tau": 0.005}
ACTOR_CRITIC |= {"gradient_steps": 32}
DQN = REPLAY | {"learning_rate": 5e-4, "learning_starts": 1_000, "batch_size": 128, "gradient_steps": 4, "n_steps": 3}
DQN |= {"target_update_interval": 256, "exploration_fraction": 10_000 / STEPS, "exploration_final_eps": 0.04}
PPO = {"n_steps": 64, "n_epochs": 10, "policy_kwargs": {"net_arch": [64, 64]}}
CHEETAH_PPO = {"batch_size": 256, "learning_rate": 3e-4, "gamma": 0.98, "gae_lambda": 0.92}
CHEETAH_PPO["policy_kwargs"] = PPO["policy_kwargs"] | {"log_std_init": -1}
CHEETAH = "HalfCheetah-v5", 32
JOBS = {
    "sac": Job("", "SAC", *CHEETAH, ACTOR_CRITIC | {"ent_coef": "auto_0.2"}, 11_000, 1_000, ("sb3", "sbx")),
    "td3": Job("agent=td3", "TD3", *CHEETAH, ACTOR_CRITIC, 11_000, 1_000),
    "dqn": Job("env=cartpole agent=dqn", "DQN", "CartPole-v1", 8, DQN, 4_000, 4_000),
    "ppo": Job("agent=ppo", "PPO", *CHEETAH, PPO | CHEETAH_PPO, 20_480, 20_480),
    "ppo_cartpole": Job(
        "env=cartpole agent=ppo env.num_envs=1024",
        *(
            "PPO",
            "CartPole-v1",
            1024,
            PPO | {"batch_size": 8_192, "learning_rate": 1e-3, "n_epochs": 4},
            131_072,
            131_072,
        ),
    ),
}


class Turns:
    """A worker's side: it reports a rate after each turn, and waits to be told to go on."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # the libraries' own output goes to the log
        self.step, self.began = 0, time.perf_counter()

    def reached(self, step: int) -> None:
        if step < self.job.first_timed or step // self.job.turn == self.step // self.job.turn:
            return
        rate = (step - self.step) / (time.perf_counter() - self.began)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(rate, peak, file=self.pipe, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self.step, self.began = step, time.perf_counter()


def work(job: Job, name: str, device: str, late: Path | None) -> None:
    """Train the job with one library."""
    turns = Turns(job._replace(first_timed=EARLY) if late else job)
    if name in ("noeira", "late"):
        from noeira_cli import load_config, train

        own = [f"resume={late}", "run_dir=resumed"] if name == "late" else job.arguments.split()
        quiet = ["trainer.eval_every=0", "trainer.checkpoint_every=0", f"trainer.log_every={job.turn}", "logger=none"]
        arguments = [*own, *quiet, f"total_steps={STEPS}", f"device={device}"]
        train(load_config(arguments), lambda row: turns.reached(row["step"]))
    else:
        model = peer(job, name, device)
        model.learn(STEPS, callback=lambda *_: turns.reached(model.num_timesteps) or True)


def peer(job: Job, name: str, device: str) -> Any:
    """The job as a model of Stable-Baselines3 or SBX."""
    import numpy as np
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import VecNormalize

    algorithm = getattr(importlib.import_module("sbx" if name == "sbx" else "stable_baselines3"), job.algorithm)
    env, settings = make_vec_env(job.env_id, job.num_envs, seed=0), dict(job.settings)
    if job.algorithm == "PPO":
        env = VecNormalize(env)
    if job.algorithm == "TD3":
        settings["action_noise"] = NormalActionNoise(np.zeros(6), np.full(6, 0.1))
    return algorithm("MlpPolicy", env, seed=0, device=device, **settings)


def help_seconds() -> float:
    """The median time of `noeira --help`."""
    times = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "noeira_cli", "--help"], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def spread(values: list[float], form: str) -> str:
    """The median and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_floor(flops: float, speeds: list[float], products: list[list[float]]) -> None:
    """Each round's speed as a share of the floor, at the faster of that round's two rates."""
    blas, own = (statistics.median(rates) / 1e9 for rates in zip(*products, strict=True))
    print(f"products: {flops / 1e9:.3g} GFLOP a step; {blas:.0f} GFLOP/s in BLAS, {own:.0f} in noeira's own")
    shares = [speed * flops / max(rates) for speed, rates in zip(speeds, products, strict=True)]
    print(f"share of the floor: {spread(shares, '.0%')}")


def compare(job: str, rounds: int, device: str, late: Path | None, folder: Path) -> None:
    """Start the workers one by one, then let them take turns."""
    from floor import Floor

    floor, products = Floor([*JOBS[job].arguments.split(), f"device={device}"]), []
    workers: dict[str, subprocess.Popen[str]] = {}

    def turn(name: str) -> tuple[float, float]:
        line = workers[name].stdout.readline()
        if not line:
            sys.exit(f"{name} failed:\n{(folder / name).read_text()[-2000:]}")
        rate, peak = map(float, line.split())
        return rate, peak

    rates: dict[str, list[float]] = {name: [] for name in ("noeira", *(["late"] if late else JOBS[job].peers))}
    peaks = {}
    try:
        for name in rates:
            print(f"warming up {name} ...", flush=True)
            command = [sys.executable, __file__, "--job", job, "--worker", name, "--device", device]
            command += ["--late", str(late.absolute())] if late else []
            with (folder / name).open("w") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                workers[name] = subprocess.Popen(command, cwd=folder, text=True, **pipes)
            turn(name)
        for index in range(rounds):
            time.sleep(0.3)
            products.append(floor.rates())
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
        ratio = spread(ratios, ".2f") if name in PEERS else ""
        print(f"{PEERS.get(name, name):18} {statistics.median(values):8.0f} {peaks[name] / 1e9:8.2f}  {ratio}")
    print_floor(floor.flops_per_step, rates["noeira"], products)
    print(f"noeira --help: {help_seconds():.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, default="sac")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--late", type=Path, metavar="RUN")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.worker:
        work(JOBS[flags.job], flags.worker, flags.device, flags.late)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(flags.job, flags.rounds, flags.device, flags.late, Path(scratch))
