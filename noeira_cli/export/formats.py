"""Writes each format, and then runs what it wrote against the policy."""

import contextlib
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from noeira_cli.envs.actions import BoxActions
from noeira_cli.errors import RunError, UsageError, first_line
from noeira_cli.evaluation.policies import Policy
from noeira_cli.export.flat import Flat
from noeira_cli.export.portable import Portable
from noeira_cli.export.run_bin import BinPolicy
from noeira_cli.networks.norms import Normaliser
from noeira_cli.system.files import atomic

Runner = Callable[..., Any]
"""Runs an exported file on numpy inputs, and returns its outputs."""
TOLERANCE = 1e-4
"""The largest error allowed, as a share of an action's half-range. float32 sums differ by about a hundredth of this."""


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
    flat = Flat(portable)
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
        count = int(others.sum())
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
