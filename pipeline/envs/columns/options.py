"""Reads a row's multiple-choice options, and which of them its answer names."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from rollmill.pipeline.envs.columns.cells import as_text, nested
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.column_names import column_key
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.scoring.math.extraction import gold_answer
from rollmill.pipeline.scoring.multiple_choice import (
    Options,
    letter_named,
    letters_of_text,
    options_in_cell,
    options_in_prompt,
    plain,
)
from rollmill.pipeline.text import storable

log = logging.getLogger(__name__)

CHOICE_COLUMNS = ("choices", "options", "answer_choices", "endings", "mc1_targets", "target_scores")
_LABEL_COLUMNS = (
    *("answer_key", "correct_answer", "correct_option", "correct_choice", "correct_answer_num"),
    *("label", "correct", "gold", "answer_index", "answer_idx", "cop"),
)
_GOLD_COLUMNS = ("answer", "final_answer", "expected_answer", "ground_truth", "target")
_STEMS = ("option", "choice", "op", "ending", "mc_answer")
_STEMS_OF_ANSWERS = ("answer", "sol")  # options only beside a label: else they may all be right
_WRONG_STEMS = ("incorrect_answer", "distractor", "wrong_answer")
_STEM_AND_PLACE = re.compile(r"(.*?)([a-z]|\d\d?)")
_WHOLE_NUMBER = re.compile(r"(-?\d{1,9})(?:[.,]0{1,2})?")  # a spreadsheet may write 2 as 2.0
_NUMBERED = re.compile(r"\(?(\d\d?)(?:\)|[.:](?=\s))\s*")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|\"(?:[^"\\]|\\.)*+\""""
_NUMPY_TEXTS = re.compile(rf"\s*\[(?:(?:{_QUOTED})\s*)++\]\s*")  # as `Dataset.to_csv` writes a list
_FEW_ROWS = 10
_FORMS = {
    "letter": "an option's letter",
    "text": "an option's text",
    "index0": "an index from 0",
    "index1": "an index from 1",
}


@dataclass(frozen=True)
class Choices:
    options: Options
    column: str
    labels: tuple[str, ...] = ()
    """The file's own, where it has some."""
    marked: tuple[str, ...] = ()
    """The right letters, where the options themselves say so."""

    def as_lines(self) -> str:
        lines = (f"{letter}. {text}" for letter, text in self.options.items())
        # Indented, so that no line of an option is taken for the next option.
        return "\n".join(re.sub(r"\n\s*?( *)(?=\S)", r"\n   \1", line) for line in lines)

    def are_lettered_in(self, text: str) -> bool:
        listed = options_in_prompt(text)
        are_letters = all(plain(own).strip("()") == k for k, own in self.options.items())
        return listed.keys() == self.options.keys() and (
            are_letters
            or all(plain(listed[k]).startswith(plain(own)) for k, own in self.options.items())
        )

    def are_numbered_in(self, text: str) -> bool:
        return all(re.search(rf"\d[.):]\s*{re.escape(own)}", text) for own in self.options.values())


def read_choices(row: Row) -> Choices | None:
    if column := row.column(*CHOICE_COLUMNS):
        return _in_one_cell(row.take(column), column)
    question = nested(row.fields.get(row.column("question") or ""))
    if isinstance(question, dict) and "choices" in question:  # ARC and CommonsenseQA, as released
        return _in_one_cell(question["choices"], "question")
    return _in_columns(row) or _right_and_wrong(row)


def read_answer(row: Row, choices: Choices) -> list[str]:
    """The letters of the right options. Empty if the row gives no answer."""
    if choices.marked:
        return list(choices.marked)
    column, golds = _golds(row)
    if len(golds) == 1 and not _readings(golds[0], choices):
        several = re.split(r"[\s,;/]+|(?<=[A-Z])(?=[A-Z])", golds[0].replace(" and ", ","))
        golds = several if set(several) <= set(choices.options) else golds
    return list(dict.fromkeys(_right_letter(row, column, gold, choices) for gold in golds))


def _golds(row: Row) -> tuple[str, list[str]]:
    if column := row.column(*_GOLD_COLUMNS, *_LABEL_COLUMNS) or row.column("solution"):
        value = row.take(column)
    elif isinstance(model := nested(row.get("reward_model")), dict):
        column, value = "reward_model", model.get("ground_truth")
    else:
        return "", []
    values = value if isinstance(value, list) else [value]
    return column, [gold_answer(as_text(own)) for own in values if own is not None]


def _readings(gold: str, choices: Choices) -> dict[str, str]:
    """The letter that the gold means, in each form that fits."""
    letters, found = list(choices.options), {}
    number = _WHOLE_NUMBER.fullmatch(gold)
    label = number[1] if number else gold
    if label in choices.labels:
        found["letter"] = letters[choices.labels.index(label)]
    elif letter := letter_named(gold, choices.options):
        found["letter"] = letter
    elif named := re.fullmatch(r"(?i:option|choice|op|answer)[ _]?([A-Za-z]|[1-9])", gold):
        place = int(named[1], 36) - (10 if named[1].isalpha() else 1)
        if place < len(letters):
            found["letter"] = letters[place]
    if same := letters_of_text(gold, choices.options) or letters_of_text(label, choices.options):
        found["text"] = same[0]
    for first in (0, 1):
        if number and 0 <= int(label) - first < len(letters):
            found[f"index{first}"] = letters[int(label) - first]
    return found


