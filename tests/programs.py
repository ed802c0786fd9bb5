"""Programs for the compilers' tests: every rule, and random chains of operations."""

import itertools
import random

import torch
from torch import nn
from torch.nn import functional as F

from noeira_cli.kernels.gpu.kernel import TritonKernel
from noeira_cli.kernels.plan.tiles import Tiling
from noeira_cli.kernels.runner import traced_for_plan

aten = torch.ops.aten
SMALL_TILES = Tiling(work=2**9, few_rows=0, columns=16, depth=16, elements=128, registers=256, programs=8)
"""Small programs then need what large ones do: many tiles, loops, and sums in parts."""


def generated(module, tiling=None):
    """The module's `forward`, in Triton."""
    return TritonKernel(traced_for_plan(module, module.forward), tiling)


class Cases(nn.Module):
    """Evaluates each expression on the same tensors, and keeps the results in buffers."""

    def __init__(self, expressions, **tensors):
        super().__init__()
        self.expressions, self.names = expressions, list(tensors)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        for index, result in enumerate(self.results()):
            self.register_buffer(f"result_{index}", torch.zeros_like(result))

    def results(self):
        names = {name: getattr(self, name) for name in self.names}
        return [eval(expression, globals() | names).detach() for expression in self.expressions]

    def forward(self):
        for index, result in enumerate(self.results()):
            self.get_buffer(f"result_{index}").copy_(result)

    def kept(self):
        return {text: self.get_buffer(f"result_{index}").clone() for index, text in enumerate(self.expressions)}


def assert_follows_torch(cases, kernel, **tolerance):
    torch.manual_seed(1)
    cases()
    expected = cases.kept()
    for name, buffer in cases.named_buffers():
        if name.startswith("result_"):
            buffer.fill_(1)
    torch.manual_seed(1)
    kernel()
    torch.testing.assert_close(cases.kept(), expected, equal_nan=True, **tolerance)


def slope(function, x):
    with torch.enable_grad():
        y = function(x := x.detach().requires_grad_())
        return torch.autograd.grad((y * y).sum(), x)[0]


def convolved(image, stride):
    """A convolution's result and all three of its gradients."""
    with torch.enable_grad():
        inputs = [part.detach().requires_grad_() for part in (image, image[:, :, :3, :2] / 4, image[:, 0, 0, 0])]
        out = F.conv2d(*inputs, stride)
        return torch.cat([part.flatten() for part in (out, *torch.autograd.grad(out.sin().mean(0).sum(), inputs))])


def operands():
    x, y = torch.randn(2, 5, 19)
    odd = x.clone()
    odd[0, :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0])
    odd[1, 7:9] = 9
    n, rows = torch.randint(-9, 9, (5, 19)), torch.tensor([4, 0, 4, 2])
    more = {"d": y.double(), "flag": x > 0, "byte": (n * 14).byte(), "tall": torch.randn(2, 128, 40)}
    more["image"] = torch.randn(4, 3, 9, 8)
    return {"x": x, "y": y, "odd": odd, "n": n, "rows": rows, "one": torch.tensor(0.3, dtype=torch.float64), **more}


