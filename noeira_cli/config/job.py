"""One training job: builds its parts from a config, runs the loop, and writes the summary."""

import contextlib
import platform
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from noeira_cli import __version__
from noeira_cli.config import build, memory, records, stored, yaml_files
from noeira_cli.config.classes import READY_MADE
from noeira_cli.config.learners import build_learner
from noeira_cli.config.trained import load_starting_weights
from noeira_cli.config.validate import Config, to_plain, validate
from noeira_cli.envs.env import Env
from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.task import Task
from noeira_cli.errors import RunError, UsageError, first_line
from noeira_cli.networks.factory import Network
from noeira_cli.paths import user_path
from noeira_cli.report.display import Display, Plan, number
from noeira_cli.report.identity import Identity
from noeira_cli.report.logger import Loggers, Row, RunInfo
from noeira_cli.report.metrics_file import MetricsFile, read_rows
from noeira_cli.report.system import SystemGauge
from noeira_cli.training import devices, run_folder, store
from noeira_cli.training.collector import Collector
from noeira_cli.training.engine import Engine
from noeira_cli.training.evaluation import MAX_EVAL_ENVS
from noeira_cli.training.learners.base import Learner
from noeira_cli.training.learners.off_policy import OffPolicyLearner
from noeira_cli.training.learners.team import TeamLearner
from noeira_cli.training.loop import Loop
from noeira_cli.training.run_folder import RunFolder
from noeira_cli.training.settings import Settings
from noeira_cli.training.signals import Signals


