"""What the tests share."""

import atexit
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from noeira_cli import evaluate, load_config, train
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import built_in_class, to_plain, validate
from noeira_cli.datasets.dataset import Dataset
from noeira_cli.errors import SILENT
from noeira_cli.job.dataset import source_for
from noeira_cli.job.env import place, reference_env, stepping_device
from noeira_cli.job.learner import build_learner
from noeira_cli.report.display import Display
from noeira_cli.settings import Settings
from noeira_cli.training.collector import Collector
from noeira_cli.training.engine import Engine

ROOT = Path(__file__).parents[1]
TASKS = ROOT / "tests" / "tasks.py"
AGENT_CLASSES = {name: pkgutil.resolve_name(built_in_class("agent", name)) for name in SearchPath().files("agent")}
AGENTS = [name for name, agent in AGENT_CLASSES.items() if agent.needs_dataset == "no"]
DATA_AGENTS = [name for name in AGENT_CLASSES if name not in AGENTS]
PENDULUM_DATA = Path(tempfile.gettempdir(), f"noeira-tests-{os.getpid()}.npz")
NOEIRA = [sys.executable, "-m", "noeira_cli"]

TINY = "device=cpu network.hidden=[16,16] env.num_envs=4 total_steps=240 trainer.log_every=40 trainer.eval_every=80"
TINY += " trainer.compile=false trainer.eval_episodes=2 trainer.checkpoint_every=80 env.max_episode_steps=13"
OFF_POLICY = "agent.batch_size=16 replay.capacity=150 trainer.learning_starts=40 trainer.updates_per_step=2"
OWN = {
    "crossq": f"{OFF_POLICY} network.actor_hidden=[16] agent.renorm_warm_up=10",
    "flashsac": f"{OFF_POLICY} network.actor_hidden=[8] network.widening=2 agent.atoms=11",
    "redq": f"{OFF_POLICY} agent.actor_delay=3",
    "tdmpc2": f"{OFF_POLICY} network.latent=8 network.encoder_hidden=[16] agent.num_samples=12 agent.num_elites=4"
    " agent.num_pi_trajs=2 agent.iterations=2 agent.horizon=2 agent.episodic=true",
    "bc": "agent.batch_size=16",
    "rlpd": f"{OFF_POLICY} agent.actor_delay=3 agent.critics=3",
    "ppo": "agent.bptt_horizon=6 agent.minibatch_size=12 agent.update_epochs=2",
}


def made_up_episodes(lengths, terminated=(), seed=0):
    """Transitions that fit the pendulum. The episodes numbered in `terminated` end so, and the rest are cut."""
    random, ends, count = np.random.default_rng(seed), np.cumsum(lengths), sum(lengths)
    states = random.normal(size=(count + len(lengths), 3)).astype(np.float32)
    rows = np.arange(count) + np.repeat(np.arange(len(lengths)), lengths)
    ending = np.isin(np.arange(count) + 1, ends[list(terminated)])
    arrays = {"obs": states[rows], "next_obs": states[rows + 1], "reward": random.normal(size=count).astype(np.float32)}
    arrays |= {"action": random.uniform(-2, 2, (count, 1)).astype(np.float32), "terminated": ending}
    return arrays | {"truncated": np.isin(np.arange(count) + 1, ends) & ~ending}


np.savez(PENDULUM_DATA, **made_up_episodes([13, 5, 13, 9, 13], terminated=[1, 3]))
atexit.register(PENDULUM_DATA.unlink, missing_ok=True)


def tiny(*more, agent="sac"):
    """Arguments for a run of a fraction of a second, with wrapping replay, resets and evaluations."""
    env = "cartpole" if agent in AGENTS and "discrete" in AGENT_CLASSES[agent].actions else "pendulum"
    chosen = [] if any(argument.startswith("env=") for argument in more) else [f"env={env}"]
    chosen += [f"dataset={PENDULUM_DATA}"] * (agent in DATA_AGENTS)
    return [*chosen, f"agent={agent}", *TINY.split(), *OWN.get(agent, OFF_POLICY).split(), *more]


def warm_up_from_zero(agent):
    """A schedule for the agent's main learning rate."""
    key = {"ppo": "learning_rate", "tdmpc2": "learning_rate", "flashsac": "lr", "bc": "actor_lr"}.get(
        agent, "critic_lr"
    )
    return f"agent.{key}=[[0,0],[100,3e-3]]"


def slow(*cases):
    """Cases for `parametrize` that only `make test-slow` runs."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def custom(name, file=TASKS):
    return ["env=custom", f"env.task={file}:{name}"]


def hosted(name):
    return ["env=gymnasium", f"env.entry_point={ROOT / 'tests' / 'hosted_envs.py'}:{name}"]


def run(arguments, **options):
    return train(load_config(arguments), **options)


def make_engine(arguments, device="cpu", way=None, reset=True):
    """A run's tensors, reset and ready to collect. `way` prepares each kernel."""
    config, device = validate(to_plain(load_config(arguments))), torch.device(device)
    env, physics = reference_env(config, config["env"]["num_envs"]), config["env"]["physics"]
    env = place(env, physics, stepping_device(env, physics, env.num_envs, device))
    dataset = config["dataset"] and Dataset(source_for("dataset", config["dataset"], True), env)
    collector = Collector(env, build_learner(config, env, None, device, dataset))
    engine = Engine(collector, Settings(**config["trainer"]), config["seed"], dataset=dataset)
    for name in engine.execution_modes if way else ():
        engine.kernels[name] = way(collector, engine.kernels[name])
    if reset:
        engine.learner.clear()
        engine.reset()
    return engine


