"""One training job, from a config to its summary. Every command and API call that trains goes through `train`."""

import functools
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from omegaconf import DictConfig

from noeira_cli import processes
from noeira_cli.build.engine import EngineBuilder, refuse_unknown_best_by, saved_backend
from noeira_cli.build.env import ready_made
from noeira_cli.build.evaluation import evaluation_workers
from noeira_cli.build.loggers import build_loggers
from noeira_cli.build.sources import find_sources
from noeira_cli.build.starting import describe_parent, load_starting_weights
from noeira_cli.config import stored, tuned
from noeira_cli.config.ready_made import as_plain_config, with_ready_made_parts
from noeira_cli.config.validate import Config, reads_preload, refuse_unread, unread_keys, validate
from noeira_cli.distributed import rendezvous
from noeira_cli.distributed.ranks import Ranks, count_ranks, is_follower, under_torchrun
from noeira_cli.distributed.replication import replicated
from noeira_cli.envs.env import Env
from noeira_cli.envs.task import Task
from noeira_cli.errors import RunError, UsageError
from noeira_cli.hardware import threads
from noeira_cli.networks.factory import Network
from noeira_cli.report.dashboard import choose_display
from noeira_cli.report.display import Display, Quiet, Silent
from noeira_cli.report.logger import Loggers, Row
from noeira_cli.report.metrics_file import read_rows
from noeira_cli.runs import provenance, requeue, resume, summary
from noeira_cli.runs.checkpointer import Checkpointer
from noeira_cli.runs.folder import METRICS, without_location
from noeira_cli.runs.run import Run
from noeira_cli.training.engine import Engine
from noeira_cli.training.filming import Filming
from noeira_cli.training.loop import Callback, Loop
from noeira_cli.training.preloading import Demonstrations
from noeira_cli.training.signals import REQUEUE, Signals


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
    with nullcontext() if env is None else ready_made(env, as_plain_config(config)) as batched:
        if is_follower():
            result = follow(batched, network)
        else:
            given = _Given(batched, network, logger, should_stop, callbacks)
            result = _train(validate(with_ready_made_parts(config, batched, network)), given, quiet)
    if result["signal"] and (result["signal"] not in REQUEUE if raise_on_interrupt is None else raise_on_interrupt):
        raise KeyboardInterrupt if result["signal"] == signal.SIGINT else SystemExit(128 + result["signal"])
    return result


class _Given(NamedTuple):
    """The arguments of `train` that are Python objects."""

    env: Env | None
    network: Network | None
    logger: Any
    should_stop: Callable[[Row], bool] | None
    callbacks: Sequence[Callback]

    def needs_waiting(self) -> str | None:
        """Why training must wait for each evaluation, if one of these makes it."""
        if self.should_stop is not None or self.callbacks:
            return f"{'a callback' if self.callbacks else 'should_stop'} needs each score at once"
        return None if self.env is None else "a worker cannot build an env that was given in Python"


