import json
import os
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
from datasets import Dataset
from huggingface_hub import constants
from trl import SFTConfig, SFTTrainer

from rollmill.pipeline.training.example_loader import ExampleLoader
from rollmill.pipeline.training.train_state import TrainState
from support.tiny_models import load_plain, make_model, make_tokenizer
from support.training import settings, steps_of, weights_of


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


def shown(text):
    return text.replace("<|start|>", "^").replace("<|end|>", "$").replace("\n", " ")


def write(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.fixture
def trained(cli, tiny_model, monkeypatch):
    """Trains, and gives each example or pair: turns from ^ to $, and the trained tokens in ⟦⟧."""
    tokenizer, updates, units = make_tokenizer(), ExampleLoader.updates, []

    def watched(loader, *arguments):
        units.clear()
        for update in updates(loader, *arguments):
            units.extend(update)
            yield update

    def text_of(example):
        tokens = zip(example.completion, example.mask, strict=True)
        marked = (("⟦{}⟧" if on else "{}").format(tokenizer.decode([own])) for own, on in tokens)
        return shown(tokenizer.decode(example.prompt) + "".join(marked).replace("⟧⟦", ""))

    def train(*arguments, model=None):
        monkeypatch.setattr(ExampleLoader, "updates", watched)
        cli("train", *arguments, "--model", model or tiny_model())
        return sorted(" > ".join(map(text_of, unit)) for unit in units)

    return train


ASKED = "^user Q$ ^assistant "
TWICE = "^user P$ ^assistant O$ ^user Q$ ^assistant "
EARLIER = [user("P"), said("O"), user("Q")]
BOTH = "^user P$ ^assistant ⟦O$⟧ ^user Q$ ^assistant ⟦A$⟧"
HUMAN, GPT = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}
CHATML = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
SFT = [
    ({"messages": [*EARLIER, said("A")], "prompt": "P", "tokens": 9}, BOTH),
    ({"prompt": EARLIER, "completion": [said("A")]}, TWICE + "⟦A$⟧"),
    ({"messages": EARLIER, "response": "A"}, TWICE + "⟦A$⟧"),
    ({"prompt": "Q", "completion": "A", "answer": "gold"}, ASKED + "⟦A$⟧"),
    ({"question": "Q", "answer": 42}, ASKED + "⟦42$⟧"),
    ({"prompt": "Q", "completion": '{"role": "cook"}'}, ASKED + '⟦{"role": "cook"}$⟧'),
    ({"prompt": CHATML, "completion": "A<|im_end|>"}, ASKED + "⟦A$⟧"),
    ({"conversations": [HUMAN, GPT], "system": "S"}, "^system S$ " + ASKED + "⟦A$⟧"),
    ({"instruction": "Q", "input": "I", "output": "A", "text": "x"}, "^user Q  I$ ^assistant ⟦A$⟧"),
    ({"instruction": "Q", "input": "", "output": "A", "history": [["P", "O"]]}, BOTH),
    ({"text": "Just text"}, "J⟦ust text$⟧"),
    ({"text": CHATML + "A<|im_end|>\n"}, ASKED + "⟦A$⟧"),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ASKED + "⟦A$⟧"),
    ({"prompt": "Q", "completion": "bad", "label": "False"}, None),
]
PAIR, LATER_PAIR = f"{ASKED}⟦A$⟧ > {ASKED}⟦B$⟧", f"{TWICE}⟦A$⟧ > {TWICE}⟦B$⟧"
WHOLE = {"chosen": [*EARLIER, said("A")], "rejected": [*EARLIER, said("B")]}
TRANSCRIPT = "\n\nHuman: P\n\nAssistant: O\n\nHuman: Q\n\nAssistant:"
DPO = [
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, PAIR),
    ({"prompt": EARLIER, "chosen": [said("A")], "rejected": [said("B")]}, LATER_PAIR),
    (WHOLE, LATER_PAIR),
    (WHOLE | {"prompt": "P", "messages": WHOLE["chosen"], "score_chosen": 8}, LATER_PAIR),
    (WHOLE | {"prompt": EARLIER}, LATER_PAIR),
    ({"chosen": TRANSCRIPT + " A", "rejected": TRANSCRIPT + " B"}, LATER_PAIR),
    ({"prompt": TRANSCRIPT, "chosen": " A", "rejected": " B"}, LATER_PAIR),
    ({"chosen": "It is blue", "rejected": "It is black"}, "It is⟦ blue$⟧ > It is⟦ black$⟧"),
    ({"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "B"}}, PAIR),
    ({"instruction": "Q", "history": [["P", "O"]], "chosen": "A", "rejected": "B"}, LATER_PAIR),
    (
        {"input": {"messages": [user("Q")]}, "preferred_output": [said("A")]}
        | {"non_preferred_output": [said("B")]},
        PAIR,
    ),
]


@pytest.mark.parametrize(("algo", "cases"), [("sft", SFT), ("dpo", DPO)])
def test_each_shape_trains_on_its_replies_alone(trained, algo, cases):
    file = write("rows.jsonl", [row for row, _ in cases])
    assert trained(file, "--algo", algo) == sorted(text for _, text in cases if text)


def test_a_prompts_tool_calls_are_context_and_a_conversations_are_trained_on(trained):
    function = {"name": "add", "arguments": {"a": 1}}
    called = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    prompt = [user("Q"), called, {"role": "tool", "name": "add", "content": "2"}]
    tools = [{"type": "function", "function": {"name": "add", "description": "Sums"}}]
    rows = [{"prompt": prompt, "completion": [said("A")]}, {"messages": [*prompt, said("A")]}]
    context, whole = trained(write("rows.jsonl", [row | {"tools": tools} for row in rows]))
    assert "Sums" in context and context.count("⟦") == 1 and context.endswith("⟦A$⟧")
    assert whole.replace("⟦", "", 1).replace("⟧", "", 1) == context
    assert "add" in whole.split("⟦")[1].split("⟧")[0]


def test_a_template_without_a_system_role_still_gets_the_system_prompt(trained, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "in messages", "in messages if m.role != 'system'"
    )
    file = write("rows.jsonl", [{"system": "S", "prompt": "Q", "completion": "A"}])
    model = make_model(tmp_path / "model", tokenizer=tokenizer)
    assert trained(file, model=model) == ["^user S  Q$ ^assistant ⟦A$⟧"]


@pytest.mark.parametrize("shape", ["text", "standard", "conversational"])
def test_the_loss_is_trls(cli, tiny_model, shape):
    pairs = [("The sky", " is blue"), ("Two and two", " make four, or so")]
    rows = {
        "text": [{"text": a + b} for a, b in pairs],
        "standard": [{"prompt": a, "completion": b} for a, b in pairs],
        "conversational": [{"prompt": [user(a)], "completion": [said(b)]} for a, b in pairs],
    }[shape]
    cli("train", write("rows.jsonl", rows), "--model", tiny_model(), "--plain-text", "--out", "out")
    tokenizer = make_tokenizer()
    # TRL would train on a line break that follows the end of a turn, which no model samples.
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "<|end|>\n", "<|end|>{% if m.role == 'user' %}{{ '\\n' }}{% endif %}"
    )
    with mock.patch.dict(os.environ):
        config = SFTConfig("trl", use_cpu=True, bf16=False, report_to="none", loss_type="nll")
        theirs = SFTTrainer(
            load_plain(tiny_model()), config, None, Dataset.from_list(rows), None, tokenizer
        )
    batch = theirs.data_collator(list(theirs.train_dataset))
    loss = load_plain(tiny_model())(**batch).loss.item()
    assert steps_of("out")[0]["loss"] == pytest.approx(loss, rel=1e-5)


