"""The convolutional encoder of `network=cnn`, and DrQ's random shift (Kostrikov et al., 2021)."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import torch
from annotated_types import Interval
from torch import Tensor, nn

from noeira_cli.networks.mlp import MLP, Activation
from noeira_cli.settings import Count, Natural, rule
from noeira_cli.spaces.observations import Image, Observations

Convolution = Sequence[int]
"""Channels, kernel size and stride."""
_Convolutions = Sequence[
    Annotated[Sequence[Count], rule(lambda layer: len(layer) == 3, "as [channels, kernel, stride]")]
]
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_NATURE_SIDE, _SMALL_SIDE, _MOST_CELLS = 36, 16, 400


def fitting_convolutions(rows: int, columns: int) -> list[Convolution]:
    """Choose layers by the image's size: MinAtar's for a small one, and from 36 pixels those of Mnih et al. (2015)."""
    side = min(rows, columns)
    layers: list[Convolution] = [(16, 3, 1)] if side < _SMALL_SIDE else [(16, 3, 2), (32, 3, 2)]
    layers = list(_NATURE) if side >= _NATURE_SIDE else layers
    while math.prod(_sides_after(layers, rows, columns)) > _MOST_CELLS:
        layers.append((layers[-1][0], 3, 2))
    return layers


def _sides_after(layers: Sequence[Convolution], rows: int, columns: int) -> tuple[int, int]:
    for _, kernel, stride in layers:
        rows, columns = (max(side - kernel, 0) // stride + 1 for side in (rows, columns))
    return rows, columns


class Trunk(nn.Sequential):
    """Maps [B, channels, rows, columns] to features. A kernel that is larger than its input shrinks to fit."""

    def __init__(self, shape: tuple[int, int, int], layers: Sequence[Convolution], features: int) -> None:
        super().__init__()
        channels, rows, columns = shape
        self.activations = features
        """The values that it computes for one image, for the memory estimate."""
        for width, kernel, stride in layers:
            self.extend([nn.Conv2d(channels, width, (min(kernel, rows), min(kernel, columns)), stride), nn.ReLU()])
            channels, (rows, columns) = width, _sides_after([(width, kernel, stride)], rows, columns)
            self.activations += channels * rows * columns
        self.extend([nn.Flatten(), nn.Linear(channels * rows * columns, features), nn.ReLU()])
        self.features = features


class CNN(nn.Module):
    """Replaces the frames in an agent's input with features, and passes the other columns on.

    Each image has a trunk of its own, whose channels are those of all the stacked frames. `head` builds the networks
    that follow.
    """

    network_kind = "images"
    misfit_advice = (
        ", which reads images, and which network.frame_stack, shift, channels, features and convolutions select. "
        "To stack vectors, use env.history=4"
    )

    pixel_scales: Tensor
    """What each image is multiplied by. It is saved with the weights, since a new run may fit it to the data."""

    def __init__(
        self,
        images: Sequence[Image],
        mask_size: int,
        convolutions: _Convolutions | Literal["auto"] = "auto",
        features: Count | Literal["auto"] = "auto",
        channels: Literal["auto", "first", "last"] = "auto",
        frame_stack: Annotated[int, Interval(ge=1, le=64)] = 1,
        shift: Natural = 0,
        hidden: Sequence[Count] = (256,),
        activation: Activation = "relu",
        layer_norm: bool = False,
    ) -> None:
        """`channels` has already been applied to `images`."""
        super().__init__()
        self.layout = Observations(mask_size=mask_size, images=tuple(images), frame_stack=frame_stack)
        self.shift = shift
        self.head = functools.partial(MLP, hidden=hidden, activation=activation, layer_norm=layer_norm)
        self._trunks: list[Trunk] = []
        for before, rows, columns, after in (image.axes for image in images):
            layers = fitting_convolutions(rows, columns) if convolutions == "auto" else convolutions
            width = (512 if min(rows, columns) >= _NATURE_SIDE else 128) if features == "auto" else features
            self._trunks.append(Trunk((frame_stack * before * after, rows, columns), layers, width))
        self.trunks = nn.ModuleList(self._trunks)
        self.register_buffer("pixel_scales", torch.tensor([image.scale for image in images]))
        self.activations = sum(trunk.activations for trunk in self._trunks)

    def outputs(self, inputs: int) -> int:
        """The width of what it makes of an input of this width."""
        return inputs - self.layout.frame_stack * self.layout.frame_size + sum(one.features for one in self._trunks)

    def forward(self, x: Tensor) -> Tensor:
        mask, frames, rest = self.layout.split(x, self.layout.frame_stack)
        features = [
            trunk((pixels * self.pixel_scales[number]).permute(0, 1, 4, 2, 3).flatten(1, 2)).to(x.dtype)
            for number, (trunk, (_, pixels)) in enumerate(zip(self.trunks, self._images(frames), strict=True))
        ]
        return torch.cat([part for part in (mask, *features, rest) if part.shape[1]], dim=1)

    def _images(self, frames: Tensor) -> Iterator[tuple[Image, Tensor]]:
        """Yield each image's pixels, as [B, frames × channels before, rows, columns, channels after]."""
        layout = self.layout
        parts = frames.unflatten(1, (layout.frame_stack, -1)).split([image.size for image in layout.images], dim=2)
        for image, part in zip(layout.images, parts, strict=True):
            yield image, part.unflatten(2, image.axes).flatten(1, 2)

    def augment(self, x: Tensor) -> Tensor:
        """Move each row's images, [B, inputs], by up to `shift` pixels each way, repeating their edges."""
        if not self.shift:
            return x
        mask, frames, rest = self.layout.split(x, self.layout.frame_stack)
        moved = []
        for _, pixels in self._images(frames):
            for axis in (2, 3):
                side, offset = pixels.shape[axis], torch.randint(2 * self.shift + 1, (len(x), 1), device=x.device)
                index = (torch.arange(side, device=x.device) + offset - self.shift).clamp(0, side - 1)
                shape = [len(x), *(side if other == axis else 1 for other in range(1, 5))]
                pixels = pixels.gather(axis, index.view(shape).expand_as(pixels))
            moved.append(pixels.reshape(len(x), self.layout.frame_stack, -1))
        return torch.cat([mask, torch.cat(moved, dim=2).flatten(1), rest], dim=1)

    def bound_features(self) -> None:
        """End each trunk in layer norm and tanh, as DrQ does, which keeps an actor-critic's features in range."""
        for trunk in self._trunks:
            trunk[-1] = nn.Sequential(nn.LayerNorm(trunk.features), nn.Tanh())

    @torch.no_grad()
    def initialise_orthogonally(self) -> None:
        """Initialise the weights orthogonally, with a gain of √2, and zero the biases."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, 2**0.5)
                layer.bias.zero_()

    def describe(self) -> str:
        """Say how each image is read, and by which layers."""
        lines = []
        for image, trunk in zip(self.layout.images, self._trunks, strict=True):
            before, rows, columns, after = image.axes
            order = "" if before == after == 1 else " (last)" if after > 1 else " (first)"
            convolutions = [layer for layer in trunk if type(layer) is nn.Conv2d]
            layers = [[one.out_channels, max(one.kernel_size), one.stride[0]] for one in convolutions]
            lines.append(
                f"{image.name} is {rows}×{columns} with {before * after} channel(s){order}: "
                f"convolutions {str(layers).replace(' ', '')}, {trunk.features} features"
            )
        return "; ".join(lines)
