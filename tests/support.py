"""What the tests share."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from noeira_cli import load_config, train
from noeira_cli.config import build
from noeira_cli.config.compose import Sources, options
from noeira_cli.config.validate import to_plain, validate
from noeira_cli.training.collector import Collector
from noeira_cli.training.learner import Learner

ROOT = Path(__file__).parents[1]
TASKS = ROOT / "tests" / "tasks.py"
AGENTS = options("agent", Sources())
NOEIRA = [sys.executable, "-m", "noeira_cli"]

TINY = "device=cpu network.hidden=[16,16] agent.batch_size=16 replay.capacity=150 env.num_envs=4 total_steps=240"
TINY += " trainer.learning_starts=40 trainer.updates_per_step=2 trainer.log_every=40 trainer.eval_every=80"
TINY += " trainer.compile=false trainer.eval_episodes=2 trainer.checkpoint_every=80 env.max_episode_steps=13"


def tiny(*more, agent="sac"):
    """Arguments for a run of a fraction of a second, with wrapping replay, resets and evaluations."""
    env = "cartpole" if build.built_in_agents()[agent].discrete else "pendulum"
    chosen = [] if any(argument.startswith("env=") for argument in more) else [f"env={env}"]
    return [*chosen, f"agent={agent}", *TINY.split(), *more]


def custom(name, file=TASKS):
    return ["env=custom", f"env.task={file}:{name}"]


def run(arguments, **options):
    return train(load_config(arguments), **options)


def make_collector(arguments, device="cpu"):
    """A run's tensors, reset and ready to collect."""
    config, device = validate(to_plain(load_config(arguments))), torch.device(device)
    env = build.reference_env(config, config["env"]["num_envs"])
    env = build.place(env, config["env"]["physics"], device, print)
    agent = build.build_agent(config, env.observation_space, env.action_space, None)
    learner = Learner(agent, build.build_replay(config, env, device), config["trainer"]["precision"]).to(device)
    collector = Collector(env, learner, config["trainer"]["learning_starts"])
    env.reset(0)
    collector.synchronise()
    return collector


def last(folder, name="last.pt"):
    return torch.load(Path(folder) / "checkpoints" / name, weights_only=True)


def rows(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def assert_same(a, b, where="state"):
    """Bit for bit, through nested dicts."""
    if isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_same(a[key], b[key], f"{where}.{key}")
    else:
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b, where


def assert_same_run(a, b):
    first, second = last(a), last(b)
    assert_same(first["state"], second["state"])
    assert first["progress"]["updates"] == second["progress"]["updates"] > 0
    replays = [Path(folder, "checkpoints", first["replay"]["file"]).read_bytes() for folder in (a, b)]
    assert replays[0] == replays[1]
    timeless = [[{**row, "time": 0, "steps_per_second": 0} for row in rows(folder)] for folder in (a, b)]
    assert timeless[0] == timeless[1]


def spawn(*arguments, **options):
    return subprocess.Popen(
        [*NOEIRA, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