def prepared_engine(arguments, device):
    """One whose kernels are compiled and captured as in a run."""
    engine = make_engine(arguments, device, reset=False)
    engine.prepare(240, Display(SILENT))
    engine.reset()
    return engine


def make_collector(arguments, device="cpu"):
    return make_engine(arguments, device).collector


def play(engine, iterations=45):
    """Far enough to pass the warm-up, the time limit and the end of the replay's ring. Returns all the state."""
    collector, updates = engine.collector, 0
    addresses = [tensor.data_ptr() for tensor in (*collector.parameters(), *collector.buffers())]
    for iteration in range(iterations):
        updates += engine.iterate(iteration, updates, engine.learner.learning_starts)
    assert addresses == [tensor.data_ptr() for tensor in (*collector.parameters(), *collector.buffers())]
    return collector.state_dict() | {
        f"bulk {index}": part for index, part in enumerate(engine.learner.replay_tensors())
    }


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
    assert_same(*(dict(enumerate([saved["state"], *saved["ranks"]])) for saved in (first, second)))
    assert first["progress"]["updates"] == second["progress"]["updates"] > 0
    replays = [Path(folder, "checkpoints", first["replay"]["file"]).read_bytes() for folder in (a, b)]
    assert replays[0] == replays[1]
    timeless = [[{**row, "time": 0, "steps_per_second": 0} for row in rows(folder)] for folder in (a, b)]
    assert timeless[0] == timeless[1]


def interrupt_at(step):
    """Sends this process a real signal, once the given step is logged."""
    return lambda row: row["step"] == step and os.kill(os.getpid(), signal.SIGUSR1)


def resumed_equals_whole(job):
    whole = run([*job, "run_dir=whole"])
    assert run([*job, "run_dir=parts"], should_stop=interrupt_at(40))["steps"] == 40
    assert run(["resume=parts", "trust=true"], should_stop=interrupt_at(200))["status"] == "stopped"
    assert run(["resume=parts", "trust=true"])["status"] == "done"
    assert_same_run("whole", "parts")
    assert evaluate("parts", episodes=2, trust=True, seed=0)["mean_return"] == whole["eval_return"]
    return whole


def spawn(*arguments, **options):
    return subprocess.Popen(
        [*NOEIRA, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


LSTM = "agent.use_rnn=true agent.rnn_size=8 agent.bptt_horizon=3 agent.batch_size=24"
PUFFER = (
    "agent.prio_alpha=0.8 agent.vtrace_rho_clip=1 agent.vtrace_c_clip=1 agent.vf_clip_coef=0.2 agent.optimizer=muon"
)
RNN = "agent.use_rnn=true agent.rnn_size=6 agent.bptt_horizon=2 agent.burn_in=1"
CNN = "network.convolutions=[[4,3,2],[4,2,1]] network.features=8 network.frame_stack=2 network.shift=1"
SECRET = [*custom("Secret"), "env.one_step=false"]
PAYLOAD = custom("Payload", ROOT / "examples/payload.py")
VARIANTS = {agent: tiny(warm_up_from_zero(agent), agent=agent) for agent in AGENT_CLASSES} | {
    "recurrent": tiny(*SECRET, *RNN.split(), "replay=prioritised", "replay.n_step=2"),
    "recurrent dqn": tiny(*custom("Doors"), *RNN.split(), agent="dqn"),
    "prioritised": tiny(
        "replay=prioritised", "replay.n_step=3", "network=layer_norm", "agent.alpha=[cosine,[0,1],[99,0]]"
    ),
    "dueling": tiny("replay=n_step", "agent.double=true", "agent.dueling=true", "network.dropout=0.1", agent="dqn"),
    "pufferlib": tiny("env=pendulum", *LSTM.split(), *PUFFER.split(), agent="ppo"),
    "chunks": tiny(*custom("Pair"), "agent.max_minibatch_size=4", "agent.cpu_offload=true", agent="ppo"),
    "tag": tiny(
        "env=tag", "env.catch_radius=1", "agent.bptt_horizon=3", "policies.runners.agent.use_rnn=true", agent="ppo"
    ),
    "groups": tiny(*SECRET, "replay=n_step", "network.normalize_obs=true"),
    "masks": tiny(*custom("Doors"), "replay=n_step", "agent.double=true", "network.normalize_obs=true", agent="dqn"),
    "pixels": tiny(*custom("Dot"), *CNN.split(), "replay=prioritised", "replay.n_step=2"),
    "masked pixels": tiny(*custom("Dot"), "env.discrete=true", *CNN.split(), agent="ppo"),
    "her": tiny(*custom("Bits"), "replay=her", agent="dqn"),
    "market": tiny(*custom("Market"), agent="ppo"),
}
"""Every agent, and between them every replay, network option and way of batching."""
ON_MJX = [*custom("Slider"), "env.physics=mjx"]


def cases(jobs):
    """The jobs' names as a test's parameters: `make test` runs the agents' own, and `make test-slow` the rest."""
    return [pytest.param(name, marks=() if name in AGENTS else pytest.mark.slow) for name in jobs]


def refusing_slurm(monkeypatch):
    """Puts an sbatch on the path that copies its script to submitted.sh, and then refuses it."""
    Path("bin").mkdir()
    for name in ("srun", "sbatch"):
        Path("bin", name).write_text('#!/bin/sh\ncp "$1" submitted.sh; echo "invalid partition" >&2; exit 1\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