@dataclass
class Job:
    """`given` is the config. The optional parts replace what it would build."""

    given: DictConfig | Mapping[str, Any]
    display: Display
    env: Env | Task | None = None
    network: Network | None = None
    logger: Any = None
    should_stop: Callable[[Row], bool] | None = None

    def run(self) -> dict[str, Any]:
        """Train, and return the summary with the rows. Bad input is refused before any file is written."""
        config = self.config = validate(self._with_ready_made_parts())
        self.settings = Settings(**config["trainer"])
        self.source = user_path(config["resume"]) if config["resume"] else None
        self.origin = store.run_of(self.source) if self.source else None
        asked = user_path(config["run_dir"]) if config["run_dir"] else None
        in_place = self.origin is not None and (asked is None or asked.resolve() == self.origin.resolve())

        with contextlib.ExitStack() as stack:
            if self.origin is not None and in_place:
                folder = stack.enter_context(RunFolder(self.origin, new=False))
            elif asked is not None:
                run_folder.refuse_if_used(asked)
            self.device = self._choose_device()
            resumed = self._open_checkpoint()
            loggers = build.build_loggers(config) if self.logger is None else _listed(self.logger)
            engine, eval_env = self._build(resumed)
            if not in_place:
                path = asked or run_folder.new_folder(f"{config['env']['name']}-{config['agent']['name']}")
                folder = stack.enter_context(RunFolder(path, new=True))
            signals = stack.enter_context(Signals())
            stack.enter_context(devices.tuned(self.device, self.settings.threads, self.settings.deterministic))
            return self._train(folder, engine, eval_env, loggers, resumed, signals)

    def _with_ready_made_parts(self) -> Config:
        config = to_plain(self.given)
        if self.env is not None:
            self.env = build.ready_made(self.env)
            # Settings such as trainer.updates_per_step follow the number of environments.
            config = to_plain(OmegaConf.merge(self.given, {"env": {"num_envs": self.env.num_envs}}))  # type: ignore[arg-type]
            config["env"] = dict(self.env.recipe or {"name": type(self.env.task).__name__, "task": READY_MADE})
            config["env"] |= {"num_envs": self.env.num_envs, "max_episode_steps": self.env.max_episode_steps}
        if self.network is not None:
            if isinstance(self.network, torch.nn.Module) or not callable(self.network):
                raise UsageError("network must be a class or function that builds a module from (inputs, outputs).")
            normalize_obs = config["network"].get("normalize_obs", False)
            config["network"] = {"name": "custom", "_target_": READY_MADE, "normalize_obs": normalize_obs}
        return config

    def _choose_device(self) -> torch.device:
        device, reason, faults = devices.choose(self.config["device"])
        if self.settings.cuda_graph is True and device.type != "cuda":
            raise UsageError(f"trainer.cuda_graph=true needs a GPU, but the device is cpu ({reason}). Use auto.")
        self.display.note(f"device: {device} ({reason})")
        for fault in faults:
            self.display.warn(f"Training on the CPU, because {fault.cause}. {fault.fix}")
        return device

    def _open_checkpoint(self) -> store.Opened | None:
        if self.source is None:
            return None
        resumed = store.open_checkpoint(self.source, with_replay=True) if store.candidates(self.source) else None
        ended = records.read_summary(self.origin).get("status") if self.origin else "done"
        if resumed is None and ended == "done":
            raise UsageError(
                f"The run in {self.source} is done, but its checkpoints are gone. Restore them from a copy."
            )
        # Killed before its first save was whole, a run has lost at most one interval, and can still be exact.
        first_save = self.settings.save_interval + self.config["env"]["num_envs"]
        if resumed is None or (not ended and not resumed.rows and resumed.checkpoint["progress"]["steps"] < first_save):
            self.display.warn(f"{self.source} was stopped before its first checkpoint, so it starts from step 0.")
            return None
        stored.refuse_changes(self.config, resumed.checkpoint["config"], resumed.checkpoint["progress"]["steps"])
        for note in resumed.notes:
            self.display.warn(f"{note} Falling back to {resumed.path}.")
        return resumed

    def _build(self, resumed: store.Opened | None) -> tuple[Engine, Env]:
        config, settings, device, warn = self.config, self.settings, self.device, self.display.warn
        if isinstance(self.env, Env):
            env, eval_env = self.env, build.reference_copy(self.env)
            memory.refuse_if_too_large(config, eval_env, self.network, device)
        else:
            eval_env = build.reference_env(config, min(settings.eval_episodes, MAX_EVAL_ENVS))
            memory.refuse_if_too_large(config, eval_env, self.network, device)
            env = build.reference_env(config, config["env"]["num_envs"])
        build.vet(env, device, warn)
        if env.recipe is None:  # make_env has placed its env already
            env = build.place(env, config["env"]["physics"], device, warn)
        learner = build_learner(config, env, self.network, device)
        collector = Collector(env, learner)
        if resumed is not None:
            _refuse_misfit(collector, resumed)
        elif isinstance(learner, TeamLearner):
            load_starting_weights(config, learner, warn)
        self._warn_of_idle_settings(learner)
        return Engine(collector, settings, config["seed"]), eval_env

    def _warn_of_idle_settings(self, learner: Learner) -> None:
        config, off_policy = self.config, isinstance(learner, OffPolicyLearner)
        if learner.first_update > config["total_steps"]:
            limit = "trainer.learning_starts" if off_policy else "the first batch"
            self.display.warn(
                f"total_steps ({config['total_steps']:,}) is below {limit} "
                f"({learner.first_update:,}), so this run only acts at random and learns nothing."
            )
        settings = yaml_files.flatten(config)
        idle = [
            key
            for key in ("replay.capacity", "trainer.learning_starts", "trainer.updates_per_step")
            if settings.get(key)
        ]
        if idle and not off_policy:
            self.display.warn(
                f"agent={config['agent']['name']} ignores {' and '.join(idle)}. What it keeps and how often it learns "
                "follow from agent.batch_size, agent.minibatch_size and agent.update_epochs."
            )

    def _train(
        self,
        folder: RunFolder,
        engine: Engine,
        eval_env: Env,
        loggers: list[Any],
        resumed: store.Opened | None,
        signals: Signals,
    ) -> dict[str, Any]:
        config, display, env = self.config, self.display, engine.collector.env
        # Where a run lives is not part of it: it can be moved, and its config repeats it elsewhere.
        record = config | {"run_dir": None, "resume": None, "trust": False}
        step = resumed.checkpoint["progress"]["steps"] if resumed else 0
        parent = store.run_of(resumed.path.parent) if resumed else None
        history = read_rows(parent / "metrics.jsonl") if parent else ()
        earlier = [row for row in history if row["step"] <= step]
        identity = Identity.of(folder.path)
        identity.restart(step, resumed.checkpoint["progress"]["seconds"] if resumed else 0)
        with folder.beginning(yaml_files.dump(record)):
            checkpoints = store.Store(folder.checkpoints, resumed)
            identity.save(folder.path)
            metrics = MetricsFile(folder.metrics, earlier)
        logger = Loggers([metrics, *loggers])
        loop = Loop(
            engine, eval_env, config["total_steps"], checkpoints, logger, display, signals, record, self.should_stop
        )

        backend = env.task.physics.name if isinstance(env.task, MujocoTask) else "torch" if env.traceable else "host"
        places = {"physics": f"{backend} on {env.device}", "replay": str(self.device), "learner": str(self.device)}
        title = f"{config['agent']['name']} on {config['env']['name']}"
        counts = config["total_steps"], f"{env.num_envs} envs, {engine.learner.ratio}", engine.learner.first_update
        logger.start(RunInfo(folder.path, identity, yaml_files.flatten(record), step, display.warn, display.note))
        gpu = f"GPU-{torch.cuda.get_device_properties(self.device).uuid}" if self.device.type == "cuda" else None
        gauges: dict[str, Callable[[], str | None]] = {"system": SystemGauge(gpu), "remote": logger.status}
        status, reason = "failed", "an unexpected error"
        try:
            with display:
                display.begin(Plan(title, str(folder.path), *counts, places, step, list(earlier), gauges))
                status, reason = loop.run(resumed)
        except BaseException as error:
            reason = str(error) if isinstance(error, RunError) else first_line(error)
            raise
        finally:
            summary = _summary(loop, status, reason, places, folder.path)
            try:
                folder.finish(summary)
            except OSError as error:
                display.warn(f"{folder.summary} could not be written ({error.strerror}).")
            self._conclude(summary, loop.saved_at)
            logger.close(status, reason)
        return summary | {"rows": metrics.rows}

    def _conclude(self, summary: dict[str, Any], saved_at: int | None) -> None:
        path, steps = summary["run_dir"], summary["steps"]

        def command(words: str, key: str, sections: tuple[str, ...] = ("",)) -> str:
            foreign = stored.foreign_code(self.config).items()
            named = [shlex.quote(f"{name}={value}") for name, value in foreign if name.startswith(sections)]
            return " ".join([words, f"{key}={shlex.quote(path)}", *named])

        if summary["status"] == "done":
            speed = summary["steps_per_second"]
            rate = f", {speed:,.0f} steps/s while learning" if speed else ""
            self.display.note(f"Done at step {steps:,}: evaluation return {number(summary['eval_return'])}{rate}.")
            if "stop_at_return" in summary["reason"]:
                self.display.note("It reached trainer.stop_at_return. To go on, resume with that set to null.")
            self.display.note(f"To score it: {command('noeira eval', 'checkpoint', ('env.', 'agent.', 'network.'))}")
        elif summary["status"] == "stopped" or saved_at is not None:
            why = f" ({summary['reason']})" if summary["status"] == "stopped" else ""
            saved = "Nothing was saved yet" if saved_at is None else f"Its checkpoint is from step {saved_at:,}"
            self.display.note(f"The run {summary['status']} at step {steps:,}{why}. {saved}.")
            self.display.note(f"To continue: {command('noeira train', 'resume')}")


