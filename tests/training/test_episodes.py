"""Episodes that the embedded engine sampled, trained on under the templates of public models."""

import copy
import json
import re
from functools import cache, partial
from importlib.metadata import distribution
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model

import rollmill
from rollmill.schemas.records import Rollout, plain_messages
from support.exact_episodes import (
    Reference,
    generate,
    largest_gap_by_turn,
    sampled,
    seen_roles,
    train_once,
    with_shifted_mask,
)
from support.runs import read
from support.tiny_models import load_plain, make_model, make_tokenizer
from support.training import write_rows

# Without the spaces that a template would write, so that only the stored tokens give these back.
HERMES = '<tool_call>\n{"name":"add","arguments":{"a":1,"b":2}}\n</tool_call>'
CHATML = ["<|im_end|>", "<|im_start|>"]
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
TEMPLATES = {
    "qwen3": ("qwen", CHATML, HERMES),
    "llama3_1": ("llama", LLAMA, '{"name":"add","parameters":{"a":1,"b":2}}'),
    "smollm2": ("llama", CHATML, HERMES),
}
# A text does not tell "ab" from "a" and "b", and Qwen3's template drops earlier reasoning.
WORDS = ["a", "b", "ab", "<think>\nHm.\n</think>\n\n"]


def template_named(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def make_talker(folder, template):
    """Its weights are random, but it only writes a few words and a tool call, one token each."""
    architecture, special, call = TEMPLATES[template]
    text = template_named(template)
    known = sorted({*re.findall(r" [A-Za-z][A-Za-z ]{3,}", text)})  # they keep the prompts short
    tokenizer = make_tokenizer([*WORDS[2:], call, *known])
    tokenizer.add_special_tokens({"eos_token": special[0], "extra_special_tokens": special[1:]})
    tokenizer.chat_template = text
    network = load_plain(make_model(folder, architecture, tokenizer))
    *words, think, call, end = tokenizer.convert_tokens_to_ids([*WORDS, call, special[0]])
    embedding, head = network.model.embed_tokens.weight, network.lm_head.weight
    with torch.no_grad():  # the layers leave three numbers alone, which then bias the logits
        for layer in network.model.layers:
            layer.self_attn.o_proj.weight[:3] = layer.mlp.down_proj.weight[:3] = 0
        embedding[:, :3] = head.mul_(0.3)[:, :3] = 0
        embedding[:, 0], head[:, 0] = 4, -20
        head[[*words, think, end], 0], head[call, 0] = 0, 0.3
        embedding[call, 1], head[end, 1] = 4, 9  # a call ends its reply
        embedding[words, 2], head[call, 2], head[end, 2] = 4, -9, 0.5  # and follows no word
    network.config.max_position_embeddings = 2048
    network.save_pretrained(folder)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_alpha=1)
    get_peft_model(network, config).save_pretrained(folder / "adapter")
    return tokenizer


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @cache
    def sample(template):
        model = (folder := tmp_path_factory.mktemp(template)) / "model"
        tokenizer, adapter = make_talker(model, template), model / "adapter"
        sizes = {"groups": 1, "sampling.group_size": 6, "sampling.max_tokens": 12}
        generate(folder / "run", model, sizes | {"policy.adapter": str(adapter)})
        rows = sorted(read(folder / "run"), key=lambda row: row["sample_index"])
        reference = Reference(model, adapter, rows)
        return SimpleNamespace(
            path=folder / "run", rows=rows, tokenizer=tokenizer, reference=reference
        )

    return sample


def rendered_anew(tokenizer, row):
    """As TRL would train on Qwen3's conversation."""
    messages = plain_messages(row["messages"])
    last = max(i for i, message in enumerate(messages) if message["role"] == "assistant")
    tokens = tokenizer.apply_chat_template(
        messages[: last + 1],
        tools=json.loads(row["tools"]),
        chat_template=template_named("qwen3_training"),
        return_assistant_tokens_mask=True,
    )
    ids, start = tokens["input_ids"], len(row["prompt_token_ids"])
    assert ids[:start] == row["prompt_token_ids"]
    return ids[:start], ids[start:], torch.tensor(tokens["assistant_masks"][start:]).bool()


