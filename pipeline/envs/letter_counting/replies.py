"""The strict reply format: one think block, then one answer block, and nothing else."""

import json
import re

_THINK_TAG = re.compile(r"<(/?)think>", re.IGNORECASE)
ANSWER_TAG = re.compile(r"<(/?)answer>", re.IGNORECASE)
_COUNT = re.compile(r"0|[1-9][0-9]{0,8}")
_LONGEST_ANSWER = 10_000

Counts = int | dict[str, int]


class FormatError(ValueError):
    """`part` is `think` or `answer`."""

    def __init__(self, part: str) -> None:
        super().__init__(part)
        self.part = part


def answer_text(reply: str, *, thinking_required: bool) -> str:
    """What stands between the answer tags. Tags that the thinking merely mentions don't count."""
    if thinking_required or _THINK_TAG.search(reply):
        _, reply = _leading_block(reply, _THINK_TAG, "think")
    answer, rest = _leading_block(reply, ANSWER_TAG, "answer")
    if rest.strip():
        raise FormatError("answer")
    return answer.strip()


def parse_counts(text: str) -> Counts:
    """A whole number, or a JSON object of them with no letter twice."""
    if _COUNT.fullmatch(text):
        return int(text)
    if not text.startswith("{") or len(text) > _LONGEST_ANSWER:
        raise FormatError("answer")
    try:
        pairs = json.loads(text, object_pairs_hook=list)
    except (ValueError, RecursionError):
        raise FormatError("answer") from None
    counts = dict(pairs)
    # `type`, since a JSON true is an instance of int.
    if len(counts) != len(pairs) or any(type(n) is not int or n < 0 for n in counts.values()):
        raise FormatError("answer")
    return counts


def as_json(counts: Counts) -> str:
    return json.dumps(counts) if isinstance(counts, dict) else str(counts)


def _leading_block(text: str, tag: re.Pattern[str], name: str) -> tuple[str, str]:
    """The content of the text's only such block, which must open it, and what follows."""
    pieces = tag.split(text, maxsplit=3)  # text, and between it each tag's slash or none
    if pieces[1::2] != ["", "/"] or pieces[0].strip():
        raise FormatError(name)
    return pieces[2], pieces[4]
