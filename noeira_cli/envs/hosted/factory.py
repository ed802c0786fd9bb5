"""Builds one environment from the `env` settings: an id or an entry point, and then its wrappers."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium

from noeira_cli.errors import UsageError
from noeira_cli.system import imports

_WRAPPER_FORMS = "a name, or a name with its arguments, as in [ClipAction,{FrameStackObservation:{stack_size:4}}]"


@dataclass
class Factory:
    """Calling it builds an environment. It is sent to worker processes, which import the user's code themselves."""

    id: str | None
    entry_point: str | Callable[..., Any] | None
    kwargs: Mapping[str, Any]
    wrappers: Sequence[Any]
    max_episode_steps: int | None = None
    """Replaces a Gymnasium environment's registered time limit. Like that, it applies beneath `wrappers`."""
    version: int = 2

    def __post_init__(self) -> None:
        self.spec = gymnasium.registry.get(self.id or "")
        """Its registration, which a worker lacks if this program made it."""

    @property
    def name(self) -> str:
        """What messages call the environment."""
        if isinstance(self.entry_point, str):
            return imports.split(self.entry_point)[1]
        return self.id or getattr(self.entry_point, "__name__", "environment").strip("<>")

    def __call__(self, render: bool = False) -> tuple[Any, int | None]:
        """Return the wrapped environment, and its registered time limit, which version 1 does not apply to it."""
        extra, limit = {"render_mode": "rgb_array"} if render else {}, None
        if self.entry_point is None:
            env, limit = self._make({**self.kwargs, **extra})
        else:
            build = self.entry_point
            build = imports.locate_callable("env.entry_point", build) if isinstance(build, str) else build
            env = build(**{**self.kwargs, **(extra if render and _takes(build, "render_mode") else {})})
            if self.version > 1 and self.max_episode_steps and self.wrappers and isinstance(env, gymnasium.Env):
                env = gymnasium.wrappers.TimeLimit(env, self.max_episode_steps)
        try:
            for name, arguments in map(_read_wrapper, self.wrappers):
                spec = name if "." in name or ":" in name else f"gymnasium.wrappers:{name}"
                env = imports.locate_callable("env.wrappers", spec)(env, **arguments)
        except Exception:
            env.close()
            raise
        return env, limit

    def _make(self, arguments: dict[str, Any]) -> tuple[gymnasium.Env, int | None]:
        assert self.id is not None
        if ":" in self.id:
            imports.look_in_current_folder(self.id.partition(":")[0])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(settotalmass|out of date)")
            limit = self.max_episode_steps if self.version > 1 else -1
            arguments = {"disable_env_checker": True, "max_episode_steps": limit} | arguments  # the checks are noeira's
            env = gymnasium.make(self.spec or self.id, **arguments)
        assert env.unwrapped.spec is not None
        return env, (self.spec or gymnasium.spec(env.unwrapped.spec.id)).max_episode_steps


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.name == name or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _read_wrapper(entry: Any) -> tuple[str, dict[Any, Any]]:
    """Return the name and arguments of `NAME`, `{NAME: {arguments}}` or `{_target_: NAME, arguments}`."""
    match entry:
        case str():
            return entry, {}
        case {"_target_": str(name), **arguments}:
            return name, arguments
        case dict() if len(entry) == 1:
            ((name, given),) = entry.items()
            if isinstance(name, str) and isinstance(given, dict | None):
                return name, given or {}
    raise UsageError(f"env.wrappers holds {entry!r}. Each entry must be {_WRAPPER_FORMS}.")


def absolute_wrapper(entry: Any) -> Any:
    """Check an entry of `env.wrappers`, and make the path of its file absolute."""
    name, arguments = _read_wrapper(entry)
    absolute = imports.absolute(name)
    return entry if absolute == name else {"_target_": absolute, **arguments}
