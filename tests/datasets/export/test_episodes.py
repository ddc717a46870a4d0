"""Episodes in each format, in TRL's hands, and back through `import`."""

import json
import os
import re
from pathlib import Path
from unittest import mock

import datasets
import pytest
import trl

from rollmill.schemas.records import plain_messages
from support.runs import read
from support.synthetic_runs import TOOLS, as_episode, called, groups, said, use_tools, write_run
from support.tiny_models import load_plain, make_tokenizer

CHAT = [said("50"), {"role": "user", "content": "Lower."}, said("25")]
BYE = {"role": "user", "content": "Bye."}


def lines(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def exported(cli, format, *flags, run="run"):
    flags = ("--format", format, "--out", "out.jsonl", "--overwrite", "--json", *flags)
    return cli("export", run, *flags).json()["left_out"], lines("out.jsonl")


def write_episodes(*episodes):
    """Each is right, and is its messages after the prompt, perhaps with `as_episode`'s others."""
    rows = groups(len(episodes), size=1)
    for row, own in zip(rows, episodes, strict=True):
        as_episode(row, *own if isinstance(own, tuple) else [own])
    write_run("run", rows)


@pytest.mark.parametrize("file", ["sft.jsonl", "sft.parquet"])
def test_trl_renders_the_calls_as_they_were_made_and_learns_no_result(cli, tiny_model, file):
    write_run("run", groups(1, change=use_tools))
    result = cli("export", "run", "--format", "sft", "--out", file)
    assert "assistant_only_loss=True" in result.err
    load, configure = (re.search(rf"{name}\.[lS].*", result.out)[0] for name in ("datasets", "trl"))
    rows = eval(f"{load[:-1]}, cache_dir='cache')", {"datasets": datasets})["train"]
    assert [list(own) for own in rows[0]["messages"][2::3]] == [
        ["role", "content", "tool_call_id"],
        ["role", "content"],
    ]

    tokenizer = make_tokenizer()
    tokenizer.chat_template = trl.chat_template_utils.qwen3_chat_template
    plain = "'trl', use_cpu=True, bf16=False, report_to='none', max_length=None, "
    with mock.patch.dict(os.environ):
        config = eval(configure.replace("(", f"({plain}"), {"trl": trl})
        trainer = trl.SFTTrainer(
            load_plain(tiny_model()), config, train_dataset=rows, processing_class=tokenizer
        )
    example = trainer.train_dataset[0]
    whole = tokenizer.decode(example["input_ids"])
    learnt = tokenizer.decode([own for own in example["labels"] if own != -100])
    assert all(json.dumps(tool) in whole for tool in TOOLS)
    assert re.findall(r"<tool_call>\n(.*)", learnt) == [
        '{"name": "add", "arguments": {"a": 0, "b": 0}}',
        '{"name": "search", "arguments": {"query": "puzzle 0", "sites": ["a"]}}',
    ]
    assert "Sum." in learnt and "It is 0." in learnt
    assert "Page 0" in whole and "Page 0" not in learnt

    cli("import", file, "--out", "back")
    same = ("prompt", "messages", "tools", "turns", "completion", "tool_error_count")
    assert [[row[name] for name in same] for row in read("back")] == [
        [row[name] for name in same] for row in read("run")[:2]
    ]
    cli("export", "back", "--format", "sft", "--out", f"again-{file}")
    assert Path(f"again-{file}").read_bytes() == Path(file).read_bytes()


def test_sft_takes_the_episodes_that_are_fit_to_copy(cli):
    submitted = called("add", {"a": 2**63}, "Right.")
    write_episodes(
        submitted,
        ([*CHAT, BYE], "max_turns", None),
        (submitted, "max_turns"),
        [*called("", "add(1, 2)", "Error: no JSON"), said("3")],
        [*called("add", '{"a": "\\ud800"}', "Error: no number"), said("3")],
        [*called("add", {"a": 2**64}, "0"), said("3")],
    )
    left_out, (call, chat) = exported(cli, "sft")
    assert left_out == {"ended_on_call": 1, "malformed_call": 2, "huge_number": 1}
    assert call["messages"][-1]["tool_calls"][0]["function"]["arguments"] == {"a": 2**63}
    assert (chat["messages"][1:], chat["tools"]) == (CHAT, "[]")


def test_a_chat_has_no_tools_and_each_reply_loses_its_thinking(cli):
    def thinking(start):
        return [own | {"content": start + own["content"]} for own in CHAT], "done", None

    write_episodes(
        thinking("<think>Hm.</think>\n"), thinking("<think>"), ([said("7")], "done", None)
    )
    left_out, (chat, plain) = exported(cli, "sft", "--thinking", "strip")
    assert left_out == {"unfinished_thinking": 1} and list(chat) == ["messages"]
    assert [own["content"] for own in chat["messages"][1:]] == [
        *("50", "<think>Hm.</think>\nLower.", "25")
    ]
    assert plain["messages"][1:] == [said("7")]


def test_formats_without_a_mask_refuse_turns_and_prompts_say_what_they_lack(cli):
    write_run("run", groups(2, change=use_tools))
    for format in ("dpo", "kto"):
        refusal = cli("export", "run", "--format", format, "--out", "x.jsonl", code=2)
        assert "has no mask" in refusal.message and not Path("x.jsonl").exists()
    assert "only open" in cli("export", "run", "--format", "grpo", "--out", "x.jsonl").err
    assert [len(line["prompt"]) for line in lines("x.jsonl")] == [1, 1]


def test_a_single_call_is_paired_with_its_tools(cli):
    def call_once(row):
        number = row.sample_index if row.task_index else 7
        as_episode(row, called("add", {"a": number}, "Done.", f"<think>{row.rollout_id}</think>"))

    write_run("run", groups(2, size=2, right=lambda task: 1, change=call_once))
    left_out, [pair] = exported(cli, "dpo", "--thinking", "strip")
    assert left_out == {"no_pair": 2} and json.loads(pair["tools"]) == TOOLS
    sides = [own["tool_calls"][0] for own in pair["chosen"] + pair["rejected"]]
    assert [own["function"]["arguments"] for own in sides] == [{"a": 0}, {"a": 1}]
    assert [line["label"] for line in exported(cli, "kto")[1]] == [True, False] * 2


@pytest.mark.parametrize("file", ["groups.jsonl", "groups.parquet"])
def test_atropos_masks_the_results_and_comes_back_whole(cli, file):
    def with_tokens(row):
        use_tools(row)
        row.prompt_token_ids, row.completion_token_ids = [1], [2, 3, 4]
        row.logprobs, row.loss_mask = [-0.5, 0.0, -0.25], [True, False, True]

    write_run("run", groups(1, change=with_tokens))
    cli("export", "run", "--format", "atropos", "--out", file)
    cli("import", file, "--out", "back")
    _, [group] = exported(cli, "atropos")
    assert group["masks"] == [[-100, 2, -100, 4]] * 4
    assert group["inference_logprobs"] == [[1.0, -0.5, 1.0, -0.25]] * 4
    whole = [plain_messages(row["messages"])[:6] for row in read("run")]
    assert group["messages"] == whole == [plain_messages(row["messages"]) for row in read("back")]
    assert exported(cli, "atropos", run="back")[1] == [group]
