"""Writes a policy in each format, as a pure function of tensors, and then runs what it wrote against the policy."""

import contextlib
import copy
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.agents.base import Recurrent
from noeira_cli.envs.actions import HUGE_BOUND, BoxActions, box_within
from noeira_cli.errors import RunError, UsageError, first_line
from noeira_cli.evaluation.policies import Policy
from noeira_cli.export.flat import Flat
from noeira_cli.export.run_bin import BinPolicy
from noeira_cli.networks.norms import Normaliser
from noeira_cli.spaces.parts import Part, to_plain
from noeira_cli.system.files import atomic

Runner = Callable[..., Any]
"""Runs an exported file on numpy inputs, and returns its outputs."""
TOLERANCE = 1e-4
"""The largest error allowed, as a share of an action's half-range. float32 sums differ by about a hundredth of this."""


class Portable(nn.Module):
    """`obs` -> `action`. A memory adds `state` -> `next_state`, and masks may add the input `action_mask`.

    Observations are raw and flat.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        prior = policy.greedy.without_search() if isinstance(policy.greedy, Recurrent) else None
        self.is_prior = prior is not None
        if prior is not None:
            policy = copy.deepcopy(policy)
            policy.greedy = prior
        self.policy, self.observation_size, self.state_size = policy, policy.observation_size, policy.memory_size
        widths = {"obs": self.observation_size, "state": self.state_size}
        widths["action_mask"] = policy.inputs.mask_size * policy.takes_mask
        self.widths = {name: width for name, width in widths.items() if width}
        self.inputs, self.outputs = list(self.widths), ["action", "next_state"] if self.state_size else ["action"]
        self.eval()

    def forward(self, obs: Tensor, state: Tensor | None = None, action_mask: Tensor | None = None) -> Any:
        """Takes `inputs` in order, so a mask comes second where there is no state."""
        if not self.state_size:
            state, action_mask = obs[:, :0], state
        assert state is not None
        action, state = self.policy.step(obs, state, action_mask)
        return (action, state) if self.state_size else action

    def traced(self) -> torch.export.ExportedProgram:
        """Trace the policy with torch.export, with a dynamic batch size."""
        example, batch = tuple(torch.zeros(3, width) for width in self.widths.values()), torch.export.Dim("batch")
        return torch.export.export(self, example, dynamic_shapes=[{0: batch}] * len(example))


def describe(portable: Portable, policy: Policy, task: dict[str, Any], origin: dict[str, Any]) -> dict[str, Any]:
    """Return what a program needs to know to use an export. `task` is a checkpoint's `spaces` entry."""
    action = to_plain(policy.action_space)
    for side in {"low", "high"} & action.keys():  # JSON has no infinity, so use the bounds the policy scales to
        action[side] = getattr(policy.actions, side).view(policy.action_space.shape).tolist()
    return origin | {
        "policy": "the policy prior, without planning" if portable.is_prior else "deterministic",
        "inputs": portable.inputs,
        "outputs": portable.outputs,
        "observation_size": portable.observation_size,
        "observation_layout": [_describe_part(part) for part in policy.reader.parts],
        "state_size": portable.state_size,
        "action_space": action,
        "max_episode_steps": task["max_episode_steps"],
        **{key: task.get(key) for key in ("actuators", "joints", "control_period", "control_limits", "robot")},
    }


def keep_within(policy: Policy, limits: Sequence[Sequence[float | None]]) -> None:
    """Clamp the policy's actions to each control's limits, as the simulator did in training. None is no limit."""
    assert isinstance(policy.actions, BoxActions)
    low, high = np.array(limits, dtype=float).T
    inside = box_within(np.nan_to_num(low, nan=-HUGE_BOUND), np.nan_to_num(high, nan=HUGE_BOUND))
    for bound in (policy.actions.low, policy.actions.high):
        bound.clamp_(torch.from_numpy(inside.low), torch.from_numpy(inside.high))


def _describe_part(part: Part) -> dict[str, Any]:
    entry = {"name": ".".join(map(str, ("obs", *part.path))), "start": part.start}
    return entry | ({"shape": [part.size], "one_hot": True} if part.one_hot else {"shape": list(part.space.shape)})


