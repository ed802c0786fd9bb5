"""Finds the classes and functions that a config names."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from noeira_cli.errors import UsageError, first_line, suggest
from noeira_cli.system.files import user_path


def split(spec: str) -> tuple[str, str]:
    """Split `file.py:Class`, `module:Class` or `module.Class` into the file or module, and the class name."""
    where, _, name = spec.rpartition(":" if ":" in spec else ".")
    return where, name


def is_noeiras(spec: str) -> bool:
    """Whether a class spec, or the name of a module, is noeira's own."""
    return spec.startswith("noeira_cli.")


def absolute(spec: str) -> str:
    """Make the file path in a class spec absolute, so that the class is found from any folder."""
    where, name = split(spec)
    return f"{user_path(where).absolute()}:{name}" if where.endswith(".py") else spec


def look_in_current_folder(module: str) -> None:
    """Let a module that is not installed be imported from the current folder, as `python -m` would."""
    package = module.partition(".")[0]
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        sys.path.append(str(Path.cwd()))


def _import_owner(key: str, spec: Any, kind: str) -> tuple[ModuleType, str, str]:
    """Import the file or module of a spec. Returns it, its name as given, and the name to find in it."""
    where, name = split(spec) if isinstance(spec, str) and not spec.endswith(".py") else ("", "")
    if not where or not name.isidentifier():
        raise UsageError(f"{key} must name {kind}, like {key}=my_file.py:MyClass, not {spec!r}.")
    if where.endswith(".py") and not user_path(where).is_file():
        raise UsageError(f"{key}: there is no file {where}.")
    try:
        if where.endswith(".py"):
            return _import_file(user_path(where)), where, name
        look_in_current_folder(where)
        return importlib.import_module(where), where, name
    except Exception as error:  # the user's file may fail in any way
        raise UsageError(f"{key}: {where} cannot be imported. {user_error(error)}") from None


def locate_callable(key: str, spec: str) -> Callable[..., Any]:
    """Import the class or function that the setting `key` names."""
    module, where, name = _import_owner(key, spec, "a class or a function")
    if not callable(found := getattr(module, name, None)):
        public = [other for other, value in vars(module).items() if callable(value) and not other.startswith("_")]
        raise UsageError(f"{key}: {where} has no class or function {name}. {suggest(name, public)}")
    return found


def locate(key: str, spec: Any, base: type) -> Any:
    """Import the subclass of `base` that the setting `key` names."""
    module, where, name = _import_owner(key, spec, "a class")
    fitting = {n: value for n, value in vars(module).items() if inspect.isclass(value) and issubclass(value, base)}
    if name not in fitting:
        own = [n for n, value in fitting.items() if value.__module__ == module.__name__]
        problem = f"{name} must be a subclass of {base.__name__}" if name in vars(module) else f"it has no {name}"
        raise UsageError(f"{key}: in {where}, {problem}. {suggest(name, own) if own else ''}".strip())
    return fitting[name]


def user_error(error: BaseException) -> str:
    """Describe an error from a user's code in one line, with the innermost file and line that is theirs."""
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    return first_line(error) + (f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else "")


def _import_file(path: Path) -> ModuleType:
    path = path.absolute()
    name = f"noeira_user_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import the files beside it
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
