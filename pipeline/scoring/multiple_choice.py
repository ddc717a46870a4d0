"""Multiple choice: the options that a prompt lists, and which of them a reply picks.

The options are read from the prompt itself, so a stored or exported task needs nothing more.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from string import ascii_uppercase

from rollmill.pipeline.scoring.math.extraction import last_box
from rollmill.pipeline.scoring.verdict import Verdict, after_thinking
from rollmill.pipeline.text import shortened

Options = dict[str, str]
"""Each option's text, by its capital letter."""
SameValue = Callable[[str, str], bool]
"""Whether an answer, the second, is an option's value in other notation."""

_LONGEST_STATEMENT = 4000
_LONGEST_SHOWN = 200

_AT_LINE_START = re.compile(r"^(?:- )?\(?([A-Za-z]) ?(?:\)|[.:](?=\s))", re.MULTILINE)
_IN_BRACKETS = re.compile(r"(?<![\w(])\(?([A-Za-z]) ?\)")
_WITH_A_STOP = re.compile(r"(?<!\S)([A-Z])[.:](?=\s)")
_END_OF_LAST_OPTION = re.compile(r"\n(?![ \t]++\S)")

_MARKUP = re.compile(
    r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s*+\{((?:[^{}]|\{[^{}]*+\})*+)\}"
    r"|\\q?quad|\\[ ,;!()\[\]]|\*\*|__|[$`\"“”]|(?<!\w)\*(?=\w)|(?<=[\w.)])\*(?![\w(])"
)
_ANNOUNCEMENT = re.compile(
    r"""
    <answer> | (?<!\#)\#\#\#\#(?=[ ]*+\(?(?-i:[A-Z])\)?\.?[ ]*+$) | 答案[ ]?(?:[:：]|[是为])
    | \b(?:answer|(?:correct|right|best|final|my)[ ](?:option|choice|letter|one))
      (?:[ ]to[ ](?:the|this|your)[ ](?:question|problem))?[ *"]*+
      (?::|=|$|(?:is|would[ ]be|will[ ]be|must[ ]be|should[ ]be)\b)
      (?![ ](?:indeed[ ])?(?:correct|right|reasonable|consistent|valid)[.,:;!])
    | \banswers[ ]are\b
    | \bI(?:[ ]would|[ ]will|'d|'ll)?[ ](?:choose|pick|select|go[ ]with)\b
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_LEAD_IN = re.compile(
    r"(?:[\s:：>#]|-[ ]|(?:therefore|thus|so|then|clearly|indeed|most likely|probably|either|"
    r"it is|it's|I think|I believe)\b,?)*+",
    re.IGNORECASE,
)
_LETTER = re.compile(
    r"(?:(?i:(?:the )?(?:option|choice|letter)):? )?"
    r"(?:[(\[']([A-Za-z])[)\]']|([A-Za-z])\)|([A-Z])(?![\w'’]|\.\w)|([a-z])(?=\.?$))"
)
# What may follow a letter with no bracket: "A prime is odd" does not pick A.
_AFTER_LETTER = re.compile(
    r"$|[.:,;!/&。]| \(| [-–—] (?=\w\w)| [A-Z]\b| (?:or|and|because|since|as|which|"
    r"is (?:the )?(?:correct|right|best|answer))\b"
)
_AFTER_TEXT = re.compile(r"$|[.,;!](?!\d)| \(| (?:or|and|because|since|as|which)\b")
_MORE = re.compile(r",? \(?or\b| and\b|[,;] [-\d]|(?<=\d)!")  # "2, 7" is not the option "2"
_CLAUSE_END = re.compile(
    r"[.!;](?: |$)(?!(?:or|maybe|perhaps)\b)"
    r"|(?:,|\band) \(?[A-Z]\)? (?:is|are) not\b"
    r"|\b(?:because|since|not|while|whereas|unlike|rather|instead|although)\b",
    re.IGNORECASE,
)
_OR = r"(?:^|[,/&]|\b(?i:or|and|maybe|perhaps|possibly|also|be)\b)[ (]*+(?i:option |choice )?\(?"
_NOT_RULED_OUT = (
    r"(?!(?:\)?(?:,| and| or|, and) \(?[A-Z]\b){0,25}\)? (?:is|are) ?(?:n't|wrong|incorrect|false))"
)
_ANOTHER_LETTER = re.compile(rf"(?:{_OR}|(?<!\w)(?=[A-Z]\)))([A-Z])\b(?! am|'|’){_NOT_RULED_OUT}")
_DENIED = re.compile(r"[ :]*(?:is|are) ?(?:n't|not|wrong|incorrect|false)\b")
_NEGATION = re.compile(r"\b(?:not|no|never|neither|cannot|except|than)\b|n['’]t\b", re.IGNORECASE)
_BOLD = re.compile(r"\*\*[^*\n]{1,400}\*\*")
_IS_CORRECT = re.compile(
    r"(?:(?:\(?[A-Z]\)?(?:,| or| and|, or|, and) ){0,25}\(?\b[A-Z]\)?)(?= is (?:the )?"
    r"(?:correct|right|best|answer)\b)"
)
_BOXED = re.compile(r"\\boxed\s*+(?=\{)")
_EMPTY_BOX = re.compile(r"\\boxed\{ *\}")  # small models copy it from the prompt
_BETWEEN_ALTERNATIVES = re.compile(r"\}(?:[\s$,/]|\\[()]|\\text\{ *(?:or|and) *\}|or|and)*+\Z")


def plain(text: str) -> str:
    """One line, with no Markdown or LaTeX emphasis and no closing punctuation."""
    bare = _MARKUP.sub(lambda mark: mark[1] or " " * mark[0].startswith("\\"), text)
    return " ".join(bare.split()).rstrip(".,; ")


def options_in_cell(text: str) -> Options:
    """Of a text that is nothing but options, such as `A) 18 B) 25`."""
    for pattern in (_AT_LINE_START, _IN_BRACKETS, _WITH_A_STOP):
        for run in _runs(pattern, text):
            if not plain(text[: run[0].start()]).strip("[("):
                return {k: v.rstrip(",; ") for k, v in _texts(run, text, len(text)).items()}
    return {}


@lru_cache(maxsize=256)
def options_in_prompt(text: str) -> Options:
    """Its last list of lettered options, one a line or all in one line."""
    text = _MARKUP.sub(lambda mark: mark[1] if mark[1] is not None else mark[0], text)
    options: Options = {}
    end = 0
    for pattern in (_AT_LINE_START, _IN_BRACKETS):
        for run in _runs(pattern, text):
            # A run inside the last option, as in "both (A) and (B)", is part of its text.
            if run[0].start() >= end:
                found = _END_OF_LAST_OPTION.search(text, run[-1].end())
                end = found.start() if found else len(text)
                options = _texts(run, text, end)
    return options


def letters_of_text(text: str, options: Options) -> list[str]:
    """Case tells options apart only where it must, as with `Aa` and `aa`."""
    for fold in (str, str.casefold):
        wanted = fold(plain(text))
        if letters := [letter for letter, own in options.items() if fold(plain(own)) == wanted]:
            return letters
    return []


def letter_named(text: str, options: Options) -> str | None:
    """Of `B`, `(b)` or `B) Paris`, with nothing else."""
    text = plain(text)
    if not (found := _LETTER.match(text)) or (letter := _letter(found)) not in options:
        return None
    rest = text[found.end() :].lstrip(" .:-–—")
    return letter if not rest or letter in letters_of_text(rest, options) else None


def right_letters(gold: str, options: Options) -> list[str]:
    """Empty if the gold is neither a letter nor an option's text. Options may be equal."""
    letter = letter_named(gold, options)
    return letters_of_text(options[letter] if letter else gold, options)


def check(
    reply: str, options: Options, right: list[str], same: SameValue, *, require_box: bool = False
) -> Verdict:
    """A reply that picks several options is wrong."""
    text, extractor = (
        _EMPTY_BOX.sub("", after_thinking(reply) or ""),
        _ChoiceExtractor(options, same),
    )
    picked: set[str] = set()
    stated = None
    if boxes := _last_boxes(text):
        stated = boxes[0]
        picked = {letter for box in boxes for letter in extractor.stated(box) or {"?"}}
    elif require_box or (last_box(text) is None and _BOXED.search(text)):  # a box left open
        pass
    elif last := deque(_ANNOUNCEMENT.finditer(text), maxlen=1):
        rest = text[last[0].end() :][:_LONGEST_STATEMENT].partition("</answer>")[0]
        in_json = re.match(r' *"([^"]*)"\s*[,}]', rest)
        lines = _lines(in_json[1] if in_json else rest.lstrip("*: "))
        picked = extractor.opening(lines)
        if not picked and not _NEGATION.match(stated := next(iter(lines), "")):
            picked = extractor.unannounced(text)
    else:
        picked = extractor.unannounced(text)
    given = " or ".join(sorted(picked)) if picked - {"?"} else stated
    if not given:
        return Verdict(0.0, correct=False, format_error="no_answer")
    correct = bool(picked) and picked <= set(right)
    return Verdict(float(correct), correct, given_answer=shortened(given, _LONGEST_SHOWN))


class _ChoiceExtractor:
    """Each method gives the letters that a part of a reply picks."""

    def __init__(self, options: Options, same: SameValue) -> None:
        self._options, self._same = options, same
        texts = {letter: plain(text) for letter, text in options.items()}
        self._texts = dict(sorted(texts.items(), key=lambda option: -len(option[1])))

    def stated(self, statement: str) -> set[str]:
        """In the place of the answer: a letter, an option's text, or its value."""
        text = _LEAD_IN.sub("", plain(statement[:_LONGEST_STATEMENT]), count=1)
        if letter := letter_named(text, self._options):
            return {letter}
        return (
            set(letters_of_text(statement, self._options) or letters_of_text(text, self._options))
            or self._by_letter(text)
            or self._by_text(text)
            or self._by_value(statement)
        )

    def opening(self, lines: list[str]) -> set[str]:
        """The first line's, and those of a list of options that goes on below it."""
        picked = self.stated(lines[0]) if lines else set()
        if picked and len(lines) > 1:
            if other := letter_named(lines[1], self._options):
                return picked | {other}
            if lines[1].lower().startswith("or "):
                return picked | self.stated(lines[1][3:])
        return picked

    def unannounced(self, text: str) -> set[str]:
        if not (lines := _lines(text)):
            return set()
        said = set(re.findall("[A-Z]", "".join(_IS_CORRECT.findall(plain(text)))))
        picked = said & set(self._options) | (self.stated(lines[0]) if len(lines) == 1 else set())
        if picked:
            return picked
        marked = [bool(self._by_letter(plain(line))) for line in lines]
        alone = [letter_named(line, self._options) for line in lines]
        bold = self._in_bold(lines)
        if len(bold) == 1:
            return bold
        # A reply that goes through the options one by one has picked none by naming it first.
        first = self.opening(lines) if alone[0] or not any(marked[1:]) else set()
        last = self.opening(lines[::-1]) if alone[-1] else set()
        return first | last or bold or self._in_a_sentence(lines)

    def _by_letter(self, text: str) -> set[str]:
        if not (found := _LETTER.match(text)) or (letter := _letter(found)) not in self._options:
            return set()
        rest = text[found.end() :]
        named = rest.lstrip(" .:,-–—(")
        if (length := self._length_at_start(named, letter)) is not None:
            rest = named[length:]
        elif found[3] and not _AFTER_LETTER.match(rest):
            return set()
        elif others := self._by_text(named.removesuffix(")")):
            return {letter, *others}  # one option's letter with another's text
        return set() if _DENIED.match(rest) else {letter} | self._alternatives(rest)

    def _by_text(self, text: str) -> set[str]:
        for letter in self._texts:
            length = self._length_at_start(text, letter)
            if length is not None and _AFTER_TEXT.match(text, length):
                others = self._alternatives(text[length:])
                return {letter} | others if others or not _MORE.match(text, length) else set()
        return set()

    def _by_value(self, statement: str) -> set[str]:
        if len(statement) > _LONGEST_SHOWN or not _has_digit(statement):
            return set()
        value = statement.strip(" *").rstrip(".*")
        options = self._options.items()
        return {letter for letter, own in options if _has_digit(own) and self._same(own, value)}

    def _alternatives(self, rest: str) -> set[str]:
        clause = _CLAUSE_END.split(rest.lstrip(" "), maxsplit=1)[0]
        letters = {found[1] for found in _ANOTHER_LETTER.finditer(clause)}
        for joined in re.finditer(r"(?:^,|/|\b(?:or|and|maybe|perhaps)\b) ?", clause, re.I):
            other = clause[joined.end() :]
            for letter in self._texts:
                length = self._length_at_start(other, letter)
                if length is not None and _AFTER_TEXT.match(other.rstrip(") "), length):
                    letters.add(letter)
                    break
        return letters & set(self._options)

    def _in_bold(self, lines: list[str]) -> set[str]:
        picked: set[str] = set()
        for line in lines:
            for bold in _BOLD.finditer(line[:_LONGEST_STATEMENT]):
                inner, after = bold[0][2:-2], plain(line[bold.end() :][:_LONGEST_SHOWN])
                letter = letter_named(inner, self._options)
                own = [letter] if letter else letters_of_text(inner, self._options)
                denied = _NEGATION.search(line[: bold.start()][-16:]) or _DENIED.match(after)
                if own and not denied:
                    picked |= {*own, *self._alternatives(after)}
        return picked

    def _in_a_sentence(self, lines: list[str]) -> set[str]:
        """As in "The capital is Paris.", where the sentence is the whole reply."""
        text = plain(lines[0][:_LONGEST_STATEMENT])
        if len(lines) > 1 or ". " in text or _NEGATION.search(text):
            return set()
        _, verb, rest = text.rpartition(" is ") if " is " in text else text.rpartition(" are ")
        return self.stated(rest) if verb else set()

    def _length_at_start(self, text: str, letter: str) -> int | None:
        """Of the option's text, if `text` starts with it as whole words."""
        own = self._texts[letter]
        is_cut = re.match(r"\w|[.,]\d", text[len(own) :])
        starts = own and text[: len(own)].casefold() == own.casefold() and not is_cut
        return len(own) if starts else None


def _letter(found: re.Match[str]) -> str:
    return next(filter(None, found.groups())).upper()


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if plain(line)]


