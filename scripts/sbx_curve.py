"""Trains SBX's SAC on the default job's settings, and prints its learning curve as JSON: [[seconds, step, return]].

The seconds count from the start of the process, and leave out the evaluations.
"""

import argparse
import json
import math
import time

import psutil
from bench_jobs import JOBS, STEPS, peer

EVAL_EVERY, EVAL_EPISODES = 10_000, 5


def curve(env_id: str, steps: float, seconds: float) -> list[tuple[float, int, float]]:
    """Train until either limit."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    job = JOBS["sac"]._replace(env_id=env_id)
    model, eval_env = peer(job, "sbx", "cpu"), make_vec_env(env_id, EVAL_EPISODES, seed=1_000)
    points, began = [], psutil.Process().create_time()

    def after_step(*_: object) -> bool:
        nonlocal began
        step, elapsed = model.num_timesteps, time.time() - began
        goes_on = step < steps and elapsed < seconds
        if step % EVAL_EVERY < job.num_envs or not goes_on:
            points.append((elapsed, step, float(evaluate_policy(model, eval_env, EVAL_EPISODES)[0])))
            began = time.time() - elapsed
        return goes_on

    model.learn(STEPS, callback=after_step)
    return points


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_id")
    parser.add_argument("--steps", type=int, default=math.inf)
    parser.add_argument("--seconds", type=float, default=math.inf)
    flags = parser.parse_args()
    print(json.dumps(curve(flags.env_id, flags.steps, flags.seconds)))
