"""Tasks from a file or Hub dataset with `Prompt`, `Answer` and `DifficultyLevel`."""

import json
import re

from rollmill.pipeline.envs.letter_counting.replies import ANSWER_TAG, FormatError, parse_counts
from rollmill.pipeline.envs.prompts import PROMPT_COLUMNS, read_prompt
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.inputs.rows import BadRowError, Row

COLUMNS = (*PROMPT_COLUMNS, "Answer", "DifficultyLevel")
_WHOLE_NUMBER = re.compile(r"0*([0-9]{1,9})(?:[.,]0{1,2})?")  # a spreadsheet may write 3 as 3.0


def task_from(row: Row, *, thinking_required: bool) -> Task:
    *earlier, asked = read_prompt(row, keep_line_ends=True).turns
    if (answer := row.get("Answer")) is None:
        raise BadRowError("it has no Answer")
    gold = _gold(answer)
    content = _with_format_rules(asked["content"], gold, thinking_required)
    prompt = [*earlier, {"role": "user", "content": content}]
    return Task(prompt, gold, _level(row.get("DifficultyLevel")))


def _gold(answer: object) -> str:
    if isinstance(answer, dict):  # Parquet gives every row the letters of all rows, as nulls
        answer = json.dumps({key: count for key, count in answer.items() if count is not None})
    text = ANSWER_TAG.sub("", str(answer)).strip()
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
