"""Runs a compiled kernel without holding the GIL, so that the watchdog's threads live while it waits for other ranks.

Torch's own runner keeps the GIL. This one calls the library's C interface through ctypes, which releases it.
"""

import ctypes
import time
import weakref
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class UnlockedKernel:
    """A library that AOTInductor built for the CPU, bound to the tensors that it reads and writes in place."""

    running_since: ClassVar[float | None] = None
    """When the call that is now under way began, by `time.monotonic`."""

    def __init__(self, path: Path, tensors: list[Tensor]) -> None:
        self._library, self._tensors, self._model = ctypes.CDLL(str(path)), tensors, ctypes.c_void_p()
        self._call("CreateWithDevice", ctypes.byref(self._model), ctypes.c_size_t(1), b"cpu", None)
        weakref.finalize(self, self._library.AOTInductorModelContainerDelete, self._model).atexit = False
        self._output_count = ctypes.c_size_t()
        self._call("GetNumOutputs", self._model, ctypes.byref(self._output_count))

    def __call__(self) -> None:
        handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(self._tensors)  # the library frees them
        inputs = (ctypes.c_void_p * len(handles))(*[_address_in(handle, None) for handle in handles])
        outputs = (ctypes.c_void_p * self._output_count.value)()
        UnlockedKernel.running_since = time.monotonic()
        try:
            self._call(
                "Run", self._model, inputs, ctypes.c_size_t(len(inputs)), outputs, self._output_count, None, None
            )
        finally:
            UnlockedKernel.running_since = None
        for output in filter(None, outputs):
            self._library.aoti_torch_delete_tensor_object(ctypes.c_void_p(output))

    def _call(self, name: str, *arguments: object) -> None:
        if getattr(self._library, f"AOTInductorModelContainer{name}")(*arguments):
            raise RuntimeError(f"A compiled kernel failed in {name}. The cause is printed above.")
