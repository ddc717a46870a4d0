"""Has a second model retell a problem as a story, and checks that it is the same problem."""

import dataclasses
import re
from collections.abc import Awaitable, Callable
from decimal import Decimal

from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.scoring.judges.client import JudgeClient, JudgeRequest, UnreadableError
from rollmill.pipeline.scoring.math.extraction import last_box
from rollmill.pipeline.scoring.verdict import Reply, after_thinking

_REWRITE = """Retell the math problem below as a word problem of a few sentences, set in {scene}.
It must ask for the same quantity and have the same answer. Keep every number, written in digits, \
and keep any formula that the problem needs. Add no other numbers. Do not solve it or hint at the \
answer. Reply with the word problem and nothing else.

{problem}"""
# Each try gets another scene, so that a rewriter at temperature 0 does not repeat a refused story.
_SCENES = (
    "a bakery", "a space station", "a harbor", "an orchard", "a museum", "a railway yard",
    "a school fair", "a mountain camp", "a workshop", "a library", "a theater", "a laboratory",
)  # fmt: skip
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_THOUSANDS_MARK = re.compile(r"(?<=[0-9])(?:,|\{,\}|\\,)(?=[0-9]{3}(?![0-9]))")


async def as_story(
    task: Task, judge_client: JudgeClient, tries: int, is_right: Callable[[str], Awaitable[bool]]
) -> Task:
    """The task unchanged, if no story passes. `is_right` judges the content of a box."""
    problem: str = task.metadata["problem"]
    for attempt in range(tries):
        scene = _SCENES[(stable_seed(problem) + attempt) % len(_SCENES)]
        request = _REWRITE.format(scene=scene, problem=problem)
        rewrite = JudgeRequest(
            "rewriter", "rewrite", [{"role": "user", "content": request}], (), attempt
        )
        story = await judge_client.ask(rewrite, _final_text)
        if not _keeps_numbers(problem, story) or _gives_away(problem, story, task.answer or ""):
            continue
        # The solver sees just what the policy will: neither the plain problem nor the answer.
        content = task.prompt[0]["content"].replace(problem, story)
        retold = dataclasses.replace(
            task, prompt=[{"role": "user", "content": content}], original_prompt=task.prompt
        )
        solve = JudgeRequest("rewriter", "solve", retold.prompt, (), attempt)
        if await is_right(await judge_client.ask(solve, _final_box)):
            return retold
    return task


def _final_text(reply: Reply) -> str:
    if reply.cut_off:
        raise UnreadableError("it was cut off at the token limit")
    if not (text := (after_thinking(reply.text) or "").strip()):
        raise UnreadableError("it has no text after its thinking")
    return text


def _final_box(reply: Reply) -> str:
    if not (box := last_box(_final_text(reply))):
        raise UnreadableError(r"it has no \boxed{} answer")
    return box


def _numbers(text: str) -> set[Decimal]:
    """Without signs, which a story may put in words; the independent solve checks those."""
    # `1,200` may be one number or two, so both readings count.
    readings = f"{text} {_THOUSANDS_MARK.sub('', text)}"
    return {Decimal(found) for found in _NUMBER.findall(readings)}


def _keeps_numbers(problem: str, story: str) -> bool:
    return _numbers(problem) <= _numbers(story)


def _gives_away(problem: str, story: str, answer: str) -> bool:
    """Such a story would pass the solve, and leave the policy nothing to do."""
    if not (numbers := _numbers(answer)):
        return r"\boxed" in story or bool(re.search(rf"\b{re.escape(answer)}\b", story))
    secret = numbers - _numbers(problem)
    return r"\boxed" in story or (bool(secret) and secret <= _numbers(story))
