"""The letter-counting environment: how often given letters occur in a text.

Tasks are generated on ten levels, or read from rows with `Prompt`, `Answer` and `DifficultyLevel`.
The reply's format is strict: one think block, then one answer block, and nothing else.
"""

from __future__ import annotations

import json
import math
import random
import re
from functools import cache
from string import ascii_lowercase
from typing import TYPE_CHECKING, Literal, Self

from english_words import get_english_words_set
from pydantic import Field, PositiveInt, model_validator

from rollmill.pipeline.envs.columns.prompts import PROMPT_COLUMNS, read_prompt
from rollmill.pipeline.envs.row_environment import RowEnvironment, RowSettings
from rollmill.pipeline.envs.splits import shuffled_position, split_of
from rollmill.pipeline.envs.task import Split, Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.recipe.section import RecipeSection, Share
from rollmill.pipeline.scoring.verdict import Reply, Verdict

if TYPE_CHECKING:
    import polars as pl


_RANDOM_TEXT_TRIES = 100_000

_THINK_TAG = re.compile(r"<(/?)think>", re.IGNORECASE)
_ANSWER_TAG = re.compile(r"<(/?)answer>", re.IGNORECASE)
_COUNT = re.compile(r"0|[1-9][0-9]{0,8}")
_LONGEST_ANSWER = 10_000

Counts = int | dict[str, int]

_WHOLE_NUMBER = re.compile(r"0*([0-9]{1,9})(?:[.,]0{1,2})?")  # a spreadsheet may write 3 as 3.0

_THINK_FIRST = "Reason inside <think></think>, then reply"
_ONE_LETTER = "Count the letter in the text. {how} with only the number, inside <answer></answer>."
_SEVERAL_LETTERS = (
    "Count each letter in the text. {how} with only a JSON object that maps each letter to its "
    "count, inside <answer></answer>."
)


class Level(RecipeSection):
    length: tuple[PositiveInt, PositiveInt]
    """The text's least and greatest length."""
    several_chance: Share = 0.0
    """The chance that more than one letter is asked for."""
    several: tuple[PositiveInt, PositiveInt] = (2, 2)
    """The least and greatest number of letters then."""
    text: Literal["word", "random"] = "word"
    """A `word`, or `random` letters."""

    @model_validator(mode="after")
    def _ranges_are_in_order(self) -> Self:
        if self.length[0] > self.length[1] or not self.several[0] <= self.several[1] <= 26:
            raise ValueError("a range is [least, most], and there are only 26 letters")
        return self


LEVELS = [
    Level(length=(3, 8)),
    Level(length=(5, 12), several_chance=0.5, several=(2, 2)),
    Level(length=(8, 18), several_chance=0.6, several=(2, 3)),
    Level(length=(10, 25), several_chance=0.8, several=(3, 5)),
    Level(length=(15, 30), several_chance=0.9, several=(5, 8)),
    Level(length=(40, 80), several_chance=1, several=(8, 12), text="random"),
    Level(length=(80, 150), several_chance=1, several=(12, 20), text="random"),
    Level(length=(150, 250), several_chance=1, several=(18, 26), text="random"),
    Level(length=(250, 400), several_chance=1, several=(25, 26), text="random"),
    Level(length=(400, 500), several_chance=1, several=(26, 26), text="random"),
]


class LetterCountingSettings(RowSettings):
    thinking: Literal["required", "optional"] = "required"
    """Whether a think block is `required` or `optional`. The prompt asks for one only if
    required."""
    levels: list[Level] = Field(default=LEVELS, min_length=1)
    """The levels of difficulty."""
    present_chance: tuple[Share, Share] = (0.3, 0.9)
    """Each task draws from this range the chance that a letter asked for occurs in the text."""


