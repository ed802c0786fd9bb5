"""Finds the user's own files that decide a run's result, and describes the objects that it was given in Python."""

import ast
import contextlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium

from noeira_cli.config.validate import PARTS, Config, class_of
from noeira_cli.envs.env import Env
from noeira_cli.envs.hosted.task import HostedTask
from noeira_cli.job.given import Given
from noeira_cli.runs.provenance import UserCode
from noeira_cli.runs.trust import READY_MADE
from noeira_cli.system import imports
from noeira_cli.system.files import is_users
from noeira_cli.system.fingerprints import Fingerprint
from noeira_cli.system.yaml_files import leaves

_SECTIONS = {"env": ("env",), "agent": ("agent", "network", "replay", "policies")}


def find_sources(config: Config, given: Given) -> UserCode:
    """Return the files behind the task and behind the agent, and the Python arguments. Call it once all is built."""
    of_env, of_agent, env = Fingerprint(), Fingerprint(), given.env
    if env is not None and env.recipe is None:
        if isinstance(env.task, HostedTask):  # an instance is given through a function that copies it
            build: Any = env.task.factory.entry_point
            of_env.add("env", getattr(build, "original", build))
        else:
            of_env.add("env", type(env.task))
            of_env.values |= env.task.constructed_with | _later_changes(env)
    if (registered := gymnasium.registry.get(str(config["env"].get("id")).rpartition(":")[2])) is not None:
        entry = registered.entry_point
        of_env.modules.add(entry.partition(":")[0] if isinstance(entry, str) else entry.__module__)
    if given.network is not None:
        of_agent.add("network", given.network)
    of_agent.skips_containers = True  # a callback's lists and dicts are where it keeps what it has seen
    for index, callback in enumerate(given.callbacks):
        of_agent.add(f"callbacks.{index}", callback)
    modules = {"env": of_env.modules, "agent": of_agent.modules}
    files = {part: _files_of(config, sections, modules[part]) for part, sections in _SECTIONS.items()}
    return UserCode(files, of_env.values | of_agent.values)


def _files_of(config: Config, sections: Iterable[str], modules: set[str]) -> set[Path]:
    named = [one for one in sections if one in PARTS and config[one][PARTS[one][0]] != READY_MADE]
    modules = modules | {one.__module__ for section in named for one in class_of(section, config).__mro__}
    files = {file for name in modules for file in _module_file(name)}
    for text in (text for section in sections for text in _texts(config.get(section))):
        where = imports.split(text)[0]
        if where.endswith(".py"):
            files.add(Path(where))
        elif text.endswith(".xml"):
            files.add(Path(text))
        elif re.fullmatch(r"[\w.]+[:.][\w/-]+", text) and where in sys.modules:
            files.update(_module_file(where))
    return _with_dependencies(files)


def _later_changes(env: Env) -> dict[str, str]:
    """A task's plain settings as they are now, since a program may change one after building it."""
    now = Fingerprint()
    for key, value in vars(env.task).items():
        if isinstance(value, bool | int | float | str) and key[0] != "_" and key != "training":
            now.add(f"env.task.{key}", value)
    return now.values


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (key for key in value if isinstance(key, str))  # a wrapper is named by its key
        value = [part for _, part in leaves(value)]
    if isinstance(value, list):
        yield from (text for part in value for text in _texts(part))
    elif isinstance(value, str):
        yield value


def _module_file(name: str) -> list[Path]:
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None and name.isidentifier():  # a function may import it later
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name)
            file = spec and spec.origin
    return [Path(file)] if file and file.endswith(".py") else []


def _with_dependencies(files: Iterable[Path]) -> set[Path]:
    """The user's own among `files`, with the user's modules that they import and the MJCF files that they include."""
    found: set[Path] = set()
    waiting = list(files)
    while waiting:
        file = waiting.pop()
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if (file := file.resolve()) not in found and file.is_file() and is_users(file):
                found.add(file)
                waiting += _needed_by(file)
    return found


def _needed_by(file: Path) -> Iterator[Path]:
    if file.suffix == ".xml":
        included = re.findall(r"<(?:include|model)\b[^>]*\bfile\s*=\s*[\"']([^\"']+)", file.read_text(errors="replace"))
        yield from (file.parent / name for name in included)
    for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
        if isinstance(node, ast.Import):
            yield from (found for alias in node.names for found in _module_file(alias.name))
        elif isinstance(node, ast.ImportFrom):
            for name in (node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)):
                if node.level:
                    stem = file.parents[node.level - 1].joinpath(*name.split("."))
                    yield from (stem.with_suffix(".py"), stem / "__init__.py")
                else:
                    yield from _module_file(name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(".xml"):
            yield from (file.parent / node.value, Path(node.value))  # a model that the task names itself
