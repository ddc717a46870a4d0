"""Writes a policy as a plain model, which needs neither PEFT nor rollmill."""

import shutil
from pathlib import Path

import torch
from transformers import AutoTokenizer

from rollmill.pipeline.durable import publish
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.identity import PinnedModel, resolve_model
from rollmill.pipeline.models.loading import attach_adapter, load_network
from rollmill.pipeline.models.policy import BASE_MODEL_KEY, TEMPLATE_FILE, Policy, base_model_of
from rollmill.pipeline.store.policies import find_policy


def merge(policy_path: str, out: Path, *, model: str | None, dtype: str) -> Path:
    """Returns the folder of the policy. The sum is made in float32, and rounded once."""
    policy = Policy(0, "", folder := find_policy(policy_path))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} is not empty. Choose a new folder.")
    name, revision = base_model_of(folder)
    if not (model or name):
        raise InputError(f"{folder} does not name its base model: give --model.")
    if policy.whole:
        source = PinnedModel(str(folder), "")
    else:
        source = resolve_model(model or str(name), revision if model in (None, name) else None)

    network = load_network(source, "cpu", "float32")
    if policy.adapter:
        network = attach_adapter(network, folder, trainable=False).merge_and_unload()
    vars(network.config).pop(BASE_MODEL_KEY, None)
    staging = out.with_name(f".{out.name}.draft")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        network.to(getattr(torch, dtype)).save_pretrained(staging)
        tokenizer = AutoTokenizer.from_pretrained(source.name, **source.loading_options)
        if (template := folder / TEMPLATE_FILE).exists():
            tokenizer.chat_template = template.read_text(encoding="utf-8")
        tokenizer.save_pretrained(staging)
        publish(staging, out)
    except OSError as error:
        raise RollmillError(f"Cannot write {out}: {error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return folder
