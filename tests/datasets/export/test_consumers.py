"""Exports in the hands of those who read them: TRL's trainers, and the reader of verl's files."""

import json
import math
import os
from importlib import resources
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest
import torch
import trl
from datasets import load_dataset

from rollmill.pipeline.envs.math_code.environments import MathCode
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.rollouts.group import task_columns, task_record
from rollmill.schemas.tables import to_arrow
from support.tiny_models import load_plain, make_tokenizer
from support.training import row, stale_rows, write_rows

ONE_STEP = {"max_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 0.01}
PLAIN = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
OTHER_TASKS = [
    {"prompt": "Echo.", "input_output": {"inputs": ["a\n", "é\n"], "outputs": ["a", "é"]}},
    {"prompt": "Wrap.", "input_output": {"fn_name": "f", "inputs": [[1, [2]]], "outputs": [[3]]}},
    {
        "prompt": "Join.",
        "input_output": {
            "fn_name": "f",
            "inputs": [f'"a, ]"\n{"9" * 5000}', ""],
            "outputs": ['"1"', "1.10"],
        },
    },
]
BEYOND_VERL = [
    {"text": "Add.", "test_list": ["assert add(1, 2) == 3"]},
    {
        "prompt": "def f():\n    'One.'\n",
        "test": "def check(c):\n    assert c() == 1",
        "entry_point": "f",
    },
    {"prompt": "Name a root of x^2 = 4.", "solutions": ["2", "-2"]},
]


@pytest.fixture(autouse=True)
def environment_that_trl_may_change():
    with mock.patch.dict(os.environ):
        yield


def loaded(file):
    kind = "json" if file.endswith("jsonl") else "parquet"
    return load_dataset(kind, data_files=file, cache_dir="cache")["train"]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO"])
def test_trl_takes_a_step(cli, tiny_model, name, suffix):
    write_rows("data/rows.parquet", stale_rows(tiny_model(), groups=6))
    cli("export", "data", "--format", name.lower(), "--out", file := f"export.{suffix}")
    network = load_plain(tiny_model())
    before = network.lm_head.weight.detach().clone()
    config = getattr(trl, f"{name}Config")("trl", save_strategy="no", **ONE_STEP, **PLAIN)
    trainer = getattr(trl, f"{name}Trainer")(
        network, args=config, train_dataset=loaded(file), processing_class=make_tokenizer()
    )
    assert 0 < trainer.train().training_loss < math.inf
    assert not torch.equal(network.lm_head.weight, before)


def test_trl_hands_a_reward_function_the_answer(cli, tiny_model):
    write_rows("data/rows.parquet", [row(0, i, "x", i, answer="42") for i in range(2)])
    cli("export", "data", "--format", "grpo", "--out", "export.parquet")
    seen = []

    def reward(completions, answer, **_):
        seen.extend(answer)
        return [float(place) for place in range(len(completions))]

    sizes = {"num_generations": 4, "max_completion_length": 4, "save_strategy": "no"}
    trl.GRPOTrainer(
        load_plain(tiny_model()),
        reward,
        trl.GRPOConfig("trl", **sizes, **ONE_STEP, **PLAIN),
        loaded("export.parquet"),
        processing_class=make_tokenizer(),
    ).train()
    assert seen == ["42"] * 4


@pytest.fixture
def env():
    environment = MathCode(MathCode.Settings(name="math-code"))
    yield environment
    environment.close()


def stored(env, lines):
    """Makes `data` a dataset with one kept group for each task."""
    Path("tasks.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    tasks = env.read_tasks(Source(path="tasks.jsonl"))
    rows, records = [], []
    for place, task in enumerate(tasks):
        columns = task_columns("x", env, task)
        records.append(task_record(columns, task, "train"))
        rows += [row(place, index, "x", index) for index in range(2)]
        for one in rows[-2:]:
            for name, value in columns.items():
                setattr(one, name, value)
    write_rows("data/rollouts/rows.parquet", rows)
    Path("data/tasks").mkdir()
    with pq.ParquetWriter(
        "data/tasks/a.parquet", (batch := to_arrow("tasks", records)).schema
    ) as w:
        w.write_batch(batch)
    return tasks


@pytest.mark.parametrize("file", ["verl.parquet", "verl.jsonl"])
def test_the_verl_reader_gets_the_same_prompts_answers_and_tests(cli, env, file):
    own = resources.files("rollmill.data").joinpath("math_code.jsonl").read_text().splitlines()
    tasks = stored(env, [*map(json.loads, own), *OTHER_TASKS, *BEYOND_VERL])
    cli("export", "data", "--format", "verl", "--out", file, "--data-source", "mine")

    def essence(task):
        return task.prompt, task.answer, *map((task.payload or {}).get, ("tests", "golds"))

    assert list(map(essence, env.read_tasks(Source(path=file)))) == list(map(essence, tasks))
    exported = loaded(file)
    assert set(exported["data_source"]) == {"mine"} and set(exported["ability"]) == {"math", "code"}
    assert [info["index"] for info in exported["extra_info"]] == list(range(len(tasks)))


def test_grpo_prompts_bring_their_tests_or_say_that_they_lack_them(cli, env):
    asserted = {"text": "Add.", "test_list": ["assert add(1, 2) == 3"]}
    tasks = stored(env, [*OTHER_TASKS, asserted])
    cli("export", "data", "--format", "grpo", "--out", "a.parquet")
    payloads = pq.read_table("a.parquet")["payload"].to_pylist()
    assert list(map(json.loads, payloads)) == [task.payload for task in tasks]
    Path("data/tasks/a.parquet").unlink()
    warning = cli("export", "data", "--format", "grpo", "--out", "b.parquet").err
    assert "4 tasks" in warning and pq.read_table("b.parquet")["payload"].null_count == 4
