"""Finds, in a problem's statement, permission to print letters in any case."""

import re

_CASE = (
    r"(?:(?:any|arbitrary|either|whatever|whichever) (?:letter[ -]?)?"
    r"(?:case|register|capitali[sz]ation)\b(?! (?:where|when|in which|that|of|if)\b)"
    r"|(?:upper|lower)[ -]{0,2}(?:case )?(?:or|and) (?:in )?(?:upper|lower))"
)
_IGNORED = r"(?:case[ -]?insensitive|not case[ -]?sensitive)"
_UNIMPORTANT = r"(?:does(?: not|n.t) matter|is (?:ignored|irrelevant|not important))"
_PERMISSION = re.compile(
    "|".join(
        (
            rf"\b(?:can|may|(?<!not )(?:allowed|free) to) (?:print|output)\b.{{0,100}}?{_CASE}",
            rf"\b(?:can|may) be (?:printed|output)\b.{{0,40}}?{_CASE}",
            rf"\b(?:answers?|output) (?:can|may) be (?:\w+ )?in {_CASE}",
            rf"\b(?:print|output)\b.{{0,100}}?\b(?:yes|no|letter)\W{{1,4}}(?:in )?{_CASE}",
            rf"\b(?:print|output)\b.{{0,100}}?\b(?:yes|no)\W{{0,4}}\({_IGNORED}\)",
            r"\b(?:can|may) choose the case\b.{0,40}?\b(?:each|every) letter",
            rf"\b(?:judge|checker|grader|output|answers?) (?:is|are) {_IGNORED}",
            rf"\bcase (?:of|in) (?:\w+ ){{0,4}}(?:output|answer) {_UNIMPORTANT}",
            r"(?-i:\byEs\b).{0,80}?\b(?:accepted|recogni[sz]ed as (?:a )?positive)",
        )
    ),
    re.IGNORECASE,
)
_MARKUP = re.compile(r"</?(?:span|tt|b|i|em|strong|code|var)\b[^<>]{0,80}>|\\text\w{0,2}|[*`${}]")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n\s*\n|</p>")
_YES_OR_NO = re.compile(r"\b(?:yes|no)\b", re.IGNORECASE)
_ANY_WORD = re.compile(r"[A-Za-z]+")


def words_in_any_case(statement: str) -> re.Pattern[str] | None:
    """What the statement lets a program print in any case: nothing, yes and no, or every word."""
    plain = _MARKUP.sub("", statement)
    sentences = [" ".join(sentence.split()) for sentence in _SENTENCE_END.split(plain)]
    found = None
    for sentence, following in zip(sentences, [*sentences[1:], ""], strict=True):
        if _PERMISSION.search(sentence):
            example = following if following.lower().startswith("for example") else ""
            if not _YES_OR_NO.search(f"{sentence} {example}"):
                return _ANY_WORD
            found = _YES_OR_NO  # What follows a "YES" must still be exact.
    return found
