import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import yaml
from huggingface_hub import DatasetCard

import rollmill
from rollmill.flows.chain_steps import StepHooks
from rollmill.flows.commands.chain import ChainCommand
from rollmill.pipeline.rollouts.budget import BudgetTracker
from support.published import places_of
from support.runs import read
from support.scripted_server import error


def fields(**kinds):
    return {"type": "object", "properties": kinds, "required": list(kinds)}


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOPICS = {"template": "Topics of {subject}", "schema": "topics.json", "tasks": "subjects.csv"}
STEPS = [
    {"name": "topics", "env": TOPICS},
    {"name": "questions", "explode": "topics", "env": {"template": "Ask about {topics}"}},
    {"name": "answers", "env": {"template": "Answer {completion}"}},
    {
        "name": "judged",
        "env": {"template": "Grade {questions_completion}: {completion}", "schema": "grade.json"},
    },
    {"name": "good", "export": {"where": "grade > 1", "out": "good.jsonl"}},
]


def reply(prompt, rng):
    verb, rest = prompt.last.split("\n")[0].split(" ", 1)
    about = rest.split()[-1]
    return {
        "Topics": json.dumps({"topics": [f"{about}1", f"{about}2"]}),
        "Ask": f"Q-{about}",
        "Answer": f"A-{about}",
        "Grade": json.dumps({"grade": int(about[-1]) if about[-1].isdigit() else 0}),
    }[verb]


@pytest.fixture
def policy(cli, server):
    server.reply = reply
    Path("subjects.csv").write_text("subject,owner\nart,private-ann\nlaw,private-bob\n")
    Path("topics.json").write_text(json.dumps(fields(topics={"type": "array", "items": TEXT})))
    Path("grade.json").write_text(json.dumps(fields(grade=NUMBER)))
    return {"engine": "openai", "model": "scripted", "base_url": server.url, "retries": 0}


@pytest.fixture
def chain(cli, policy, monkeypatch):
    """Without Prefect, on which the manual's example runs."""
    monkeypatch.setattr(ChainCommand, "execute", lambda self: self.run_steps(StepHooks()))

    def run(steps, *flags, code=0, out="out", **shared):
        Path("chain.yaml").write_text(yaml.safe_dump({"policy": policy, **shared, "steps": steps}))
        return cli("chain", "chain.yaml", "--out", out, *flags, code=code)

    return run


def asked(server):
    return Counter(body["messages"][-1]["content"].split("\n")[0] for body in server.bodies)


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def test_topics_questions_answers_and_a_judge_can_be_traced_and_published(cli, chain, server):
    chain(STEPS)
    assert len(server.bodies) == 2 + 3 * 4
    assert lines("out/good.jsonl") == [
        {
            "subject": name,
            "owner": owner,
            "topics_completion": json.dumps({"topics": [f"{name}1", f"{name}2"]}),
            "topics": f"{name}2",
            "questions_completion": f"Q-{name}2",
            "answers_completion": f"A-Q-{name}2",
            "completion": '{"grade": 2}',
            "grade": 2,
        }
        for name, owner in (("art", "private-ann"), ("law", "private-bob"))
    ]

    for command in (("publish", "out", "me/quiz", "--dry-run", "no"), ("query", "out", "funnel")):
        assert "holds runs. Name one: out/answers, out/judged" in cli(*command, code=2).message

    Path("out").rename("moved")
    [last] = [row for row in read("moved/judged") if "law2" in row["prompt"][-1]["content"]]
    found = cli("show", "moved/judged", last["rollout_id"], "--json").json()["ancestors"]
    assert [own["source"] for own in found] == ["answers", "questions", "topics", "subjects.csv"]
    assert [own["completion"] for own in found[:2]] == ["A-Q-law2", "Q-law2"]
    assert found[-1]["row_number"] == 2
    traced = rollmill.query(
        sorted(Path("moved").glob("*/")),
        f"FROM ancestors WHERE rollout_id = '{last['rollout_id']}' ORDER BY steps_back",
    )
    assert list(traced["ancestor_id"]) == [own["rollout_id"] for own in found[:3]]
    assert list(traced["source_row"]) == [None, None, 2]

    Path("moved/judged").rename("alone")
    shutil.rmtree("moved")
    assert found[0]["rollout_id"] in cli("show", "alone", last["rollout_id"]).out
    cli("publish", "alone", "me/data", "--dry-run", "preview")
    card = DatasetCard.load("preview/README.md").text
    assert "| questions | topics, a row for each of its topics | prompts | scripted |" in card
    assert "completion is the column answers" in card
    assert "Topics of {subject}" in card and card.count("rollmill generate recipe") == 4
    assert "path: run-1" in Path("preview/recipe-2.yaml").read_text()
    assert not places_of(["private-", "owner", Path.cwd(), server.url], "preview")


