"""Robots' presets: conf/preset/NAME.yaml holds the `env` settings that suit one robot under env=joystick.

They are applied as the config is composed, so a run stores their values and never depends on these files.
"""

from pathlib import PurePath
from typing import Any

from noeira_cli.errors import UsageError, suggest
from noeira_cli.paths import CONF, MENAGERIE
from noeira_cli.yaml_files import read_literal

_UNTUNED = "untuned"


def _read_all() -> dict[str, dict[str, Any]]:
    return {file.stem: read_literal(file) for file in sorted(CONF.glob("preset/*.yaml"))}


def choose(asked: Any, model: Any) -> dict[str, Any]:
    """Return the `env` settings of the preset that `env.preset` asks for, with its name under `preset`.

    `auto` goes by the robot's name in Menagerie, which is also that of its folder there.
    """
    presets, text = _read_all(), str(model)
    if asked == "auto":
        robot = (
            text.removeprefix(MENAGERIE).partition("/")[0] if text.startswith(MENAGERIE) else PurePath(text).parent.name
        )
        asked = robot if robot in presets else None
    if asked is None:
        return {"preset": None}
    if not isinstance(asked, str) or asked not in presets:
        raise UsageError(f"There is no env.preset named {asked!r}. {suggest(str(asked), presets)}")
    return {key: value for key, value in presets[asked].items() if key != _UNTUNED} | {"preset": asked}


def describe(name: str) -> str:
    """Say which preset a run uses, and what it sets."""
    preset = _read_all().get(name, {})
    keys = ", ".join(f"env.{key}" for key in preset if key != _UNTUNED)
    return f"preset: {name}{', which is UNTUNED' if preset.get(_UNTUNED) else ''} (env.preset), for {keys}"
