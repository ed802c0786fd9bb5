"""The environments that one process builds from the `env` settings, and steps in turn."""

import contextlib
import inspect
import pickle
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from noeira_cli.envs.hosted.instance import Description, Instance, Record
from noeira_cli.errors import RunError, UsageError, log
from noeira_cli.system import imports
from noeira_cli.system.imports import user_error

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


def _torch_generator() -> Any:
    """Torch's global generator, or None in a worker that has not imported torch."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


@contextmanager
def _keeping_global_generators() -> Iterator[None]:
    """Put the process's own generators back after the block."""
    of_numpy, of_python, torch_generator = get_bit_generator(), random.getstate(), _torch_generator()
    of_torch = torch_generator.get_state() if torch_generator else None
    try:
        yield
    finally:
        set_bit_generator(of_numpy)
        random.setstate(of_python)
        if torch_generator:
            torch_generator.set_state(of_torch)


class OwnGenerators:
    """Inside its `with` block, the global generators of NumPy, Python and torch are this environment's.

    One that draws from them then repeats itself from its seed, whichever other environments share its process.
    """

    def __init__(self) -> None:
        self._of_numpy = np.random.MT19937(0)

    def seed(self, seed: int) -> None:
        """Start all three afresh."""
        set_bit_generator(self._of_numpy)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        self._next_torch_seed = seed
        self._keep_pythons()

    def _keep_pythons(self) -> None:
        """Save Python's generator, and the number that it would give next. A spare normal variate is dropped."""
        self._of_python = (*random.getstate()[:2], None)
        self._next_if_unused = random.random()

    def __enter__(self) -> None:
        set_bit_generator(self._of_numpy)
        random.setstate(self._of_python)
        self._next_torch_seed += 1
        if torch_generator := _torch_generator():
            torch_generator.manual_seed(self._next_torch_seed)

    def __exit__(self, *_: object) -> None:
        if random.random() != self._next_if_unused:  # saving takes as long as a small environment's step
            self._keep_pythons()


class _Anything(gymnasium.Space):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Anything)


class Block(gymnasium.Env):
    """To Gymnasium's vector API it is one environment, whose action is a request and whose observation is the reply.

    It starts empty, because that API builds a spare environment in the main process, which a simulator may not allow.
    """

    observation_space = action_space = _Anything()
    _open_in_process: ClassVar[int] = 0

    def __init__(self) -> None:
        self.name = "The environment"
        self.members: list[tuple[Any, OwnGenerators]] = []

    def step(self, action: tuple[str, Sequence[Any]]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Call the method that the request names. An error is returned as the reply, for the main process to raise."""
        method, arguments = action
        try:
            with _keeping_global_generators(), _quiet_mujoco():
                reply = getattr(self, method)(*arguments)
        except UsageError as error:
            reply = UsageError(f"{self.name}: {error}")
        except Exception as error:  # a user's environment may fail in any way
            reply = RunError(f"{self.name} raised {user_error(error)}")
            reply.__cause__ = error
        return reply, 0.0, False, False, {}

    def open_in_worker(self, pickled: bytes, seeds: Sequence[int]) -> Description:
        """Open, and leave stop signals to the main process, which first saves a checkpoint and then closes this one."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)  # not SIG_IGN, which a simulator's own processes would inherit
        return self.open(pickle.loads(pickled), seeds)

    def open(self, recipe: tuple[Factory, type[Instance], Sequence[str], bool], seeds: Sequence[int]) -> Description:
        """Build an environment for each seed, and describe them."""
        factory, adapter, metric_names, render = recipe
        self.name, descriptions = factory.name, []
        for seed in seeds:
            generators = OwnGenerators()
            generators.seed(seed)
            with generators:
                instance = adapter(*self._build(factory, render), metric_names, factory.version)
                self.members.append((instance, generators))
                Block._open_in_process += 1
                descriptions.append(instance.start(seed))
        return descriptions[0]

    def _build(self, factory: Factory, render: bool) -> tuple[Any, int | None]:
        try:
            return factory(render)
        except UsageError:
            raise
        except Exception as error:  # a user's environment may fail in any way
            hint = ". If a process can hold only one, set env.workers to env.num_envs." * bool(Block._open_in_process)
            raise UsageError(f"It could not be built. {user_error(error).rstrip('.')}{hint}") from None

    def each(self, method: str, items: Sequence[Any]) -> dict[Any, np.ndarray]:
        """Call a method that takes an item for each environment, and stack its records, which pickle faster so."""
        records = getattr(self, method)(items)
        return {key: np.array([record[key] for record in records]) for key in (records[0] if records else ())}

    def first_records(self, _: Sequence[None]) -> list[Record]:
        """Return what each environment gave when it was opened."""
        return [instance.first_record for instance, _ in self.members]

    def reset_some(self, seeds: Sequence[int | None]) -> list[Record]:
        """Reset the environments that are given a seed."""
        records = []
        for (instance, generators), seed in zip(self.members, seeds, strict=True):
            if seed is not None:
                generators.seed(seed)
                with generators:
                    records.append(instance.reset(seed))
        return records

    def step_all(self, actions: Sequence[Any]) -> list[Record]:
        """Step every environment."""
        return [_step(*member, action) for member, action in zip(self.members, actions, strict=True)]

    def play_again(self, episodes: Sequence[tuple[int, Sequence[Any]]]) -> list[Record]:
        """Reset each environment with its seed, and repeat its actions. It stops early at one that is now illegal."""
        records = self.reset_some([seed for seed, _ in episodes])
        for index, (member, (_, actions)) in enumerate(zip(self.members, episodes, strict=True)):
            with contextlib.suppress(Exception):  # the task sees that the observation differs, and says so
                for action in actions:
                    stepped = _step(*member, action)
                    records[index] = {key: stepped[key] for key in records[index]}
        return records

    def draw(self) -> np.ndarray | None:
        """Render the first environment."""
        return self.members[0][0].env.render()

    def ask(self, method: str | None = None, *arguments: Any) -> Any:
        """Call a method of the first environment's adapter. A block that is given none has nothing to do."""
        return getattr(self.members[0][0], method)(*arguments) if method else None

    def keep_infos(self) -> None:
        """From now on, add each step's `info` to its record."""
        for instance, _ in self.members:
            instance.keeps_info = True

    def close(self) -> None:
        """Close every environment, even if one of them fails to."""
        while self.members:
            Block._open_in_process -= 1
            try:
                self.members.pop()[0].env.close()
            except Exception as error:
                log.warning(f"{self.name} could not be closed. {user_error(error)}")


def _step(instance: Instance, generators: OwnGenerators, action: Any) -> Record:
    with generators:
        return instance.step(action)


def _quiet_mujoco() -> contextlib.AbstractContextManager[None]:
    if "mujoco" not in sys.modules:
        return contextlib.nullcontext()
    from noeira_cli.envs.physics.models import quiet

    return quiet()
