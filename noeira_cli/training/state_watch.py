"""Watches a run's Python state, so that a change between kernels takes effect and one that a resume loses is named."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import nn

from noeira_cli.errors import RunError, log
from noeira_cli.kernels.changes import Changes, Reads
from noeira_cli.kernels.freezing import DRAW_FROM_TORCH, KEEP_IN_BUFFER, global_generators, listed
from noeira_cli.kernels.python_state import Entry, PythonState
from noeira_cli.kernels.runner import Kernel
from noeira_cli.training.collector import Collector

Source = tuple[nn.Module, Kernel | None]
"""A kernel as it is written, with its owner. None stands for a task's step that is captured without a trace."""


class StateWatch:
    """`recorded` has the kernels that were traced or captured, with the state as it is now.

    When state that one of them reads changes, it leaves `recorded`, and `thaw` is called with its name and the cause.
    """

    def __init__(self, collector: Collector, recorded: Mapping[str, Source], thaw: Callable[[str, str], None]) -> None:
        self.collector, self.recorded, self._thaw = collector, dict(recorded), thaw
        self._since_recording = Changes(collector)
        self.has_users_code = bool(self._since_recording.state.users_code)
        """If not, only callbacks and the like can change anything, so `review` is enough."""
        self.python_ran = True
        """Whether code that may change the state has run since it was last compared."""
        self._reads: dict[str, Reads] = {}
        self._called: set[str] = set()
        self._said: set[str] = set()
        self._since_start: Changes | None = None
        self._checked = False

    def start(self) -> None:
        """Take the present state as one that a resume would have too."""
        self._since_start, self.python_ran, self._checked = Changes(self.collector), True, False

    def are_current(self, names: Sequence[str]) -> bool:
        """Whether these kernels are all recorded, and nothing that they read has changed."""
        if self.python_ran and self.recorded.keys() >= set(names):
            self._check(thorough=not self._checked)
        return self.recorded.keys() >= set(names)

    def _check(self, thorough: bool) -> None:
        self.python_ran, self._checked = False, True
        changed = self._since_recording.take(thorough) if self.recorded else []
        for name in list(self.recorded) if changed else ():
            if name in self.recorded and (read := self._read_by(name, changed)):
                del self.recorded[name]
                fix = "To keep it fast, hold such a value in a buffer (register_buffer), and change that in place."
                self._thaw(name, f"It reads {listed(read)}, which changed after it was recorded. {fix}")

    def _read_by(self, name: str, changed: list[Entry]) -> list[Entry]:
        owner, kernel = self.recorded[name]
        if kernel is None:
            return [entry for entry in changed if not str(entry).startswith("agent.")]
        if name not in self._reads:
            self._reads[name] = Reads(self._since_recording.state, owner, kernel)
        return list(filter(self._reads[name].includes, changed))

    def run_eagerly(self, name: str, kernel: Kernel) -> None:
        """Run a kernel as it is written. At its first call, see whether it draws from NumPy's or Python's generator."""
        generators = () if name in self._called else global_generators()
        self._called.add(name)
        kernel()
        self.python_ran = True
        if drawn := [Entry(place, None) for place in generators if place.differences()]:
            self._name_lost(drawn, DRAW_FROM_TORCH)

    def review(self) -> None:
        """Thaw the kernels that read what has changed, and name the changes that a checkpoint would not hold."""
        self._check(thorough=True)
        if self._since_start is None or not (changed := self._since_start.take()):
            return
        state = self._since_start.state
        saving = [one for one in state.found if isinstance(one, nn.Module) and _saves_itself(state, one)]
        saved = tuple(f"{state.paths[id(module)]}." for module in saving)
        lost = [
            one for one in changed if not (one.place.registered or one.key == "training" or str(one).startswith(saved))
        ]
        told = re.findall(r"self\.(\w+)", self.collector.env.unsaved_because)
        lost = [one for one in lost if re.split(r"[.\[]", str(one))[:2] not in (["task", name] for name in told)]
        self._name_lost([entry for entry in lost if entry.place.random], DRAW_FROM_TORCH)
        self._name_lost([entry for entry in lost if not entry.place.random], KEEP_IN_BUFFER)

    def _name_lost(self, entries: list[Entry], fix: str) -> None:
        if names := [name for name in map(str, entries) if name not in self._said]:
            self._said.update(names)
            log.warning(f"The run changes {listed(names)}, which no checkpoint holds, so a resume will differ. {fix}")


def _saves_itself(state: PythonState, module: nn.Module) -> bool:
    return state.is_users(getattr(type(module).get_extra_state, "__globals__", {"__name__": "torch"}))


@contextlib.contextmanager
def refusing_changes(collector: Collector, kernels: list[Kernel], unread: set[str]) -> Iterator[None]:
    """Raise if the block changes what the agents learn with. It is for code that only one rank of several runs.

    `unread` collects the names of the changes that no kernel reads, so that each is looked into only once.
    """
    changes, tensors = Changes(collector), collector.agent_state()
    versions = {name: tensor._version for name, tensor in tensors.items()}
    yield
    read: list[object] = [
        name.removeprefix("learner.") for name, one in tensors.items() if one._version != versions[name]
    ]
    if changed := [entry for entry in changes.take() if str(entry) not in unread]:
        reads = [Reads(changes.state, collector, kernel) for kernel in kernels]
        read += [entry for entry in changed if any(each.includes(entry) for each in reads)]
        unread.update(str(entry) for entry in changed if entry not in read)
    if read:
        raise RunError(
            f"A callback changed {listed(read)}, but callbacks run on rank 0 alone, so the ranks' agents would differ. "
            "Use a schedule, work the value out from `step` in the agent, or set trainer.processes=1."
        )
