"""One entry of GROUP_FILTERS is all that a filter needs, in every command that filters."""

from pathlib import Path

import pytest

from rollmill.pipeline.curriculum.filter import GROUP_FILTERS, GroupFilter
from support.runs import read


@pytest.fixture
def run(cli, server, monkeypatch):
    """Two tasks, each sampled twice, and half of each group's answers are right."""
    few = GroupFilter(lambda group, _: len(group.rollouts) > 3, "Sample smaller groups.")
    monkeypatch.setitem(GROUP_FILTERS, "too_many", few)
    Path("tasks.csv").write_text("question,answer\nFirst?,1\nSecond?,1\n")
    replies = iter([r"\boxed{1}", r"So \boxed{1}", r"\boxed{2}", r"\boxed{3}"] * 4)
    server.reply = lambda *_: next(replies)
    api = ["--engine", "openai", "--model", "scripted", "--base-url", server.url]
    amounts = ["--groups", 4, "--group-size", 4, "--set", "policy.concurrency=1"]
    cli("generate", "math", "--tasks", "tasks.csv", *api, *amounts, "--out", "run")
    assert [row["drop_reason"] for row in read("run")] == ["too_many"] * 16
    return "run"


def test_export_leaves_out_its_tasks_and_gives_its_advice(cli, run):
    message = cli("export", run, "--format", "grpo", "--out", "tasks.jsonl", code=2).message
    assert "Sample smaller groups." in message


def test_curate_asks_it_again_about_a_group_that_lost_rows(cli, run):
    cli("curate", run, "--where", "given_answer <> '3'", "--out", "curated")
    assert {row["kept"] for row in read("curated") if not row["removed"]} == {True}
