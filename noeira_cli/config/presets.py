"""Robots' presets: conf/preset/NAME.yaml holds the `env` settings that suit one robot under env=joystick.

They are applied as the config is composed, so a run stores their values and never depends on these files.
"""

from pathlib import PurePath
from typing import Any

from noeira_cli.errors import UsageError, suggest
from noeira_cli.system.paths import CONF, MENAGERIE
from noeira_cli.system.yaml_files import flatten, leaves, read_literal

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


def left_alone(chosen: dict[str, Any], own: set[str]) -> dict[str, Any]:
    """Those of a preset's settings, by dotted key, that the user's `own` keys do not replace.

    A gain for some joints, such as `env.kp.ankle`, replaces the preset's for all those joints, and keeps the rest.
    """
    settings = {"env.preset": chosen["preset"]}
    for name, value in chosen.items():
        key = f"env.{name}"
        parts = [one.removeprefix(f"{key}.") for one in own if one.startswith(f"{key}.")]
        if key not in own and parts:
            by_joint = value if isinstance(value, dict) else {"default": value}
            settings |= {f"{key}.{n}": gain for n, gain in by_joint.items() if not any(part in n for part in parts)}
        elif key not in own:
            settings |= dict(leaves({key: value}))
    return settings


def describe(env: dict[str, Any]) -> str:
    """Say which preset a run's `env` section names, and which of its settings hold there."""
    preset, actual = _read_all().get(env["preset"], {}), flatten(env)
    kept = (key for key, value in leaves(preset) if value in (actual.get(key), actual.get(f"{key}.default")))
    keys = ", ".join(dict.fromkeys(f"env.{key.partition('.')[0]}" for key in kept)) or "nothing"
    return f"preset: {env['preset']}{', which is UNTUNED' if preset.get(_UNTUNED) else ''} (env.preset), for {keys}"
