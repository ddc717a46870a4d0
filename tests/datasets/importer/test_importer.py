"""`rollmill import`, and the way back."""

import json
import math
from pathlib import Path

import pytest

from rollmill.pipeline.datasets.importer import importer
from rollmill.schemas.records import plain_messages
from support.paths import shared_data
from support.runs import groups_of, read, snapshot
from support.tiny_models import make_tokenizer
from support.training import settings, steps_of

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
PLAIN = {"tokens": [[1, 2, 3], [1, 2, 4]], "masks": [[-100, 2, 3], [-100, 2, 4]], "scores": [1, 0]}
TEMPLATES = {
    "llama": "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\n2 + 2?<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n{}<|eot_id|>",
    "chatml": "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n2 + 2?<|im_end|>\n"
    "<|im_start|>assistant\n{}<|im_end|>\n",
    "deepseek": "<｜begin▁of▁sentence｜>Be brief.<｜User｜>2 + 2?"
    "<｜Assistant｜>{}<｜end▁of▁sentence｜>",
}


def write(groups, file="groups.jsonl"):
    Path(file).write_text("".join(f"{json.dumps(group)}\n" for group in groups))
    return file


def lines(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def sampled(replies, scores, prompt=PROMPT):
    """A group in the tiny models' tokens."""
    tokenizer = make_tokenizer()
    text = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    opening = tokenizer.encode(text)
    endings = [tokenizer.encode(f"{reply}<|end|>") for reply in replies]
    return {
        "tokens": [opening + ending for ending in endings],
        "masks": [[-100] * len(opening) + ending for ending in endings],
        "scores": scores,
        "inference_logprobs": [[1.0] * len(opening) + [-5.1] * len(ending) for ending in endings],
    }


def there_and_back(cli, file):
    cli("import", file, "--out", "run")
    cli("export", "run", "--format", "atropos", "--out", "back.jsonl")
    for given, back in zip(lines(file), lines("back.jsonl"), strict=True):
        for key in ("tokens", "masks", "scores", "inference_logprobs"):
            assert back[key] == given.get(key), key
    return read("run")


def test_every_group_comes_back_the_same(cli):
    turns = {
        "tokens": [[1, 2, 3, 4, 5], [7, 8], [9]],
        "masks": [[-100, 2, -100, 4, -100], [-100, -100], [9]],
        "scores": [-12.5, 0.1 + 0.2, 1e9],
        "inference_logprobs": [[1.0, -0.1, 1.0, -2.5, 1.0], [1.0, 1.0], [-1e-7]],
    }
    alone = {"tokens": [[1, 2]], "masks": [[-100, 2]], "scores": [0.3]}
    equal = {key: value[:1] * 3 for key, value in PLAIN.items()} | {"scores": [0.1] * 3}
    rows = there_and_back(cli, write([PLAIN, turns, alone, equal, PLAIN]))
    groups = groups_of(rows)
    assert [group[0]["drop_reason"] for group in groups] == [None, None, *["no_signal"] * 2, None]
    assert groups[1][0]["loss_mask"] == [True, False, True, False]
    assert [row["score"] for row in groups[0] + groups[3]] == [0.5, -0.5, 0, 0, 0]
    assert {(row["correct"], row["score_kind"], row["pass_rate"]) for row in rows} == {
        (None, "relative", None)
    }
    for format in ("sft", "dpo", "grpo"):
        refusal = cli("export", "run", "--format", format, "--out", "x.jsonl", code=2)
        assert "again with --model" in refusal.message


def test_a_file_that_atropos_wrote(cli):
    path = shared_data("atropos-groups.jsonl")
    rows = there_and_back(cli, path)
    assert {turn["role"] for row in rows for turn in row["task_prompt"]} == {
        *("system", "user", "assistant")
    }
    assert all(row["completion"].startswith("<think>") for row in rows)
    assert json.loads(rows[3]["metadata"]) == {"seed": 263075, "parsed_actions": "R"}
    payload = json.loads(read("run", "tasks")[0]["payload"])
    assert payload["token_scores"] == lines(path)[0]["token_scores"]


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_three_kinds_of_messages_give_the_same_rows(cli, template):
    replies = ["<think>hm</think> 4", "5"]
    whole = [TEMPLATES[template].format(reply) for reply in replies]
    kinds = [
        [[*PROMPT, {"role": "assistant", "content": reply}] for reply in replies],
        [[{"role": "user", "content": text}] for text in whole],
        whole,
    ]
    cli("import", write(PLAIN | {"messages": kind} for kind in kinds), "--out", "run")
    assert [(row["task_prompt"], row["completion"]) for row in read("run")] == [
        (PROMPT, reply) for reply in replies * 3
    ]
    assert len(read("run", "tasks")) == 1
    first = read("run")[0]
    assert plain_messages(first["messages"]) == kinds[0][0]
    assert (first["turns"], first["stop_reason"]) == (1, "done")


def test_what_has_no_column_is_kept(cli):
    own = {"messages": ["Q 4", "Q 5"], "seed": 7, "move": ["U", "R"], "bulk": [[0.5] * 999] * 2}
    cli("import", write([PLAIN | own]), "--out", "run", "--env", "cube", "--correct-from", 1)
    first, second = read("run")
    assert (first["env"], first["correct"], first["pass_rate"]) == ("cube", True, 0.5)
    assert second["completion"] is None and second["correct"] is False
    assert json.loads(second["metadata"]) == {"seed": 7, "move": "R"}
    [task] = read("run", "tasks")
    assert json.loads(task["payload"]) == {"unused_messages": own["messages"], "bulk": own["bulk"]}


def test_rows_with_different_prompts_are_no_pair_and_may_part_in_a_split(cli):
    def conversation(number):
        return [
            {"role": "user", "content": f"q{number}"},
            {"role": "agent", "content": "a" * number},
        ]

    groups = (PLAIN | {"messages": [conversation(n), conversation(n + 1)]} for n in range(1, 30))
    cli("import", write(groups), "--out", "run")
    assert "no pair" in cli("export", "run", "--format", "dpo", "--out", "x.jsonl", code=2).message
    cli("export", "run", "--format", "atropos", "--out", "x.jsonl", "--validation", 0.5)
    train, validation = (
        [turns[0]["content"] for group in lines(file) for turns in group["messages"]]
        for file in ("x.jsonl", "x.validation.jsonl")
    )
    assert len(train + validation) == 58 and not set(train) & set(validation)


def test_the_model_decodes_the_text_and_every_algorithm_trains(cli, tiny_model):
    longer = [
        *PROMPT[1:],
        {"role": "assistant", "content": "4"},
        {"role": "user", "content": "So?"},
    ]
    file = write([sampled(["4", "5"], [2, -1]), sampled(["No", "Yes"], [0, 3], longer)])
    cli("import", file, "--out", "run", "--model", tiny_model(), "--temperature", 1)
    assert [(row["task_prompt"], row["completion"]) for row in read("run")] == [
        *((PROMPT, "4"), (PROMPT, "5"), (longer, "No"), (longer, "Yes"))
    ]
    for algo, rollouts in (("grpo", 4), ("dpo", 4), ("sft", 2)):
        cli("train", "run", "--algo", algo, "--out", algo)
        [step] = steps_of(algo)
        assert step["rollouts"] == rollouts and math.isfinite(step["loss"])

    cli("import", file, "--out", "bare")
    assert "--model" in cli("train", "bare", code=2).message
    on_tiny = ("train", "bare", "--model", tiny_model())
    assert "--temperature" in cli(*on_tiny, code=2).message
    assert "Nothing to train on" in cli(*on_tiny, "--algo", "dpo", code=2).message
    cli(*on_tiny, *settings(assume_on_policy=True))


def test_another_models_tokens_are_refused(cli, tiny_model):
    large = {"tokens": [[1, 128000]], "masks": [[-100, 128000]], "scores": [1]}
    reply = {"role": "assistant", "content": "these words were never among those tokens there"}
    for group, words in (
        (large, "no token 128000"),
        (PLAIN | {"messages": [[*PROMPT, reply]] * 2}, "do not decode"),
    ):
        refusal = cli("import", write([group]), "--out", "run", "--model", tiny_model(), code=2)
        assert words in refusal.message and not Path("run").exists()
    cli(
        "import",
        write([PLAIN | {key: value * 2 for key, value in large.items() if key != "scores"}]),
        "--out",
        "run",
    )
    flags = ("--model", tiny_model(), *settings(assume_on_policy=True))
    assert "no token 128000" in cli("train", "run", *flags, code=2).message


def test_a_letter_counting_dump_states_its_own_pass_rate(cli):
    def dump(counts, rate):
        rollout = {
            "conversation": [*PROMPT, {"role": "assistant", "content": "<answer>3</answer>"}],
            "score": 1.0,
            "expected_counts": counts,
            "text": "banana",
            "target_letters": list(counts),
            "difficulty_level": 2,
            "group_average_score": rate,
        }
        return {"item_id": f"banana_{'_'.join(counts)}", "rollouts": [rollout] * 2}

    cli("import", write([dump({"a": 3}, 0.125), dump({"a": 3, "n": 2}, 0.5)]), "--out", "run")
    names = ("task_id", "env", "level", "answer", "correct", "pass_rate", "kept")
    assert [tuple(map(row.get, names)) for row in read("run")[::2]] == [
        ("banana_a", "letter-counting", 2, "3", True, 0.125, False),
        ("banana_a_n", "letter-counting", 2, '{"a": 3, "n": 2}', True, 0.5, False),
    ]
    # 2 of 16, and 2 of 4.
    assert cli("query", "run", "pass_rate", "--format", "json").json()[0]["pass_rate"] == 0.2
    assert cli("query", "run", "letters", "--format", "json").json()[0]["commonest"] == "a"
    flags = ("--format", "sft", "--out", "x.jsonl", "--json")
    assert cli("export", "run", *flags).json()["rows"] == {"train": 4}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"scores": [1]}, "`scores` is of 1 rollouts, and `tokens` of 2"),
        ({"scores": [1, math.nan]}, "`scores`[1] is missing or NaN"),
        ({"masks": None}, "no `masks`"),
        ({"masks": [[0, 1, 1]] * 2}, "neither -100 nor its token"),
        ({"masks": [[-100, 2]] * 2}, "is 2 long, and its tokens 3"),
        ({"tokens": [[1, 2.5, 3]] * 2}, "2.5, which is no token id"),
        ({"tokens": [[2**40, 2, 3]] * 2}, "no token id"),
        ({"inference_logprobs": [[-1.0]] * 2}, "is 1 long"),
        ({"messages": [[{"content": "x"}]] * 2}, "without a `role`"),
        ({"tokens": None}, "neither the `tokens`"),
        ({"tokens": None, "rollouts": [{"score": 1}]}, "`conversation` of `rollouts`[0]"),
    ],
)
def test_a_bad_line_is_named_and_leaves_no_run(cli, change, words):
    file = write([PLAIN, PLAIN | change, PLAIN])
    message = cli("import", file, "--out", "run", code=2).message
    assert "groups.jsonl, line 2" in message and words in message
    assert not Path("run").exists()
    figures = cli("import", file, "--out", "run", "--skip-bad-lines", "--json").json()
    assert (figures["groups"], figures["skipped_lines"]) == (2, 1)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ({"content": "4", "reasoning_content": "Two and two."}, "`reasoning_content`"),
        ({"content": [{"type": "text", "text": "4"}, {"type": "tool_use"}]}, "not plain text"),
    ],
)
def test_a_message_that_cannot_be_stored_whole_is_refused(cli, reply, words):
    turns = [*PROMPT, {"role": "assistant"} | reply]
    dump = {"rollouts": [{"conversation": turns, "score": 1}]}
    for line in (PLAIN | {"messages": [turns] * 2}, dump):
        assert words in cli("import", write([line]), "--out", "run", code=2).message


