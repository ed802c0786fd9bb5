"""One training job, from a config to its summary. Every command and API call that trains goes through `train`."""

import functools
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import gymnasium
from omegaconf import DictConfig

from noeira_cli.config.validate import Config, validate
from noeira_cli.envs.env import Env
from noeira_cli.envs.task import Task
from noeira_cli.errors import QUIET, SILENT, RunError, UsageError, log
from noeira_cli.evaluation.video import Filming
from noeira_cli.job import summary
from noeira_cli.job.build import Built, build_loggers, built, refuse_unknown_best_by
from noeira_cli.job.choices import Kept
from noeira_cli.job.dataset import demonstrations, refuse_other_data
from noeira_cli.job.given import Given, as_plain_config, ready_made, with_ready_made_parts
from noeira_cli.job.opening import open_run, refuse_other_shapes
from noeira_cli.job.sources import find_sources
from noeira_cli.job.starting import load_starting_weights
from noeira_cli.job.workers import evaluation_workers
from noeira_cli.networks.factory import Network
from noeira_cli.report.dashboard import choose_display
from noeira_cli.report.display import Display
from noeira_cli.report.logger import Loggers
from noeira_cli.runs import provenance
from noeira_cli.runs.folder import METRICS
from noeira_cli.runs.rows import Row, read_rows
from noeira_cli.runs.run import Run
from noeira_cli.system import processes
from noeira_cli.system.signals import REQUEUE, Signals
from noeira_cli.training.distributed.ranks import Ranks, count_ranks, is_follower, joined, under_torchrun
from noeira_cli.training.distributed.snapshots import replicated
from noeira_cli.training.loop import Callback, Loop


def train(
    config: DictConfig | Mapping[str, Any],
    should_stop: Callable[[Row], bool] | None = None,
    *,
    env: Env | Task | gymnasium.Env | Callable[..., gymnasium.Env] | None = None,
    network: Network | None = None,
    logger: Any = None,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    raise_on_interrupt: bool | None = None,
) -> dict[str, Any]:
    """Run a job. Returns what summary.json holds, with the logged rows under `rows`.

    `should_stop` sees each row. `env` is a Gymnasium environment or a function that builds one, a Task, or comes from
    `make_env`; `network` builds a module from `(inputs, outputs)`; `logger` is an object with `log(row)`, or a list.
    Each of `callbacks` is called with the agent and each row, and may return a dict of numbers to add to the row.
    `quiet` prints only warnings.

    A signal saves the run. Then Ctrl-C raises KeyboardInterrupt, SIGTERM and SIGHUP raise SystemExit, and a scheduler's
    warning, SIGUSR1 or SIGUSR2, returns. `raise_on_interrupt` makes them all raise if true, or all return if false.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UsageError("callbacks must be a list of functions, each of which takes (agent, row).")
    display = Display(SILENT) if is_follower() else Display(QUIET) if quiet else choose_display()
    with display, nullcontext() if env is None else ready_made(env, as_plain_config(config)) as batched:
        given = Given(batched, network, logger, should_stop, callbacks)
        if is_follower():
            result = _follow(given, display)
        else:
            result = _lead(validate(with_ready_made_parts(config, batched, network)), given, display)
    if result["signal"] and (result["signal"] not in REQUEUE if raise_on_interrupt is None else raise_on_interrupt):
        raise KeyboardInterrupt if result["signal"] == signal.SIGINT else SystemExit(128 + result["signal"])
    return result


def _lead(config: Config, given: Given, display: Display) -> dict[str, Any]:
    """Run a job's only process, or its first rank. Bad input is refused before any file is written."""
    size = count_ranks(config["trainer"]["processes"], given.env is not None or given.network is not None)
    config = config | {"trainer": config["trainer"] | {"processes": size}}
    with ExitStack() as stack:
        # 1. Open the run: lock its folder, and read its checkpoint if it resumes.
        config, run, changed, finished = open_run(config, stack)
        if finished:
            return _leave_finished(run, finished, config, given)

        # 2. Make the automatic choices, and build the envs, the agent and its replay.
        loggers = build_loggers(config, given.logger)
        kept = Kept.of(run.resumed.checkpoint) if run.resumed else None
        parts = stack.enter_context(built(config, display, given, kept))
        config, engine = parts.job.config, parts.engine
        refuse_unknown_best_by(config, engine, bool(given.callbacks))
        filming = Filming(parts.eval_env) if engine.settings.video_every else None

        # 3. Find what it starts from: the user's code, and a checkpoint or another run's weights and data.
        code = find_sources(config, given)
        start, sources = provenance.describe(code)
        preloaded = demonstrations(config, engine.collector.env, engine.learner)
        start |= {"dataset": engine.dataset.digest} if engine.dataset else {}
        if run.resumed:
            refuse_other_data(engine.dataset, run.resumed)
            refuse_other_shapes(engine.collector, run.resumed)
            start |= {"changed": changed} if changed else {}
        else:
            start |= load_starting_weights(config, engine.learner)
            start |= {"preload": preloaded.digest} if preloaded else {}

        # 4. Start the other processes.
        signals = stack.enter_context(Signals())
        workers = stack.enter_context(evaluation_workers(parts, run.first_step, given, code.code["env"]))
        ranks = _gather_ranks(parts, stack, display) if size > 1 else Ranks()

        # 5. Train until a limit or a signal.
        run.begin(config, start, sources)
        loop = Loop(
            engine=engine,
            eval_env=parts.eval_env,
            total_steps=config["total_steps"],
            folder=run,
            ranks=ranks,
            signals=signals,
            display=display,
            logger=Loggers([run.metrics, *loggers]),
            should_stop=given.should_stop,
            callbacks=given.callbacks,
            demonstrations=preloaded,
            filming=filming,
            workers=workers,
        )
        with ranks.on_failure(functools.partial(summary.conclude, run, loop, "failed")):
            summary.announce(run, loop)
            status, reason = loop.run()

        # 6. Write the summary.
        return summary.conclude(run, loop, status, reason) | {"rows": run.metrics.rows}


