"""The parts of run.json that are published. One that is not listed here stays private."""

from rollmill.pipeline.recipe.files import Tree

_OF_THE_RUN = {
    *("format_version", "run_id", "command", "created_at", "packages", "import"),
    *("model_revision", "tokenizer_hash", "template_hash", "adapter_hash"),
    *("code_hashes", "tasks_hash", "parent_ids", "parents"),
    *("recipe_name", "recipe", "flags", "changes"),
}
OF_THE_RECIPE = {
    *("env", "seed", "groups", "keep", "rounds", "max_staleness", "take_turns"),
    *("policy", "judge", "rewriter", "sampling", "filter", "screen", "curriculum"),
    *("warm_start", "train", "evaluation", "curate", "budget", "labels", "seal_after_s"),
    "max_format_error_rate",
}


def listed_parts(description: Tree) -> Tree:
    """A recipe's section also shows in the flags that set it, and in its changes."""
    public = {key: value for key, value in description.items() if key in _OF_THE_RUN}
    flags = public.get("flags") or {}
    return public | {
        "recipe": _sections(public["recipe"]),
        "flags": {"small": bool(flags.get("small")), "fields": _sections(flags.get("fields", {}))},
        "changes": [own for own in public.get("changes", []) if _is_listed(own["field"])],
    }


def _sections(fields: Tree) -> Tree:
    return {name: value for name, value in fields.items() if _is_listed(name)}


def _is_listed(dotted: str) -> bool:
    return dotted.partition(".")[0] in OF_THE_RECIPE
