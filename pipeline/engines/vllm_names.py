"""Gives vLLM an adapter under the module names that it looks for.

Of some vision models, such as Qwen3.5, transformers loads the language model alone, and PEFT names
an adapter's modules after that. vLLM loads the whole model, and would ignore such an adapter.
"""

import json
import re
import shutil
from pathlib import Path

from rollmill.pipeline.durable import read_json
from rollmill.pipeline.models.identity import PinnedModel, files_of
from rollmill.pipeline.models.policy import ADAPTER_FILES

_PEFT = "base_model.model."
_OF_A_TEXT_MODEL = re.compile(rf"^{re.escape(_PEFT)}model\.(?=layers\.|embed_tokens\.)")
_LENGTH_BYTES = 8  # a safetensors file is the length of its header, that in JSON, and the data


def named_for_vllm(adapter: Path, base: PinnedModel, copy: Path) -> Path:
    """The adapter itself, or else `copy`, which is then written."""
    config = read_json(files_of(base) / "config.json")
    if not {"text_config", "vision_config"} <= config.keys():
        return adapter
    is_llama = config["model_type"] in ("llama4", "mllama")
    prefix = _PEFT + ("language_model.model." if is_llama else "model.language_model.")
    with (adapter / ADAPTER_FILES[1]).open("rb") as weights:
        # Only the header changes, so this needs no torch, and takes any type of number.
        header = json.loads(weights.read(int.from_bytes(weights.read(_LENGTH_BYTES), "little")))
        renamed = {_OF_A_TEXT_MODEL.sub(prefix, name): entry for name, entry in header.items()}
        if renamed == header:
            return adapter
        text = json.dumps(renamed).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        copy.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(adapter / ADAPTER_FILES[0], copy / ADAPTER_FILES[0])
        with (copy / ADAPTER_FILES[1]).open("wb") as target:
            target.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
            shutil.copyfileobj(weights, target)
    return copy