def _gather_ranks(parts: Built, stack: ExitStack, display: Display) -> Ranks:
    """Start or join the other ranks, and have them build the same job."""
    size, machine = parts.engine.settings.processes, parts.job.machine
    with display.busy(f"gathering {size} ranks"):
        ranks = stack.enter_context(joined(size, __name__, machine.threads, machine.physics_threads))
        ranks.share((parts.job.config, parts.kept))
        stack.enter_context(replicated(parts.engine, ranks))
    return ranks


def _follow(given: Given, display: Display) -> dict[str, Any]:
    """Run a data-parallel rank other than 0. It gets its config from the leader, and writes no files."""
    with joined(under_torchrun()) as ranks, Signals() as signals:
        order: Any = ranks.share(None)
        if order is None:
            return {"status": "done", "reason": "it was already done", "signal": None, "rank": ranks.rank}
        config, kept = order
        with built(config, display, given, kept, ranks.rank) as (_, engine, eval_env), replicated(engine, ranks):
            preloaded = demonstrations(config, engine.collector.env, engine.learner)
            loop = Loop(engine, eval_env, config["total_steps"], ranks, signals, display, preloaded)
            status, reason = loop.run()
    return {"status": status, "reason": reason, "signal": signals.number, "rank": ranks.rank}


def _leave_finished(run: Run, ended: dict[str, Any], config: Config, given: Given) -> dict[str, Any]:
    """For `resume=auto` on a run that is done: change no file, and let torchrun's other ranks end too."""
    if under_torchrun():
        with joined(under_torchrun()) as ranks:
            ranks.share(None)
    start = provenance.describe(find_sources(config, given))[0]
    if (earlier := provenance.read(run.path)) and (edited := provenance.changes(start, earlier)):
        log.warning(
            f"{', '.join(edited)} changed since {run.path} was trained. To train the new code, choose another run_dir."
        )
    log.info(f"{run.path} is already done, at step {ended['steps']:,}. To go on, raise total_steps.")
    return ended | {"signal": None, "rows": list(read_rows(run.path / METRICS))}


if __name__ == "__main__":  # a follower that the leader started
    processes.receive()
    try:
        train({}, raise_on_interrupt=False)
    except (RunError, UsageError):  # the leader reports it
        sys.exit(1)
