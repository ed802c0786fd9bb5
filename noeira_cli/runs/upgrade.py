"""Brings what earlier releases stored up to date, as it is read. No other module knows their forms. It needs no torch.

A class whose behaviour has been mended keeps its first form for the runs that used it, as `version=1`.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, fields
from typing import Any

from noeira_cli.errors import UsageError, log
from noeira_cli.runs.rows import merit
from noeira_cli.runs.trust import READY_MADE
from noeira_cli.settings import Settings
from noeira_cli.system import imports

Saved = dict[str, Any]
VERSIONED = {"env": "task", "replay": "_target_"}
"""The sections that may have a `version`, each with the key that names its class."""
HOSTED = ("noeira_cli.envs.gymnasium_task.GymnasiumTask", "noeira_cli.envs.pettingzoo_task.PettingZooTask")
_LATER_BUFFERS = re.compile(
    r"(^|\.)(pixel_scales|steps_explored|_following\.margins)$"
    r"|^env\.task\.(action_change|foot_velocities|landing_speeds|forward_speed|scaled_action)$"
)
_LATER_AGENT_SETTINGS = {"use_rnn": False, "rnn_size": 64, "bptt_horizon": 16, "burn_in": 8}
_PHYSICS = "env.task._extra_state"
_LATER_PHYSICS, _THEN_UNWRITTEN = ("history", "plugin_state", "plastic"), ("eq_active", "userdata")
"""The fields of MuJoCo's state that were not saved. No task could write the last two, so nothing of theirs is lost."""


def config(saved: Saved) -> Saved:
    """A setting that was added after the run was saved had its default then."""
    trainer, env = saved.get("trainer"), saved.get("env")
    if not (isinstance(trainer, dict) and isinstance(env, dict)):  # whoever needs these sections refuses it
        return saved
    defaults = {field.name: field.default for field in fields(Settings) if field.default is not MISSING}
    is_hosted = env.get("task") in HOSTED or (env.get("task") == READY_MADE and "workers" in env)
    env = env | {"version": env.get("version", 1)} if is_hosted else env
    return saved | {"trainer": trainer | {key: trainer.get(key, value) for key, value in defaults.items()}, "env": env}


def newest_version(part: type) -> int | None:
    """That of a class that declares `versioned`, if a config's `version` would reach its constructor."""
    for cls in (cls for cls in part.__mro__ if "__init__" in vars(cls)):
        parameters = inspect.signature(vars(cls)["__init__"]).parameters
        if "version" in parameters:
            return parameters["version"].default if vars(cls).get("versioned") else None
        if all(one.kind is not one.VAR_KEYWORD for one in parameters.values()):
            break
    return None


def versions(saved: Saved, admitted: Saved | None = None, sections: Collection[str] = VERSIONED) -> Saved:
    """A section that names no version is from before its class had a second.

    This imports the classes, so admit the config first, or give an `admitted` one to take them from.
    """
    for section in VERSIONED.keys() & sections:
        spec = (admitted or saved)[section].get(key := VERSIONED[section])
        if spec != READY_MADE and newest_version(imports.locate(f"{section}.{key}", spec, object)):
            saved = saved | {section: saved[section] | {"version": saved[section].get("version", 1)}}
    return saved


def agent_settings(saved: Saved, built: Saved) -> Saved:
    """Give a run's agent the settings that it has gained since, at the values that leave it as it was."""
    gained = {key: value for key, value in _LATER_AGENT_SETTINGS.items() if key in built["agent"]}
    return saved | {"agent": gained | saved["agent"]}


def checkpoint(saved: Saved) -> Saved:
    """Add the entries that it lacks, but for those that `state` and `kernels` work out from a built run."""
    settings, progress = config(saved["config"]), {"best_diverged": 0, "best_success_rate": None} | saved["progress"]
    if "best_merit" not in progress:
        best = {"eval_return": progress["best_return"], "eval_success_rate": progress["best_success_rate"]}
        best_by = settings.get("trainer", {}).get("best_by", "")
        progress["best_merit"] = merit(best_by, {name: score for name, score in best.items() if score is not None})
    added: Saved = {"ranks": [], "held": [], "optimisers": {}, "kernels": None, "dataset": None}
    return added | saved | {"config": settings, "progress": progress}