@pytest.mark.parametrize("algo", ["grpo", "dpo", "sft"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_gradient_is_a_plain_one_over_the_sampled_tokens(run_of, tmp_path, template, algo):
    run = run_of(template)
    update = train_once(run.path, algo, tmp_path / "out")
    rows = [row for row in run.rows if row["rollout_id"] in update.logprobs]
    assert seen_roles(rows) == {"tool", "user"}
    assert update.metrics["tokens"] == sum(row["completion_tokens"] for row in rows)
    assert update.metrics["reply_tokens"] == pytest.approx(update.metrics["tokens"] / len(rows))
    assert run.reference.distance(update, algo) < 1e-4
    if algo == "grpo":
        gaps = largest_gap_by_turn(update, run.rows)
        assert len(rows) == 6 and len(gaps) >= 3 and max(gaps) < 1e-4
        assert update.metrics["fresh_logprob_gap"] < 1e-4
    if (template, algo) == ("qwen3", "sft"):
        for wrongly in (with_shifted_mask, partial(rendered_anew, run.tokenizer)):
            assert run.reference.distance(update, algo, wrongly) > 0.1


def edited(run, folder, change=lambda row: None):
    """Bare Parquet, which does not say what template it was sampled with."""
    rows = copy.deepcopy(run.rows)
    for row in rows:
        change(row)
    write_rows(folder / "data/rows.parquet", [Rollout(**row) for row in rows])
    return folder / "data", {"policy.adapter": str(run.path.with_name("model") / "adapter")}


@pytest.mark.parametrize("source", ["bare files", "other template"])
def test_other_rows_are_tokenised_and_masked_from_their_messages(run_of, tmp_path, source):
    run = run_of("smollm2")
    data, fields = edited(run, tmp_path)
    if source == "other template":
        template = run.tokenizer.chat_template.replace("SmolLM", "Student")
        data, fields = run.path, {"policy.chat_template": template}
    update, decode = train_once(data, "sft", tmp_path / "out", fields), run.tokenizer.decode
    rows = {row["rollout_id"]: row for row in run.rows}
    assert any(e.completion != rows[e.id]["completion_token_ids"] for e in update.examples)
    for example in update.examples:
        row = rows[example.id]
        for side in (True, False):
            built = torch.tensor(example.completion)[torch.tensor(example.mask) == side]
            stored = torch.tensor(row["completion_token_ids"])[sampled(row) == side]
            assert "".join(decode(built).split()) == "".join(decode(stored).split())


def test_a_curated_run_names_a_template_only_if_all_its_rows_share_it(run_of, tmp_path):
    def template_hash(*runs):
        curated = rollmill.curate(*(run.path for run in runs), out=tmp_path / str(len(runs)))
        return json.loads((curated.out / "run.json").read_text())["template_hash"]

    assert template_hash(run_of("qwen3")) and not template_hash(run_of("qwen3"), run_of("smollm2"))


def test_only_the_turns_of_the_trainers_policy_count_as_fresh(run_of, tmp_path):
    def with_later_turns_from_another(row):
        first = row["segments"][0]["length"]
        row["logprobs"][first:] = [value - 1 for value in row["logprobs"][first:]]
        for segment in row["segments"][2::2]:
            segment.update(version=1, policy_id="next")

    run = run_of("smollm2")
    data, fields = edited(run, tmp_path, with_later_turns_from_another)
    metrics = train_once(data, "grpo", tmp_path / "out", fields).metrics
    first_turns = sum(row["segments"][0]["length"] for row in run.rows)
    assert metrics["fresh_logprob_gap"] < 1e-4
    assert metrics["logprob_gap"] == pytest.approx(1 - first_turns / metrics["tokens"], abs=1e-4)


def test_mask_cut_off_takes_out_what_a_token_limit_ended(run_of, tmp_path):
    def with_limits(row):
        row["finish_reason"] = "stop"
        row["stop_reason"] = "max_tokens" if row["sample_index"] < 4 else "max_turns"

    run = run_of("smollm2")
    data, fields = edited(run, tmp_path, with_limits)
    update = train_once(data, "grpo", tmp_path / "out", fields | {"train.mask_cut_off": True})
    lengths = [row["completion_tokens"] for row in run.rows]
    assert update.metrics["tokens"] == sum(lengths[4:])
    assert update.metrics["reply_tokens"] == pytest.approx(sum(lengths) / 6)


@pytest.mark.parametrize("mask", [None, [True]])
def test_grpo_refuses_turns_without_their_mask(run_of, tmp_path, mask):
    data, fields = edited(run_of("smollm2"), tmp_path, lambda row: row.update(loss_mask=mask))
    with pytest.raises(rollmill.InputError, match="no loss_mask"):
        train_once(data, "grpo", tmp_path / "out", fields)