def test_empty_keys_are_no_fault_and_rewards_and_later_turns_are_kept(cli):
    reply = {"role": "assistant", "content": "4", "tool_calls": [], "refusal": None}
    thanks = {"role": "user", "content": "Thanks."}
    group = PLAIN | {"messages": [[*PROMPT, reply | {"reward": 0.5}], [*PROMPT, reply]]}
    dump = {"rollouts": [{"conversation": [*PROMPT, reply, thanks], "score": 1}]}
    cli("import", write([group, dump]), "--out", "run")
    assert [json.loads(row["metadata"]) for row in read("run")] == [
        {"message_rewards": [None, None, 0.5]},
        {},
        {"unused_messages": [thanks]},
    ]


def test_the_encoding_and_the_split_can_be_named(cli):
    Path("data").mkdir()
    for split in ("train", "test"):
        turns = [*PROMPT, {"role": "assistant", "content": f"Łódź {split}"}]
        line = json.dumps(PLAIN | {"messages": [turns] * 2}, ensure_ascii=False)
        Path(f"data/{split}.jsonl").write_text(line, encoding="cp852")
    assert "several splits" in cli("import", "data", "--out", "run", code=2).message
    assert "--encoding: 'x'" in cli("import", "data", "--encoding", "x", code=2).message
    cli("import", "data", "--out", "run", "--split", "train", "--encoding", "cp852")
    assert [row["completion"] for row in read("run")] == ["Łódź train"] * 2


def test_an_interrupted_import_resumes_and_a_whole_one_stays(cli, monkeypatch):
    file = write(PLAIN | {"scores": [number, -1]} for number in range(9))
    whole = importer._rollouts_of

    def interrupted(line, place, description):
        if place == 4:
            raise KeyboardInterrupt
        return whole(line, place, description)

    with monkeypatch.context() as patch:
        patch.setattr(importer, "_rollouts_of", interrupted)
        assert "To resume" in cli("import", file, "--out", "run", code=1).message
    assert len(read("run")) == 8
    first = cli("import", file, "--out", "run").out
    assert [group[0]["reward"] for group in groups_of(read("run"))] == list(range(9))
    assert (len(read("run")), len(read("run", "tasks"))) == (18, 1)

    before = snapshot("run")
    assert cli("import", file, "--out", "run").out == first
    other = ("import", write([PLAIN], "other.jsonl"), "--out", "run")
    assert "another file" in cli(*other, code=2).message
    assert "--correct-from" in cli("import", file, "--out", "run", "--correct-from", 1, code=2).err
    assert snapshot("run") == before
