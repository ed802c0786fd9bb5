"""Benchmarks on other projects' environments. They need: pip install minatar mpe2 pygame-ce

workers:    eight environments that each sleep 50 ms, in one process and in eight workers.
masks:      DQN and PPO on Taxi, with a count of illegal actions.
her:        DQN on Stable-Baselines3's bit flipping, with 20 bits, with hindsight goals and without.
pixels:     PPO on MinAtar's Breakout, and then Stable-Baselines3's speed on the same settings.
memory:     a replay of 84 x 84 x 3 frames: its estimate, and the memory that filling it takes.
spread:     PPO on MPE2's simple_spread, against random play.
pursuit:    the same on PettingZoo's pursuit.
"""

import argparse
import contextlib
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import psutil
import torch

from noeira_cli import evaluate, load_config, make_env, train
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.job.env import reference_env
from noeira_cli.job.memory import estimate

SEEDS = (0, 1, 2)
PIXEL_ENVS, PIXEL_HORIZON, PIXEL_MINIBATCH, PIXEL_EPOCHS, PIXEL_RATE, PIXEL_ENTROPY = 64, 32, 256, 4, 1e-3, 0.01


def run(arguments: str, should_stop: Callable[[dict], bool] | None = None, **options: Any) -> dict[str, Any]:
    """Train in a scratch folder."""
    with tempfile.TemporaryDirectory() as folder:
        return train(load_config([*arguments.split(), "logger=none", f"run_dir={folder}/run"]), should_stop, **options)


class Sleepy(gymnasium.Wrapper):
    """Takes 50 ms for a step."""

    def step(self, action: Any) -> Any:
        time.sleep(0.05)
        return super().step(action)


def sleepy() -> gymnasium.Env:
    """A slow pendulum."""
    return Sleepy(gymnasium.make("Pendulum-v1"))


def workers() -> list[str]:
    """Steps a second with random actions, and in training runs without their start and evaluation."""

    def stepping(count: int) -> float:
        with contextlib.closing(make_env("gymnasium", 8, entry_point=f"{__file__}:sleepy", workers=count)) as env:
            env.reset(0)
            return 8 * 50 / timeit.timeit(lambda: env.step(env.random_action()), number=50)

    def training(count: int) -> float:
        job = "env=gymnasium agent=ppo agent.bptt_horizon=16 total_steps=512 env.max_episode_steps=8"
        return run(f"{job} trainer.eval_episodes=1 env.workers={count}", env=sleepy)["steps_per_second"]

    speeds = {one.__name__: (one(0), one(8)) for one in (stepping, training)}
    return [
        f"{name}: {alone:.1f} steps/s in one process, {shared:.1f} with 8 workers: {shared / alone:.2f}x"
        for name, (alone, shared) in speeds.items()
    ]


class CountsIllegal(gymnasium.Wrapper):
    """Counts the actions that the environment's own mask forbade."""

    illegal = 0

    def reset(self, **arguments: Any) -> Any:
        obs, self.info = super().reset(**arguments)
        return obs, self.info

    def step(self, action: Any) -> Any:
        CountsIllegal.illegal += not self.info["action_mask"][action]
        *outcome, self.info = super().step(action)
        return *outcome, self.info


def masks() -> list[str]:
    """The best possible mean return is about 8."""
    jobs = {
        "dqn": "network.hidden=[64] agent.gamma=0.9 agent.critic_lr=1e-3 trainer.updates_per_step=2 total_steps=15e4",
        "ppo": "network.normalize_obs=false agent.ent_coef=0.01 agent.learning_rate=3e-3 total_steps=500_000",
    }
    lines = []
    for agent, settings in jobs.items():
        job = f"env=gymnasium agent={agent} {settings} trainer.eval_every=0 trainer.eval_episodes=100"
        results = [run(f"{job} seed={seed}", env=lambda: CountsIllegal(gymnasium.make("Taxi-v4"))) for seed in SEEDS]
        lines.append(f"{agent}: returns {[round(one['eval_return'], 2) for one in results]}")
    return [*lines, f"illegal actions: {CountsIllegal.illegal}"]


def her() -> list[str]:
    """The final success rate over 100 episodes."""
    job = "env.entry_point=stable_baselines3.common.envs:BitFlippingEnv env.kwargs.n_bits=20 agent=dqn agent.gamma=0.9"
    job += " agent.critic_lr=1e-3 network.hidden=[256] trainer.updates_per_step=4 total_steps=100_000"
    job += " trainer.eval_every=0 trainer.eval_episodes=100"
    return [
        f"replay={replay}: {[run(f'{job} replay={replay} seed={seed}')['eval_success_rate'] for seed in SEEDS]}"
        for replay in ("her", "uniform")
    ]


def breakout() -> gymnasium.Env:
    """MinAtar's Breakout, with its three useful actions."""
    from minatar.gym import BaseEnv

    return gymnasium.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 2_500)


