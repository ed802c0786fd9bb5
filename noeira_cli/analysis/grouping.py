"""Decides which runs are seeds of one experiment, and what to call each group of them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

from noeira_cli.errors import UsageError, suggest
from noeira_cli.runs.folder import env_label, is_built_in_env
from noeira_cli.runs.provenance import distinguishing
from noeira_cli.runs.rows import Row
from noeira_cli.system import imports
from noeira_cli.system.files import MENAGERIE, MINARI
from noeira_cli.system.yaml_files import typed


@dataclass(frozen=True)
class RunRecord:
    """One run. `config` is flat. `status` comes from its summary, or is `unfinished` if it is live or was killed."""

    folder: Path
    config: dict[str, Any]
    rows: list[Row]
    status: str
    provenance: dict[str, Any] = field(default_factory=dict)
    is_trial: bool = False
    """Whether it is a sweep's. A sweep picks its luckiest trial, so one is never a seed of the runs that confirm it."""

    @property
    def distinctions(self) -> dict[str, str]:
        """All that keeps it from being pooled with another run."""
        return distinguishing(self.config, self.provenance) | ({"sweep": "trial"} if self.is_trial else {})

    @property
    def env(self) -> str:
        """Its environment's name. A robot's or a user's task is named by its model or class."""
        env = {key[4:]: value for key, value in self.config.items() if key.startswith("env.")} | {
            "name": str(self.config.get("env.name", "?"))
        }
        if env["name"] == "custom":
            return imports.split(str(env.get("task")))[1] or "custom"
        if is_built_in_env(env) and (model := str(env.get("model") or "")):
            path = PurePath(model.removeprefix(MENAGERIE))
            return f"{env['name']}:{path.parent.name if path.stem.startswith('scene') else path.stem}"
        return env_label({"env": env})


@dataclass(frozen=True)
class SeedSet:
    """The runs of one method on one environment. A method has the same label on every environment."""

    env: str
    method: str
    label: str
    """The method and, if several are compared, the environment."""
    runs: list[RunRecord]

    def by_seed(self, runs: Sequence[RunRecord]) -> list[list[RunRecord]]:
        """Split some of its runs by seed. Repeats of one seed are not independent, so callers average them first."""
        seeds = dict.fromkeys(typed(run.config.get("seed")) for run in runs)
        return [[run for run in runs if typed(run.config.get("seed")) == seed] for seed in seeds]


def group(runs: Sequence[RunRecord], ignored: Collection[str] = ()) -> list[SeedSet]:
    """Group runs that differ only in their seed, and in any `ignored` keys or sections."""
    settings = [{k: v for k, v in run.distinctions.items() if not _is_among(k, ignored)} for run in runs]
    agents = [str(run.config.get("agent.name", "?")) for run in runs]
    pairs = list(zip(_tasks(runs, settings), agents, strict=True))

    _drop_copies_of_the_seed(runs, settings)
    varying, order = _varying(pairs, settings), dict.fromkeys(key for one in settings for key in one)
    many_envs, many_agents = (len(set(names)) > 1 for names in zip(*pairs, strict=True))
    members: dict[tuple[str, str], list[RunRecord]] = {}
    for run, (env, agent), one in zip(runs, pairs, settings, strict=True):
        own = [key for key in order if key in one and key in varying[agent]]
        words = [f"agent={agent}"] * (many_agents or not own) + [f"{k.removesuffix('.name')}={one[k]}" for k in own]
        members.setdefault((env, " ".join(words)), []).append(run)

    names = _own_names(members)
    alone = len(members) == 1 and not names
    groups = []
    for (env, method), own_runs in members.items():
        method = names.get((env, method), method)
        only_agent = many_envs and not many_agents and not any(varying.values()) and not names
        label = f"env={env}" if only_agent else f"env={env} {method}" if many_envs or alone else method
        groups.append(SeedSet(env, method, label, own_runs))
    return groups


