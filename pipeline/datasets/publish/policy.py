"""Writes the files of a published policy: what PEFT or transformers loads, and a card."""

import re
import shutil
from pathlib import Path
from typing import Any

from rollmill.pipeline.datasets.publish.cards import CardInfo, policy_card
from rollmill.pipeline.datasets.publish.description import scrubber_for
from rollmill.pipeline.datasets.publish.provenance import (
    Origin,
    model_origin,
    origins,
    reproduction,
)
from rollmill.pipeline.datasets.publish.scrubber import Scrubber, is_path
from rollmill.pipeline.durable import read_json, write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import ADAPTER_FILES, RECORD_FILE, base_model_of, is_whole
from rollmill.pipeline.store import policies
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lineage import lineage

_SETTINGS = re.compile(r"(\w+_)?config\.json|policy\.json")
_COPIED_FILES = re.compile(
    r"[\w.-]+\.(safetensors|safetensors\.index\.json|jinja|model|tiktoken)|(merges|vocab)\.txt"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|tekken)\.json"
)
_PATH_SETTING = re.compile(r"(^|_)(name|path|file|dir)$")


def find_publishable(path: Path) -> Path:
    """Also a plain model, such as `rollmill merge` writes."""
    is_model = is_whole(path) and any(path.glob("*.safetensors"))
    return path if is_model else policies.find_policy(path)


def write_policy(policy: Path, staging: Path, name: str, *, licence: str | None) -> list[Origin]:
    run = RunFolder(policy.parent.parent)
    descriptions = lineage(run) if policy.parent == run.policies and run.is_run() else []
    scrubber = scrubber_for(descriptions, policy)
    base_name, revision = base_model_of(policy)
    base = model_origin("base model", base_name, revision, scrubber) if base_name else None

    for file in sorted([*policy.iterdir(), *policy.glob("additional_chat_templates/*")]):
        target, is_settings = staging / file.relative_to(policy), _SETTINGS.fullmatch(file.name)
        if not (is_settings or _COPIED_FILES.fullmatch(file.name)):
            continue
        if file.is_symlink() or (file.parent != policy and file.parent.is_symlink()):
            raise InputError(
                f"{file} is a link, which could lead to any file of yours, so it is not "
                "published. If you trust it, put a copy in its place."
            )
        target.parent.mkdir(exist_ok=True)
        if not is_settings:
            shutil.copyfile(file, target)
            continue
        settings = _without_paths(read_json(file), "", scrubber)
        if base and file.name == ADAPTER_FILES[0]:
            settings["revision"] = base.revision
        write_json(target, settings)

    found = [base] if base else []
    found += [own for own in origins(descriptions, scrubber) if not (base and _is(own, base))]
    made = reproduction(descriptions, scrubber) if descriptions else None
    for recipe, content in made.recipes.items() if made else ():
        (staging / recipe).write_text(content, encoding="utf-8")
    record = staging / RECORD_FILE
    card = policy_card(
        CardInfo(name, licence, found, made, f"rollmill publish run/policies/{policy.name} {name}"),
        read_json(record) if record.exists() else {},
        is_whole=is_whole(policy),
    )
    (staging / "README.md").write_text(card, encoding="utf-8")
    return found


def _is(origin: Origin, base: Origin) -> bool:
    return origin.role == "model" and origin.name == base.name


def _without_paths(content: Any, name: str, scrubber: Scrubber) -> Any:
    """A token or a template may look like a path, so the setting's name decides."""
    if isinstance(content, dict):
        return {key: _without_paths(value, key, scrubber) for key, value in content.items()}
    if isinstance(content, list):
        return [_without_paths(value, name, scrubber) for value in content]
    if not isinstance(content, str):
        return content
    names_a_path = _PATH_SETTING.search(name) and (is_path(content) or "://" in content)
    return scrubber.name(content) if names_a_path else scrubber.known(content)
