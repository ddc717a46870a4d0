"""Machines with GPUs, as nvidia-smi would list them."""

import pytest
import torch

from rollmill.pipeline.engines import devices as engine_devices
from rollmill.pipeline.models import devices, gpus

H100 = "0, GPU-aa11, 81559, 0, NVIDIA H100 80GB HBM3"
RTX_4090 = "0, GPU-bb22, 24564, 0, NVIDIA GeForce RTX 4090"
BUSY = "0, GPU-aa11, 81559, 75034, NVIDIA H100 80GB HBM3"


def numbered(lines):
    return [f"{n}, GPU-{n}, {line.split(', ', 2)[2]}" for n, line in enumerate(lines)]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path, and with `works` makes torch believe it."""

    def with_gpus(*lines, code=0, works=False):
        (program := tmp_path / "bin/nvidia-smi").parent.mkdir(exist_ok=True)
        program.write_text("#!/bin/sh\n" + "".join(f"echo '{x}'\n" for x in lines) + f"exit {code}")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(program.parent), prepend=":")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        gpus._ask_driver.cache_clear()
        monkeypatch.setattr(devices, "_why_no_cuda", (lambda: None) if works else why_no_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        if works:
            monkeypatch.setattr(engine_devices, "has_cuda", lambda: True)
            monkeypatch.setattr(torch.cuda, "device_count", lambda: len(lines))
            monkeypatch.setattr(devices, "choose_device", devices.find_device)

    why_no_cuda = devices._why_no_cuda
    yield with_gpus
    gpus._ask_driver.cache_clear()