class LetterCounting(RowEnvironment):
    """Its tasks are generated, unless `tasks` names a file."""

    Settings = LetterCountingSettings
    settings: LetterCountingSettings
    scores_at_once = True
    columns = (*PROMPT_COLUMNS, "Answer", "DifficultyLevel")

    def __init__(self, settings: LetterCountingSettings) -> None:
        super().__init__(settings)
        self.levels = None if settings.tasks else len(settings.levels)
        self._must_think = settings.thinking == "required"

    def task(self, key: TaskKey) -> Task:
        if key.level is None:
            return super().task(key)
        level, rng = self.settings.levels[key.level - 1], key.rng()
        text = _draw_text(level, key, rng, self.settings.eval_share)
        letters = _draw_letters(level, text, rng, self.settings.present_chance)
        counts = {letter: text.count(letter) for letter in letters}
        # What varies comes last, so that a batch of prompts shares the longest prefix.
        question = f"Letter{'s' * (len(letters) > 1)}: {', '.join(letters)}\nText: {text}"
        rules = _SEVERAL_LETTERS if len(letters) > 1 else _ONE_LETTER
        rules = rules.format(how=_THINK_FIRST if self._must_think else "Reply")
        return Task(
            prompt=[{"role": "user", "content": f"{rules}\n{question}"}],
            answer=_as_json(counts if len(letters) > 1 else counts[letters[0]]),
            level=key.level,
            metadata={"text": text, "letters": letters},
        )

    def score(self, task: Task, reply: Reply) -> Verdict:
        if reply.cut_off:
            return Verdict(0.0, correct=False, format_error="cut_off")
        assert task.answer is not None
        gold = parse_counts(task.answer)
        try:
            given = parse_counts(answer_text(reply.text, thinking_required=self._must_think))
        except FormatError as error:
            return Verdict(0.0, correct=False, format_error=error.part)
        if _letters_of(given) != _letters_of(gold):
            return Verdict(0.0, correct=False, format_error="answer")
        return Verdict(float(given == gold), correct=given == gold, given_answer=_as_json(given))

    def demonstration(self, task: Task, prefill: str) -> str:
        answer = f"<answer>{task.answer}</answer>"
        if not self._must_think and answer.startswith(prefill):
            return answer
        if self.settings.tasks:  # a row does not name its text and letters
            return f"<think></think>{answer}"
        # The text spelled out, with a running count after each letter asked: " b a1 n a2 n a3".
        counts, steps = dict.fromkeys(task.metadata["letters"], 0), []
        for letter in task.metadata["text"]:
            if letter in counts:
                counts[letter] += 1
            steps.append(f" {letter}{counts.get(letter, '')}")
        opening = prefill if prefill.lower().startswith("<think>") else "<think>"
        return f"{opening}{''.join(steps)}</think>{answer}"

    def format_advice(self, format_error: str) -> str:
        if format_error == "think" and self._must_think:
            return "If the model hides its reasoning, or has none, set env.thinking=optional."
        return super().format_advice(format_error)

    def task_from(self, row: Row) -> Task:
        *earlier, asked = read_prompt(row, keep_line_ends=True).turns
        if (answer := row.get("Answer")) is None:
            raise BadRowError("it has no Answer")
        gold = _gold(answer)
        content = _with_format_rules(asked["content"], gold, self._must_think)
        prompt = [*earlier, {"role": "user", "content": content}]
        return Task(prompt, gold, _level(row.get("DifficultyLevel")))

    def size(self, split: Split) -> int | None:
        return super().size(split) if self.settings.tasks else None

    def statistics(self, groups: pl.LazyFrame) -> dict[str, float]:

        return _task_statistics(groups)


def _draw_text(level: Level, key: TaskKey, rng: random.Random, eval_share: float) -> str:
    if level.text == "word":
        if pool := word_pool(level.length, key.split, eval_share):
            return pool[shuffled_position(key.index, len(pool), key.seed, key.split, key.level)]
    else:
        for _ in range(_RANDOM_TEXT_TRIES):
            text = "".join(rng.choices(ascii_lowercase, k=rng.randint(*level.length)))
            if split_of(text, eval_share) == key.split:
                return text
    raise InputError(
        f"Level {key.level} has no {key.split} text of {level.length[0]} to {level.length[1]} "
        "letters: widen its length, or change env.eval_share."
    )


def _draw_letters(
    level: Level, text: str, rng: random.Random, present_chance: tuple[float, float]
) -> list[str]:
    count = rng.randint(*level.several) if rng.random() < level.several_chance else 1
    chance = rng.uniform(*present_chance)
    present = sorted(set(text))
    absent = [letter for letter in ascii_lowercase if letter not in present]
    letters = []
    for _ in range(count):
        pool = (present or absent) if rng.random() < chance else (absent or present)
        letters.append(pool.pop(rng.randrange(len(pool))))
    return letters


