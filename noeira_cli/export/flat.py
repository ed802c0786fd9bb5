"""The `bin` format: a policy's weights as bare float32, and the steps that apply them as JSON."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noeira_cli.agents.dqn import Argmax, Dueling
from noeira_cli.agents.flashsac import FlashNetwork, NormalisedLayer, ResidualBlock
from noeira_cli.agents.ppo import PPOPolicy
from noeira_cli.envs.actions import BoxActions, ChoiceActions
from noeira_cli.errors import UsageError
from noeira_cli.export.portable import Portable
from noeira_cli.networks.factory import FirstColumns
from noeira_cli.networks.heads import Categorical, SquashedGaussian
from noeira_cli.networks.mlp import MLP
from noeira_cli.networks.norms import BatchNorm, BatchRenorm, LayerNorm, Normaliser, RMSNorm
from noeira_cli.networks.world_model import SIMPLEX, SimNorm

Step = dict[str, Any]
_ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh", nn.SiLU: "silu", nn.Mish: "mish"}


class Flat:
    """A policy as a list of `steps`, which refer to tensors by their offset in `weights` (in PufferLib's order)."""

    def __init__(self, portable: Portable) -> None:
        self.tensors: list[dict[str, Any]] = []
        self._parts: list[Tensor] = []
        policy, inputs = portable.policy, portable.policy.inputs
        if inputs.images:
            raise UsageError("format=bin has no step for convolutions. Use format=onnx or format=torch.")
        self._observation_size, self._action_size = portable.observation_size, policy.actions.width
        self.steps = self._steps(policy.normaliser, "policy")
        if inputs.mask_size:
            self.steps.append({"op": "prepend_mask"})
        if inputs.mask_start is not None:
            self.steps.insert(0, {"op": "read_mask", "start": inputs.mask_start, "size": inputs.mask_size})
        self.steps += [step for part in (policy.greedy, policy.actions) for step in self._steps(part, "policy")]
        self.weights = np.concatenate([part.numpy() for part in self._parts]).astype("<f4")

    def _add_tensor(self, name: str, tensor: Tensor) -> dict[str, Any]:
        place = {"offset": sum(map(len, self._parts)), "shape": list(tensor.shape)}
        self.tensors.append({"name": name} | place)
        self._parts.append(tensor.detach().flatten())
        return place

    def _step(self, op: str, name: str, **tensors: Tensor) -> Step:
        return {"op": op} | {key: self._add_tensor(f"{name}.{key}", tensor) for key, tensor in tensors.items()}

    def _steps(self, module: nn.Module, name: str) -> list[Step]:
        # Match the exact class, because a user's subclass may do anything in its `forward`.
        kind = nn.Sequential if type(module).forward is nn.Sequential.forward else type(module)
        if kind in _ACTIVATIONS:
            return [{"op": _ACTIVATIONS[kind]}]
        match module:
            case nn.Identity() | nn.Dropout() | FirstColumns():  # an export is given only the actor's columns
                return []
            case nn.Sequential() if kind is nn.Sequential:
                return [step for index, part in enumerate(module) for step in self._steps(part, f"{name}.{index}")]
            case nn.Linear() if kind is nn.Linear:
                bias = torch.zeros(module.out_features) if module.bias is None else module.bias
                return [self._step("linear", name, weight=module.weight, bias=bias)]
            case MLP() if kind is MLP:
                return self._mlp(module, name)
            case FlashNetwork() if kind is FlashNetwork:
                return self._flash_network(module, name)
            case ResidualBlock():
                layers = [*self._steps(module.up, f"{name}.up"), *self._steps(module.down, f"{name}.down")]
                return [{"op": "keep"}, *layers, {"op": "add_kept"}]
            case NormalisedLayer():
                return [self._product(module.weight, name), *self._steps(module.norm, f"{name}.norm"), {"op": "relu"}]
            case RMSNorm():
                return [self._step("rms_norm", name, scale=module.scale[0])]
            case LayerNorm():
                return [self._step("layer_norm", name, scale=module.scale[0], shift=module.shift[0])]
            case BatchNorm() | BatchRenorm():
                scale = module.scale / (module.variance + module.EPS).sqrt()
                return [self._step("affine", name, scale=scale[0], shift=(module.shift - scale * module.mean)[0])]
            case Normaliser():
                mean, variance = module.mean[: self._observation_size], module.variance[: self._observation_size]
                scale = (variance + module.EPS).rsqrt()
                return [{"op": "normalize", "mean": mean.tolist(), "scale": scale.tolist(), "clip": module.CLIP}]
            case SimNorm():
                return [{"op": "softmax", "group": SIMPLEX}]
            case SquashedGaussian():
                take_mean = {"op": "slice", "start": 0, "stop": self._action_size}
                return [*self._steps(module.body, name), take_mean, {"op": "tanh"}]
            case Dueling():  # the state's value does not change which action is best
                return [{"op": "slice", "start": 1, "stop": None}]
            case Argmax():
                return [*self._steps(module.values, name), {"op": "best_combination", "choices": module.sizes.tolist()}]
            case PPOPolicy():
                return self._actor_critic(module)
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
            steps += self._steps(mlp.renorms[index], f"{name}.renorm{index}") if mlp.renorms else []
            steps.append(self._step("linear", f"{name}.{index}", weight=weight.T, bias=bias[0]))
            if mlp.headless or index < len(mlp.weights) - 1:
                steps += self._steps(mlp.norms[index], f"{name}.norm{index}") if mlp.norms else []
                steps.append({"op": mlp.activation.__name__})
        return steps

    def _flash_network(self, network: FlashNetwork, name: str) -> list[Step]:
        steps = self._steps(network.input_norm, f"{name}.input_norm")
        steps += [] if network.embedding is None else [self._product(network.embedding, f"{name}.embedding")]
        steps += [step for index, block in enumerate(network.blocks) for step in self._steps(block, f"{name}.{index}")]
        steps += self._steps(network.output_norm, f"{name}.output_norm")
        return [*steps, self._step("linear", f"{name}.head", weight=network.head.T, bias=network.bias[0])]

    def _product(self, weight: Tensor, name: str) -> Step:
        return self._step("linear", name, weight=weight.T, bias=torch.zeros(weight.shape[1]))

    def _actor_critic(self, policy: PPOPolicy) -> list[Step]:
        """Return a PPO policy's steps. The unused log std and value head are stored too, to keep PufferLib's order."""
        network, distribution = policy.network, policy.distribution
        if not isinstance(distribution, Categorical):
            self._add_tensor("log_std", distribution.log_std)
        encoder, actor = self._steps(network.encoder, "encoder"), self._steps(network.actor, "actor")
        self._steps(network.critic, "value")
        if (lstm := network.lstm) is not None:
            weights = {"weight_ih": lstm.from_input.weights[0].T, "weight_hh": lstm.from_hidden.weights[0].T}
            biases = {"bias_ih": lstm.from_input.biases[0][0], "bias_hh": lstm.from_hidden.biases[0][0]}
            encoder.append(self._step("lstm", "lstm", **weights, **biases))
        if isinstance(distribution, Categorical):
            actor.append({"op": "best_of_each", "choices": (~distribution.padding).sum(1).tolist()})
        return encoder + actor
