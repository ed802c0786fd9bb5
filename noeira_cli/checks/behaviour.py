"""Checks what a task does, by playing it: finite values, seeding and masked resets."""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from noeira_cli.checks.audit import Finding, line_with
from noeira_cli.envs.env import Env
from noeira_cli.errors import RunError, UsageError, first_line
from noeira_cli.spaces.batches import as_vector
from noeira_cli.system.randomness import stream

STEPS = 100


def check_behaviour(make: Callable[[], Env]) -> list[Finding]:
    """Run random rollouts, and return the faults found. `make` builds a fresh env each time it is called."""
    env, findings = make(), []
    try:
        history, diverged = _play(env, STEPS)
        if diverged:
            problem = f"{diverged} of {STEPS * env.num_envs} random steps gave non-finite values or diverged"
            fix = "Look for a division by zero, a log or root of a negative, or an unstable model."
            findings.append(Finding(line_with(env, r"def step\("), problem, fix))
        # Reusing the env reveals state that reset misses. A fresh env reveals draws that the seed does not control.
        if not all(torch.allclose(history, _play(other, STEPS)[0], 0, 0, equal_nan=True) for other in (env, make())):
            fix = "Draw from torch's global generator only, and have reset set all of the state."
            findings.append(Finding(line_with(env, r"def reset\("), "one seed gave two different rollouts", fix))
        if _reset_leaks(make):
            fix = "Write each buffer as torch.where(mask, new, old)."
            findings.append(Finding(line_with(env, r"def reset\("), "a masked reset changed other environments", fix))
    except Exception as error:  # a user's task may fail in any way
        problem = str(error).rstrip(".") if isinstance(error, UsageError) else f"it raised {first_line(error)}"
        findings.append(Finding(type(env.task).__name__, problem, "Fix this first.", fatal=True))
    return findings


def check_hosted(make: Callable[[], Env], name: str) -> list[Finding]:
    """The checks for a Gymnasium or PettingZoo environment. One batch is open at a time."""
    findings, histories = [], []
    for plays in (2, 1):  # as above: an env that is used again, and then a fresh one
        with closing(make()) as env:
            try:
                played = [_play(env, STEPS) for _ in range(plays)]
            except (UsageError, RunError) as error:
                return [Finding(name, str(error).removeprefix(f"{name}: ").rstrip("."), "Fix this first.", fatal=True)]
        histories += [history for history, _ in played]
    if diverged := played[0][1]:
        problem = f"{diverged} of {STEPS * env.num_envs} random steps gave non-finite values"
        findings.append(Finding(name, problem, "Look for a division by zero, or an unstable simulation."))
    if not all(torch.allclose(histories[0], other, 0, 0, equal_nan=True) for other in histories[1:]):
        fix = "Call super().reset(seed=seed), draw from self.np_random, and have reset set all of the state."
        findings.append(Finding(name, "one seed gave two different rollouts, so a run would not resume exactly", fix))
    return findings


def _play(env: Env, steps: int) -> tuple[Tensor, int]:
    seen, diverged = [as_vector(env.reset(seed=0), env.observation_groups).flatten(1)], 0
    with stream(0, "actions"):
        for _ in range(steps):
            step = env.step(env.random_action())
            seen += [as_vector(step.obs, env.observation_groups).flatten(1), step.reward.view(env.num_envs, -1)]
            diverged += int(step.diverged.sum())
    return torch.cat(seen, dim=1), diverged


def _reset_leaks(make: Callable[[], Env]) -> bool:
    """Whether resetting some environments changes the state or observations of the others."""
    env = make()
    _play(env, 3)
    mask = torch.arange(env.num_envs) % 2 == 0

    def others() -> list[Tensor]:
        with stream(0, "observe"):  # an observation may be noisy
            obs = as_vector(env.observe_only(torch.zeros_like(mask)), env.observation_groups)
        state = [buffer for buffer in env.task.buffers() if buffer.shape[:1] == mask.shape]
        return [tensor[~mask].double() for tensor in (obs, *state)]

    before = others()
    with stream(1, "reset"), torch.no_grad():
        env.task.reset(mask)
    return not all(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(before, others(), strict=True))