def _forms_that_fit(row: Row) -> Iterable[str]:
    choices, golds = read_choices(row), _golds(row)[1]
    if not choices or not golds:
        return ()
    if len(golds) == 1 and isinstance(listed := nested(golds[0]), list) and len(listed) == 1:
        golds = [as_text(listed[0])]
    return ("rows", *_readings(golds[0], choices))


def _right_letter(row: Row, column: str, gold: str, choices: Choices) -> str:
    readings = _readings(gold, choices)
    if not readings and isinstance(listed := nested(gold), list) and len(listed) == 1:
        readings = _readings(gold := as_text(listed[0]), choices)  # a list in a table's cell
    said = f"its {column!r} is {gold!r:.40}"
    if not readings:
        raise BadRowError(
            f"{said}, which is no letter, text or index of the options in {choices.column!r} "
            "(if those are no options, name them in `ignore_columns`)"
        )
    is_number = _WHOLE_NUMBER.fullmatch(gold)
    if row.source and row.source.choice_answer:
        forms: list[str] = [row.source.choice_answer]
    elif is_number and "letter" in readings and "text" not in readings:
        forms = ["letter"]  # ARC numbers the options of some rows
    elif not is_number and len(set(readings.values())) == 1:
        forms = list(readings)
    else:
        forms = _forms_of_file(row, column, choices, list(_FORMS if is_number else readings))
    fitting = {form: readings[form] for form in forms if form in readings}
    if not fitting:
        raise BadRowError(f"{said}, but the answers of this file are each {_FORMS[forms[0]]}")
    if len(set(fitting.values())) > 1:
        meanings = (f"{_FORMS[f]} ({choices.options[k]!r:.40})" for f, k in fitting.items())
        raise InputError(
            f"{row.where}: {said}, which could be {' or '.join(meanings)}, and no other row "
            f"settles it. Set the file's `choice_answer` to {' or '.join(fitting)}, as in "
            f"--set env.tasks.choice_answer={next(iter(fitting))}."
        )
    return next(iter(fitting.values()))


def _forms_of_file(row: Row, column: str, choices: Choices, possible: list[str]) -> list[str]:
    """Those that fit the most rows."""
    counts = row.tally(_forms_that_fit)
    most = max(counts[form] for form in possible)
    forms = [form for form in possible if counts[form] == most]
    is_mmlu = (column_key(choices.column), column_key(column)) == ("choices", "answer")
    if is_mmlu and forms == ["index0", "index1"] and counts["rows"] < _FEW_ROWS:
        if not counts["told"]:
            counts["told"] = 1
            log.warning(
                "%r is read as an index from 0, as in MMLU, whose columns these are. If it "
                "counts from 1, set the file's `choice_answer` to index1.",
                column,
            )
        return ["index0"]
    return forms


def _in_one_cell(value: Any, column: str) -> Choices | None:
    if isinstance(value, str) and _NUMPY_TEXTS.fullmatch(value):
        value = f"[{', '.join(re.findall(_QUOTED, value))}]"
    value = nested(value, column)
    if value in ([], {}):
        return None
    labels: Any = ()
    flags: Any = ()
    if isinstance(value, str):
        value = options_in_cell(value) or _split(value)
    if isinstance(value, dict):
        own = {key: item for key, item in value.items() if item is not None}  # Parquet adds nulls
        if isinstance(own.get("text"), list):  # ARC
            value, labels = own["text"], own.get("label", ())
        elif isinstance(own.get("choices"), list):  # TruthfulQA
            value, flags = own["choices"], own.get("labels", ())
        elif column_key(column) == "targetscores":  # BIG-bench
            value, flags = list(own), list(own.values())
        elif all(re.fullmatch(r"[A-Za-z]|\d\d?", key) for key in own):
            labels = sorted(own, key=lambda key: (len(key), key))
            value = [own[key] for key in labels]
    elif isinstance(value, list) and all(isinstance(o, dict) and "text" in o for o in value):
        value, labels = [o["text"] for o in value], [o["label"] for o in value if "label" in o]
    if not isinstance(value, list) or not isinstance(labels, list | tuple):
        raise BadRowError(
            f"its {column!r} is no list of options (if it holds none, name it in `ignore_columns`)"
        )
    if flags:
        if not isinstance(flags, list) or len(flags) != len(value):
            raise BadRowError(f"its {column!r} has not one label for each option")
        return _shuffled(value, [flag == 1 for flag in flags], column)
    return _choices(value, column, labels)


