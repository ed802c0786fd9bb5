"""`env.version`: a task whose automatic choices have been mended keeps its first ones for the runs that made them."""

import inspect
from typing import Any


def _newest(task_class: type) -> int | None:
    """The newest version of a task that declares `versioned`, if a config's `version` would reach its constructor."""
    for cls in (cls for cls in task_class.__mro__ if "__init__" in vars(cls)):
        parameters = inspect.signature(vars(cls)["__init__"]).parameters
        if "version" in parameters:
            return parameters["version"].default if vars(cls).get("versioned") else None
        if all(one.kind is not one.VAR_KEYWORD for one in parameters.values()):
            break
    return None


def for_new_run(settings: dict[str, Any], task_class: type) -> dict[str, Any]:
    """The `env` section, naming the newest version if it named none. So every run that is stored names its own."""
    newest = _newest(task_class)
    return settings if newest is None or "version" in settings else settings | {"version": newest}


def for_stored_run(settings: dict[str, Any], task_class: type) -> dict[str, Any]:
    """A stored `env` section. One that names no version is from before its task had a second."""
    return settings if _newest(task_class) is None or "version" in settings else settings | {"version": 1}
