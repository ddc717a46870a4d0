"""What rollmill foresees of an adapter's modules, against vLLM's own loader."""

import json
import os
import subprocess
from pathlib import Path

import peft
import pytest

from rollmill.pipeline.engines.vllm.adapters import named_for_vllm
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.lora_layers import default_layers, unfit_for_vllm
from support.model_families import FAMILIES, make_family
from support.tiny_models import load_plain

pytestmark = pytest.mark.vllm


def test_vllm_applies_every_module_of_an_adapter_that_is_not_refused(tmp_path):
    adapters, is_fit = {}, {}
    for family in FAMILIES:
        model = resolve_model(str(make_family(tmp_path / family, family)), None)
        choices = {"default": None, "all": "all-linear", "output": ["o_proj", "lm_head"]}
        for name, layers in choices.items():
            network, folder = load_plain(model.name), tmp_path / f"{family}-{name}"
            config = peft.LoraConfig(r=8, target_modules=layers or default_layers(network))
            peft.get_peft_model(network, config).save_pretrained(
                folder, save_embedding_layers=False
            )
            served = str(named_for_vllm(folder, model, folder / "renamed"))
            adapters.setdefault(model.name, []).append(served)
            is_fit[served] = not unfit_for_vllm(network)
            assert is_fit[served] or layers

    script = Path(__file__).with_name("adapter_loader.py")
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    said = subprocess.check_output(
        [os.environ["ROLLMILL_VLLM_PYTHON"], "-P", script, json.dumps(adapters)],
        env=os.environ | quiet | {"HF_HUB_OFFLINE": "1"},
        text=True,
    )
    verdicts = json.loads(said.splitlines()[-1])
    differ = {own for own in is_fit if (verdicts[own] == "taken") != is_fit[own]}
    # The names fit, but vLLM reorders the rows of these q_proj and k_proj, so we refuse them.
    reordered = str(tmp_path / "llama4-all/renamed")
    assert differ == {reordered} and not is_fit[reordered]
