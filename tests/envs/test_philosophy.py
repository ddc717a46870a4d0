import asyncio
import csv
import json

import pytest

from rollmill.pipeline.envs.philosophy import Philosophy
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.scoring.judges.client import NoAnswerError
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.store.run_settings import Invocation, resolve
from support.scripted_judge_client import ScriptedJudgeClient, likes_longer, shown

TURNS = [("system", "Be kind."), ("user", "Why?"), ("assistant", "Because."), ("user", "And?")]
PROMPT = [{"role": role, "content": text} for role, text in TURNS]
WHOLE = [*PROMPT, {"role": "assistant", "content": "That is all."}]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


def make_env(**settings):
    return Philosophy(Philosophy.Settings(name="philosophy", **settings))


def recipe_with(small=False, **fields):
    return resolve(Invocation("generate", "philosophy", small, fields), None)[1]


def prompt_of(tmp_path, row):
    (path := tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    return make_env().read_tasks(Source(path=str(path)))[0].prompt


def prepared(env, task, split="train", count=1):
    async def run():
        return [await env.prepare(task, TaskKey(0, split, n), None) for n in range(count)]

    return asyncio.run(run())


@pytest.mark.parametrize(
    "row",
    [
        {"messages": WHOLE},
        {"prompt": PROMPT},
        {"conversation": [turn | {"language": "English", "toxic": False} for turn in WHOLE]},
        {"conversation": [*WHOLE, {"role": "user", "content": ""}]},
        {"conversations": [{"from": SHAREGPT[role], "value": text} for role, text in TURNS]},
        {"System": "Be kind.", "Messages": ["Why?", "Because.", "And?", "That is all."]},
        {"messages": [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in TURNS]},
    ],
)
def test_conversations_are_cut_at_the_last_user_turn(tmp_path, row):
    assert prompt_of(tmp_path, row) == PROMPT


@pytest.mark.parametrize(
    "cell", [json.dumps(WHOLE), repr(WHOLE), repr(WHOLE).replace("}, {", "}\n {")]
)
def test_a_conversation_in_a_cell(tmp_path, cell):
    with (path := tmp_path / "tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], ["007", cell]])
    (task,) = make_env().read_tasks(Source(path=str(path)))
    assert (task.prompt, task.id) == (PROMPT, "007")


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ("Why?", "Why?"),
        ({"question": '[{"a": 1}] is what?'}, '[{"a": 1}] is what?'),
        ({"instruction": "Discuss.", "input": "All is water."}, "Discuss.\n\nAll is water."),
    ],
)
def test_plain_prompts(tmp_path, row, text):
    assert prompt_of(tmp_path, row) == [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"title": "Why?"}, "no prompt"),
        ({"messages": []}, "no user turn"),
        ({"messages": WHOLE[-1:]}, "no user turn"),
        ({"messages": json.dumps(WHOLE)[:-9]}, "not a readable list"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "role of turn 1 is 'tool'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "turn 1 is not text"),
        ({"messages": [PROMPT[1], 3]}, "turn 2 is not an object"),
        ({"prompt": {"a": 1}}, "prompt is not text"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, reason):
    with pytest.raises(InputError, match=f"line 1: .*{reason}"):
        prompt_of(tmp_path, row)


def test_one_training_task_in_twenty_is_primed_and_none_in_evaluation():
    env, task = make_env(), Task(PROMPT[1:])
    tasks = prepared(env, task, count=2000)
    primed = [one for one in tasks if one.primed_prompt]
    assert 70 < len(primed) < 130
    assert tasks == prepared(env, task, count=2000)
    system = {"role": "system", "content": env.settings.preference}
    assert (primed[0].prompt, primed[0].primed_prompt) == (PROMPT[1:], [system, *PROMPT[1:]])
    assert prepared(make_env(primed_share=1), task, "eval") == [task]


def test_a_primed_answer_is_judged_under_the_plain_prompt():
    env, judge_client = (
        make_env(primed_share=1, preference="Rhyme."),
        ScriptedJudgeClient(likes_longer),
    )
    (task,) = prepared(env, Task(PROMPT))
    assert task.primed_prompt == [{"role": "system", "content": "Be kind.\n\nRhyme."}, *PROMPT[1:]]
    verdicts = asyncio.run(
        env.score_group(task, [Reply("bb"), Reply("a"), Reply("ccc")], judge_client)
    )
    assert [verdict.score for verdict in verdicts] == [0, -1, 1]
    assert {shown(one)["request"] for one in judge_client.questions} == {
        "System: Be kind.\n\nUser: Why?\n\nAssistant: Because.\n\nUser: And?"
    }


def test_a_prompt_over_the_budget_is_skipped():
    assert prepared(make_env(max_prompt_chars=24), Task(PROMPT))
    with pytest.raises(NoAnswerError, match="24 characters") as caught:
        prepared(make_env(max_prompt_chars=23), Task(PROMPT))
    assert caught.value.status == "prompt_too_long"


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"judge": None}, "--judge-model.*--judge-url"),
        ({"env.votes": 3}, "judge.temperature"),
        ({"sampling.group_size": 1}, "--group-size"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(fields, advice):
    recipe = recipe_with(**fields)
    with pytest.raises(InputError, match=advice):
        Philosophy(recipe.env).check(recipe)


def test_the_judge_keeps_its_own_model():
    recipe = recipe_with(**{"policy.model": "mine", "env.votes": 3, "judge.temperature": 0.5})
    Philosophy(recipe.env).check(recipe)
    assert recipe.judge.model == "Qwen/Qwen3-4B"


@pytest.mark.parametrize("small", [False, True])
def test_the_recipe_holds_out_some_of_its_own_prompts(small):
    recipe = recipe_with(small)
    (env := Philosophy(recipe.env)).check(recipe)
    train, held_out = (
        {env.task(TaskKey(0, split, n)).prompt_hash for n in range(100)}
        for split in ("train", "eval")
    )
    assert len(train | held_out) == len(train) + len(held_out) == 60
    assert 6 <= len(held_out) <= 20
