"""usage: noeira doctor [json=true]

Answers "why isn't my GPU used?". It reports the driver, torch, JAX, MuJoCo Warp, the compiler,
Python.h, OpenGL and the remote settings, computes something on each device, and gives the fix
for each fault. It sends nothing over the network. The status is 1 only if a computation fails.
"""

import importlib.util
import json
import os
import platform
import subprocess
import sys
from dataclasses import asdict, dataclass
from typing import Any

from noeira_cli import __version__
from noeira_cli.cli.flags import read_options
from noeira_cli.errors import UsageError, first_line
from noeira_cli.report.remote.client import KEY, find_server
from noeira_cli.system.driver import NEWEST_TORCH, WARP_NEEDS_CUDA, Fault, nvidia_driver

_JAX_PROBE = """
import importlib.metadata, json, jax, jax.numpy as jnp
ones = [jax.device_put(jnp.ones((64, 64)), device) for device in jax.devices()]
print(json.dumps({
    "version": jax.__version__,
    "backend": jax.default_backend(),
    "computes": all(float((x @ x).sum()) == 64**3 for x in ones),
    "cuda_plugin": any(e.name.startswith("xla_cuda") for e in importlib.metadata.entry_points(group="jax_plugins")),
}))
"""
_WARP_PROBE = """
import importlib.metadata, json, warp as wp
wp.init()
print(json.dumps({"version": importlib.metadata.version("mujoco-warp"), "gpus": wp.get_cuda_device_count()}))
"""


@dataclass(frozen=True)
class Options:
    """The command's own keys."""

    json: bool = False


def main(argv: list[str]) -> int:
    """Print the report."""
    options = Options(**read_options(argv, Options))
    report = examine()
    print(json.dumps(report) if options.json else _text(report))
    return int(any(fault["kind"] == "computation_failed" for fault in report["faults"]))


def examine() -> dict[str, Any]:
    """Run every check, and return the findings as JSON-compatible data."""
    import torch

    from noeira_cli.evaluation import video
    from noeira_cli.kernels.compiler import PYTHON_HEADER_FIX, find_compiler, find_python_header
    from noeira_cli.system import devices

    driver, faults = nvidia_driver(), devices.torch_faults()
    names = ["cpu", *(f"cuda:{index}" for index in range(0 if faults else torch.cuda.device_count()))]
    jax, compiler, header, opengl = _jax(), find_compiler(), find_python_header(), video.find_opengl()
    report = {
        "noeira": __version__,
        "python": platform.python_version(),
        "device": names[1] if len(names) > 1 else "cpu",
        "driver": asdict(driver) if driver else None,
        "torch": {"version": str(torch.__version__), "cuda": torch.version.cuda},
        "jax": jax,
        "warp": (warp := _warp()),
        "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "compiler": compiler,
        "python_header": header and str(header),
        "opengl": opengl,
        "devices": {name: _compute(name, faults) for name in names},
        "remote": _remote(faults),
    }
    major = (torch.version.cuda or str(min(max(driver.cuda_major, 12), 13) if driver else 12)).partition(".")[0]
    if "error" in jax or not jax["computes"]:
        cause = f"JAX does not work, so MJX cannot run ({jax.get('error', 'its test computation was wrong')})"
        faults.append(Fault("jax_failed", cause, "Run: pip install --force-reinstall jax jaxlib"))
    # If JAX has its CUDA plugin and torch cannot use the GPU either, torch's fault already explains both.
    elif driver and driver.gpus and jax["backend"] == "cpu" and (not jax["cuda_plugin"] or len(names) > 1):
        fix = "unset JAX_PLATFORMS" if os.environ.get("JAX_PLATFORMS") == "cpu" and jax["cuda_plugin"] else None
        cause = "JAX runs without CUDA, so MJX stays on the CPU"
        faults.append(Fault("jax_without_cuda", cause, "Run: " + (fix or f'pip install --upgrade "jax[cuda{major}]"')))
    if warp and "error" in warp:
        cause = f"MuJoCo Warp does not work ({warp['error']})"
        faults.append(Fault("warp_failed", cause, "Run: pip install --force-reinstall mujoco-warp warp-lang"))
    elif warp and len(names) > 1 and not warp["gpus"]:
        cause = "Warp sees no GPU, so MuJoCo Warp stays on the CPU"
        faults.append(Fault("warp_without_cuda", cause, f"Upgrade the driver to one for CUDA {WARP_NEEDS_CUDA}."))
    if compiler is None:
        cause = "no C++ compiler works, so kernels run eagerly"
        faults.append(Fault("no_compiler", cause, "Run: sudo apt-get install g++"))
    if header is None:
        cause = "Python.h is missing, so Triton cannot compile kernels for a GPU"
        faults.append(Fault("no_python_header", cause, PYTHON_HEADER_FIX))
    if opengl is None:
        faults.append(Fault("no_opengl", "there is no OpenGL for videos", "Run: sudo apt-get install libosmesa6"))
    return report | {"faults": [asdict(fault) for fault in faults]}


