import asyncio
import dataclasses

import pytest

from rollmill.pipeline.envs.infinite_math.environment import InfiniteMath
from rollmill.pipeline.envs.registry import settings_class
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.files import read_recipe, with_fields
from rollmill.pipeline.recipe.validation import validate_recipe
from rollmill.pipeline.scoring.judges.client import NoAnswerError, UnreadableError
from rollmill.pipeline.scoring.math.verifier import MathVerifier
from rollmill.pipeline.scoring.verdict import Reply, Verdict

KEY = TaskKey(0, "train", 0, 1)
PROBLEM = r"What is $1200 \times 3$?"
TASK = Task(
    [{"role": "user", "content": f"Box it.\n\n{PROBLEM}\nGive an integer."}],
    "3600",
    metadata={"problem": PROBLEM},
)
STORY = "Each of 3 barges carries 1,200 melons. How many melons is that?"
SOLVED = r"<think>Perhaps \boxed{1}.</think>\boxed{3600}"


class ScriptedJudgeClient:
    def __init__(self, *replies):
        self.replies, self.asked = list(replies), []

    async def ask(self, question, read):
        self.asked.append(question)
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        try:
            return read(Reply(reply) if isinstance(reply, str) else reply)
        except UnreadableError as error:
            raise NoAnswerError("unreadable", str(error)) from error


def prepared(*replies, task=TASK, **settings):
    env = InfiniteMath(InfiniteMath.Settings(name="infinite-math", **{"rewrite": True, **settings}))
    judge_client = ScriptedJudgeClient(*replies)
    try:
        result = asyncio.run(env.prepare(task, KEY, judge_client))
    finally:
        env.close()
    assert not judge_client.replies
    return result, judge_client.asked


def test_a_checked_story_replaces_the_problem_and_keeps_the_instructions():
    task, (rewrite, solve) = prepared(f"<think>It is 3600.</think>\n{STORY}\n", SOLVED)
    prompt = [{"role": "user", "content": f"Box it.\n\n{STORY}\nGive an integer."}]
    assert task == dataclasses.replace(TASK, prompt=prompt, original_prompt=TASK.prompt)
    assert (rewrite.role, rewrite.kind) == ("rewriter", "rewrite")
    assert (solve.role, solve.kind, solve.prompt) == ("rewriter", "solve", prompt)
    assert PROBLEM in rewrite.prompt[0]["content"] and "3600" not in rewrite.prompt[0]["content"]


@pytest.mark.parametrize("level", range(1, 8))
def test_generated_problems_can_be_retold(level):
    env = InfiniteMath(InfiniteMath.Settings(name="infinite-math"))
    for index in range(40):
        plain = env.task(TaskKey(0, "train", index, level))
        story = f"Ada wonders. {plain.metadata['problem']}"
        task, _ = prepared(story, rf"\boxed{{{plain.answer}}}", task=plain)
        assert story in task.prompt[0]["content"]
        assert task.prompt[0]["content"].replace("Ada wonders. ", "") == plain.prompt[0]["content"]


@pytest.mark.parametrize(
    "story",
    [
        STORY.replace("3", "some"),
        STORY.replace("3", "33"),
        STORY.replace("3", "3.5"),
        f"{STORY} It is 3,600.",
        rf"{STORY} \boxed{{}}",
    ],
)
def test_a_story_that_loses_a_number_or_tells_the_answer_is_not_even_solved(story):
    task, asked = prepared(story, STORY, SOLVED)
    assert STORY + "\n" in task.prompt[0]["content"]
    assert [(q.kind, q.vote) for q in asked] == [("rewrite", 0), ("rewrite", 1), ("solve", 1)]


def test_after_three_stories_with_another_answer_the_plain_problem_is_used():
    task, asked = prepared(*[STORY, r"\boxed{400}"] * 3)
    assert task == TASK
    assert [question.vote for question in asked] == [0, 0, 1, 1, 2, 2]
    # A rewriter at temperature 0 would answer the same request with the same story.
    assert len({question.prompt[0]["content"] for question in asked[::2]}) == 3


@pytest.mark.parametrize(
    "replies",
    [
        [NoAnswerError("request_failed", "503")],
        [Reply(STORY, cut_off=True)],
        [f"<think>{STORY}"],
        [STORY, NoAnswerError("request_failed", "503")],
        [STORY, "It is 3600."],
        [STORY, Reply(SOLVED, cut_off=True)],
    ],
)
def test_a_rewriter_without_an_answer_leaves_the_plain_problem(replies):
    assert prepared(*replies)[0] == TASK


def test_a_solve_that_cannot_be_verified_accepts_nothing(monkeypatch):
    monkeypatch.setattr(
        MathVerifier, "check", lambda *_, **__: Verdict.failed("verifier_error", "")
    )
    assert prepared(STORY, SOLVED, rewrite_tries=1)[0] == TASK


def test_nothing_is_asked_unless_rewrites_are_on():
    assert prepared(rewrite=False) == (TASK, [])


def test_rewrites_need_a_rewriter():
    def checked(fields):
        tree = with_fields(read_recipe("infinite-math", small=False), fields)
        recipe = validate_recipe(tree, "infinite-math", settings_class)
        env = InfiniteMath(recipe.env)
        env.check(recipe)
        return env.roles()

    assert checked({}) == set()
    assert checked({"env.rewrite": True, "rewriter.model": "teller"}) == {"rewriter"}
    with pytest.raises(InputError, match="needs a `rewriter:` section"):
        checked({"env.rewrite": True})
