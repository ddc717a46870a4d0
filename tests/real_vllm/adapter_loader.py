"""Run by vLLM's Python: which modules of an adapter does vLLM's own loader refuse or ignore?

The argument is JSON, {model: [adapter, ...]}. No server starts, so this also covers architectures
that vLLM cannot compute on a CPU.
"""

import json
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import torch
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype


def do_without_gpu_parts():
    """Neither is needed to match names: the kernels of the experts' LoRA, and image resizing."""
    for layer in (FusedMoEWithLoRA, FusedMoE3DWithLoRA):
        layer.can_replace_layer = lambda **_: False
    if find_spec("torchvision") is None:
        for name in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
            sys.modules[f"torchvision{name}"] = MagicMock()


def verdicts(model, adapters, meeting):
    [name] = json.loads(Path(model, "config.json").read_text())["architectures"]
    # As a class, or vLLM would inspect it in a process of its own.
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    arguments = {"dtype": "bfloat16", "max_model_len": 64, "max_num_batched_tokens": 256}
    config = EngineArgs(
        model, **arguments, enable_lora=True, enforce_eager=True, language_model_only=True
    ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{meeting}/store", 0, "gloo")
        destroy_model_parallel()  # a model with experts needs more groups
        initialize_model_parallel()
        network = initialize_model(config)
        manager = WorkerLoRAManager(config, torch.device("cpu"), network.embedding_modules)
        manager.create_lora_manager(network, config)
    for number, adapter in enumerate(adapters, 1):
        try:
            manager.set_active_adapters({LoRARequest(str(number), number, adapter)}, None)
        except Exception as error:
            yield adapter, f"refused: {error}"
            continue
        own = network.lora_manager
        ignored = sorted(own.get_adapter(number).loras.keys() - own.modules.keys())
        yield adapter, f"ignored: {ignored}" if ignored else "taken"


if __name__ == "__main__":
    do_without_gpu_parts()
    with tempfile.TemporaryDirectory() as folder:
        found = {}
        for name, its_adapters in json.loads(sys.argv[1]).items():
            found |= verdicts(name, its_adapters, folder)
    print(json.dumps(found))
