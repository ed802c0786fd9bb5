"""Routes a traced program's small matrix products to dense.cpp, fused with what follows them.

A BLAS call cannot fuse a bias or a ReLU, threads a 256-wide product poorly, and on AMD processors
MKL leaves AVX-512 unused. Large products, other dtypes and other machines stay with BLAS.
"""

import ctypes
import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from noeira_cli.errors import first_line
from noeira_cli.kernels import cache

aten = torch.ops.aten
SOURCE = Path(__file__).with_suffix(".cpp")
MAX_DEPTH, MAX_SIDE_IF_DEEPER = 1024, 512
"""With a longer inner dimension BLAS's blocking wins, unless the result is as small as a layer's gradient."""

_FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mfma"]}
_DECLARATION = (
    "AOTITorchError aoti_torch_cpu_noeira_dense(AtenTensorHandle a, AtenTensorHandle b, "
    "AtenTensorHandle* bias, AtenTensorHandle* gate, int32_t relu, AtenTensorHandle* result)"
)


@torch.library.custom_op("noeira::noeira_dense", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def dense(a: Tensor, b: Tensor, bias: Tensor | None, gate: Tensor | None, relu: bool) -> Tensor:
    """Compute `a @ b + bias`, optionally with a ReLU, and zeroed where `gate <= 0`, as dense.cpp does."""
    out = a @ b if bias is None else a @ b + bias
    out = out.relu() if relu else out
    return out if gate is None else out.masked_fill(gate <= 0, 0)


@dense.register_fake
def _(a: Tensor, b: Tensor, bias: Tensor | None, gate: Tensor | None, relu: bool) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


def is_supported() -> bool:
    """Whether dense.cpp has code for this system and processor."""
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in _FLAGS


def load(compiler: str) -> bool:
    """Build the library if need be, and make it visible to compiled kernels. False if it cannot run here."""
    return why_unavailable(compiler) is None


@functools.cache
def why_unavailable(compiler: str) -> str | None:
    """Load the library, and return why that failed, or None."""
    if not is_supported():
        return "noeira's own need Linux and a processor with AVX2"

    def build(folder: Path) -> Path:
        from torch.utils import cpp_extension  # it knows the layouts of other builds, such as conda-forge's

        library, flags = folder / "dense.so", _FLAGS[torch.backends.cpu.get_cpu_capability()]
        command = [compiler, "-O3", "-std=c++17", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", "-mprfchw"]
        command += [*flags, *(f"-I{path}" for path in cpp_extension.include_paths()), str(SOURCE)]
        command += [*(f"-L{path}" for path in cpp_extension.library_paths()), "-ltorch_cpu", "-o", str(library)]
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        return library

    try:
        ctypes.CDLL(str(cache.library(compiler + SOURCE.read_text(encoding="utf-8"), build)), mode=ctypes.RTLD_GLOBAL)
    except subprocess.CalledProcessError as error:
        lines = [line for line in error.stderr.splitlines() if "error" in line] or [f"status {error.returncode}"]
        return f"{SOURCE.name} failed to build ({lines[0].strip()})"
    except (OSError, ImportError) as error:
        return f"{SOURCE.name} failed to load ({first_line(error)})"
    return None


def inductor_options() -> dict[str, Any]:
    """Return the options that make Inductor call the C function directly."""
    return {"aot_inductor.custom_ops_to_c_shims": {torch.ops.noeira.noeira_dense.default: [_DECLARATION]}}


def fuse(program: fx.GraphModule) -> None:
    """Replace, in place, each small matrix product and the bias, ReLU or ReLU gradient after it with `dense`."""
    graph = program.graph
    for product in list(graph.nodes):
        if product.target not in (aten.mm.default, aten.bmm.default) or not _fits(product):
            continue
        chain, bias, gate, relu = [product], None, None, False
        if (user := _only_user(chain[-1], aten.add.Tensor)) and _is_bias(user, product):
            bias = user.args[1]
            chain.append(user)
        if user := _only_user(chain[-1], aten.relu.default):
            relu = True
            chain.append(user)
        elif (user := _only_user(chain[-1], aten.threshold_backward.default)) and _is_gate(user, product):
            gate = user.args[1]
            chain.append(user)
        with graph.inserting_before(chain[-1]):
            fused = graph.call_function(torch.ops.noeira.noeira_dense.default, (*product.args, bias, gate, relu))
        fused.meta = dict(chain[-1].meta)
        chain[-1].replace_all_uses_with(fused)
        for node in reversed(chain):
            graph.erase_node(node)
    program.recompile()


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def _fits(product: fx.Node) -> bool:
    out, left = _value(product), _value(product.args[0])
    small = left.shape[-1] <= MAX_DEPTH or max(out.shape[-2:]) <= MAX_SIDE_IF_DEEPER
    return out.dtype == torch.float32 and out.numel() > 0 and left.numel() > 0 and small


def _only_user(node: fx.Node, target: Any) -> fx.Node | None:
    """The one node that reads `node`, if it is a `target` and nothing is written in between."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    if user.target is not target or user.args[0] is not node or user.kwargs:
        return None
    between = node.next
    while between is not user:
        if between.is_impure():
            return None
        between = between.next
    return user


def _is_bias(add: fx.Node, product: fx.Node) -> bool:
    bias, out = _value(add.args[1]), _value(product)
    if not isinstance(bias, Tensor) or bias.dtype != out.dtype or _value(add).shape != out.shape:
        return False
    return bias.dim() < 2 or bias.shape[-2] == 1


def _is_gate(backward: fx.Node, product: fx.Node) -> bool:
    gate, out = _value(backward.args[1]), _value(product)
    return bool(backward.args[2] == 0) and (gate.shape, gate.dtype) == (out.shape, out.dtype) and gate.is_contiguous()