def _split(text: str) -> list[str] | str:
    """Not at commas, which many an option holds."""
    if text.lstrip().startswith(("[", "{")):
        return text
    return next((text.strip().split(mark) for mark in "\n|;" if mark in text.strip()), text)


def _in_columns(row: Row) -> Choices | None:
    """Such as A to D, `option_1` to `option_4`, or `opa` to `opd`."""
    families: dict[str, dict[str, str]] = {}
    for name in row.unmapped_columns():
        if parts := _STEM_AND_PLACE.fullmatch(column_key(name)):
            families.setdefault(parts[1], {})[parts[2]] = name
    for stem in ("", *_STEMS, *_STEMS_OF_ANSWERS):
        if len(family := families.get(column_key(stem), {})) < 2:
            continue
        if stem in _STEMS_OF_ANSWERS and not row.column(*_LABEL_COLUMNS):
            continue
        order = list(ascii_lowercase)
        if stem and "a" not in family:
            order = [str(number) for number in range(0 if "0" in family else 1, 27)]
        count = next((n for n, place in enumerate(order) if place not in family), len(order))
        names = [family[place] for place in order[:count]]
        if not stem and not _are_options(row, names, family):
            continue
        if count + 1 < len(order) and order[count + 1] in family:
            raise BadRowError(f"the option before {family[order[count + 1]]!r} is empty")
        if count > 1:
            labels = order[:count] if order[0] == "a" else ()
            return _choices(list(map(row.take, names)), f"{names[0]} to {names[-1]}", labels)
    return None


def _are_options(row: Row, names: list[str], family: dict[str, str]) -> bool:
    """Columns `a`, `b` and `c` may as well be the numbers in a sum."""
    if len(family) > 3 and "a" in family and "b" in family:
        return True
    if len(names) > 2 and names[0].isupper():
        return True
    golds = _golds(row)[1]
    if len(names) < 2:
        return len(family) > 2 and bool(golds) and golds[0].lower() in family
    if not golds or _WHOLE_NUMBER.fullmatch(golds[0]):
        return not any(_is_number(row.fields[name]) for name in names)
    texts = [as_text(row.fields[name]) for name in names]
    return plain(golds[0]).strip("()").lower() in family or (
        golds[0] in texts and not _is_number(golds[0])
    )


def _is_number(value: object) -> bool:
    return bool(re.fullmatch(r"[-+\d.,e ]+", as_text(value)))


def _right_and_wrong(row: Row) -> Choices | None:
    """GPQA's and SciQ's: a column for the right option, and one for each wrong one."""
    if not (right := row.column("correct_answer", "answer")):
        return None
    names = (f"{stem}{number}" for stem in _WRONG_STEMS for number in range(1, 10))
    if not row.column(*(f"{stem}1" for stem in _WRONG_STEMS)):
        return None
    wrong = [own for name in names if (own := row.get(name)) is not None]
    return _shuffled([row.take(right), *wrong], [True] + [False] * len(wrong), right)


def _shuffled(values: list[Any], are_right: list[bool], column: str) -> Choices:
    """Such files put the right option first. The order depends on the options alone."""
    texts = [_option(value, column) for value in values]
    order = sorted(range(len(texts)), key=lambda place: stable_hash(texts, place))
    options = _choices([texts[place] for place in order], column).options
    marked = tuple(letter for letter, place in zip(options, order, strict=True) if are_right[place])
    return Choices(options, column, marked=marked)


def _choices(values: list[Any], column: str, labels: Iterable[Any] = ()) -> Choices:
    if not 2 <= len(values) <= len(ascii_uppercase):
        raise BadRowError(
            f"its {column!r} has {len(values)} options, not 2 to 26 "
            "(to leave them out of the prompt, name it in `ignore_columns`)"
        )
    texts = [_option(value, column) for value in values]
    own_labels = tuple(as_text(label).strip() for label in labels)
    if own_labels and len(own_labels) != len(texts):
        raise BadRowError(f"its {column!r} has not one label for each option")
    numbers = [_NUMBERED.match(text) for text in texts]
    if [number and int(number[1]) for number in numbers] == list(range(1, len(texts) + 1)):
        own_labels = own_labels or tuple(number[1] for number in numbers if number)
        texts = [_NUMBERED.sub("", text, count=1) for text in texts]
    options = dict(zip(ascii_uppercase, texts, strict=False))
    bare = {k: re.sub(rf"(?i)^\(?{k} ?(?:\)|[.:])\s*", "", text) for k, text in options.items()}
    if all(bare[letter] not in ("", options[letter]) for letter in options):  # "A)7", "B)9"
        options = bare
    return Choices(options, column, own_labels)


def _option(value: Any, column: str) -> str:
    if not isinstance(value, str | int | float) or not as_text(value).strip():
        raise BadRowError(
            f"an option in {column!r} is empty or not text "
            "(if it holds no options, name it in `ignore_columns`)"
        )
    return storable(as_text(value)).replace("\r\n", "\n").strip()