def _onnx(portable: Portable, about: dict[str, Any], path: Path) -> Runner:
    import onnxruntime

    names = {"input_names": portable.inputs, "output_names": portable.outputs}
    program: Any = torch.onnx.export(portable.traced(), dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    program.model.metadata_props["noeira"] = json.dumps(about)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold the paths of this machine's source files
    program.save(path, external_data=False)
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda *inputs: session.run(None, dict(zip(portable.inputs, inputs, strict=True)))


def _torch(portable: Portable, about: dict[str, Any], path: Path) -> Runner:
    with path.open("wb") as file:
        torch.export.save(portable.traced(), file, extra_files={"noeira.json": json.dumps(about)})
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    return lambda *inputs: module(*map(torch.from_numpy, inputs))


def _bin(portable: Portable, about: dict[str, Any], path: Path) -> Runner:
    flat = Flat(portable.policy)
    flat.weights.tofile(path)
    layout = about | {"dtype": "little-endian float32", "tensors": flat.tensors, "steps": flat.steps}
    path.with_suffix(".json").write_text(json.dumps(layout, indent=1) + "\n", encoding="utf-8")
    policy = BinPolicy(path)
    return lambda *inputs: policy(**dict(zip(portable.inputs, inputs, strict=True)))


_WRITERS = {"onnx": _onnx, "torch": _torch, "bin": _bin}


@torch.no_grad()
def export(portable: Portable, about: dict[str, Any], kind: str, out: Path) -> tuple[list[Path], float]:
    """Export to `out`, only if it matches the policy. Returns the files written and the largest difference."""
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch) / out.name
        try:
            with _silenced():
                difference = largest_difference(portable, _WRITERS[kind](portable, about, draft))
        except UsageError:
            raise
        except Exception as error:  # a user's network may hold anything
            raise RunError(f"This network cannot be exported as {kind}. {first_line(error)}") from None
        if not difference <= TOLERANCE:
            raise RunError(
                f"The {kind} file's outputs differ from the policy's by {difference:.2g}, so it was not kept."
            )
        files = {out.with_name(file.name): file for file in sorted(Path(scratch).iterdir())}
        for target, file in files.items():
            try:
                with atomic(target) as copy:
                    copy.write(file.read_bytes())
            except OSError as error:
                raise RunError(f"{target} could not be written ({error.strerror}).") from None
    return list(files), difference


def largest_difference(portable: Portable, runner: Runner) -> float:
    """Compare `runner` with the policy on training-like batches of 1 and 64, for 4 steps so that LSTM state counts."""
    generator, differences = torch.Generator().manual_seed(0), []
    radius: Any = 1
    if isinstance(box := portable.policy.actions, BoxActions):  # far from zero, float32's own spacing sets a floor
        radius = box.radius.maximum(0.01 * box.centre.abs()).clamp(min=1e-30).view(box.shape).numpy()
    for size in (1, 64):
        state = torch.zeros(size, portable.state_size)
        for _ in range(4):
            drawn = _draw_inputs(portable.policy, size, generator) | {"state": state}
            inputs = [drawn[name] for name in portable.inputs]
            ours, theirs = _as_arrays(portable(*inputs)), _as_arrays(runner(*(part.numpy() for part in inputs)))
            for expected, got, unit in zip(ours, theirs, (radius, 1), strict=False):
                differences.append(np.abs((expected - got) / unit).max() if expected.shape == got.shape else np.inf)
            state = torch.from_numpy(ours[-1])
    return float(np.max(differences))


def _draw_inputs(policy: Policy, size: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Draw observations that are spread as the normaliser has seen them, with pixels in range, and action masks."""
    layout, width = policy.inputs, policy.observation_size
    obs, others = torch.randn(size, width, generator=generator), torch.ones(width, dtype=torch.bool)
    for image in layout.images:
        columns = slice(image.start, image.start + image.size)
        obs[:, columns], others[columns] = torch.rand(size, image.size, generator=generator) / image.scale, False
    if isinstance(normaliser := policy.normaliser, Normaliser):
        count = int(others.sum())  # with a history, these are the oldest step's statistics, which are alike
        obs[:, others] = (normaliser.mean[:count] + obs[:, others] * normaliser.variance[:count].sqrt()).float()
    mask = (torch.rand(size, layout.mask_size, generator=generator) < 0.7).float()
    if layout.mask_start is not None:
        layout.mask_in(obs).copy_(mask)
    return {"obs": obs, "action_mask": mask}


def _as_arrays(outputs: Any) -> list[np.ndarray]:
    return [np.asarray(part) for part in (outputs if isinstance(outputs, tuple | list) else [outputs])]


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Silence the exporters' logs, warnings and prints, which concern only their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)
