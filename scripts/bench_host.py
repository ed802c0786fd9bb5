"""What the host spends on a step when the learner is on a GPU, beside bare physics. It needs no GPU.

The host's side is the engine's own step, compiled as in a long run: its streams and timers, the physics, rewards,
observations, resets and statistics. Acting, storing, updates and transfers are the GPU's work, and are left out.
Bare physics is `mujoco.batch` on as many threads. Both take the same actions from the same states, in turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from mujoco import batch

from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.envs.physics.models import quiet
from noeira_cli.errors import SILENT
from noeira_cli.job.build import built
from noeira_cli.report.display import Display
from noeira_cli.training.engine import Engine

Clock = Callable[[], float]


def time_the_host(engine: Engine, actions: torch.Tensor, first: int, clock: Clock) -> float:
    """Take the steps, and return their seconds."""
    command, began = engine.collector.command.numpy(), clock()
    for iteration, action in enumerate(actions.numpy(), first):
        command[:] = action  # as the download does
        engine.collect(iteration)
    return clock() - began


def time_bare_physics(engine: Engine, bare: batch.Batch, states: list[np.ndarray], clock: Clock) -> float:
    """Step from each of the states, which hold the controls too."""
    substeps, spent = engine.collector.env.task.frame_skip, 0.0
    with quiet():
        for state in states:
            bare.state[:] = state
            began = clock()
            bare.step(nstep=substeps)
            spent += clock() - began
    return spent


def measure(name: str, flags: argparse.Namespace) -> str:
    """One row of the table."""
    job = f"env={name} env.num_envs={flags.num_envs} device=cpu trainer.compile=true network.hidden=[16]"
    clock = time.process_time if flags.cpu_time else time.perf_counter
    with built(resolve(job.split(), SearchPath()), Display(SILENT)) as (resolved, engine, _):
        engine.prepare(0, Display(SILENT))
        assert engine.execution_modes["step"] == "compiled"
        engine.random_until, engine.kernels["act"], engine.kernels["store"] = 0, lambda: None, lambda: None
        env, turns = engine.collector.env, []
        bare = batch.Batch(env.task.model, env.num_envs, min(resolved.machine.physics_threads, env.num_envs))
        for _ in range(flags.rounds):
            actions, states = torch.stack([env.random_action() for _ in range(flags.steps)]), []
            engine.reset()
            for iteration, action in enumerate(actions):  # an untimed pass finds the states that the steps start from
                env.task.physics.ctrl.copy_(action)
                states.append(env.task.physics._batch.state.copy())
                time_the_host(engine, action[None], iteration, clock)
            engine.reset()
            turns.append((time_the_host(engine, actions, 0, clock), time_bare_physics(engine, bare, states, clock)))
    ratios = sorted(host / physics for host, physics in turns)
    host, physics = (1e6 * statistics.median(column) / flags.steps for column in zip(*turns, strict=True))
    ratio = f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return f"| `{name}` | {env.num_envs} | {bare.nthread} | {host:,.0f} | {physics:,.0f} | {ratio} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["half_cheetah"], help="Gymnasium's MuJoCo tasks, by env= name")
    parser.add_argument("--num-envs", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=1000, help="in a round; 1,000 are a whole episode, with its reset")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    options = parser.parse_args()
    print("| `env=` | Environments | Threads | The host, µs a step | Bare physics | Ratio: median (range) |")
    print("|---|--:|--:|--:|--:|---|")
    for task in options.names:
        print(measure(task, options), flush=True)