UNARY = "abs neg sqrt rsqrt reciprocal exp expm1 log log1p tanh erf sin cos tan asin acos atan asinh cosh floor ceil"
UNARY += " round trunc sigmoid relu sign isnan isinf isfinite nan_to_num logical_not"
ACTIVATIONS = "relu tanh sigmoid softplus mish elu gelu silu leaky_relu hardtanh"
NATIVE = [
    "x.bfloat16() + y",
    *("odd.bfloat16().float()", "(odd.bfloat16() + y[0].bfloat16()).float()", "(x * 0 + 1 + 2**-8).bfloat16().float()"),
    *(f"odd.{name}()" for name in UNARY.split()),
    *(f"odd.double().{name}()" for name in ("exp", "log1p", "tanh", "round")),
    *(f"slope(F.{name}, 9 * x)" for name in ACTIVATIONS.split()),
    *(f"odd {symbol} y" for symbol in ("+", "-", "*", "/", "<", "<=", ">", ">=", "==", "!=")),
    *(f"x.abs() ** {power}" for power in (1, 2, 3, 0.5, -0.5, -1, 0.7, "y")),
    *(f"odd.{name}({dim})" for name in ("sum", "mean", "amax", "amin", "argmax", "argmin") for dim in (0, -1)),
    *(f"tall.{name}({dims})" for name in ("sum", "mean", "amax") for dims in ("", "1", "(0, 1)", "-2, True", "(0, 2)")),
    *(f"flag.{name}({dim})" for name in ("any", "all", "sum") for dim in ("", 0, 1)),
    *("convolved(image, 1)", "convolved(image, (2, 3))", "F.conv2d(image[1:, :, ::2], image[:2, :, :1, :1])"),
    "convolved(image.contiguous(memory_format=torch.channels_last), 2)",
    *"""
    2 ** x; n ** 2; 1 - x; x.add(y, alpha=3); torch.rsub(x, y, alpha=2); x.addcmul(y, x, value=2); x.addcdiv(y, x)
    x.lerp(y, 0.1); x.lerp(y, 0.9); x.lerp(y, x); x.atan2(y); odd.maximum(y); y.minimum(odd); odd.clamp(-1, 1)
    odd.clamp(min=0); x.clamp(max=y); torch.where(flag, x, 2); torch.where(flag, n, d); x.masked_fill(flag, -torch.inf)
    (n * 2**40 + 1).masked_fill(flag, 2.0); n // 4; n // -4; n % 4; n % -4; n // -1; x % 0.7; x // 0.7; n / 2; n.abs()
    x * one; n * one; x + d; x.clone().add_(d); n > 0.5; byte + byte; byte > n; byte // 3; byte % 255; ~byte; ~flag
    flag + flag; flag * flag; flag & (y > 0); flag | (y > 0); flag ^ (y > 0); n & 5; flag.logical_and(x); n.floor()
    x.bool(); x.long(); flag.float(); n.short(); n.int().sum(1); x.sum(dtype=torch.float64); x[:0].sum(0); x[:1].sum(0)
    one.sum(); x.norm(dim=1); x.norm(); x.softmax(1); x.log_softmax(0); slope(lambda z: z.log_softmax(1), x)
    F.layer_norm(x, (19,), y[0], y[1]); slope(lambda z: F.layer_norm(z, (19,)) * y, x); F.huber_loss(x, y)
    torch.cat([x, n], 1); torch.cat([x, x[:0], y]); torch.stack([x, y], -1); F.pad(x, (1, 2, 0, 1), value=3)
    slope(lambda z: z[1:-1, -4:], x); slope(lambda z: z[-2], x); x.T.contiguous(); x[::2, 1::3] + 1; x.flip(0, -1)
    torch.arange(7); torch.arange(2, 9, 3); torch.arange(0.5, 2, 0.25); torch.full((3,), 2**40); x.new_full((2,), 7)
    torch.ones_like(n); torch.tensor([1.0, 2.0]) * 2; x.clone().fill_(one); x.clone().zero_(); x.view(torch.int32) + 1
    x[rows]; x[-rows]; x[:, rows]; x[rows, rows]; x[rows[:, None], rows]; tall[:, rows, 3:]; x.index_select(1, rows)
    x.gather(1, n.abs()[:3, :4]); slope(lambda z: z.gather(1, n.abs()), x); slope(lambda z: z[rows], x)
    x.index_copy(0, rows[1:], y[:3]); x.clone().index_put_((rows,), y[:4]); x.index_put((rows, rows), y[0, 0], True)
    x @ y.T; torch.addmm(x[:, :5], x, y.T); torch.linalg.cross(x[:, :3], y[:, :3]); torch._foreach_mul([x, y], 2)[1]
    """.replace("\n", ";")
    .strip("; ")
    .split(";"),
]
NATIVE = [text.strip() for text in NATIVE]
LEFT_TO_TORCH = [
    *("x.sort(1).indices + 1", "x.topk(2).values", "x.cumsum(1)", "d @ d.T", "(x.bfloat16() * 2).float()", "x.var(0)"),
    *("x.div(y, rounding_mode='trunc')", "x.round(decimals=1)", "x.argmax()", "tall[rows % 2, :, rows]", "x.norm(1)"),
    *("torch.randn(3) + torch.empty(3).uniform_() + torch.randint(9, (3,))", "F.dropout(x)", "x.max(1).values"),
    *("x.clone().index_fill_(0, rows, 1) * 2", "F.conv1d(tall, tall[:, :, :3])", "F.pad(x, (-1, 1))", "n ** 3"),
    *("x.roll(2, 1)", "F.conv2d(image, image, padding=1)", "F.conv2d(image, image[:3, :1], groups=3)"),
    *("F.conv2d(image, image[..., :2, :2], dilation=2)", "F.conv_transpose2d(image, image[:3])"),
    "torch.add(x * 2, 1, out=torch.empty(0))[1:] * 2",
]

