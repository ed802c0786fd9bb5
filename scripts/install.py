"""Installs this checkout into the running Python, with a torch, a JAX and a MuJoCo Warp that fit the NVIDIA driver.

usage: install.py EXTRA[,EXTRA...]. It first installs NVIDIA's small Python binding, to ask the driver with.
"""

import importlib
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
PINNED_TORCH_NEEDS_MACOS = 14


def pip_install(*arguments: str) -> None:
    """Exit with pip's status if it fails."""
    if status := subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *arguments], cwd=ROOT):
        sys.exit(status)


def plan(extras: str) -> tuple[str, list[list[str]]]:
    """What to tell the user, and the arguments of each `pip install`."""
    from noeira_cli.system.driver import DEFAULT_BUILD, WARP_NEEDS_CUDA, fitting_torch, nvidia_driver

    driver = nvidia_driver()
    with_warp = bool(driver and driver.gpus and driver.cuda_major >= WARP_NEEDS_CUDA)
    package = ["--editable", f".[{extras}{',warp' * with_warp}]"]
    pinned = ["--constraint", "constraints.txt", *package]
    if (macos := platform.mac_ver()[0]) and int(macos.partition(".")[0]) < PINNED_TORCH_NEEDS_MACOS:
        return f"The pinned torch needs macOS {PINNED_TORCH_NEEDS_MACOS}, so installing the newest for {macos}.", [
            package
        ]
    if driver is None or not driver.gpus:
        why = (
            f"the NVIDIA driver does not answer ({driver.error})" if driver and driver.error else "no NVIDIA GPU found"
        )
        return f"Installing for the CPU: {why}.", [pinned]
    found, build = f"{driver.gpus[0]}, driver {driver.version} (CUDA {driver.cuda or 'unknown'})", fitting_torch(driver)
    if build is None:
        return f"{found}: torch needs CUDA 12 or later, so runs will use the CPU until the driver is upgraded.", [
            pinned
        ]
    # In one call with torch, so that pip keeps the CUDA libraries that both need.
    jax = f"jax[cuda{build.cuda.partition('.')[0]}]"
    said = f"{found}: installing torch {build.version} for CUDA {build.cuda}, and {jax}."
    said += " And MuJoCo Warp." if with_warp else f" MuJoCo Warp needs CUDA {WARP_NEEDS_CUDA}, so it is left out."
    if build == DEFAULT_BUILD:
        return said, [[*pinned, jax]]
    return said, [[build.requirement, "--index-url", build.index], [build.requirement, *package, jax]]


if __name__ == "__main__":
    pip_install("nvidia-ml-py")
    importlib.invalidate_caches()
    message, calls = plan(sys.argv[1])
    print(message, flush=True)
    for arguments in calls:
        pip_install(*arguments)
