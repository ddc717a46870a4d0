import json
from pathlib import Path

import pytest
from huggingface_hub import DatasetCard

from rollmill.schemas.records import TaskRecord
from support.published import load, places_of
from support.runs import read
from support.synthetic_runs import (
    as_episode,
    called,
    groups,
    said,
    tool,
    use_tools,
    votes,
    write_run,
)

KEY = 'an-odd-"key"-0123456789'


def test_the_configs_and_the_card_have_whole_conversations(cli):
    write_run("run", groups(2, change=use_tools))
    assert "no dpo config: there are episodes" in publish(cli).out
    stored = [row["messages"] for row in read("run")]
    assert load("out", "rollouts")["train"]["messages"] == stored
    example = load("out", "sft")["train"][0]
    assert example["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"a": 0, "b": 0}
    assert len(example["messages"]) == 6 and len(json.loads(example["tools"])) == 2
    card = DatasetCard.load("out/README.md").text
    assert 'calls add({"a": 0, "b": 0})\n\ntool: 0\n' in card and "assistant_only_loss" in card
    assert "|  |\n" not in card.partition("## Columns")[2]


def publish(cli):
    return cli("publish", "run", "me/data", "--dry-run", "out")


def test_no_text_of_a_removed_row_and_no_unused_column_is_published(cli):
    rows = groups(1, change=use_tools)
    gone = [*called("Private", {"Private": 1}, "Private", "Private", "Private"), said("Private")]
    as_episode(rows[0], gone, tools=[tool("Private")])
    rows[0].removed, rows[0].fields = True, '{"a": "Private"}'
    shared = ("run_id", "task_id", "task_hash", "prompt_hash", "env", "task_prompt")
    task = TaskRecord(
        **{name: getattr(rows[0], name) for name in shared}, split="train", columns='"Private"'
    )
    [asked] = votes(1, 1, role="simulated_user", rollout_ids=["g0-0"], reply="Private")
    write_run("run", [task, asked, *rows])
    publish(cli)
    assert places_of(["Private"], "out") == [] and len(read("out", "tasks")) == 1
    [numbers] = read("out/removed")
    assert (numbers["turns"], numbers["stop_reason"], len(numbers["segments"])) == (2, "done", 3)


@pytest.mark.parametrize(
    ("arguments", "result", "description", "words"),
    [
        ({"key": KEY}, "", "", "rollouts.messages"),
        ({}, "", KEY, "rollouts.tools"),
        ({}, "OTHER=sk-proj-" + "a1" * 16, "", "a key that begins sk-pro."),
        ({}, "Error: no file 'RUN/notes.txt'", "", "RUN"),
        ({"code": "cd\nRUN"}, "", "", "RUN"),
        ({}, "", "Reads RUN.", "RUN"),
    ],
)
def test_what_tools_saw_of_this_machine_is_not_made_public(
    cli, hub, monkeypatch, arguments, result, description, words
):
    def here(text):
        return text.replace("RUN", str(Path("run").absolute()))

    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    turns = [*called("read", here(json.dumps(arguments)), here(result)), said("Done.")]
    [row] = groups(1, size=1)
    write_run("run", [as_episode(row, turns, tools=[tool(here(description))])])
    assert here(words) in cli("publish", "run", "me/data", "--public", code=2).message
    assert not hub.repositories


def test_a_sandboxs_paths_are_data(cli):
    turns = [*called("ls", {}, "/home/user/a.py on 127.0.0.1"), said("Done.")]
    write_run("run", [as_episode(*groups(1, size=1), turns)])
    assert "They are data" not in publish(cli).err and read("out") == read("run")