def state(saved: Mapping[str, Any], module: Any) -> Saved:
    """Fit a saved state dict to the module that has just been built for it.

    Buffers that were added later keep their first values. An agent's listed metrics were saved by their position.
    """
    built = module.state_dict()
    fresh = {name: value for name, value in built.items() if _LATER_BUFFERS.search(name)}
    upgraded = fresh | {name.replace(".meter.unlisted.", ".metric_sums."): value for name, value in saved.items()}
    for owner in [name.removesuffix(".meter.sums") for name in saved if name.endswith(".meter.sums")]:
        sums, counts = upgraded.pop(f"{owner}.meter.sums"), upgraded.pop(f"{owner}.meter.counts")
        for name, total, count in zip(module.get_submodule(owner).agent.metrics, sums, counts, strict=False):
            upgraded[f"{owner}.metric_sums.{name}"] = sums.new_tensor([total, count])
    if all(isinstance(one.get(_PHYSICS), dict) and "qpos" in one[_PHYSICS] for one in (saved, built)):
        upgraded[_PHYSICS] = _physics(saved[_PHYSICS], built[_PHYSICS])
    return upgraded


def _physics(saved: Saved, built: Saved) -> Saved:
    """A MuJoCo task's fields. Those that were added later keep their first values."""
    added = {name: built[name] for name in (*_LATER_PHYSICS, *_THEN_UNWRITTEN) if name in built and name not in saved}
    if lost := [name for name in _LATER_PHYSICS if name in added and added[name].numel()]:
        log.warning(f"The checkpoint lacks the simulator's {' and '.join(lost)}, so this is not an exact continuation.")
    return saved | added


def kernels(saved: Saved, summary: Saved, device: str, worth_compiling: Callable[[Any, int], set[str]]) -> Saved:
    """Which kernels the run compiled. With no record of that, it follows from its settings and its summary.

    `device` is the type of this run's, and `worth_compiling` takes `trainer.compile` and `total_steps`.
    """
    if saved["kernels"]:
        return {key: saved["kernels"][key] for key in ("device", "compiled")}
    device = summary.get("devices", {}).get("learner", device).partition(":")[0]
    names = worth_compiling(saved["config"]["trainer"]["compile"], saved["config"]["total_steps"])
    names -= {entry["kernel"] for entry in summary.get("fallbacks", ()) if "compiled" not in entry["ran"]}
    names -= {"step"} if device == "cuda" else set()  # such a run compiled no step beside a GPU
    # A summary's `eager` proves nothing: it says so too after a start that had nothing left to train.
    names |= {name for name, mode in summary.get("kernels", {}).items() if "compiled" in mode}
    return {"device": device, "compiled": dict.fromkeys(names, "inductor" if device == "cuda" else None)}


def hardware(saved: Saved, load_model: Callable[[str], Any]) -> Saved:
    """A checkpoint's `spaces`. A `locomotion` run did not save its controls' limits, so its model is read."""
    described, env = saved["spaces"], saved["config"]["env"]
    if "control_limits" in described or env.get("task") != "noeira_cli.envs.tasks.locomotion.Locomotion":
        return described
    try:
        limits = load_model(env["model"]).actuator_ctrlrange.tolist()
        if len(limits) != len(described["action"]["low"]):
            raise UsageError(f"{env['model']} no longer has the controls that it was trained with.")
    except UsageError as error:
        log.warning(f"This policy may command past its robot's limits, which are not known. {error}")
        return described
    return described | {"control_limits": limits}


def is_comparable(name: str, value: str | None) -> bool:
    """Whether a provenance's Python argument can be set beside today's. A function's digest was of its bytecode."""
    return not (name.endswith(".code") and str(value).startswith("#"))
