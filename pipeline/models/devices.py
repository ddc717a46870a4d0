"""Chooses the device that torch computes on. A GPU that does not work is an error."""

import warnings

import torch

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models import gpus


def choose_device(name: str, setting: str = "the device") -> torch.device:
    """It computes there once, as a GPU that torch has no kernels for fails only then."""
    try:
        return torch.ones(1, device=find_device(name, setting)).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise _unusable(name, setting, _first_line(error)) from error


def find_device(name: str, setting: str) -> str:
    """The name without `auto`. This takes none of a GPU's memory, so another process may use it."""
    if name != "auto" and not name.startswith("cuda"):
        return name
    if cause := _why_no_cuda():
        if name != "auto":
            raise _unusable(name, setting, cause)
        if gpu := gpus.expected_gpu():
            raise InputError(
                f"This machine has {gpu}, but CUDA cannot be used: {cause}. "
                f"Mend that, or set {setting} to cpu to do without the GPU."
            )
        return "mps" if torch.backends.mps.is_available() else "cpu"
    number, count = name.partition(":")[2], torch.cuda.device_count()
    if number.isdecimal() and int(number) >= count:
        raise _unusable(name, setting, f"the visible GPUs end at cuda:{count - 1}")
    return "cuda" if name == "auto" else name


def describe_device(device: str | torch.device) -> str:
    gpu = gpus.gpu_of_device(str(device))
    return f"{device} ({gpu.name}, {gpus.gib(gpu.memory)})" if gpu else str(device)


def _why_no_cuda() -> str | None:
    with warnings.catch_warnings(action="ignore"):  # the error below says the same
        if torch.cuda.is_available():
            return None
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} is a build without CUDA"
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:
            return _first_line(error)
    return "torch finds no GPU"


def _unusable(name: str, setting: str, cause: str) -> InputError:
    return InputError(
        f"The device '{name}' cannot be used here: {cause}. Mend that, or set {setting} to "
        "another, such as cpu."
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ")
