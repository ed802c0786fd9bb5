"""Runs a policy that was exported with format=bin. It needs only numpy, so it can be copied or ported."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


_ACTIVATIONS: dict[str, Any] = {
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "tanh": np.tanh,
}


class BinPolicy:
    """`policy(obs)` returns actions for raw observations [B, O]. With a memory, `policy(obs, state)` adds the state.

    Where the layout's `inputs` name it, give `action_mask` too.
    """

    def __init__(self, path: str | Path) -> None:
        self.layout = json.loads(Path(path).with_suffix(".json").read_text(encoding="utf-8"))
        weights = np.fromfile(path, "<f4")

        def load(value: Any) -> Any:
            if isinstance(value, dict):
                return weights[value["offset"] :][: math.prod(value["shape"])].reshape(value["shape"])
            return value

        self.steps = [{key: load(value) for key, value in step.items()} for step in self.layout["steps"]]

    def __call__(self, obs: np.ndarray, state: np.ndarray | None = None, action_mask: Any = None) -> Any:
        x = kept = np.asarray(obs, np.float64)
        mask = None if action_mask is None else np.asarray(action_mask) != 0
        if mask is None and "action_mask" in self.layout["inputs"]:
            raise ValueError("This policy needs an action_mask.")
        state, past = np.zeros((len(x), self.layout["state_size"])) if state is None else state, x[:, :0]
        for step in self.steps:
            if step["op"] == "prepend_earlier":  # the state starts with 1 once an episode has begun, and then those
                width, end = x.shape[1], 1 + step["count"] * x.shape[1]
                x = np.hstack([np.where(state[:, :1] > 0, state[:, 1:end], np.tile(x, step["count"])), x])
                state, past = state[:, end:], np.hstack([np.ones((len(x), 1)), x[:, width:]])
            elif step["op"] == "lstm":
                x, state = _lstm(step, x, state)
            elif step["op"] == "keep":  # for a later step, as at the start of a residual block
                kept = x
            elif step["op"] == "add_kept":
                x = x + kept
            elif step["op"] == "prepend_kept":
                x = np.hstack([kept, x])
            elif step["op"] == "read_mask":
                mask = x[:, step["start"] :][:, : step["size"]] != 0
            elif step["op"] == "prepend_mask":
                x = np.hstack([np.asarray(mask), x])
            elif step["op"].startswith("best_") and mask is not None:
                x = _apply(step, np.where(_legal(step, mask), x, -np.inf))
            else:
                x = _apply(step, x)
        return (x, np.hstack([past, state])) if self.layout["state_size"] else x


def _legal(step: dict[str, Any], mask: np.ndarray) -> np.ndarray:
    """Which of a step's scores are those of legal choices, or of legal combinations of choices."""
    if step["op"] == "best_of_each":
        return mask
    choices = np.indices(step["choices"]).reshape(len(step["choices"]), -1).T
    # A dimension with no legal choice takes its first, which therefore ranks between legal and illegal.
    ranks = np.maximum(mask[:, choices + np.cumsum([0, *step["choices"][:-1]])], 0.5 * (choices == 0)).sum(2)
    return ranks == ranks.max(1, keepdims=True)


def _lstm(step: dict[str, Any], x: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden, cell = np.split(state, 2, axis=1)
    gates = x @ step["weight_ih"].T + step["bias_ih"] + hidden @ step["weight_hh"].T + step["bias_hh"]
    input_gate, forget_gate, candidate, output_gate = np.split(gates, 4, axis=1)
    cell = _sigmoid(forget_gate) * cell + _sigmoid(input_gate) * np.tanh(candidate)
    hidden = _sigmoid(output_gate) * np.tanh(cell)
    return hidden, np.hstack([hidden, cell])


def _apply(step: dict[str, Any], x: np.ndarray) -> np.ndarray:
    match step["op"]:
        case "normalize":
            return np.clip((x - step["mean"]) * step["scale"], -step["clip"], step["clip"])
        case "linear":
            return x @ step["weight"].T + step["bias"]
        case "affine":
            return x * step["scale"] + step["shift"]
        case "layer_norm":
            standardised = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
            return standardised * step["scale"] + step["shift"]
        case "rms_norm":
            return x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-6) * step["scale"]
        case "softmax":
            groups = x.reshape(len(x), -1, step["group"])
            powers = np.exp(groups - groups.max(2, keepdims=True))
            return (powers / powers.sum(2, keepdims=True)).reshape(x.shape)
        case "slice":
            return x[:, step["start"] : step["stop"]]
        case "best_combination":
            return np.stack(np.unravel_index(x.argmax(1), step["choices"]), axis=1)
        case "best_of_each":
            return np.stack([part.argmax(1) for part in np.split(x, np.cumsum(step["choices"])[:-1], axis=1)], axis=1)
        case "offset":
            return (x + step["start"]).reshape(len(x), *step["shape"])
        case "rescale":
            action = np.clip(step["centre"] + x * step["radius"], step["low"], step["high"])
            return (action.round() if step["round"] else action).reshape(len(x), *step["shape"])
    return _ACTIVATIONS[step["op"]](x)