PRODUCT_SHAPES = [(1, 1, 2), (5, 3, 7), (8, 17, 16), (13, 40, 33), (70, 23, 64), (131, 260, 115), (3, 1030, 20)]
PRODUCT_SHAPES += [(40, 2304, 64), (23, 256, 12), (192, 64, 128)]


def products(sizes=PRODUCT_SHAPES):
    """Every path through products.cpp: ragged edges, transposes, broadcasts, slices and parts."""
    tensors, expressions = {}, []
    for (i, (m, k, n)), stack in itertools.product(enumerate(sizes), ((), (2,))):
        a, at, b, bt = (f"{name}{i}_{len(stack)}" for name in ("a", "at", "b", "bt"))
        shapes = {a: (m, k), at: (k, m), b: (k, n), bt: (n, k)}
        tensors |= {name: torch.randn(*stack, *shape) for name, shape in shapes.items()}
        expressions += [f"{left} @ {right}" for left in (a, f"{at}.mT") for right in (b, f"{bt}.mT")]
        expressions += [f"torch.bmm({a}[0].expand_as({a}), {b})"] if stack else [f"{a}[:, ::2] @ {b}[::2, ::2]"]
    tensors["a1_0"][0, 0] = torch.nan
    return Cases(expressions, **tensors)


class RandomChain(nn.Module):
    """Operations on square matrices that read and overwrite each other's rows, columns and parts.

    Its values stay small whole numbers, so any order of summing is exact, and any difference is a fault.
    """

    def __init__(self, seed, length=40, sides=(96, 128, 130)):
        super().__init__()
        self.seed, self.length, self.side = seed, length, random.Random(seed).choice(sides)
        generator = torch.Generator().manual_seed(seed)
        for index in range(4):
            self.register_buffer(f"m{index}", torch.randint(-3, 4, (self.side,) * 2, generator=generator).float())
        self.register_buffer("order", torch.randperm(self.side, generator=generator))

    def forward(self):
        choose, half, order = random.Random(self.seed).choice, self.side // 2, self.order
        kept = [self.m0, self.m1, self.m2, self.m3]
        values = list(kept)

        def small(x):
            return x - 7 * (x / 7).round()

        steps = [
            lambda a, b: small(a @ b),
            lambda a, b: small(a * b + 1),
            lambda a, b: small(a + b[0]),
            lambda a, b: small(a + b.sum(0)),
            lambda a, b: small(a + b.sum(1, keepdim=True)),
            lambda a, b: small(a - b.amax(0) + b.sum()),
            lambda a, b: a.T,
            lambda a, b: a[order],
            lambda a, b: a.flip(0),
            lambda a, b: torch.cat([a[half:], b[:half]]),
            lambda a, b: torch.cat([a[:, half:], b[:, :half]], 1),
            lambda a, b: (a.reshape(2, half, -1) * b[:half].sign()).reshape(a.shape),
            lambda a, b: a.reshape(half, -1).relu().reshape(a.shape),
            lambda a, b: a.neg_(),
            lambda a, b: a.copy_(b.clone()),
            lambda a, b: (a[:half].copy_(b[half:].clone()), a)[1],
            lambda a, b: (a[:, 1::2].neg_(), a)[1],
            lambda a, b: a.index_copy_(0, order[:half], b[:half].clone()),
        ]
        for _ in range(self.length):
            values.append(choose(steps)(choose(values[-3:]), choose(values)))
        for buffer, value in zip(kept, [value.clone() for value in values[-4:]], strict=True):
            buffer.copy_(small(buffer + value))
