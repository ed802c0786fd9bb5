"""Trains SBX's SAC on the default job's settings, and prints its learning curve as JSON: [[seconds, step, return]].

The seconds count from the start of the process, and leave out the evaluations.
"""

import argparse
import json
import math
import time

import psutil
from bench_jobs import JOBS, STEPS, Job, peer

EVAL_EVERY, EVAL_EPISODES = 10_000, 5


def sac_job(env_id: str, paper: bool, size: int) -> Job:
    """The default job, or that of `experiment=paper` on HalfCheetah. `size` is the batch's and both layers'."""
    job = JOBS["sac"]._replace(env_id=env_id)
    settings = job.settings | {"batch_size": size, "policy_kwargs": {"net_arch": [size, size]}}
    if paper:
        return job._replace(num_envs=1, settings=settings | {"gradient_steps": 1, "ent_coef": "auto_1.0"})
    return job._replace(settings=settings)


def curve(job: Job, steps: float, seconds: float) -> list[tuple[float, int, float]]:
    """Train until either limit."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    model, eval_env = peer(job, "sbx", "cpu"), make_vec_env(job.env_id, EVAL_EPISODES, seed=1_000)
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
    parser.add_argument("--paper", action="store_true", help="one environment, and a temperature that starts at 1")
    parser.add_argument("--size", type=int, default=256, help="of the batch and of both layers")
    flags = parser.parse_args()
    print(json.dumps(curve(sac_job(flags.env_id, flags.paper, flags.size), flags.steps, flags.seconds)))