def _listed(logger: Any) -> list[Any]:
    loggers = list(logger) if isinstance(logger, list | tuple) and not hasattr(logger, "log") else [logger]
    if not all(hasattr(member, "log") for member in loggers):
        raise UsageError("A logger needs a method log(row), which takes a dict of numbers.")
    return loggers


def _refuse_misfit(collector: Collector, resumed: store.Opened) -> None:
    """A task file or model may have been edited since the checkpoint was saved."""

    def shapes(state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: list(value.shape) if isinstance(value, torch.Tensor) else None for name, value in state.items()}

    now, saved = shapes(collector.state_dict()), shapes(resumed.checkpoint["state"])
    for name in now | saved:
        if now.get(name, "absent") != saved.get(name, "absent"):
            raise UsageError(
                f"{resumed.path} does not fit this task or network: {name} is {saved.get(name, 'absent')} there "
                f"and {now.get(name, 'absent')} here. Use the files that the run was trained with."
            )


def _summary(loop: Loop, status: str, reason: str, places: dict[str, str], path: Path) -> dict[str, Any]:
    progress = loop.progress
    versions = {"noeira": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("mujoco", "mujoco-mjx", "jax", "gymnasium", "numpy", "hydra-core"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "status": status,
        "reason": reason,
        "signal": loop.signals.number,
        "steps": progress.steps,
        "updates": progress.updates,
        "eval_return": progress.eval_return,
        "best_eval_return": progress.best_return,
        "steps_per_second": progress.learning_steps / progress.learning_seconds if progress.learning_steps else None,
        "seconds": progress.seconds,
        "compile_seconds": progress.compile_seconds,
        "phase_seconds": {} if status == "failed" else loop.engine.timer.seconds(),
        "diverged": progress.diverged,
        "devices": places,
        "kernels": loop.engine.ways,
        "run_dir": str(path),
        "versions": versions,
    }
