"""Finds the answer in a reply or a worked solution, in time linear in its length."""

import re
from collections import deque

from rollmill.pipeline.scoring.verdict import after_thinking

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*+(?:(?P<brace>\{)|(?P<bare>[^\s$]++))")
_BOX_OR_BRACE = re.compile(_BOX.pattern + r"|\\.|[{}]")
_ANNOUNCEMENT = re.compile(
    r"""
    (?<!\#)\#\#\#\#(?=[ \t]*+(?:[-+$\\(]|\.?\d))(?![ \t]*+\d++[.)][ \t]++[a-z*])  # not a heading
    | ^[ \t*]*+(?-i:A):(?![^\n]*+\s++(?-i:B):)  # not the first of several options
    | <answer>
    | \banswer(?:[ ]to[ ](?:the|this|your)[ ](?:question|problem))?[ *]*+
      (?::|=|(?:is|would[ ]be|will[ ]be|must[ ]be|should[ ]be)\b)
      (?![ ](?:indeed[ ])?(?:correct|right|reasonable|consistent|valid)[.,:;!])
    | \banswers[ ]are\b
    | \bfinal[ ]answer[ *]*+$
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_LEAD_IN = re.compile(r"(?:[\s:*]|(?:therefore|thus|then|simply|indeed|exactly)\b,?)*+")
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_STATEMENT_END = re.compile(
    r"\n|</answer>|\.(?=[\s*]|$)(?<![ap]\.m\.)(?! or\b)|!(?=\s|$)"
    r"|[ (](?:because|since|which|as)\b|, (?:so|and (?:that|this|we|it)|i\.e)\b",
    re.IGNORECASE,
)
_LONE_VALUE = re.compile(r"[-+]?\$?\d[\d,./]*+%?|\$\$?[^$]++\$\$?\.?|\\\((?:(?!\\\)).)++\\\)\.?")
# `none`, `Na` and `undefined` are answers.
_PLACEHOLDER = re.compile(
    r"""(?i: [-+]?nan | \#?n/a | n\.a\.? | <na> | null | \(null\) | tbd | todo | missing
    | not[ ](?:available|applicable) | \#(?:div/0|value|ref|name|num|null|spill|calc|error)[!?] )
    | NA | NaT | None | \\N | [-–—?.…_]+""",
    re.VERBOSE,
)
_GSM8K_GOLD = re.compile(r"(?<!#)####([^#\n]++)\Z")


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed{…}`. None if there is none, or if it is never closed."""
    first = _BOX.search(text)
    if first is None:
        return None
    depth = 0
    open_boxes: list[tuple[int, int]] = []  # the depth outside each, and where its content starts
    span: tuple[int, int] | None = None
    for token in _BOX_OR_BRACE.finditer(text, first.start()):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
            if open_boxes and open_boxes[-1][0] == depth:
                span = (open_boxes.pop()[1], token.start())
        elif token["brace"]:
            open_boxes.append((depth, token.end()))
            depth += 1
            span = None
        elif token["bare"] and any(character.isdigit() for character in token["bare"]):
            span = token.span("bare")  # `\boxed 5`, but not "in \boxed format"
    return None if span is None else text[span[0] : span[1]].strip()


def final_answer(reply: str) -> str | None:
    """The last box after the thinking or, in a reply without one, a clearly stated answer."""
    text = after_thinking(reply)
    if text is None:
        return None
    if (box := last_box(text)) is not None:
        return box or None
    if any(box["brace"] for box in _BOX.finditer(text)):
        return None  # cut off inside its box
    return _stated_answer(text.strip())


def gold_answer(solution: str) -> str:
    """The answer in a text that ends in `#### 18`, in a boxed solution, or given bare."""
    solution = solution.strip()
    if box := last_box(solution):
        return box
    marked = _GSM8K_GOLD.search(solution)
    return marked[1].strip() if marked else solution


def is_placeholder(gold: str) -> bool:
    """It is what pandas, a spreadsheet or a person writes where there is no value."""
    return bool(_PLACEHOLDER.fullmatch(gold.strip("$ ")))


def _stated_answer(text: str) -> str | None:
    last = deque(_ANNOUNCEMENT.finditer(text), maxlen=1)
    if not last:
        return text if _LONE_VALUE.fullmatch(text) else None
    rest = _LEAD_IN.sub("", text[last[0].end() :], count=1)
    if display := _DISPLAY.match(rest):
        return display[0]
    statement = _STATEMENT_END.split(rest, maxsplit=1)[0]
    return statement.strip(" \t\r,;*") or None
