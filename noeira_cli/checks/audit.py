"""Finds what would keep a task off the GPU or out of a kernel, on a machine with no GPU."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from noeira_cli.checks.calls import Watcher
from noeira_cli.checks.finding import Finding, innermost, line_with
from noeira_cli.checks.returns import wrong_return
from noeira_cli.checks.state import changed_by_observing, fingerprints, host_random_state, loose_state
from noeira_cli.envs.env import Env
from noeira_cli.errors import UsageError, first_line
from noeira_cli.spaces.batches import assign
from noeira_cli.system.randomness import stream

_STEPS = 12


def audit(env: Env) -> list[Finding]:
    """Run a few steps, inspecting every torch call, and return the faults. It changes the env, so pass a copy."""
    watcher, task = Watcher(), env.task
    some = torch.arange(env.num_envs) % 2 == 0
    with stream(0, "audit"), torch.no_grad():
        host_random = host_random_state()
        try:
            with watcher:
                task.reset(torch.ones_like(some))
            before, changed = fingerprints(env), set()
            for index in range(_STEPS):
                if env.masked:  # a mask may be part of the observation
                    assign(env.obs, env.observe())
                action = env.for_task(env.random_action())
                with watcher:
                    outcome, obs = task.step(action), task.observe()
                    env.action_masks()
                    env.metric_sums.read(task)
                    changed |= {name for name, value in fingerprints(env).items() if before.get(name) != value}
                    task.reset(some if index % 4 == 3 else torch.zeros_like(some))
                if misfit := wrong_return(env, outcome, obs):
                    return [misfit, *watcher.findings.values()]
            if repeated := changed_by_observing(env):
                return [repeated, *watcher.findings.values()]
            env.adopt(task.state_dict())
        except Exception as error:  # a user's task may fail in any way
            where = innermost(reversed(traceback.extract_tb(error.__traceback__))) or type(task).__name__
            undefined = isinstance(error, NotImplementedError) and not str(error)
            fix = "Define reset, observe and step." if undefined else "Fix this first."
            problem = str(error) if isinstance(error, UsageError) else f"it raised {first_line(error)}"
            return [Finding(where, problem.rstrip("."), fix, fatal=True), *watcher.findings.values()]
    findings = [*watcher.findings.values(), *loose_state(env, changed)]
    if host_random != host_random_state():
        problem = "it draws random numbers from numpy or `random`, which a kernel would freeze and no seed controls"
        findings.append(Finding(line_with(env, r"\brandom\.\w+\("), problem, "Use torch.rand_like and its kin."))
    return findings


def untraceable(env: Env, trace: Callable[..., Any]) -> list[Finding]:
    """Trace one step on fake tensors, as the final check. Returns a finding if that fails."""

    def step() -> None:
        env.advance(env.random_action())

    try:
        trace(env, step)
    except Exception as error:
        where = innermost(reversed(traceback.extract_tb(error.__traceback__))) or type(env.task).__name__
        return [Finding(where, f"it cannot be traced ({first_line(error)})", "Use buffers and fixed shapes only.")]
    return []
