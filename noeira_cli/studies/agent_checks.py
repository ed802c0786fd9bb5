"""The checks of `noeira check-agent`: no host read, traced equals eager, and exact resume."""

import copy
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from noeira_cli.checks.audit import Watcher
from noeira_cli.config import overrides
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import Config, class_of
from noeira_cli.errors import SILENT, RunError, UsageError, describe_error
from noeira_cli.job.build import built
from noeira_cli.kernels.changes import Changes
from noeira_cli.kernels.freezing import DRAW_FROM_TORCH, FrozenStateError, global_generators, listed
from noeira_cli.kernels.runner import prepare
from noeira_cli.report.display import Display
from noeira_cli.system.files import is_users
from noeira_cli.training.engine import Engine

_SMALL = ["device=cpu", "env.num_envs=4", "env.max_episode_steps=11", "trainer.processes=1", "trainer.eval_episodes=1"]
_OFF_POLICY = ["trainer.learning_starts=16", "trainer.updates_per_step=3", "agent.batch_size=16", "replay.capacity=100"]
_ON_POLICY = ["agent.bptt_horizon=4", "agent.batch_size=16", "agent.minibatch_size=8", "agent.update_epochs=2"]
_HALF = 13
"""Iterations before the checkpoint, and again after it."""
_BUFFERS = "Keep state in buffers, and change them in place, as with `self.count += 1` or `self.x.copy_(new)`."


def small_job(arguments: Sequence[str], sources: SearchPath) -> Config:
    """The user's config, shrunk to a few seconds' work. A size that they give is kept."""
    first, given = resolve(arguments, sources), overrides.given(arguments)
    agent = class_of("agent", first)
    chosen = any(key in ("env", "experiment") or key.startswith("env.") for key in given) or sources.name
    env = [] if chosen else ["env=pendulum" if "continuous" in agent.actions else "env=cartpole"]
    sizes = _SMALL + (_ON_POLICY if agent.replay_kind == "rollouts" else _OFF_POLICY)
    absent = {
        f"agent.{key}"
        for key in ("batch_size", "bptt_horizon", "minibatch_size", "update_epochs")
        if key not in first["agent"]
    }
    return resolve(
        [*env, *(one for one in sizes if overrides.split(one)[0] not in {*given, *absent}), *arguments], sources
    )


def check_agent(config: Config) -> tuple[list[str], list[str]]:
    """Return the faults, and the names of the metrics that the agent logs."""
    with Display(SILENT) as display, ExitStack() as stack:

        def build() -> Engine:
            engine = stack.enter_context(built(config, display)).engine
            engine.reset()
            return engine

        try:
            return _check(build)
        except UsageError:
            raise
        except Exception as error:  # a user's agent may fail in any way
            return [f"{_where(error)}: it failed. {describe_error(error)}"], []


def _check(build: Callable[[], Engine]) -> tuple[list[str], list[str]]:
    eager, watcher = build(), Watcher()
    changes, generators = Changes(*eager.learner.agents()), global_generators()
    with watcher:
        updates = _play(eager, 0, 0)
    halfway, optimisers = _state(eager), copy.deepcopy(eager.saved())
    _play(eager, _HALF, updates)
    expected = _state(eager)
    eager.learner.check_finite()
    if not updates:
        raise RunError("It was not updated in this small run. Lower trainer.learning_starts or the size of a batch.")
    # A user's task has a command of its own, check-env.
    own = [f for f in watcher.findings.values() if eager.collector.env.eager_because is None]
    faults = [str(finding) for finding in own if is_users(Path(finding.where.rpartition(":")[0]))]
    if changed := [entry for entry in changes.take() if not entry.place.registered]:
        faults.append(f"Python state changes, which keeps a kernel eager: {listed(changed)}. {_BUFFERS}")
    if drew := any(place.differences() for place in generators):
        faults.append(f"It draws from numpy or `random`, which keeps a kernel eager. {DRAW_FROM_TORCH}")

    traced = build()
    try:
        for name in traced.execution_modes:
            traced.kernels[name] = (
                traced.kernels[name] if name == "step" else prepare(traced.collector, traced.kernels[name])
            )
    except FrozenStateError as error:
        faults += [] if changed or drew else [f"The {name} kernel can only run eagerly. {error}"]
    except Exception as error:
        faults += [] if faults else [f"{_where(error)}: it cannot be traced ({describe_error(error)}). {_BUFFERS}"]
    else:
        _play(traced, _HALF, _play(traced, 0, 0))
        if differing := _first_difference(expected, _state(traced), 1e-4):
            cause = "Whatever is not a torch operator runs only once, when it is traced."
            faults.append(f"Traced, it differs from eager code in {differing}. {cause} {_BUFFERS}")

    resumed = build()
    resumed.collector.load_state_dict(halfway[0])
    for tensor, saved in zip(resumed.learner.replay_tensors(), halfway[1], strict=True):
        tensor.copy_(saved)
    resumed.collector.synchronise()
    resumed.restore(optimisers)
    _play(resumed, _HALF, updates)
    if differing := _first_difference(expected, _state(resumed), 0):
        cause = "Some state is not in its checkpoint: a plain attribute, or an unsaved buffer."
        faults.append(f"After a resume it differs in {differing}. {cause} {_BUFFERS}")
    return faults, list(eager.learner.take_means())


def _play(engine: Engine, first: int, updates: int) -> int:
    for iteration in range(first, first + _HALF):
        updates += engine.iterate(iteration, updates, engine.learner.learning_starts)
    return updates


def _state(engine: Engine) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """What a checkpoint would hold."""
    return copy.deepcopy(engine.collector.state_dict()), [tensor.clone() for tensor in engine.learner.replay_tensors()]


def _first_difference(
    ours: tuple[dict[str, Any], Any], theirs: tuple[dict[str, Any], Any], tolerance: float
) -> str | None:
    """Name a tensor of the learner that differs. The agent's come first."""
    for name, tensor in ours[0].items():
        if name.startswith("learner.") and not torch.allclose(
            tensor.double(), theirs[0][name].double(), tolerance, tolerance / 100
        ):
            return name.removeprefix("learner.")
    return None


def _where(error: BaseException) -> str:
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if f.filename[0] != "<" and is_users(Path(f.filename))
    ]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "The agent"
