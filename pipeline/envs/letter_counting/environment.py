"""The letter-counting environment."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from rollmill.pipeline.envs.letter_counting import rows
from rollmill.pipeline.envs.letter_counting.levels import LEVELS, Level, draw_letters, draw_text
from rollmill.pipeline.envs.letter_counting.replies import (
    FormatError,
    answer_text,
    as_json,
    parse_counts,
)
from rollmill.pipeline.envs.row_environment import RowEnvironment, RowSettings
from rollmill.pipeline.envs.task import Split, Task, TaskKey
from rollmill.pipeline.inputs.rows import Row
from rollmill.pipeline.recipe.section import Share
from rollmill.pipeline.scoring.verdict import Reply, Verdict

if TYPE_CHECKING:
    import polars as pl


_THINK_FIRST = "Reason inside <think></think>, then reply"
_ONE_LETTER = "Count the letter in the text. {how} with only the number, inside <answer></answer>."
_SEVERAL_LETTERS = (
    "Count each letter in the text. {how} with only a JSON object that maps each letter to its "
    "count, inside <answer></answer>."
)


class LetterCountingSettings(RowSettings):
    thinking: Literal["required", "optional"] = "required"
    """Whether a reply must have a think block. The prompt asks for one only if so."""
    levels: list[Level] = Field(default=LEVELS, min_length=1)
    """Each level's `length`, `several_chance`, `several` and `text`."""
    present_chance: tuple[Share, Share] = (0.3, 0.9)
    """Each task draws from this range the chance that a letter is one that the text has."""


class LetterCounting(RowEnvironment):
    """Its tasks are generated, unless `tasks` names a file."""

    Settings = LetterCountingSettings
    settings: LetterCountingSettings
    scores_at_once = True
    columns = rows.COLUMNS

    def __init__(self, settings: LetterCountingSettings) -> None:
        super().__init__(settings)
        self.levels = None if settings.tasks else len(settings.levels)
        self._must_think = settings.thinking == "required"

    def task(self, key: TaskKey) -> Task:
        if key.level is None:
            return super().task(key)
        level, rng = self.settings.levels[key.level - 1], key.rng()
        text = draw_text(level, key, rng, self.settings.eval_share)
        letters = draw_letters(level, text, rng, self.settings.present_chance)
        counts = {letter: text.count(letter) for letter in letters}
        # What varies comes last, so that a batch of prompts shares the longest prefix.
        question = f"Letter{'s' * (len(letters) > 1)}: {', '.join(letters)}\nText: {text}"
        rules = _SEVERAL_LETTERS if len(letters) > 1 else _ONE_LETTER
        rules = rules.format(how=_THINK_FIRST if self._must_think else "Reply")
        return Task(
            prompt=[{"role": "user", "content": f"{rules}\n{question}"}],
            answer=as_json(counts if len(letters) > 1 else counts[letters[0]]),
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
        return Verdict(float(given == gold), correct=given == gold, given_answer=as_json(given))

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
        return rows.task_from(row, thinking_required=self._must_think)

    def size(self, split: Split) -> int | None:
        return super().size(split) if self.settings.tasks else None

    def statistics(self, groups: pl.LazyFrame) -> dict[str, float]:
        from rollmill.pipeline.envs.letter_counting.statistics import task_statistics

        return task_statistics(groups)


def _letters_of(counts: int | dict[str, int]) -> set[str] | None:
    return set(counts) if isinstance(counts, dict) else None
