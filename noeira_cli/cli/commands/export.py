"""usage: noeira export checkpoint=RUN [format=onnx] [out=policy.onnx]

Writes a policy that runs without noeira: from raw observations to actions in the task's
units. The file is run against the policy before it is kept.

  checkpoint=PATH   a run's folder (its last.pt), or a checkpoint file
  format=onnx       for ONNX Runtime
  format=torch      for torch.export.load
  format=bin        bare float32 weights, with a JSON layout beside them
  out=FILE          by default policy.onnx, .pt2 or .bin. Its ending can stand for format=
  policy=TAG        with many policies, only this one. Otherwise each gets a file
  trust=true        let the checkpoint import the network file that it names
"""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from noeira_cli import __version__
from noeira_cli.cli.flags import partition, read_options
from noeira_cli.errors import UsageError, suggest
from noeira_cli.system.files import user_path, writable
from noeira_cli.system.processes import importing_torch

_ENDINGS = {"onnx": ".onnx", "torch": ".pt2", "bin": ".bin"}


@dataclass(frozen=True)
class Options:
    """The command's own keys."""

    checkpoint: str
    format: Literal["onnx", "torch", "bin"] | None = None
    out: str | None = None
    policy: str | None = None
    trust: bool = False


def main(argv: list[str]) -> int:
    """Export the policy that `policy=` names, or else every policy in the checkpoint."""
    named, rest = partition(argv, "network._target_=", "agent._target_=")
    options = Options(**read_options(rest, Options))
    if not options.checkpoint:
        raise UsageError("checkpoint= needs a run folder or a checkpoint file.")
    kind, out = _format_and_path(options)

    with importing_torch():
        from noeira_cli.evaluation.policies import TeamPolicy
        from noeira_cli.export.formats import Portable, describe, export, keep_within
        from noeira_cli.job.trained import LoadedCheckpoint

    trained = LoadedCheckpoint(options.checkpoint, named, options.trust)
    loaded = trained.policy()
    policies = {tag: loaded[tag] for tag in loaded.lineup.tags} if isinstance(loaded, TeamPolicy) else {"": loaded}
    if options.policy:
        if options.policy not in policies:
            hint = "It has only one: drop policy=." if "" in policies else suggest(options.policy, policies)
            raise UsageError(f"This checkpoint has no policy named {options.policy}. {hint}")
        policies = {options.policy: policies[options.policy]}
    origin = {"noeira": __version__, "trained_steps": trained.checkpoint["progress"]["steps"]}
    origin |= {section: trained.config[section]["name"] for section in ("env", "agent")}
    task = trained.described_task()

    for tag, policy in policies.items():
        target = writable("out", out.with_stem(f"{out.stem}-{tag}") if len(policies) > 1 else out)
        _check_overwrite(target, trained.path, kind)
        if task.get("control_limits"):
            keep_within(policy, task["control_limits"])
        portable = Portable(policy)
        about = describe(portable, policy, task, origin | {"tag": tag or None})
        files, difference = export(portable, about, kind, target)
        print(f"{' and '.join(map(str, files))}: {', '.join(portable.inputs)} -> {', '.join(portable.outputs)}")
        print(f"checked against the policy: the largest difference is {difference:.1g}")
        if portable.is_prior:
            print("This is the agent's policy prior, without planning, so it usually scores below noeira eval.")
    return 0


def _check_overwrite(target: Path, checkpoint: Path, kind: str) -> None:
    """Raise if the export would overwrite a checkpoint or an unrelated JSON file. It may replace an earlier export."""
    if target.resolve().parent.name == "checkpoints" or (target.exists() and target.samefile(checkpoint)):
        raise UsageError(f"out={target} is the checkpoint itself, or among a run's. Choose another place.")
    layout = target.with_suffix(".json")
    if kind == "bin" and layout.exists() and not (layout.is_file() and layout.read_bytes().startswith(b'{\n "noeira"')):
        raise UsageError(
            f"The layout of {target} would replace {layout}, which is something else. Choose another out=."
        )


def _format_and_path(options: Options) -> tuple[str, Path]:
    ending = Path(options.out or "").suffix.lower()
    implied = {value: key for key, value in _ENDINGS.items()}.get(ending, "torch" if ending == ".pt" else None)
    kind = options.format or implied or "onnx"
    if implied not in (None, kind) or ending == ".json" or (options.out and not (options.format or implied)):
        raise UsageError(
            f"out={options.out} does not suit format={kind}. End it in {_ENDINGS[kind]}, or change format=."
        )
    if kind == "onnx" and not all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime")):
        raise UsageError("format=onnx needs the `onnx` extra. Run: pip install onnx onnxscript onnxruntime")
    return kind, user_path(options.out or f"policy{_ENDINGS[kind]}")
