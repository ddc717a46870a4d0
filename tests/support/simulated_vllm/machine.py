"""A machine with GPUs that do not exist, on which rollmill starts simulated servers."""

import json
import os
import shlex
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from rollmill.pipeline.models import gpus
from support.simulated_vllm.hardware import CARDS


def vllm_python(folder, **options):
    """A program for `server.python`. `options` are those of `command.from_arguments`."""
    command = [sys.executable, "-m", "support.simulated_vllm.command", json.dumps(options)]
    tests = shlex.quote(str(Path(__file__).parents[2]))
    return _script(Path(folder, "python"), f'PYTHONPATH={tests} exec {shlex.join(command)} "$@"')


@contextmanager
def fake_gpus(folder, count, card="h100"):
    """nvidia-smi lists them and torch counts them, but nothing can be computed on them."""
    import torch

    own, on_cpu = CARDS[card], torch.ones
    rows = (f"{index}, GPU-{index:08}, {own.mebibytes}, 0, {own.name}" for index in range(count))
    _script(Path(folder, "nvidia-smi"), "\n".join(f"echo {row}" for row in rows))

    def ones(*sizes, device=None, **options):
        if str(device).startswith("cuda"):  # only to see that it works
            return mock.Mock(device=torch.device(device))
        return on_cpu(*sizes, device=device, **options)

    with ExitStack() as patches:
        path = f"{folder}{os.pathsep}{os.environ['PATH']}"
        patches.enter_context(mock.patch.dict(os.environ, PATH=path))
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        patches.enter_context(mock.patch.object(torch, "ones", ones))
        cuda = {"device_count": lambda: count, "is_available": lambda: True}
        patches.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        patches.callback(gpus._ask_driver.cache_clear)
        gpus._ask_driver.cache_clear()
        yield


def _script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)