def _train(asked: Config, given: _Given, quiet: bool) -> dict[str, Any]:
    job, display, (env, network, *_) = requeue.settle(asked), Quiet() if quiet else choose_display(), given
    size = job["trainer"]["processes"] = count_ranks(job["trainer"]["processes"], (env, network) != (None, None))

    with ExitStack() as stack:
        # Open the run: lock its folder, and find the checkpoint if it resumes.
        run = Run(job, stack, display.warn)
        if run.resumed and job is not asked:
            job = stored.with_first_choices(job, run.resumed.checkpoint["config"])
            run.config = without_location(job)
        if run.resumed:
            refuse_unread(job, run.resumed.checkpoint["config"])
            stored.refuse_changes(job, run.resumed)
        else:
            display.note(tuned.describe(job))
            if idle := unread_keys("agent", job):
                display.note(f"agent: {job['agent']['name']} does not read the defaults for {', '.join(idle)}")
        changed = stored.changes_to_learning(job, run.resumed.checkpoint["config"]) if run.resumed else {}
        if job is not asked and (ended := requeue.finished(job)):
            requeue.refuse_other_settings(run.path, changed)
            start = provenance.describe(find_sources(job, env, network, given.callbacks), display.warn)[0]
            return _leave_finished(run, ended, start, display)
        if job is not asked and changed:
            display.warn(f"{run.path} goes on with other settings than it had: {requeue.listed(changed)}.")

        # Build the environments, the agent and its replay. Bad input is refused before any file is written.
        builder = EngineBuilder(job if run.resumed else job | {"resume": None}, display, env, network)
        builder.backend = saved_backend(run.resumed.checkpoint) if run.resumed else None
        loggers, cores = build_loggers(job, given.logger), threads.usable_cores()
        stack.enter_context(builder.process_settings())
        engine, eval_env = builder.build(saved_spaces=run.resumed.checkpoint["spaces"] if run.resumed else None)
        stack.callback(engine.release)
        refuse_unknown_best_by(job, engine, bool(given.callbacks))
        filming = Filming(eval_env, display.warn) if engine.settings.video_every else None
        code = find_sources(job, env, network, given.callbacks)
        start, sources = provenance.describe(code, display.warn)
        start |= {"changed": changed} if changed else {}
        demonstrations = None
        if run.resumed:
            resume.refuse_other_shapes(engine.collector, run.resumed)
        else:
            if parent := load_starting_weights(job, engine.learner, display):
                start["init_from"] = describe_parent(parent)
                display.note(f"init_from: {parent.path}, at step {parent.steps:,}. Its policy acts from the first step")
            if demonstrations := _demonstrations(job, engine):
                start["preload"] = demonstrations.digest
                display.note(f"replay.preload: {demonstrations.count:,} transitions")
        signals, ranks = stack.enter_context(Signals()), Ranks()
        workers = stack.enter_context(
            evaluation_workers(
                job,
                engine,
                eval_env,
                display,
                first_step=run.first_step,
                cores=cores,
                needs_waiting=given.needs_waiting(),
                users_files=code.code["env"],
            )
        )
        if size > 1:
            with display.busy(f"gathering {size} ranks"):
                ranks = stack.enter_context(rendezvous.joined(size, __name__, builder.threads, builder.physics_threads))
                ranks.share(job)
                ranks.share(builder.backend)
                stack.enter_context(replicated(engine, ranks))

        # Train until a limit or a signal, and write the summary however that ends.
        run.begin(start, sources)
        loop = Loop(
            engine=engine,
            eval_env=eval_env,
            total_steps=job["total_steps"],
            checkpoints=Checkpointer(run, engine, ranks, display),
            ranks=ranks,
            signals=signals,
            display=display,
            logger=Loggers([run.metrics, *loggers]),
            should_stop=given.should_stop,
            callbacks=given.callbacks,
            preload=demonstrations.load if demonstrations else None,
            filming=filming,
            folder=run.path,
            workers=workers,
        )
        with ranks.on_failure(functools.partial(summary.conclude, run, loop, "failed")), display:
            summary.announce(run, loop)
            status, reason = loop.run()
        return summary.conclude(run, loop, status, reason) | {"rows": run.metrics.rows}


def _leave_finished(run: Run, ended: dict[str, Any], start: dict[str, Any], display: Display) -> dict[str, Any]:
    """For `resume=auto` on a run that is done: change no file, and let torchrun's other ranks end too."""
    if under_torchrun():
        with rendezvous.joined(under_torchrun()) as ranks:
            ranks.share(None)
    if (earlier := provenance.read(run.path)) and (edited := provenance.changes(start, earlier)):
        display.warn(
            f"{', '.join(edited)} changed since {run.path} was trained. To train the new code, choose another run_dir."
        )
    display.note(f"{run.path} is already done, at step {ended['steps']:,}. To go on, raise total_steps.")
    return ended | {"signal": None, "rows": list(read_rows(run.path / METRICS))}


def _demonstrations(job: Config, engine: Engine) -> Demonstrations | None:
    if not (reads_preload(job) and job["replay"]["preload"]):
        return None
    return Demonstrations(Path(job["replay"]["preload"]), engine.collector.env, engine.learner)


def follow(env: Env | None = None, network: Network | None = None) -> dict[str, Any]:
    """Run a data-parallel rank other than 0. It gets its config from the leader, rank 0, and writes no files."""
    with rendezvous.joined(under_torchrun()) as ranks, Signals() as signals:
        job: Any = ranks.share(None)
        if job is None:
            return {"status": "done", "reason": "it was already done", "signal": None, "rank": ranks.rank}
        builder = EngineBuilder(job, Silent(), env, network, ranks.share(None))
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
                    preload=lambda: found.load() if (found := _demonstrations(job, engine)) else None,
                ).run()
    return {"status": status, "reason": reason, "signal": signals.number, "rank": ranks.rank}


if __name__ == "__main__":  # a follower that `train` started
    processes.receive()
    try:
        follow()
    except (RunError, UsageError):  # the leader reports it
        sys.exit(1)
