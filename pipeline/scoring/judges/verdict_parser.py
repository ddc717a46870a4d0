"""Reads a judge's own boxed verdicts out of its reply, in time linear in its length."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from rollmill.pipeline.scoring.judges.client import UnreadableError
from rollmill.pipeline.scoring.verdict import Reply, after_thinking

_OPENING = re.compile(r"\\?boxed\s{0,3}\{")
_LONGEST_CONTENT = 64
_DECORATION = re.compile(r"\\(?:text|math)[a-z]*|\\b[fm]|\\[,;! ]|[{}()*_$\s\"'`]")
_ALTERNATIVE = re.compile(r"[\s$*`\\()]{0,8}(?:or|/)[\s$*`\\()]{0,8}")
_ENDS_LINE = re.compile(r"[ \t\r$*.!|\\)\]]{0,16}(?:\n|\Z)")
_LOOK_BACK = 400
_ECHOED_WORDS = 3


@dataclass(frozen=True)
class Box:
    start: int
    end: int
    value: str
    lead_in: str
    """Its line, from the start or from the box before it."""
    line: int


def find_boxes(text: str, form: re.Pattern[str]) -> Iterator[Box]:
    """The boxes whose bare content has the `form`, whose first group is the value."""
    done = line = 0
    for opening in _OPENING.finditer(text):
        end = _closing(text, opening.end())
        if end is None or opening.start() < done:
            continue
        if match := form.fullmatch(_bare(text[opening.end() : end - 1])):
            between = text[done : opening.start()]
            line += between.count("\n")
            yield Box(opening.start(), end, match[1].upper(), between.rpartition("\n")[2], line)
            done = end


def unboxed(text: str, form: re.Pattern[str]) -> str:
    """With `[A]` for `\\boxed{A}`, so that a quotation of the text holds no verdict."""
    parts, done = [], 0
    for box in find_boxes(text, form):
        parts += [text[done : box.start], f"[{box.value}]"]
        done = box.end
    return "".join(parts) + text[done:]


class VerdictParser:
    """Knows the judged texts' own boxes, since a judge may restore one when it quotes them."""

    def __init__(self, form: re.Pattern[str], judged: Iterable[str]) -> None:
        self._form = form
        self._in_judged_texts: dict[str, set[tuple[str, ...]]] = {}
        for text in judged:
            for box in find_boxes(text, form):
                self._in_judged_texts.setdefault(box.value, set()).add(_words_before(text, box))

    def verdict(self, reply: Reply) -> str:
        return self.settled(self.own_boxes(reply), "verdict")

    def own_boxes(self, reply: Reply) -> list[Box]:
        text = after_thinking(reply.text)
        if text is None:
            raise UnreadableError("the judge did not finish thinking")
        text = text.strip()
        boxes = list(find_boxes(text, self._form))
        # "\boxed{A} or \boxed{B}" repeats the instruction.
        offered = {
            box
            for pair in pairwise(boxes)
            if _ALTERNATIVE.fullmatch(text, pair[0].end, pair[1].start)
            for box in pair
        }
        own = [box for box in boxes if box not in offered and not self._is_quoted(text, box)]
        if not reply.cut_off:
            return own
        # Amid unfinished reasoning a box may be a passing thought; one that opens the reply is not.
        if own and own[0].start < max(1, len(reply.prefill.strip())):
            return own[:1]
        raise UnreadableError("the judge was cut off at judge.max_tokens")

    def settled(self, boxes: list[Box], what: str) -> str:
        """The last box, unless another leaves it in doubt."""
        if not boxes:
            raise UnreadableError(f"the judge gave no boxed {what} of its own")
        last = boxes[-1]
        conflicting = [box for box in boxes if box.value != last.value]
        if conflicting and (
            conflicting[-1].line == last.line or last.value in self._in_judged_texts
        ):
            raise UnreadableError(f"the judge gave more than one {what}")
        return last.value

    def _is_quoted(self, text: str, box: Box) -> bool:
        if box.value not in self._in_judged_texts or box.start == 0:
            return False
        line = text[max(0, box.start - _LOOK_BACK) : box.start].rpartition("\n")[2]
        words = _words_before(text, box)
        return (
            not _ENDS_LINE.match(text, box.end)
            or line.lstrip().startswith(">")
            or line.count('"') % 2 == 1
            or line.count("“") > line.count("”")
            or (len(words) == _ECHOED_WORDS and words in self._in_judged_texts[box.value])
        )


def _bare(content: str) -> str:
    """Digits that stand apart stay apart: `0 1` is not the mark 1."""
    words = " ".join(_DECORATION.sub(" ", content).split())
    return re.sub(r"(?<!\d) | (?!\d)", "", words)


def _closing(text: str, start: int) -> int | None:
    depth = 1
    for place, character in enumerate(text[start : start + _LONGEST_CONTENT], start + 1):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return place
    return None


def _words_before(text: str, box: Box) -> tuple[str, ...]:
    before = text[max(0, box.start - _LOOK_BACK) : box.start]
    return tuple(re.findall(r"\w+", before.casefold())[-_ECHOED_WORDS:])
