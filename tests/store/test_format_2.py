"""A run of format 2. Never make it again: every later release must open it.

It is `rollmill run recipe.yaml` on scripted servers, killed in its second round as four episodes
awaited their second reply. The folder's path was then replaced by /example, wherever it stood.
"""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.rounds import Rounds
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import read_frames
from rollmill.pipeline.store.run_settings import Invocation
from support.paths import FIXTURES
from support.runs import read

ROWS = {"tasks": 3, "evals": 2, "judgements": 6, "rollouts": 4, "metrics": 42}


@pytest.fixture(autouse=True)
def copied(cli):
    shutil.copytree(FIXTURES / "format-2", ".", dirs_exist_ok=True)


def test_it_is_checked_queried_and_exported_whole(cli):
    figures = cli("check", "run", "--json").json()
    assert figures["policies"] == 1 and figures["rows"] == ROWS
    query = """SELECT turns, tool_call_count, len(segments) AS segments, columns
               FROM rollouts JOIN tasks USING (task_hash) ORDER BY group_seq LIMIT 1"""
    number = read("run")[0]["row_number"]
    row = Path("tasks.jsonl").read_text().splitlines()[number - 1]
    assert cli("query", "run", query, "--format", "json").json() == [
        {"turns": 2, "tool_call_count": 1, "segments": 3, "columns": row}
    ]
    cli("export", "run", "--format", "sft", "--out", "sft.jsonl")
    lines = Path("sft.jsonl").read_text().splitlines()
    roles = [[message["role"] for message in json.loads(line)["messages"]] for line in lines]
    assert roles == [["user", "assistant", "tool", "assistant"]] * 2


def test_every_episode_reaches_what_is_made_from_it(cli):
    cli("curate", "run", "--out", "curated")
    cli("publish", "curated", "me/data", "--dry-run", "published")
    names = ("messages", "tools", "segments", "loss_mask", "score")
    made, own = ([[row[n] for n in names] for row in read(run)] for run in ("published", "run"))
    assert made == own


def test_it_resumes_in_mid_episode_with_its_policy(cli, new_server):
    journals = Path("run/journal").glob("*.journal")
    notes = {k: v for path in journals for f in read_frames(path) for k, v in f.held.items()}
    held = {key: note["sample"] for key, note in notes.items() if note and "sample" in note}
    policy = new_server(Path("model").absolute(), AutoTokenizer.from_pretrained("model"))
    judge = new_server("judge")
    policy.reply, judge.reply = (lambda *_: "At last."), (lambda *_: r"\boxed{A}")
    urls = {"policy.base_url": [policy.url], "judge.base_url": [judge.url]}
    folder = RunFolder(Path("run").absolute())
    with open_run(Invocation("run", "recipe.yaml", fields=urls), folder) as context:
        Rounds(context).generate(1)

    second = {row["rollout_id"]: row for row in read("run") if row["round"] == 1}
    assert len(held) == 4 and second.keys() == held.keys()
    for key, sample in held.items():
        row, first = second[key], sample["completion_token_ids"]
        assert row["completion_token_ids"][: len(first)] == first
        assert (row["turns"], row["completion"], row["version_end"]) == (2, "At last.", 1)