def pixels() -> list[str]:
    """Each seed trains until an evaluation of 50 episodes reaches 10, for at most 20 minutes."""
    job = f"env=gymnasium env.num_envs={PIXEL_ENVS} agent=ppo network=cnn network.hidden=[] total_steps=5_000_000"
    job += f" agent.bptt_horizon={PIXEL_HORIZON} agent.minibatch_size={PIXEL_MINIBATCH} agent.ent_coef={PIXEL_ENTROPY}"
    job += f" agent.update_epochs={PIXEL_EPOCHS} agent.learning_rate={PIXEL_RATE} agent.normalize_reward=false"
    job += " trainer.eval_every=100_000 trainer.eval_episodes=50 trainer.stop_at_return=10 trainer.max_minutes=20"
    lines = []
    for seed in SEEDS:
        result = run(f"{job} seed={seed}", env=breakout)
        ours, theirs = result["steps_per_second"], _sb3_on_breakout()
        lines.append(
            f"seed {seed}: {result['eval_return']:.1f} at step {result['steps']:,}, in {result['seconds']:.0f} s; "
            f"{ours:,.0f} steps/s to Stable-Baselines3's {theirs:,.0f}: {ours / theirs:.2f}x"
        )
    return lines


def _sb3_on_breakout() -> float:
    from stable_baselines3 import PPO
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Features(BaseFeaturesExtractor):
        def __init__(self, space: gymnasium.Space) -> None:
            super().__init__(space, 128)
            nn = torch.nn
            self.layers = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 128), nn.ReLU())

        def forward(self, obs: torch.Tensor) -> torch.Tensor:
            return self.layers(obs.permute(0, 3, 1, 2))

    settings = {"n_steps": PIXEL_HORIZON, "batch_size": PIXEL_MINIBATCH, "n_epochs": PIXEL_EPOCHS}
    settings |= {"learning_rate": PIXEL_RATE, "ent_coef": PIXEL_ENTROPY}
    policy = {"features_extractor_class": Features, "net_arch": []}
    model = PPO("MlpPolicy", DummyVecEnv([breakout] * PIXEL_ENVS), policy_kwargs=policy, device="cpu", **settings)
    batch = PIXEL_ENVS * PIXEL_HORIZON
    model.learn(2 * batch)
    began = time.perf_counter()
    model.learn(30 * batch)
    return 30 * batch / (time.perf_counter() - began)


class Noise(gymnasium.Env):
    """Large pictures, and nothing to learn."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action: Any) -> Any:
        return np.full((84, 84, 3), self.np_random.integers(256), np.uint8), 0.0, False, False, {}


def memory() -> list[str]:
    """The growth of the process from before the run to its first updates, with the replay gone round."""
    job = f"env.entry_point={__file__}:Noise env.max_episode_steps=100 agent=dqn network.frame_stack=3"
    job += " total_steps=115_040 trainer.learning_starts=115_000 trainer.log_every=115_032 trainer.eval_every=0"

    def estimated(capacity: int) -> float:
        config = resolve([*job.split(), f"replay.capacity={capacity}"], SearchPath())
        return sum(estimate(config, reference_env(config, 1), None, torch.device("cpu"))[torch.device("cpu")].values())

    million, small, sizes = estimated(1_000_000), estimated(100_000), [psutil.Process().memory_info().rss]
    job += " replay.capacity=100_000 trainer.checkpoint_every=0"
    run(job, lambda _: bool(sizes.append(psutil.Process().memory_info().rss)))
    return [
        f"1,000,000 transitions: estimated at {million / 1e9:.2f} GB",
        f"100,000 transitions: estimated at {small / 1e9:.2f} GB, and took {(max(sizes) - sizes[0]) / 1e9:.2f} GB",
    ]


def against_random(entry_point: str, settings: str, episodes: int, **kwargs: int) -> list[str]:
    """An agent's mean return in a PettingZoo environment, after PPO and with random actions."""
    env = make_env("pettingzoo", 8, entry_point=entry_point, kwargs=kwargs)

    class Random(torch.nn.Module):
        def forward(self, obs: torch.Tensor) -> torch.Tensor:
            return env.random_action()

    job = f"env=pettingzoo env.entry_point={entry_point} agent=ppo {settings} trainer.eval_every=0"
    job += "".join(f" env.kwargs.{key}={value}" for key, value in kwargs.items())
    scores = [run(f"{job} trainer.eval_episodes={episodes} seed={seed}")["eval_return"] for seed in SEEDS]
    random = evaluate(Random(), episodes, env=env)["mean_return"]
    return [f"trained: {[round(score, 1) for score in scores]}; random: {random:.1f}"]


def spread() -> list[str]:
    """Three agents cover three landmarks."""
    return against_random("mpe2.simple_spread_v4:parallel_env", "total_steps=100_000 agent.gamma=0.9", 200)


def pursuit() -> list[str]:
    """Four pursuers surround four evaders, on a small board."""
    size = {"x_size": 8, "y_size": 8, "n_pursuers": 4, "n_evaders": 4, "max_cycles": 100}
    job = "total_steps=100_000 agent.gamma=0.95"
    return against_random("pettingzoo.sisl.pursuit_v6:parallel_env", job, 50, **size)


if __name__ == "__main__":
    benchmarks = {one.__name__: one for one in (workers, masks, her, pixels, memory, spread, pursuit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    flags = parser.parse_args()
    SEEDS = flags.seeds
    results = {name: benchmarks[name]() for name in flags.names}
    print(*(f"{name}: {line}" for name, lines in results.items() for line in lines), sep="\n")