def test_only_new_rows_are_paid_for_after_a_failure_or_a_longer_file(chain, server):
    async def intercept(request, body):
        return error(500, "down") if "Ask about art1" in str(body) else None

    server.intercept = intercept
    clean = {"name": "clean", "curate": {"where": "topics <> 'law1'"}}
    steps = [*STEPS[:2], clean, STEPS[2], {"name": "all", "export": {"out": "all.jsonl"}}]
    assert "Step questions: " in chain(steps, code=3).message
    assert [row["completion"] for row in lines("out/all.jsonl")] == ["A-Q-art2", "A-Q-law2"]

    server.intercept = None
    clean["curate"] = {"where": "topics IN ('sea1', 'art1')"}  # and so not those that it had
    Path("subjects.csv").write_text("subject,owner\nsea,c\nart,a\nlaw,b\n")
    chain(steps)
    topics = ["sea1", "art1"]
    rows = lines("out/all.jsonl")
    assert [row["completion"] for row in rows] == [f"A-Q-{own}" for own in topics]
    assert len(server.bodies) == 3 + (6 + 1) + 4
    assert [row["questions_completion"] for row in rows] == [f"Q-{own}" for own in topics]
    assert {text: n for text, n in asked(server).items() if n > 1} == {"Ask about art1": 2}
    questions = {row["rollout_id"]: row["completion"] for row in read("out/clean")}
    for task in (own for own in read("out/answers", "tasks") if own["row_number"]):
        assert task["task_prompt"][0]["content"] == f"Answer {questions[task['parent_rollout_id']]}"

    renamed = [steps[0], steps[1] | {"name": "other"}, *steps[2:]]
    assert "Step answers: It began with the rows of questions" in chain(renamed, code=2).message


def test_the_budget_is_for_all_steps_together_and_a_killed_step_counts(chain, server, policy):
    policy["concurrency"] = 1
    with pytest.MonkeyPatch.context() as patch:  # as after a kill, the total is only journalled
        patch.setattr(BudgetTracker, "close", lambda self: self._closing.set())
        first = chain(STEPS[:1], "--json").json()["tokens"]
    assert first and not any(row["stage"] == "spending" for row in read("out/topics", "metrics"))
    for step in (STEPS[1], STEPS[1] | {"name": "renamed"}):
        stopped = chain([STEPS[0], step], "--budget-tokens", first + 1, code=3)
        assert f"chain's budget of {first + 1:,} tokens" in stopped.message
        assert len(server.bodies) == 2 + 1
    assert not Path("out/renamed").exists()


def later(**step):
    return [*STEPS[:2], {"name": "last", **step}]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (later(env={"template": "{topic}"}), "'topic', which the step questions lacks.*'topics'"),
        (later(env={"template": "{topics}", "sistem": "x"}), "unknown key 'env.sistem'"),
        (later(explode="topics", env={"template": "{topics}"}), "no field 'topics'"),
        (later(where="grade > 1", env={"template": "{topics}"}), "`where`.*grade"),
        (later(extends="math", env={"template": "{topics}"}), "it has no `answer`"),
        (later(env={"template": "{topics}"}, policy={"base_url": []}), "needs a key"),
        (later(curate={"where": "nothing > 1"}), "nothing"),
        (later(export={"where": "nothing > 1"}), "nothing"),
        (later(export={"where": 5}), "where: Input should be a valid string"),
        (later(export={"out": "../subjects.csv"}), "exists"),
        (later(template="{topics}"), "belongs under `env:`"),
        (later(**{"from": "last"}), "no earlier step"),
        (later(name="Topics"), "Two steps"),
        (later(name="../up"), "needs a `name`"),
    ],
)
def test_a_fault_in_the_last_step_is_found_before_the_first(chain, server, steps, cause):
    Path("out").mkdir()
    message = chain(steps, code=2).message
    assert re.search(cause, message, re.DOTALL) and "rollmill-" not in message
    assert not server.bodies and not list(Path("out").iterdir())


def test_a_run_is_a_source_of_the_rows_that_passed(cli, policy, server):
    Path("sums.jsonl").write_text(
        "".join(f'{{"problem": "Answer {n}", "answer": "1", "n": {n}}}\n' for n in range(4))
    )
    flags = ["--engine", "openai", "--model", "scripted", "--base-url", server.url]
    server.reply = lambda prompt, rng: f"\\boxed{{{int('0' not in prompt)}}}"
    cli("generate", "math", "--tasks", "sums.jsonl", *flags, "--group-size", 1, "--out", "test")

    def child(out, *settings, tasks="test", code=0):
        flags_of_source = [word for own in settings for word in ("--set", f"env.tasks.{own}")]
        arguments = ["--tasks", tasks, "--template", "{n} {completion}", *flags_of_source]
        return cli("generate", "prompts", *arguments, *flags, "--out", out, code=code)

    def prompts(run):
        return sorted(row["prompt"][0]["content"] for row in read(run))

    child("a", "where=n < 3")
    assert prompts("a") == ["1 \\boxed{1}", "2 \\boxed{1}"]
    parents = {row["rollout_id"]: row["row_number"] - 1 for row in read("test")}
    for task in read("a", "tasks"):
        assert parents[task["parent_rollout_id"]] == json.loads(task["columns"])["n"]
    child("b", "all_rows=true", "where=NOT passed")
    assert prompts("b") == ["0 \\boxed{0}"]
    assert "Left out: 3 where, 1 not_passed" in child("c", "where=n > 9", code=2).message
    assert "is none" in child("c", "where=n > 1", tasks="sums.jsonl", code=2).message
    assert not Path("c").exists()