def test_tables_and_folders_read_alike_and_held_out_files_stay_out(trained):
    table = pd.DataFrame([{"Frage": "Q", "Chosen": [said("A")], "Rejected": [said("B")]}])
    write("folder/test.jsonl", [{"Frage": "secret", "chosen": "A", "rejected": "B"}])
    table.to_parquet("folder/train.parquet")
    table.to_csv("rows.csv", sep=";", index=False, encoding="utf-8-sig")
    table.map(str).to_excel("rows.xlsx", index=False)
    assert trained("folder", "rows.csv", "rows.xlsx", "--columns", "prompt=Frage") == [PAIR] * 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "completion": " ", "answer": "4"}, "`completion` is empty"),
        ({"text": "T", "completion": "A"}, "--columns prompt=NAME"),
        ({"context": "C", "Frage": "Q", "answer": "A"}, "--columns prompt=NAME"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "are the same"),
        ({"prompt": "Q", "chosen": "A"}, "no `rejected`"),
        ({"prompt": "", "chosen": "It is A", "rejected": "It is B"}, "no `prompt`"),
        ({"chosen": [user("P"), said("A")], "rejected": [user("Q"), said("A")]}, "message 1"),
        ({"Frage": "Q", "Antwort": "A"}, "'Frage', 'Antwort'"),
    ],
)
def test_a_bad_row_is_named_and_leaves_nothing_behind(cli, row, cause):
    file = write("rows.jsonl", [{"prompt": "Q", "completion": "A"}, row])
    message = cli("train", file, "--model", "unused", "--out", "out", code=2).message
    assert "rows.jsonl, line 2" in message and cause in message
    assert not Path("out").exists()


def test_it_resumes_after_a_move_and_refuses_another_file(cli, tiny_model, interrupted):
    rows = [{"instruction": f"Q{n}", "output": f"A{n}"} for n in range(6)]
    file = write("rows.jsonl", [*rows, {"instruction": "Q"}])
    options = ["--skip-bad-lines", *settings(batch_size=2, checkpoint_every_s=0)]
    command = ["train", file, "--model", tiny_model(), *options, "--out"]
    assert "1 bad lines skipped" in cli(*command, "unbroken").err
    interrupted(TrainState, "step", 2, *command, "broken")
    Path("broken").rename("moved")
    assert "after update 1" in cli(*command, "moved").err
    torch.testing.assert_close(weights_of("moved"), weights_of("unbroken"), atol=0, rtol=0)
    assert "no `chosen`" in cli(*command, "pairs", "--algo", "dpo", code=2).message
    write(file, rows[:3])
    assert "another file" in cli(*command, "moved", code=2).message


def test_a_hub_dataset_gives_its_train_split_and_keeps_its_commit(trained, hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", hub.url)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").absolute())
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hf").absolute()))
    write("data/train.jsonl", [{"prompt": "Q", "completion": "A"}])
    write("data/test.jsonl", [{"prompt": "secret", "completion": "A"}])
    assert trained("me/data", "--out", "out") == [ASKED + "⟦A$⟧"]
    hub.push("d" * 40, Path(write("later/train.jsonl", [{"text": "new"}])).parent)
    trained("hf://datasets/me/data", "--out", "out")
    assert len(list(Path("out/policies").iterdir())) == 1
