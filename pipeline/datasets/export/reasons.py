"""Why rollouts were left out, in words, and what would let them in."""

from collections.abc import Iterator

from rollmill.pipeline.datasets.export.choosing import RowCounts
from rollmill.pipeline.datasets.export.options import ExportOptions

_KEEP_THINKING = "Use --thinking keep."
_REASONS = {
    "removed": ("removed by curate", "Export the run that curate read, or curate it less."),
    "error": ("failed in sampling or scoring", "`rollmill query RUN errors` gives the causes."),
    "no_text": ("imported without text", "Import them again with --model, which decodes them."),
    "empty": ("empty replies", "Check the server and the chat template."),
    "no_tokens": (
        "without token ids",
        "Only the embedded and vllm engines give token ids; the other formats need none.",
    ),
    "cut_off": ("cut off at the token limit", "Sample with a higher sampling.max_tokens."),
    "not_passed": (
        "wrong, or not among the better answers",
        "Sample easier tasks or a stronger model. --format kto takes wrong answers too.",
    ),
    "no_verdict": ("neither better nor worse than their group", "Sample larger groups."),
    "primed": ("sampled from a primed prompt", ""),
    "unfinished_thinking": ("still thinking at their end", _KEEP_THINKING),
    "only_thinking": ("empty without their thinking", _KEEP_THINKING),
    "no_pair": ("in no pair with different scores and texts", ""),
    "enough_pairs": ("in pairs beyond --pairs-per-task", ""),
    "same_prompt": ("further answers to a prompt", ""),
    "alone": ("alone in their groups", "Use --all-groups."),
}
_FOR_DROPPED_GROUPS = {
    "too_easy": "Sample harder tasks, or `rescore` with a higher filter.max_pass_rate.",
    "too_hard": "Sample easier tasks, or `rescore` with a lower filter.min_pass_rate.",
    "no_signal": "A group needs different scores: sample larger groups, or at another level.",
}


def counted(tally: RowCounts) -> list[tuple[str, int]]:
    """The commonest first."""
    ranked = sorted(tally.left_out.items(), key=lambda item: (-item[1], item[0]))
    return [
        (_REASONS[reason][0] if reason in _REASONS else f"in groups dropped as {reason}", count)
        for reason, count in ranked
    ]


def why_empty(tally: RowCounts, options: ExportOptions) -> str:
    opening = f"Nothing was written, as the {options.format} export would be empty"
    if not tally.read:
        return f"{opening}: there are no rollouts. `rollmill generate` makes them."
    counts = "".join(f"\n  {count:,} {words}" for words, count in counted(tally))
    advice = "\n".join(filter(None, dict.fromkeys(_advice(tally, options))))
    return f"{opening}. Of {tally.read:,} rollouts:{counts}\n{advice}".rstrip()


def _advice(tally: RowCounts, options: ExportOptions) -> Iterator[str]:
    for reason in sorted(tally.left_out):
        if reason == "no_pair":
            yield "Lower --min-margin." if options.min_margin else "Try --format kto."
            yield _KEEP_THINKING if options.thinking == "strip" else ""
        elif reason in _REASONS:
            yield _REASONS[reason][1]
        else:
            yield _FOR_DROPPED_GROUPS.get(reason, "")
            if options.format == "dpo":
                yield "--format sft and --format kto take the rows of dropped groups too."
            else:
                yield "--all-groups takes dropped groups too."
