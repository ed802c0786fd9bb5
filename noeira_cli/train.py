"""One training job, from a config to its summary. Every command and API call that trains goes through `train`."""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import gymnasium
from omegaconf import DictConfig

from noeira_cli import processes
from noeira_cli.build.engine import EngineBuilder
from noeira_cli.build.env import ready_made
from noeira_cli.build.loggers import build_loggers
from noeira_cli.build.policy import load_starting_weights
from noeira_cli.config import stored, tuned
from noeira_cli.config.ready_made import as_plain_config, with_ready_made_parts
from noeira_cli.config.validate import validate
from noeira_cli.distributed import rendezvous
from noeira_cli.distributed.ranks import Ranks, count_ranks, is_follower, under_torchrun
from noeira_cli.distributed.replication import replicated
from noeira_cli.envs.env import Env
from noeira_cli.envs.task import Task
from noeira_cli.errors import RunError, UsageError
from noeira_cli.networks.factory import Network
from noeira_cli.report.dashboard import choose_display
from noeira_cli.report.display import Silent
from noeira_cli.report.logger import Loggers, Row
from noeira_cli.runs import resume, summary
from noeira_cli.runs.checkpointer import Checkpointer
from noeira_cli.runs.run import Run
from noeira_cli.training.loop import Loop
from noeira_cli.training.signals import Signals


def train(
    config: DictConfig | Mapping[str, Any],
    should_stop: Callable[[Row], bool] | None = None,
    *,
    env: Env | Task | gymnasium.Env | Callable[..., gymnasium.Env] | None = None,
    network: Network | None = None,
    logger: Any = None,
) -> dict[str, Any]:
    """Run a job. Returns what summary.json holds, with the logged rows under `rows`.

    `should_stop` sees each row. `env` is a Gymnasium environment or a function that builds one, a Task, or comes from
    `make_env`; `network` builds a module from `(inputs, outputs)`; `logger` is an object with `log(row)`, or a list.
    """
    with nullcontext() if env is None else ready_made(env, as_plain_config(config)) as batched:
        return _train(config, should_stop, batched, network, logger)


def _train(
    config: Any, should_stop: Callable[[Row], bool] | None, env: Env | None, network: Network | None, logger: Any
) -> dict[str, Any]:
    if is_follower():
        return follow(env, network)
    job, display = validate(with_ready_made_parts(config, env, network)), choose_display()
    size = job["trainer"]["processes"] = count_ranks(job["trainer"]["processes"], (env, network) != (None, None))

    with ExitStack() as stack:
        # Open the run: lock its folder, and find the checkpoint if it resumes.
        run = Run(job, stack, display.warn)
        if run.resumed:
            stored.refuse_changes(job, run.resumed)
        else:
            display.note(tuned.describe(job))

        # Build the environments, the agent and its replay. Bad input is refused before any file is written.
        builder, loggers = EngineBuilder(job, display, env, network), build_loggers(job, logger)
        stack.enter_context(builder.process_settings())
        engine, eval_env = builder.build(saved_spaces=run.resumed.checkpoint["spaces"] if run.resumed else None)
        stack.callback(engine.release)
        if run.resumed:
            resume.refuse_other_shapes(engine.collector, run.resumed)
        else:
            load_starting_weights(job, engine.learner, display.warn)
        signals, ranks = stack.enter_context(Signals()), Ranks()
        if size > 1:
            with display.busy(f"gathering {size} ranks"):
                ranks = stack.enter_context(rendezvous.joined(size, __name__, builder.threads))
                ranks.share(job)
                stack.enter_context(replicated(engine, ranks))

        # Train until a limit or a signal, and write the summary however that ends.
        run.begin()
        loop = Loop(
            engine=engine,
            eval_env=eval_env,
            total_steps=job["total_steps"],
            checkpoints=Checkpointer(run, engine, ranks, display),
            ranks=ranks,
            signals=signals,
            display=display,
            logger=Loggers([run.metrics, *loggers]),
            should_stop=should_stop,
        )
        with ranks.on_failure(functools.partial(summary.conclude, run, loop, "failed")), display:
            summary.announce(run, loop)
            status, reason = loop.run()
        return summary.conclude(run, loop, status, reason) | {"rows": run.metrics.rows}


def follow(env: Env | None = None, network: Network | None = None) -> dict[str, Any]:
    """Run a data-parallel rank other than 0. It gets its config from the leader, rank 0, and writes no files."""
    with rendezvous.joined(under_torchrun()) as ranks, Signals() as signals:
        job: Any = ranks.share(None)
        builder = EngineBuilder(job, Silent(), env, network)
        with builder.process_settings():
            engine, eval_env = builder.build(ranks.rank)
            with replicated(engine, ranks):
                status, reason = Loop(
                    engine=engine,
                    eval_env=eval_env,
                    total_steps=job["total_steps"],
                    checkpoints=Checkpointer(None, engine, ranks, Silent()),
                    ranks=ranks,
                    signals=signals,
                    display=Silent(),
                ).run()
    return {"status": status, "reason": reason, "signal": signals.number, "rank": ranks.rank}


if __name__ == "__main__":  # a follower that `train` started
    processes.receive()
    try:
        follow()
    except (RunError, UsageError):  # the leader reports it
        sys.exit(1)