def _last_boxes(text: str) -> list[str]:
    """The last box first, then those that are joined to it, as in `\\boxed{A} or \\boxed{B}`."""
    boxes: list[str] = []
    while len(boxes) < len(ascii_uppercase) and (box := last_box(text)):
        boxes.append(box)
        starts = deque(_BOXED.finditer(text), maxlen=1)
        text = text[: starts[0].start()] if starts else ""
        if not _BETWEEN_ALTERNATIVES.search(text[-40:]):
            break
    return boxes


def _runs(pattern: re.Pattern[str], text: str) -> Iterable[list[re.Match[str]]]:
    """The marks that go A, B, C in one case, each time that they do."""
    runs: list[list[re.Match[str]]] = []
    for mark in pattern.finditer(text):
        following = (run for run in runs[-2:] if ord(mark[1]) == ord(run[-1][1]) + 1)
        if mark[1] in "Aa":
            runs.append([mark])
        elif run := max(following, key=lambda own: (len(own), own[0].start()), default=None):
            run.append(mark)
    return (run for run in runs if len(run) > 1)


def _texts(run: list[re.Match[str]], text: str, end: int) -> Options:
    ends = [*(mark.start() for mark in run[1:]), end]
    return {
        mark[1].upper(): text[mark.end() : own].strip() for mark, own in zip(run, ends, strict=True)
    }