@cache
def word_pool(length: tuple[int, int], split: Split, eval_share: float) -> list[str]:
    fitting = re.findall(f"(?m)^[a-z]{{{length[0]},{length[1]}}}$", _dictionary())
    return sorted(word for word in fitting if split_of(word, eval_share) == split)


@cache
def _dictionary() -> str:
    """One text, in a tenth of the memory of a list."""
    return "\n".join(get_english_words_set(["web2"], lower=True))


class FormatError(ValueError):
    """`part` is `think` or `answer`."""

    def __init__(self, part: str) -> None:
        super().__init__(part)
        self.part = part


def answer_text(reply: str, *, thinking_required: bool) -> str:
    """What stands between the answer tags. Tags that the thinking merely mentions don't count."""
    if thinking_required or _THINK_TAG.search(reply):
        _, reply = _leading_block(reply, _THINK_TAG, "think")
    answer, rest = _leading_block(reply, _ANSWER_TAG, "answer")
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


def _as_json(counts: Counts) -> str:
    return json.dumps(counts) if isinstance(counts, dict) else str(counts)


def _leading_block(text: str, tag: re.Pattern[str], name: str) -> tuple[str, str]:
    """The content of the text's only such block, which must open it, and what follows."""
    pieces = tag.split(text, maxsplit=3)  # text, and between it each tag's slash or none
    if pieces[1::2] != ["", "/"] or pieces[0].strip():
        raise FormatError(name)
    return pieces[2], pieces[4]


def _gold(answer: object) -> str:
    if isinstance(answer, dict):  # Parquet gives every row the letters of all rows, as nulls
        answer = json.dumps({key: count for key, count in answer.items() if count is not None})
    text = _ANSWER_TAG.sub("", str(answer)).strip()
    if number := _WHOLE_NUMBER.fullmatch(text):
        text = number[1]
    try:
        return json.dumps(parse_counts(text))
    except FormatError:
        raise BadRowError(
            f"its Answer, {text!r:.40}, is neither a count nor a JSON object of counts"
        ) from None


def _level(level: object) -> int | None:
    if level is None:
        return None
    if number := _WHOLE_NUMBER.fullmatch(str(level).strip()):
        return int(number[1])
    raise BadRowError(f"its DifficultyLevel, {level!r:.40}, is not a whole number")


def _with_format_rules(prompt: str, gold: str, thinking_required: bool) -> str:
    """The scorer must not want a format that the prompt never asks for."""
    if "<answer>" not in prompt.lower():
        shape = "a JSON object of each letter's count" if gold[0] == "{" else "the number"
        prompt += f"\nReply with only {shape}, inside <answer></answer>."
    if thinking_required and "<think>" not in prompt.lower():
        prompt += "\nBefore you answer, reason inside <think></think>."
    return prompt


def _task_statistics(groups: pl.LazyFrame) -> dict[str, float]:
    """Which letters were asked for, and in how long texts."""
    import polars as pl  # slow to load, and sampling has no use for it

    metadata = pl.Struct({"text": pl.String, "letters": pl.List(pl.String)})
    generated = pl.col("metadata").str.contains(r'^\{"text": "[a-z]+", "letters": \[')
    tasks = groups.filter(generated).select(
        pl.col("metadata").str.json_decode(metadata).struct.unnest()
    )
    tasks = tasks.drop_nulls()
    asked = tasks.select("letters").explode("letters").group_by("letters").len().collect()
    if asked.is_empty():  # tasks from a file don't name their text and letters
        return {}
    length = pl.col("text").str.len_chars()
    sizes = tasks.select(
        letters_per_task=pl.col("letters").list.len().mean(),
        text_length_min=length.min(),
        text_length_mean=length.mean(),
        text_length_max=length.max(),
    )
    counts = sorted(asked["len"])
    shares = [count / sum(counts) for count in counts]
    return {
        "distinct_letters": len(counts),
        "letter_entropy_bits": sum(share * math.log2(1 / share) for share in shares),
        **sizes.collect().row(0, named=True),
    }


def _letters_of(counts: int | dict[str, int]) -> set[str] | None:
    return set(counts) if isinstance(counts, dict) else None
