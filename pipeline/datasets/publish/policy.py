"""Writes the files of a published policy: what PEFT or transformers loads, and a card."""

import re
import shutil
from pathlib import Path
from typing import Any

from rollmill.pipeline.datasets.publish.cards import About, policy_card
from rollmill.pipeline.datasets.publish.description import lineage, scrubber_for
from rollmill.pipeline.datasets.publish.origins import Origin, model_origin, origins
from rollmill.pipeline.datasets.publish.remaking import remake
from rollmill.pipeline.datasets.publish.scrubbing import Scrubber, is_path
from rollmill.pipeline.durable import read_json, write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import ADAPTER_FILES, RECORD_FILE, base_model_of, is_whole
from rollmill.pipeline.store import policies
from rollmill.pipeline.store.folder import RunFolder

_SETTINGS = re.compile(r"(\w+_)?config\.json|policy\.json")
_AS_THEY_ARE = re.compile(
    r"[\w.-]+\.(safetensors|safetensors\.index\.json|jinja|model|tiktoken)|(merges|vocab)\.txt"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|tekken)\.json"
)
_NAMES_A_PLACE = re.compile(r"(^|_)(name|path|file|dir)$")


def policy_in(path: Path) -> Path:
    """Also a plain model, such as `rollmill merge` writes."""
    is_model = is_whole(path) and any(path.glob("*.safetensors"))
    return path if is_model else policies.find_policy(path)


def write_policy(policy: Path, draft: Path, name: str, *, licence: str | None) -> list[Origin]:
    run = RunFolder(policy.parent.parent)
    descriptions = lineage(run) if policy.parent == run.policies and run.is_run() else []
    scrubber = scrubber_for(descriptions, policy)
    base_name, revision = base_model_of(policy)
    base = model_origin("base model", base_name, revision, scrubber) if base_name else None

    for file in sorted([*policy.iterdir(), *policy.glob("additional_chat_templates/*")]):
        target, is_settings = draft / file.relative_to(policy), _SETTINGS.fullmatch(file.name)
        if not (is_settings or _AS_THEY_ARE.fullmatch(file.name)):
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
        settings = _without_places(read_json(file), "", scrubber)
        if base and file.name == ADAPTER_FILES[0]:
            settings["revision"] = base.revision
        write_json(target, settings)

    found = [base] if base else []
    found += [own for own in origins(descriptions, scrubber) if not (base and _is(own, base))]
    paragraphs = []
    if descriptions:
        made = remake(descriptions, scrubber)
        for recipe, content in made.recipes.items():
            (draft / recipe).write_text(content, encoding="utf-8")
        paragraphs = made.paragraphs(f"rollmill publish run/policies/{policy.name} {name}")
    record = draft / RECORD_FILE
    card = policy_card(
        About(name, licence, found, paragraphs),
        read_json(record) if record.exists() else {},
        is_whole=is_whole(policy),
    )
    (draft / "README.md").write_text(card, encoding="utf-8")
    return found


def _is(origin: Origin, base: Origin) -> bool:
    return origin.role == "model" and origin.name == base.name


def _without_places(content: Any, name: str, scrubber: Scrubber) -> Any:
    """A token or a template may look like a path, so the setting's name decides."""
    if isinstance(content, dict):
        return {key: _without_places(value, key, scrubber) for key, value in content.items()}
    if isinstance(content, list):
        return [_without_places(value, name, scrubber) for value in content]
    if not isinstance(content, str):
        return content
    is_place = _NAMES_A_PLACE.search(name) and (is_path(content) or "://" in content)
    return scrubber.name(content) if is_place else scrubber.known(content)
