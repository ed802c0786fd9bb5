"""Makes pynvml report a driver, by replacing the calls that would reach NVIDIA's library."""

import pynvml


def install(replace, cuda=None, capability=(8, 9), error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND):
    """`replace` is `setattr`, or monkeypatch's. `cuda` is as NVML counts, such as 12040. None raises `error`."""

    def start():
        if cuda is None:
            raise pynvml.NVMLError(error)

    answers = {
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": object(),
        "nvmlDeviceGetName": "NVIDIA RTX 4090",
        "nvmlDeviceGetCudaComputeCapability": capability,
        "nvmlSystemGetDriverVersion": "550.54",
        "nvmlSystemGetCudaDriverVersion": cuda,
    }
    replace(pynvml, "nvmlInit", start)
    for name, answer in answers.items():
        assert hasattr(pynvml, name)
        replace(pynvml, name, lambda *_, answer=answer: answer)
