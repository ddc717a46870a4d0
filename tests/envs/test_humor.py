import asyncio
import json

import pytest

from rollmill.pipeline.envs.humor import Humor
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.store.run_settings import Invocation, resolve
from support.scripted_judge_client import ScriptedJudgeClient, shown

ROWS = [
    {
        "question": f"Joke {n}?",
        "response": f"Punchline {n}.",
        "Comedian": f"c{n}",
        "format": f"f{n}",
    }
    for n in range(5)
]
TOP = {"format": 2, "style": 2, "creativity": 3, "funniness": 3, "shareability": 3, "coherence": 3}


def make_env(tmp_path, rows=ROWS, **settings):
    (path := tmp_path / "jokes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Humor(Humor.Settings(name="humor", tasks=str(path), eval_share=0, **settings))


def tasks_of(env, split="train"):
    return [env.task(TaskKey(0, split, n)) for n in range(env.size(split))]


def scored(env, task, *replies, judge_client=None):
    replies = [Reply(reply) if isinstance(reply, str) else reply for reply in replies]
    return asyncio.run(env.score_group(task, replies, judge_client))


def rubric_reply(marks):
    return "\n".join(f"{name}: \\boxed{{{mark}}}" for name, mark in marks.items())


def recipe_with(small=False, **fields):
    return resolve(Invocation("generate", "humor", small, fields), None)[1]


def test_an_answer_is_compared_with_its_own_rows_response(tmp_path):
    env = make_env(tmp_path, scorer="exact")
    assert (env.score_kind, env.roles()) == ("binary", set())
    for task in tasks_of(env):
        verdicts = scored(env, task, *(row["response"] for row in ROWS))
        own = [row["question"] == task.prompt[0]["content"] for row in ROWS]
        assert [one.correct for one in verdicts] == [one.score == 1 for one in verdicts] == own


@pytest.mark.parametrize(
    ("reply", "exact", "similar"),
    [
        ("one two\nthree four", 1, 1),
        ("<think>hm</think>\none two \r\nthree four\n", 1, 1),
        ("One two three four", 0, 1),
        ("one three", 0, 2 * 2 / 6),
        ("four three two one", 0, 2 * 1 / 8),
        ("nothing alike", 0, 0),
        ("<think>one two\nthree four", 0, 0),
        (Reply("one two\nthree four", cut_off=True), 0, 0),
    ],
)
def test_exact_and_similarity(tmp_path, reply, exact, similar):
    for scorer, expected in (("exact", exact), ("similarity", similar)):
        (verdict,) = scored(
            make_env(tmp_path, scorer=scorer), Task([], "one two\nthree four"), reply
        )
        assert verdict.score == pytest.approx(expected)
        assert (verdict.correct is None) == (scorer == "similarity")


def test_similarity_without_spaces(tmp_path):
    (verdict,) = scored(make_env(tmp_path, scorer="similarity"), Task([], "猫が好き"), "犬が好き")
    assert verdict.score == 0.75


def test_the_rubric_names_each_rows_own_style_also_for_a_stored_task(tmp_path):
    env = make_env(tmp_path)
    assert (env.score_kind, env.roles()) == ("graded", {"judge"})
    for task in tasks_of(env):
        judge_client = ScriptedJudgeClient(
            lambda _: rubric_reply(TOP | {"funniness": 1, "style": 0})
        )
        stored = Task(task.prompt, task.answer, metadata=json.loads(json.dumps(task.metadata)))
        verdicts = [scored(env, one, "Ha.", judge_client=judge_client)[0] for one in (task, stored)]
        assert [verdict.score for verdict in verdicts] == [12 / 16] * 2
        n, (question, again) = task.answer[-2], judge_client.questions
        assert question == again
        assert shown(question) == {
            "request": f"Joke {n}?",
            "wanted": f"comedian: c{n}\nformat: f{n}",
            "answer": "Ha.",
        }


def test_an_unreadable_rubric_is_an_error(tmp_path):
    env, judge_client = (
        make_env(tmp_path),
        ScriptedJudgeClient(lambda _: rubric_reply(TOP | {"format": 3})),
    )
    (verdict,) = scored(env, tasks_of(env)[0], "Ha.", judge_client=judge_client)
    assert (verdict.score, verdict.status) == (None, "judge_unreadable")


def test_only_the_rubric_takes_rows_without_a_response(tmp_path):
    rows = [{"question": "Joke?"}]
    assert tasks_of(make_env(tmp_path, rows))[0].answer is None
    with pytest.raises(InputError, match="line 1: it has no response"):
        tasks_of(make_env(tmp_path, rows, scorer="similarity"))
    with pytest.raises(InputError, match="--tasks"):
        tasks_of(Humor(Humor.Settings(name="humor", scorer="exact")))


def test_a_teachers_conversations_give_the_responses(tmp_path):
    turns = [{"role": "user", "content": "Joke?"}, {"role": "assistant", "content": "Ha."}]
    (task,) = tasks_of(make_env(tmp_path, [{"messages": turns}], scorer="exact"))
    assert (task.prompt, task.answer) == (turns[:1], "Ha.")


def test_a_recipe_defines_the_criteria():
    env = Humor(recipe_with(**{"env.criteria": [{"name": "pun", "question": "?", "top": 4}]}).env)
    judge_client = ScriptedJudgeClient(lambda _: rubric_reply({"pun": 1}))
    assert scored(env, tasks_of(env)[0], "Ha.", judge_client=judge_client)[0].score == 0.25


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"judge": None}, "--judge-model"),
        ({"judge.prefill": "\\boxed{"}, "one_question_a_criterion"),
        ({"env.criteria": []}, "env.criteria"),
        ({"env.criteria": [{"name": name, "question": "?"} for name in "aA"]}, "same name"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(fields, advice):
    with pytest.raises(InputError, match=advice):
        recipe = recipe_with(**fields)
        Humor(recipe.env).check(recipe)


@pytest.mark.parametrize("small", [False, True])
def test_the_recipe_has_a_whole_grid_and_holds_some_out(small):
    recipe = recipe_with(small)
    (env := Humor(recipe.env)).check(recipe)
    cells = {
        (task.metadata["style"], task.metadata["format"])
        for task in tasks_of(env) + tasks_of(env, "eval")
    }
    assert [len(cells), *(len(set(side)) for side in zip(*cells, strict=True))] == [60, 10, 6]
    assert 6 <= env.size("eval") <= 20