def _jax() -> dict[str, Any]:
    return _probe(_JAX_PROBE)


def _warp() -> dict[str, Any] | None:
    return _probe(_WARP_PROBE) if importlib.util.find_spec("mujoco_warp") else None


def _probe(script: str) -> dict[str, Any]:
    """Test a library in a child process, because one with the wrong CUDA libraries can crash."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-P", "-c", script]
    try:
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)
    except subprocess.TimeoutExpired:
        return {"error": "it did not start within 90 s"}
    if result.returncode:
        return {"error": (result.stderr.strip().splitlines() or [f"status {result.returncode}"])[-1]}
    return json.loads(result.stdout.splitlines()[-1])


def _compute(name: str, faults: list[Fault]) -> dict[str, Any]:
    """Check a matrix product on the device against float64 on the host, and add to `faults` if it fails."""
    import torch

    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    label = f"{torch.get_num_threads()} threads"
    try:
        label = label if name == "cpu" else torch.cuda.get_device_name(name)
        torch.testing.assert_close((x.to(name) @ x.to(name)).cpu().double(), x.double() @ x.double(), atol=0.05, rtol=0)
    except (RuntimeError, AssertionError) as error:
        requirement = f"torch=={NEWEST_TORCH}"
        fix = f"If another program fills the GPU, stop it. Otherwise run: pip install --force-reinstall {requirement}"
        faults.append(Fault("computation_failed", f"a matrix product on {name} failed ({first_line(error)})", fix))
        return {"name": label, "computes": False}
    return {"name": label, "computes": True}


def _remote(faults: list[Fault]) -> dict[str, Any] | None:

    try:
        server = find_server()
    except UsageError as error:
        faults.append(Fault("remote_settings", "the remote settings are unusable", str(error)))
        return None
    if server is None:
        return None
    if not server.key:
        faults.append(Fault("remote_settings", "there is a remote URL but no key", f"Run: export {KEY}=YOUR_KEY"))
    return {"url": server.url, "source": server.source, "key_is_set": bool(server.key)}


def _text(report: dict[str, Any]) -> str:
    driver, torch, jax, remote = (report[key] for key in ("driver", "torch", "jax", "remote"))
    warp = report["warp"] or {"error": "not installed (the `warp` extra)"}
    visible = report["cuda_visible_devices"]
    driver_text, remote_text = "none", "off"
    if driver:
        gpus = ", ".join(driver["gpus"]) or "no GPU"
        driver_text = driver["error"] or f"{driver['version']}, CUDA {driver['cuda']}: {gpus}"
    if remote:
        key = "set" if remote["key_is_set"] else "not set"
        remote_text = f"{remote['url']}, from {remote['source']}; the key is {key}"
    lines = {
        "noeira": f"{report['noeira']}, Python {report['python']}",
        "NVIDIA driver": driver_text,
        "torch": f"{torch['version']}, " + (f"built for CUDA {torch['cuda']}" if torch["cuda"] else "a CPU-only build"),
        "JAX": jax.get("error") or f"{jax['version']}, back end {jax['backend']}",
        "MuJoCo Warp": warp.get("error") or f"{warp['version']}, with {warp['gpus']} GPU(s)",
        "CUDA_VISIBLE_DEVICES": "not set" if visible is None else repr(visible),
        "C++ compiler": report["compiler"] or "none",
        "Python.h": report["python_header"] or "none",
        "OpenGL": report["opengl"] or "none",
        "remote metrics": remote_text,
    }
    for name, device in report["devices"].items():
        lines[name] = f"{device['name']}; a matrix product {'is right' if device['computes'] else 'FAILED'}"
    text = [f"{label:<22}{value}" for label, value in lines.items()]
    text += ["", f"device=auto trains on {report['device']}."]
    text += [f"- {fault['cause']}.\n  {fault['fix']}" for fault in report["faults"]] or ["No faults found."]
    return "\n".join(text)
