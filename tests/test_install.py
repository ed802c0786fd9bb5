"""What `make` installs for each driver. The driver's answers are made up, and a script stands in for pip."""

import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import fake_nvml
import pynvml
import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support import ROOT

from noeira_cli.system.driver import NEWEST_TORCH

PINNED = "--constraint constraints.txt --editable .[plot]"


def other_build(build, extras="plot"):
    index = f"https://download.pytorch.org/whl/{build.partition('+')[2]}"
    return [f"torch=={build} --index-url {index}", f"torch=={build} --editable .[{extras}] jax[cuda12]"]


@pytest.mark.parametrize(
    ("cuda", "capability", "calls", "words"),
    [
        (None, None, [PINNED], "no NVIDIA GPU"),
        (13000, (9, 0), [f"{PINNED[:-1]},warp] jax[cuda13]"], "CUDA 13.0, and jax[cuda13]. And MuJoCo Warp"),
        (12040, (8, 9), other_build("2.13.0+cu126"), "torch 2.13.0 for CUDA 12.6"),
        (13000, (7, 0), other_build("2.13.0+cu126", "plot,warp"), "torch 2.13.0 for CUDA 12.6"),
        (12080, (12, 0), other_build("2.11.0+cu128"), "torch 2.11.0 for CUDA 12.8"),
        (11040, (7, 0), [PINNED], "until the driver is upgraded"),
    ],
)
def test_torch_and_jax_fit_the_driver(tmp_path, cuda, capability, calls, words):
    Path("pip.py").write_text("import sys; print(*sys.argv[3:])")
    for file in (pynvml.__file__, fake_nvml.__file__):
        shutil.copy(file, tmp_path)
    # With -S, nothing that is installed can be imported, as in a new virtual environment.
    script = f"import fake_nvml, runpy; fake_nvml.install(setattr, {cuda}, {capability}); "
    script += f"runpy.run_path({str(ROOT / 'scripts/install.py')!r}, run_name='__main__')"
    command, environment = [sys.executable, "-S", "-c", script, "plot"], os.environ | {"PYTHONPATH": str(tmp_path)}
    first, message, *made = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert first == "nvidia-ml-py"
    assert words in message
    assert made == calls


def test_the_bounds_on_torch_are_the_releases_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {one.name: one.specifier for one in map(Requirement, project["dependencies"])}
    newest = Version(NEWEST_TORCH)
    assert f"torch=={newest}" in (ROOT / "constraints.txt").read_text().splitlines()
    assert newest in wanted["torch"]
    assert f"{newest.major}.{newest.minor + 1}" not in wanted["torch"]
    (oldest,) = (bound.version for bound in wanted["torch"] if bound.operator == ">=")
    assert f"oldest := torch=={oldest}.0" in (ROOT / "Makefile").read_text()
    jax_needs = {one.name: one.specifier for one in map(Requirement, metadata.requires("jax")) if not one.marker}
    assert "1.26" not in jax_needs["numpy"]
    assert "1.26" not in wanted["numpy"]


@pytest.mark.parametrize(("macos", "pinned"), [("13.6", False), ("14.0", True)])
def test_a_macos_that_lacks_the_pinned_torch_gets_the_newest_that_it_has(monkeypatch, macos, pinned):
    monkeypatch.setattr("platform.mac_ver", lambda: (macos, (), "arm64"))
    monkeypatch.setattr("noeira_cli.system.driver.nvidia_driver", lambda: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    _, (arguments,) = runpy.run_path(str(ROOT / "scripts/install.py"))["plan"]("plot")
    assert ("constraints.txt" in arguments) == pinned
