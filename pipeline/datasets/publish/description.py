"""A run's description and those of the runs it came from, without what is private."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from rollmill.pipeline.datasets.publish.scrubber import (
    ADDRESS,
    KEY,
    Scrubber,
    base_name,
    cached_model,
    is_path,
)
from rollmill.pipeline.recipe.engine import ROLES
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.store.lineage import CHAIN, SOURCE_RUN, step_name

# The parts of run.json that are published. One that is not listed here stays private.
_PUBLIC_KEYS = {
    *("format_version", "run_id", "command", "created_at", "packages", "import"),
    *("model_revision", "tokenizer_hash", "template_hash", "adapter_hash"),
    *("code_hashes", "tasks_hash", "parent_ids", "parents"),
    *("recipe_name", "recipe", "flags", "changes", "fields_schema", "scored_columns", SOURCE_RUN),
}
PUBLIC_RECIPE_SECTIONS = {
    *("env", "seed", "groups", "keep", "rounds", "max_staleness", "take_turns"),
    *(*ROLES, "sampling", "filter", "screen", "curriculum"),
    *("warm_start", "train", "evaluation", "curate", "budget", "labels", "seal_after_s"),
    *("max_format_error_rate", "batch"),
}

_SECRET_NAME = re.compile(
    r"(^|[-_.])(api[-_]?key|key|token|secret|password|authorization|credentials?)$", re.IGNORECASE
)
# Narrower, for any setting: an environment's `answer_key` or a template's `eos_token` is no secret.
_SECRET_SETTING = re.compile(
    r"(\.|\b(api|access|auth|hf|session)[-_]?|_(api|access|auth)_)token$"
    r"|(api|access|secret|private)[-_]?key(_id)?$|(secret|password|credentials?)$",
    re.IGNORECASE,
)
_ADDRESS_SETTING = re.compile(r"[-_.](host(name)?|addr|address|endpoint|url|uri)s?$", re.IGNORECASE)
_PATH_SETTING = re.compile(r"[_.](path|file|dir|folder|tasks|labels|overlap|tools\.command)$")
_MIN_KEY_CHARS = 8
_SCHEME = re.compile(r"^\s*(Bearer|Basic|Token)\s", re.IGNORECASE)
_VARIABLES = rf"api_key_env|env\.tools\.variables|({'|'.join(ROLES)})\.headers"
_NAMES_A_VARIABLE = re.compile(rf"(^|\.)({_VARIABLES})(\.|$)")
_LEFT_OUT = re.compile(rf"(^|\.)(base_url|{_VARIABLES}|server\.(python|env)|tools\.cwd)(\.|$)")
_PROMPTS = re.compile(
    r"(^|\.)(chat_template|prefill|preference|criteria|\w+_instruction|fields_schema|rubric"
    r"|fallback|env\.(template|system))(\.|$)"
)
_ADDRESS_FLAG = re.compile(r"--[\w-]*(host|addr|address|url|endpoint|ip)(=|$)")


def has_known_parents(description: Tree, descriptions: Sequence[Tree]) -> bool:
    known = {own["run_id"] for own in descriptions}
    return all(parent["run_id"] in known for parent in description.get("parents", []))


def scrubber_for(descriptions: Sequence[Tree], source: Path) -> Scrubber:
    keys = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    keys.append(get_token() or "")
    urls, paths = [], [str(source), str(source.resolve()), str(Path.home())]
    for name, text in (pair for own in descriptions for pair in _texts(own, "")):
        if _NAMES_A_VARIABLE.search(name):
            keys.append(os.environ.get(text, ""))
        elif _is_secret(name):
            keys.append(text)
        elif _is_address(name) and (text.startswith(("http://", "https://")) or "/" not in text):
            urls.append(text if "/" in text else f"//{text}")
        elif is_path(text) and not _PROMPTS.search(name):
            paths += [text, str(Path(text).parent)]
    # A server may quote `Bearer KEY` without its first word.
    stripped = (own for key in keys for own in (key.strip(), _SCHEME.sub("", key).strip()))
    return Scrubber((key for key in stripped if len(key) >= _MIN_KEY_CHARS), urls, paths)


def public_description(description: Tree, scrubber: Scrubber) -> Tree:
    public: Tree = _public(_public_keys(description), "", scrubber)
    if name := public.get("recipe_name"):
        public["recipe_name"] = base_name(name)
    if cached := cached_model(lookup(description, "recipe.policy.model") or ""):
        public["model_revision"] = cached[1]
    if CHAIN in description:
        public[CHAIN] = [
            public_description(own, scrubber) | {"path": scrubber.name(step_name(own))}
            for own in description[CHAIN]
        ]
    return public


def _public_keys(description: Tree) -> Tree:
    """A recipe's section also shows in the flags that set it, and in its changes."""
    public = {key: value for key, value in description.items() if key in _PUBLIC_KEYS}
    flags = public.get("flags") or {}
    return public | {
        "recipe": _sections(public["recipe"]),
        "flags": {"small": bool(flags.get("small")), "fields": _sections(flags.get("fields", {}))},
        "changes": [own for own in public.get("changes", []) if _is_listed(own["field"])],
    }


def _sections(fields: Tree) -> Tree:
    return {name: value for name, value in fields.items() if _is_listed(name)}


def _is_listed(dotted: str) -> bool:
    return dotted.partition(".")[0] in PUBLIC_RECIPE_SECTIONS


def _is_secret(name: str) -> bool:
    is_passed_on = "extra_body" in name or "server.env" in name
    is_named = (_SECRET_NAME if is_passed_on else _SECRET_SETTING).search(name)
    return bool(is_named) and ".columns." not in name


def _is_address(name: str) -> bool:
    return bool(_ADDRESS_SETTING.search(name)) and ".columns." not in name


def _is_change(content: Tree) -> bool:
    return {"field", "from", "to"} <= content.keys()


def _texts(content: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(content, dict) and _is_change(content):
        yield from _texts([content["from"], content["to"]], content["field"])
    elif isinstance(content, dict):
        for key, value in content.items():
            yield from _texts(value, f"{name}.{key}")
    elif isinstance(content, list):
        for value in content:
            yield from _texts(value, name)
    elif isinstance(content, str):
        yield name, content


def _public(content: Any, name: str, scrubber: Scrubber) -> Any:
    if _LEFT_OUT.search(name):
        return type(content)() if isinstance(content, list | dict) else None
    if isinstance(content, dict) and _is_change(content):
        sides = {end: _public(content[end], content["field"], scrubber) for end in ("from", "to")}
        return content | sides
    if isinstance(content, dict):
        return {
            scrubber.name(key): _public(value, f"{name}.{key}", scrubber)
            for key, value in content.items()
        }
    if isinstance(content, list):
        is_command_line = name.endswith(("server.args", "tools.args"))
        values = _without_addresses(content) if is_command_line else content
        return [_public(value, name, scrubber) for value in values]
    if not isinstance(content, str) or name.startswith(".packages."):
        return content
    if _is_secret(name):
        return KEY
    if _is_address(name):
        return ADDRESS
    if _PATH_SETTING.search(name):
        return scrubber.path(content)
    return scrubber.known(content) if _PROMPTS.search(name) else scrubber.name(content)


def _without_addresses(arguments: list[Any]) -> Iterator[Any]:
    remaining = iter(arguments)
    for argument in remaining:
        if not _ADDRESS_FLAG.match(str(argument)):
            yield argument
        elif "=" not in argument:
            next(remaining, None)
