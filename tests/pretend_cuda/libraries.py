"""Puts the pretend device behind torch.cuda, and behind the libraries that would reach for a real one."""

import contextlib
import functools
import sys
import types

import jax
import torch
import torch._dynamo  # it lists torch's functions as it is imported, and must find the real ones
import torch._inductor
import torch.distributed as dist
from torch import Tensor
from torch.fx.experimental import proxy_tensor

from pretend_cuda import interpreter, timeline
from pretend_cuda.graphs import GENERATOR, GRAPHS, Graph
from pretend_cuda.memory import CUDA, label, memory_of, on_device, retarget, suspended, tensors_in
from pretend_cuda.modes import Base, Execution, Placement
from pretend_cuda.timeline import state

MEMORY = 80 << 30


@functools.cache
def install():
    """From now on, this thread has a GPU."""
    for replace in (_cuda, _tensor_attributes, _autocast, _profiler, _tracing, _jax, _warp, _nccl, interpreter.install):
        replace()
    state.active = True
    Placement().__enter__()
    Execution().__enter__()


def _cuda():
    class OnlyDevice(contextlib.nullcontext):
        pass

    replacements = {
        "is_available": lambda: state.active,
        "init": lambda: None,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": OnlyDevice,
        "device_of": OnlyDevice,
        "get_device_name": lambda device=None: "a pretend GPU",
        "get_device_properties": lambda device=None: types.SimpleNamespace(uuid="pretend", major=9, minor=0),
        "is_bf16_supported": lambda *_, **__: True,
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "empty_cache": lambda: None,
        "default_generators": (GENERATOR,),
        "manual_seed_all": GENERATOR.manual_seed,
        "get_rng_state": lambda device=None: GENERATOR.get_state(),
        "set_rng_state": lambda saved, device=None: GENERATOR.set_state(saved),
        "Stream": timeline.Stream,
        "Event": timeline.Event,
        "stream": timeline.StreamContext,
        "current_stream": lambda device=None: state.stream,
        "synchronize": timeline.synchronize,
        "set_sync_debug_mode": lambda mode: setattr(state, "sync_debug_mode", mode),
        "CUDAGraph": Graph,
    }
    for name, value in replacements.items():
        setattr(torch.cuda, name, value)
    torch._C._host_emptyCache = lambda: None  # torch.cuda.graph, which stays as it is, calls this


def _tensor_attributes():
    def there(tensor):
        return state.active and on_device(tensor)

    Tensor.device = property(lambda tensor: CUDA if there(tensor) else Base.device.__get__(tensor))
    Tensor.is_cpu = property(lambda tensor: not there(tensor) and Base.is_cpu.__get__(tensor))
    Tensor.is_cuda = property(there)


def _autocast():
    """The CPU's rules for mixed precision stand in for CUDA's."""
    real = torch.autocast.__init__

    def init(self, device_type, *args, **kwargs):
        real(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    torch.autocast.__init__ = init


def _profiler():
    """It records the host alone."""
    real = torch.profiler.profile
    torch.profiler.profile = lambda activities: real(activities=[torch.profiler.ProfilerActivity.CPU])


def _tracing():
    """Fake tensors cannot carry the labels, so programs are traced as on a CPU. Inductor is left out."""
    real_trace, real_compile = proxy_tensor.make_fx, torch._inductor.standalone_compile

    def make_fx(*args, **kwargs):
        def trace(*inputs):
            with suspended():
                program = real_trace(*args, **kwargs)(*inputs)
            return retarget(program) if any(map(on_device, tensors_in(inputs))) else program

        return trace if state.active else real_trace(*args, **kwargs)

    def standalone_compile(program, inputs, **options):
        return program if any(map(on_device, inputs)) else real_compile(program, inputs, **options)

    proxy_tensor.make_fx, torch._inductor.standalone_compile = make_fx, standalone_compile


def _jax():
    """JAX runs on the CPU, as if on a stream of its own that DLPack orders against torch's current one."""
    real_devices, to_jax, from_jax = jax.devices, jax.dlpack.from_dlpack, torch.from_dlpack
    stream, lent = timeline.Stream(), []

    def lend(tensor):
        if on_device(tensor):
            if state.capture is not None:
                timeline.wait({}, "a call to JAX")
            stream.wait_stream(state.stream)
            lent.append(memory_of(tensor))
        with suspended():
            return to_jax(tensor)

    def borrow(array):
        with suspended():
            tensor = from_jax(array)
        if lent:
            stream.use(lent, [memory_of(label(tensor))], "a call to JAX")
            state.stream.wait_stream(stream)
            state.counts["jax"] += 1
            lent.clear()
        return tensor

    jax.devices = lambda backend=None: real_devices("cpu" if backend == "cuda" else backend)
    jax.dlpack.from_dlpack, torch.from_dlpack = lend, borrow


def _warp():
    """Warp runs on the CPU, as one operator of torch's stream or graph. It is imported only when a run asks for it."""
    from noeira_cli.envs.physics.backends import Backend

    real_load = Backend.load

    def load(backend):
        if backend.name == "warp":
            with suspended():
                _pretend_launcher(sys.modules[real_load(backend).__module__])
        return real_load(backend)

    Backend.load = load


@functools.cache
def _pretend_launcher(module):
    class Launcher(module.Launcher):
        def __init__(self, device):
            super().__init__(torch.device("cpu"))
            self.on_gpu = device.type == "cuda"

        def view(self, array):
            with suspended():
                tensor = super().view(array)
            return label(tensor) if self.on_gpu else tensor

        def run(self, *call):
            operator = functools.partial(super().run, *call)
            operator.namespace = "warp"
            if state.capture is not None:
                state.capture.operators.append((operator, (), {}, []))
            else:
                state.counts["warp"] += 1
                operator()

    module.Launcher = Launcher


def _nccl():
    """Gloo stands in. Where NCCL would hang, this raises."""
    new_group, destroy = dist.new_group, dist.destroy_process_group

    def destroy_process_group():
        destroy()
        if any(graph.holds_collective for graph in GRAPHS):
            raise AssertionError("NCCL would hang here: a CUDA graph still holds one of its calls")

    dist.new_group = lambda backend, **options: new_group(backend="gloo", **options)
    dist.destroy_process_group = destroy_process_group
