"""The trainer's worker processes, forked from one that has spent the seconds of importing torch."""

import multiprocessing
import os
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from rollmill.pipeline.errors import RollmillError

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["peft", "rollmill.pipeline.training.trainer"])


@dataclass
class _Script:
    module: str
    arguments: list[str]
    log: Path
    env: dict[str, str]

    def run(self):
        os.environ.clear()
        os.environ.update(self.env)
        with self.log.open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        torch.nn.modules.module.register_module_forward_pre_hook(_note_gradients)
        sys.argv[1:] = self.arguments
        runpy.run_module(self.module, run_name="__main__")


def _note_gradients(module, _):
    """Before each of DDP's passes: the tensors that hold gradients, and their storages."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
        storages = {gradient.untyped_storage().data_ptr() for gradient in gradients}
        with Path(f"gradients-{os.environ['RANK']}.txt").open("a") as file:
            print(len(gradients), len(storages), file=file)


class ForkedTrainer:
    """Stands in for the `ChildProcess` of `python -m MODULE`."""

    def __init__(self, name, command, *, log, env, **_):
        module, *arguments = command[command.index("-m") + 1 :]
        log.parent.mkdir(parents=True, exist_ok=True)
        self._log = log
        script = _Script(module, arguments, log, os.environ | env)
        self._process = _FORKS.Process(target=script.run, name=name)
        self._process.start()

    def exit_code(self):
        return self._process.exitcode

    def raise_if_dead(self):
        if (code := self.exit_code()) is not None:
            raise RollmillError(f"ended with exit code {code}\n{self._log.read_text()}")

    def stop(self):
        self._process.kill()
        self._process.join()
