"""Guards against untrusted checkpoints: no code or server that a stored config names is used without consent."""

import re
from collections.abc import Collection
from typing import Any

from noeira_cli.errors import UsageError
from noeira_cli.yaml_files import leaves

READY_MADE = "<given in Python>"
"""The placeholder in a stored config for an object that was passed to `train`."""
_PACKAGES = {"env": "envs", "agent": "agents", "network": "networks", "replay": "replay", "logger": "report"}


def foreign_code(config: dict[str, Any]) -> dict[str, str]:
    """The settings that would import code from outside noeira, or contact a server."""
    # Check every leaf: in a flattened dict, a literal key "agent._target_" could hide the real one.
    return {key: str(value) for key, value in leaves(config) if _reaches_outside(key, value)}


def _reaches_outside(key: str, value: object) -> bool:
    if key == "env.task" or key.endswith("._target_"):
        # Only noeira's own modules are imported, and `locate` takes only the right base class from them.
        own = rf"noeira_cli\.{_PACKAGES.get(key.partition('.')[0])}(\.[a-z]\w*)+\.[A-Z]\w*"
        is_own = re.fullmatch(own, str(value)) and ".py." not in str(value)  # that would name a file
        return value != READY_MADE and not is_own
    if key in ("env.id", "env.kwargs.env_id"):
        return ":" in str(value)  # Gymnasium imports the module that precedes it
    # These would send the run, and perhaps the user's credentials, to someone else.
    return bool(value and re.fullmatch(r"logger\..*\.(tracking_uri|entity)", key))


def refuse_foreign_code(config: dict[str, Any], named: Collection[str], sections: Collection[str]) -> None:
    """Raise if these sections of a stored config name code that the user has not named too."""
    for section in sections:
        if section in _PACKAGES.keys() - {"logger"} and not isinstance(config.get(section), dict):
            raise UsageError(f"The checkpoint's config has no {section} section, so it cannot be opened.")
    for key, value in foreign_code(config).items():
        if key.partition(".")[0] in sections and key not in named:
            raise UsageError(
                f"This checkpoint reaches outside noeira, with {key}={value}. "
                f"If you trust it, add trust=true, or name it yourself with {key}=..."
            )
