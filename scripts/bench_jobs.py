"""The jobs that bench.py compares. Run as a program, it is one of its workers, which trains a turn at a time."""

import argparse
import importlib
import itertools
import os
import resource
import sys
import time
from typing import Any, NamedTuple

STEPS = 100_000_000  # never reached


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
    "sac": Job("", "SAC", *CHEETAH, ACTOR_CRITIC | {"ent_coef": "auto_0.2"}, 11_000, 1_000, ("sb3", "sbx", "rltools")),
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


def work(job: Job, library: str, device: str, arguments: list[str]) -> None:
    """Train the job with one library. `arguments` describe it to noeira."""
    turns = Turns(job)
    if library == "noeira":
        from noeira_cli import load_config, train

        quiet = ["trainer.eval_every=0", "trainer.checkpoint_every=0", f"trainer.log_every={job.turn}", "logger=none"]
        arguments = [*arguments, *quiet, f"total_steps={STEPS}", f"device={device}", f"run_dir=run_{os.getpid()}"]
        train(load_config(arguments), lambda row: turns.reached(row["step"]))
    elif library == "rltools":
        state = rltools_sac(job)
        for step in itertools.count(1):
            state.step()
            turns.reached(step)
    else:
        model = peer(job, library, device)
        model.learn(STEPS, callback=lambda *_: turns.reached(model.num_timesteps) or True)


def rltools_sac(job: Job) -> Any:
    """The job in RLtools, with MKL on all cores. It steps one environment, and also updates once for each step."""
    os.environ.setdefault("MKL_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    import gymnasium
    import rltools

    settings = job.settings
    sizes = {"BATCH_SIZE": settings["batch_size"], "HIDDEN_DIM": settings["policy_kwargs"]["net_arch"][0]}
    return rltools.SAC(
        lambda: gymnasium.make(job.env_id),
        enable_evaluation=False,
        N_WARMUP_STEPS=settings["learning_starts"],
        STEP_LIMIT=STEPS,
        REPLAY_BUFFER_CAP=settings["buffer_size"],
        OPTIMIZER_ALPHA=settings["learning_rate"],
        **{f"{network}_{name}": size for network in ("ACTOR", "CRITIC") for name, size in sizes.items()},
    ).State(0)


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("library")
    parser.add_argument("device")
    parser.add_argument("first_timed", type=int)
    parser.add_argument("arguments", nargs="*")
    flags = parser.parse_args()
    work(JOBS[flags.job]._replace(first_timed=flags.first_timed), flags.library, flags.device, flags.arguments)
