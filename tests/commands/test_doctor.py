"""The driver's answers are made up, and torch is told which build it is."""

import importlib.metadata
import json
import sysconfig
import types

import fake_nvml
import pynvml
import pytest
import torch
from support import tiny

from noeira_cli.cli.commands import doctor
from noeira_cli.evaluation import video
from noeira_cli.report.dashboard import SystemGauge
from noeira_cli.system import devices


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(driver, built_for, visible=None, jax_plugin=True):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(devices, "_PCI", tmp_path)
        monkeypatch.setattr(video, "find_opengl", lambda: "egl")
        jax = {"version": "0.10", "backend": "cpu", "computes": True, "cuda_plugin": jax_plugin}
        monkeypatch.setattr(doctor, "_jax", lambda: jax)
        monkeypatch.setattr(doctor, "_warp", lambda: None)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        fake_nvml.install(monkeypatch.setattr, **driver)

    return set_up


@pytest.mark.parametrize(
    ("settings", "kinds", "fix"),
    [
        (({}, "13.0"), ["no_gpu"], "needs an NVIDIA card"),
        (({"cuda": 12040}, None), ["cpu_only_torch"], "whl/cu126"),
        (({"cuda": 12040}, "13.0"), ["driver_too_old"], "whl/cu126"),
        (({"cuda": 13000}, "13.0", ""), ["hidden_gpu"], "unset CUDA_VISIBLE_DEVICES"),
        (({"cuda": 13000}, "13.0", "1"), ["hidden_gpu"], "unset CUDA_VISIBLE_DEVICES"),
        (({"cuda": 13000}, None, "-1", False), ["cpu_only_torch", "hidden_gpu", "jax_without_cuda"], "jax[cuda13]"),
        (({"cuda": 12040}, "12.8", "0"), ["cuda_failed"], "Reboot"),
        (({"error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "13.0"), ["driver_broken"], "Reboot"),
    ],
)
def test_faults_are_told_apart_and_train_says_the_same(cli, machine, settings, kinds, fix):
    machine(*settings)
    faults = json.loads(cli("doctor", "json=true")[1])["faults"]
    faults = [fault for fault in faults if fault["kind"] not in ("no_compiler", "no_python_header")]
    assert [fault["kind"] for fault in faults] == kinds
    assert fix in cli("doctor")[1]
    status, _, err = cli("train", "device=cuda")
    assert status == 2, err
    assert faults[0]["cause"] in err
    assert faults[0]["fix"] in err
    status, _, err = cli("train", *tiny("device=auto", "total_steps=40"))
    assert status == 0, err
    assert (faults[0]["fix"] in err) == (kinds != ["no_gpu"])


@pytest.mark.parametrize(
    ("found", "kinds"),
    [({"error": "crashed"}, ["warp_failed"]), ({"gpus": 0}, ["warp_without_cuda"]), ({"gpus": 1}, [])],
)
def test_it_says_why_warp_cannot_use_a_gpu_that_torch_can(cli, machine, monkeypatch, found, kinds):
    machine({"cuda": 13000}, "13.0")
    monkeypatch.setattr(doctor, "_warp", lambda: {"version": "4.2"} | found)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    faults = json.loads(cli("doctor", "json=true")[1])["faults"]
    assert [fault["kind"] for fault in faults if fault["kind"].startswith("warp")] == kinds


def test_on_this_machine(cli, monkeypatch):
    monkeypatch.setenv("NOEIRA_CLOUD_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("NOEIRA_CLOUD_API_KEY", "hunter2")
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, out, err = cli("doctor", "json=true")
    report = json.loads(out)
    assert status == 0, err
    assert "hunter2" not in out + err
    assert report["devices"]["cpu"]["computes"] and report["jax"]["computes"]
    assert report["warp"]["version"] == importlib.metadata.version("mujoco-warp")
    assert report["torch"]["version"] == torch.__version__
    assert report["remote"] == {"url": "http://127.0.0.1:1", "source": "the environment", "key_is_set": True}
    assert "no_compiler" in [fault["kind"] for fault in report["faults"]]


def test_it_looks_for_the_header_that_triton_needs(cli, machine, monkeypatch, tmp_path):
    machine({}, None)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert "Python.h is missing" in cli("doctor")[1]
    (tmp_path / "Python.h").touch()
    report = json.loads(cli("doctor", "json=true")[1])
    assert report["python_header"] == str(tmp_path / "Python.h")
    assert "no_python_header" not in [fault["kind"] for fault in report["faults"]]


def test_the_gpu_gauge_reads_nvml_and_survives_its_absence(monkeypatch):
    assert SystemGauge("GPU-absent")().startswith("CPU")
    readings = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetUtilizationRates": lambda handle: types.SimpleNamespace(gpu=87),
        "nvmlDeviceGetMemoryInfo": lambda handle: types.SimpleNamespace(used=2.5e9, total=24e9),
    }
    for name, reading in readings.items():
        monkeypatch.setattr(pynvml, name, reading)
    assert SystemGauge("GPU-1")().startswith("GPU 87% 2.5/24 GB  CPU")
    assert "RAM" in SystemGauge()()
