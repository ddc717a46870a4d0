"""The machine's NVIDIA GPUs, as the driver lists them. This needs no torch, and starts no CUDA."""

import functools
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_QUERY = ("--query-gpu=index,uuid,memory.total,memory.used,name", "--format=csv,noheader,nounits")
_NO_DEVICES = 6  # nvidia-smi's exit code in a job or container that was given no GPU
_TIMEOUT_S = 60
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    memory: int
    """In bytes. 0 for one that shares the host's memory."""
    used: int = 0
    """By any process, when this one last asked the driver."""


def find_gpus() -> list[Gpu]:
    gpus = []
    for line in _ask_driver()[0].splitlines():
        if len(fields := line.split(", ", 4)) == 5 and fields[0].isdecimal():
            index, uuid, *mebibytes, name = fields
            sizes = (int(size) << 20 if size.isdecimal() else 0 for size in mebibytes)
            gpus.append(Gpu(index, uuid, name, *sizes))
    return gpus


def ask_again() -> None:
    """For a new command of a process that may have lived for long."""
    _ask_driver.cache_clear()


def gpu_named(name: str) -> Gpu | None:
    """As in CUDA_VISIBLE_DEVICES. None where its memory is not known, as of a MIG instance."""
    gpus = find_gpus()
    named = [gpu for gpu in gpus if name == gpu.index or gpu.uuid.startswith(name)]
    if named and name.isdecimal() and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        named += gpus  # CUDA numbers unlike GPUs by their speed, so it may be any of them
    if not named or not all(gpu.memory for gpu in named):
        return None
    return max(named, key=lambda gpu: gpu.memory)  # of equals, the one named


def gpu_of_device(device: str) -> Gpu | None:
    """Of torch's `cuda` or `cuda:1`, which count the visible ones."""
    kind, _, number = device.partition(":")
    if kind != "cuda":
        return None
    index, visible = int(number or 0), os.environ.get(_VISIBLE, "").replace(",", " ").split()
    return gpu_named(visible[index] if index < len(visible) else str(index))


def expected_gpu() -> str | None:
    """Words for the GPU that CUDA should be able to use, if there is one and it is not hidden."""
    if os.environ.get(_VISIBLE, "0").strip() in ("", "-1", "NoDevFiles"):  # the last is Slurm's
        return None
    if gpus := find_gpus():
        return f"a GPU ({gpus[0].name})"
    # Machine images bring nvidia-smi to machines without a GPU, where it fails too.
    if (fault := _ask_driver()[1]) and any(map(_is_nvidia_gpu, _PCI_DEVICES.glob("*"))):
        return f"a GPU whose driver does not work (nvidia-smi: {fault})"
    return None


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


@functools.cache
def _ask_driver() -> tuple[str, str | None]:
    """What nvidia-smi lists, and why it failed."""
    if not (program := shutil.which("nvidia-smi")):
        return "", None
    try:
        done = subprocess.run(
            [program, *_QUERY], capture_output=True, text=True, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", str(error)
    if done.returncode in (0, _NO_DEVICES):
        return done.stdout, None
    said = (done.stdout + done.stderr).strip().partition("\n")[0]
    return done.stdout, said or f"exit code {done.returncode}"


def _is_nvidia_gpu(device: Path) -> bool:
    vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
    return vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CONTROLLER)
