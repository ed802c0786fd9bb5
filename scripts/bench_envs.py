"""Steps per second of each native task, beside Gymnasium's sync vector and EnvPool.

All take the same random actions and reset themselves, in interleaved turns. Only real transitions
count: EnvPool spends a step on each reset.
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable

import envpool
import gymnasium
import numpy as np
import torch

from noeira_cli import make_env
from noeira_cli.envs.physics.models import quiet

IDS = {
    "half_cheetah": "HalfCheetah-v5",
    "hopper": "Hopper-v5",
    "walker2d": "Walker2d-v5",
    "ant": "Ant-v5",
    "humanoid": "Humanoid-v5",
    "humanoid_v4": "Humanoid-v4",
    "swimmer": "Swimmer-v5",
    "reacher": "Reacher-v5",
    "inverted_pendulum": "InvertedPendulum-v5",
    "inverted_double_pendulum": "InvertedDoublePendulum-v5",
}


def rate(step: Callable[[np.ndarray], int], actions: np.ndarray, seconds: float) -> float:
    """`step` returns how many transitions it made."""
    time.sleep(0.05)  # the last turn's threads spin for a moment
    began, calls, made = time.perf_counter(), 0, 0
    while (elapsed := time.perf_counter() - began) < seconds:
        made += step(actions[calls % len(actions)])
        calls += 1
    return made / elapsed


def measure(name: str, count: int, rounds: int, seconds: float) -> str:
    """One row of the table."""
    ours = make_env(name, count, "mujoco")
    same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    vector = gymnasium.make_vec(IDS[name], count, vectorization_mode="sync", vector_kwargs=same_step)
    pool = envpool.make(IDS[name], env_type="gymnasium", num_envs=count, num_threads=os.cpu_count())
    ours.reset(seed=0), vector.reset(seed=0), pool.reset()
    space = ours.action_space
    actions = np.random.default_rng(0).uniform(space.low, space.high, (500, count, *space.shape)).astype(np.float32)
    steps = [
        lambda action: len(ours.step(torch.from_numpy(action)).reward),
        lambda action: len(vector.step(action)[1]),
        lambda action: int((pool.step(action.astype(np.float64))[4]["elapsed_step"] > 0).sum()),
    ]
    turns = [[rate(step, actions, seconds) for step in steps] for _ in range(rounds)]
    ratios = [statistics.median(turn[0] / turn[peer] for turn in turns) for peer in (1, 2)]
    return f"| {name} | {statistics.median(turn[0] for turn in turns):,.0f} | {ratios[0]:.1f}× | {ratios[1]:.2f}× |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(IDS))
    parser.add_argument("--num-envs", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5)
    flags = parser.parse_args()
    print("| task | steps/s | to Gymnasium | to EnvPool |\n|---|--:|--:|--:|")
    with quiet(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for task in flags.names:
            print(measure(task, flags.num_envs, flags.rounds, flags.seconds), flush=True)
