"""The NVIDIA driver, and the build of torch that fits it. The installer uses this before torch is there."""

from dataclasses import dataclass

import pynvml

WARP_NEEDS_CUDA = 13
NEWEST_TORCH = "2.13.0"


@dataclass(frozen=True)
class Driver:
    """What NVML reports. It ignores CUDA_VISIBLE_DEVICES."""

    gpus: list[str]
    version: str = ""
    cuda: str = ""
    error: str = ""
    capabilities: tuple[float, ...] = ()
    """Each GPU's compute capability."""

    @property
    def cuda_major(self) -> int:
        """The newest major CUDA version that the driver runs. If unknown, the newest that torch is built for."""
        return int(self.cuda.partition(".")[0] or 13)


@dataclass(frozen=True)
class TorchBuild:
    """One of PyTorch's own builds."""

    version: str
    cuda: str

    @property
    def requirement(self) -> str:
        """The pip requirement. Its +cu suffix makes pip replace another build of the same version."""
        return f"torch=={self.version}+{self._tag}"

    @property
    def index(self) -> str:
        """The URL of the pip index that has this build."""
        return f"https://download.pytorch.org/whl/{self._tag}"

    @property
    def _tag(self) -> str:
        return f"cu{self.cuda.replace('.', '')}"


DEFAULT_BUILD = TorchBuild(NEWEST_TORCH, "13.0")
"""What a plain `pip install` gets."""


def fitting_torch(driver: Driver) -> TorchBuild | None:
    """The newest supported build that runs on this driver and its GPUs. None if the driver is too old for any."""
    if driver.cuda_major < 12:
        return None
    if driver.cuda_major >= 13 and min(driver.capabilities, default=7.5) >= 7.5:  # CUDA 13 begins with Turing
        return DEFAULT_BUILD
    if max(driver.capabilities, default=0) >= 10:  # Blackwell needs CUDA 12.8, which torch dropped after 2.11
        return TorchBuild("2.11.0", "12.8")
    return TorchBuild(NEWEST_TORCH, "12.6")


def nvidia_driver() -> Driver | None:
    """Ask the driver about itself and its GPUs. Returns None if none is installed."""
    try:
        pynvml.nvmlInit()
        gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        capabilities = map(pynvml.nvmlDeviceGetCudaComputeCapability, gpus)
        return Driver(
            gpus=[pynvml.nvmlDeviceGetName(gpu) for gpu in gpus],
            version=pynvml.nvmlSystemGetDriverVersion(),
            cuda=f"{cuda // 1000}.{cuda % 1000 // 10}",
            capabilities=tuple(major + minor / 10 for major, minor in capabilities),
        )
    except pynvml.NVMLError as error:
        return None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else Driver([], error=str(error))


@dataclass(frozen=True)
class Fault:
    """A problem with the machine's setup. `kind` is an identifier for scripts; `cause` and `fix` are for people."""

    kind: str
    cause: str
    fix: str
