"""The `bin` format: a policy's weights as bare float32, and the steps that apply them as JSON."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.envs.actions import BoxActions, ChoiceActions
from noeira_cli.errors import UsageError
from noeira_cli.evaluation.policies import Policy
from noeira_cli.networks.factory import FirstColumns, Step
from noeira_cli.networks.heads import SquashedGaussian
from noeira_cli.networks.mlp import MLP
from noeira_cli.networks.norms import BatchNorm, BatchRenorm, LayerNorm, Normaliser, RMSNorm

_ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh", nn.SiLU: "silu", nn.Mish: "mish"}


class Flat:
    """A policy as a list of `steps`, which refer to tensors by their offset in `weights` (in PufferLib's order)."""

    def __init__(self, policy: Policy) -> None:
        self.tensors: list[dict[str, Any]] = []
        self._parts: list[Tensor] = []
        inputs = policy.inputs
        if inputs.images:
            raise UsageError("format=bin has no step for convolutions. Use format=onnx or format=torch.")
        self._observation_size, self._action_size = policy.observation_size + inputs.earlier_size, policy.actions.width
        self.steps = self.steps_of(policy.normaliser, "policy")
        if inputs.mask_size:
            self.steps.append({"op": "prepend_mask"})
        if inputs.earlier_size:
            self.steps.insert(0, {"op": "prepend_earlier", "count": inputs.history - 1})
        if inputs.mask_start is not None:
            self.steps.insert(0, {"op": "read_mask", "start": inputs.mask_start, "size": inputs.mask_size})
        self.steps += [step for part in (policy.greedy, policy.actions) for step in self.steps_of(part, "policy")]
        self.weights = np.concatenate([part.numpy() for part in self._parts]).astype("<f4")

    def store(self, name: str, tensor: Tensor) -> dict[str, Any]:
        """Append a tensor to the weights. Returns where it lies."""
        place = {"offset": sum(map(len, self._parts)), "shape": list(tensor.shape)}
        self.tensors.append({"name": name} | place)
        self._parts.append(tensor.detach().flatten())
        return place

    def step(self, op: str, name: str, **tensors: Tensor) -> Step:
        """A step whose tensors are stored."""
        return {"op": op} | {key: self.store(f"{name}.{key}", tensor) for key, tensor in tensors.items()}

    def linear(self, name: str, weight: Tensor, bias: Tensor | None = None) -> Step:
        """The step for a weight of [outputs, inputs]. A missing bias is stored as zeros."""
        return self.step("linear", name, weight=weight, bias=torch.zeros(len(weight)) if bias is None else bias)

    def steps_of(self, module: nn.Module, name: str) -> list[Step]:
        """A module's steps: those that its class declares as `bin_steps`, or those of a common layer."""
        # Go by the class that defines its `forward`, because a user's subclass may do anything in one of its own.
        kind: Any = next(base for base in type(module).__mro__ if "forward" in vars(base))
        if "bin_steps" in vars(kind):
            return kind.bin_steps(module, self, name)
        if kind in _ACTIVATIONS:
            return [{"op": _ACTIVATIONS[kind]}]
        match module:
            case nn.Identity() | nn.Dropout() | FirstColumns():  # an export is given only the actor's columns
                return []
            case nn.Sequential() if kind is nn.Sequential:
                return [step for index, part in enumerate(module) for step in self.steps_of(part, f"{name}.{index}")]
            case nn.Linear() if kind is nn.Linear:
                return [self.linear(name, module.weight, module.bias)]
            case MLP() if kind is MLP:
                return self._mlp(module, name)
            case RMSNorm():
                return [self.step("rms_norm", name, scale=module.scale[0])]
            case LayerNorm():
                return [self.step("layer_norm", name, scale=module.scale[0], shift=module.shift[0])]
            case BatchNorm() | BatchRenorm():
                scale = module.scale / (module.variance + module.EPS).sqrt()
                return [self.step("affine", name, scale=scale[0], shift=(module.shift - scale * module.mean)[0])]
            case Normaliser():
                mean, variance = module.mean[: self._observation_size], module.variance[: self._observation_size]
                scale = (variance + module.EPS).rsqrt()
                return [{"op": "normalize", "mean": mean.tolist(), "scale": scale.tolist(), "clip": module.CLIP}]
            case SquashedGaussian():
                take_mean = {"op": "slice", "start": 0, "stop": self._action_size}
                return [*self.steps_of(module.body, name), take_mean, {"op": "tanh"}]
            case BoxActions():
                bounds = {key: getattr(module, key).tolist() for key in ("centre", "radius", "low", "high")}
                return [{"op": "rescale", **bounds, "round": module.whole, "shape": list(module.shape)}]
            case ChoiceActions():
                return [{"op": "offset", "start": module.start.tolist(), "shape": list(module.shape)}]
        layer = type(module).__name__
        raise UsageError(f"format=bin has no step for the layer {layer}. Use format=onnx or format=torch.")

    def _mlp(self, mlp: MLP, name: str) -> list[Step]:
        steps = []
        for index, (weight, bias) in enumerate(zip(mlp.weights, mlp.biases, strict=True)):
            steps += self.steps_of(mlp.renorms[index], f"{name}.renorm{index}") if mlp.renorms else []
            steps.append(self.linear(f"{name}.{index}", weight.T, bias[0]))
            if mlp.headless or index < len(mlp.weights) - 1:
                steps += self.steps_of(mlp.norms[index], f"{name}.norm{index}") if mlp.norms else []
                steps.append({"op": mlp.activation.__name__})
        return steps
