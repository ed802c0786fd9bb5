"""`env.version` and `replay.version`: a class that has been mended keeps its first form for the runs that used it."""

import inspect
from typing import Any


def _newest(part: type) -> int | None:
    """The newest version of a class that declares `versioned`, if a config's `version` would reach its constructor."""
    for cls in (cls for cls in part.__mro__ if "__init__" in vars(cls)):
        parameters = inspect.signature(vars(cls)["__init__"]).parameters
        if "version" in parameters:
            return parameters["version"].default if vars(cls).get("versioned") else None
        if all(one.kind is not one.VAR_KEYWORD for one in parameters.values()):
            break
    return None


def for_new_run(settings: dict[str, Any], part: type) -> dict[str, Any]:
    """A section, naming the newest version if it named none. So every run that is stored names its own."""
    newest = _newest(part)
    return settings if newest is None or "version" in settings else settings | {"version": newest}


def for_stored_run(settings: dict[str, Any], part: type) -> dict[str, Any]:
    """A stored section. One that names no version is from before its class had a second."""
    return settings if _newest(part) is None or "version" in settings else settings | {"version": 1}