def relabelled(groups: Sequence[SeedSet], labels: Mapping[str, str]) -> list[SeedSet]:
    """Give methods the user's labels. Those that have one come first, in the labels' order."""
    methods = [one.method for one in groups]
    for method in (method for method in labels if method not in methods):
        raise UsageError(f"labels= names {method}, which is not one of the groups. {suggest(method, methods)}")
    many_envs, places = len({one.env for one in groups}) > 1, {method: index for index, method in enumerate(labels)}
    named = []
    for one in sorted(groups, key=lambda one: places.get(one.method, len(places))):
        name = labels.get(one.method)
        named.append(replace(one, method=name, label=f"env={one.env} {name}" if many_envs else name) if name else one)
    for (env, name), uses in Counter((one.env, one.method) for one in named).items():
        if uses > 1:
            raise UsageError(f"labels= would give {uses} groups on {env} the label {name}. To pool them, use ignore=.")
    return named


def _tasks(runs: Sequence[RunRecord], settings: Sequence[Mapping[str, str]]) -> list[str]:
    """Each run's environment. Where one has several data sets, each of those is a task, named `ENV/FILE`."""
    files: dict[str, dict[str, str]] = {run.env: {} for run in runs}
    for run, one in zip(runs, settings, strict=True):
        if "dataset" in one:
            place = str(run.config["dataset"])
            name = place.removeprefix(MINARI) if place.startswith(MINARI) else PurePath(place).name
            files[run.env].setdefault(one["dataset"], re.sub(r"\.(npz|hdf5|h5|pt)$", "", name))

    def task(env: str, digest: str | None) -> str:
        if digest is None or len(names := files[env]) == 1:
            return env
        return f"{env}/{names[digest]}{digest * (list(names.values()).count(names[digest]) > 1)}"

    return [task(run.env, one.get("dataset")) for run, one in zip(runs, settings, strict=True)]


def _drop_copies_of_the_seed(runs: Sequence[RunRecord], settings: Sequence[dict[str, str]]) -> None:
    """A Python argument that equals the seed in every run is the loop's variable, whatever its name."""
    for key in {key for one in settings for key in one if key.startswith("python.")}:
        pairs = {(one[key], str(run.config.get("seed"))) for run, one in zip(runs, settings, strict=True) if key in one}
        if len(pairs) > 1 and all(value == seed for value, seed in pairs):
            for one in settings:
                one.pop(key, None)


def _varying(pairs: Sequence[tuple[str, str]], settings: Sequence[Mapping[str, str]]) -> dict[str, set[str]]:
    """For each agent, the keys that differ among its runs on one environment, since each has its own tuned settings.

    The agent's code counts if it differs on any two environments, and the task's settings for any two agents.
    """
    varying: dict[str, set[str]] = {agent: set() for _, agent in pairs}
    for key in {key for one in settings for key in one}:
        of_the_task = key.startswith(("env.", "python.env", "code.env")) and key != "env.num_envs"
        everywhere = key in ("noeira", "sweep") or key.startswith(("code.agent", "python.network", "python.callbacks"))
        values: dict[tuple[str, str | None], set[str | None]] = {}
        for (env, agent), one in zip(pairs, settings, strict=True):
            values.setdefault(("" if everywhere else env, None if of_the_task else agent), set()).add(one.get(key))
        for (_, whose), seen in values.items():
            for agent in varying if len(seen) > 1 else ():
                varying[agent] |= {key} if whose in (None, agent) else set()
    return varying


def _own_names(members: Mapping[tuple[str, str], Sequence[RunRecord]]) -> dict[tuple[str, str], str]:
    """The `name=` of each group whose runs all have it. Groups of one environment that share it keep their settings."""
    names = {key: {run.config.get("name") for run in runs} for key, runs in members.items()}
    shared = {key: str(*own) for key, own in names.items() if len(own) == 1 and None not in own}
    uses = Counter([*((env, name) for (env, _), name in shared.items()), *members.keys() - shared.keys()])
    return {
        (env, method): name if uses[env, name] == 1 else f"{name} {method}" for (env, method), name in shared.items()
    }


def _is_among(key: str, ignored: Collection[str]) -> bool:
    return any(key == one or key.startswith(f"{one}.") for one in ignored)
