"""The environments that one process steps in turn."""

import contextlib
import pickle
import signal
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np

from noeira_cli.envs.hosted.factory import Factory
from noeira_cli.envs.hosted.generators import OwnGenerators, keeping_global_generators
from noeira_cli.envs.hosted.instance import Description, Instance, Record
from noeira_cli.errors import RunError, UsageError, log
from noeira_cli.system.imports import user_error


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
            with keeping_global_generators(), _quiet_mujoco():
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
        factory, adapter, info_keys, render = recipe
        self.name, descriptions = factory.name, []
        for seed in seeds:
            generators = OwnGenerators()
            generators.seed(seed)
            with generators:
                instance = adapter(*self._build(factory, render), info_keys, factory.version)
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
