import json
import random
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import constants

from rollmill.pipeline.training.train_state import TrainState
from support.dataset_hub import COMMIT
from support.runs import start
from support.training import settings, stale_rows, steps_of, weights_of, write_rows


@pytest.fixture
def hub(hub, monkeypatch):
    """For commands in this process, whose Hub client read its settings on import."""
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hf").absolute()))
    return hub


def test_a_run_on_the_hub_trains_as_its_folder_does(cli, sample, hub):
    sample(*settings(batch_size=16))
    cli("train", "data", "--out", "local")
    cli("train", "hf://datasets/me/data", "--out", "remote")
    assert len(steps_of("remote")) > 1  # so the run's own settings came along
    torch.testing.assert_close(weights_of("remote"), weights_of("local"), atol=1e-6, rtol=0)
    [parent] = json.loads(Path("remote/run.json").read_text())["parents"]
    assert parent["path"] == f"hf://datasets/me/data@{COMMIT}"


def test_bare_shards_are_streamed_by_column_and_only_from_the_train_split(cli, hub, tiny_model):
    rows = stale_rows(tiny_model(), groups=4)
    for row in rows:
        row.metadata = random.Random(row.rollout_id).randbytes(200_000).hex()
    for number, name in enumerate(["train-0", "train-1", "train-2", "test-0"]):
        write_rows(f"data/data/{name}.parquet", rows[4 * number : 4 * number + 4])
    cli("train", "hf://datasets/me/data@main", "--out", "remote")
    assert steps_of("remote")[0]["rollouts"] == 12
    assert hub.sent < sum(file.stat().st_size for file in Path("data/data").glob("train*")) / 3
    assert not list(Path("hf").rglob("*.parquet"))


def test_sft_trains_on_unscored_rows(cli, tiny_model):
    rows = stale_rows(tiny_model(), groups=1)[1:]
    for row in rows:
        row.score = row.reward = row.correct = None
        row.score_kind = "none"
    write_rows("data/rows.parquet", rows)
    cli("train", "data", "--algo", "sft", "--model", tiny_model(), "--out", "new")
    [step] = steps_of("new")
    assert step["rollouts"] == 3 and "reward" not in step
    refusal = cli("train", "data", "--algo", "grpo", "--model", tiny_model(), code=2).message
    assert "unscored" in refusal


def test_grpo_leaves_out_groups_whose_rewards_are_equal_and_says_so(cli, tiny_model):
    rows, flags = stale_rows(tiny_model(), groups=2), ("--algo", "grpo", "--model", tiny_model())
    for row in rows[:4]:
        row.score = row.reward = 1.0
    write_rows("flat/rows.parquet", rows[:4])
    assert "whose rewards differ" in cli("train", "flat", *flags, code=2).message
    write_rows("data/rows.parquet", rows)
    assert "1 groups are left out" in cli("train", "data", *flags, "--out", "new").err
    assert steps_of("new")[0]["rollouts"] == 4


def test_a_dataset_that_is_not_there_is_named(cli, hub):
    message = cli("train", "hf://datasets/me/other", code=2).message
    assert "me/other" in message and "HF_TOKEN" in message


def test_files_that_are_not_rollouts_are_refused_with_the_cause(cli, tiny_model):
    def refusal():
        return cli("train", "data", "--model", tiny_model(), code=2).message

    assert "OWNER/NAME" in cli("train", "hf://datasets/me", code=2).message
    Path("data").mkdir()
    assert "no data files" in refusal()
    pq.write_table(pa.table({"rollout_id": ["a"], "task_prompt": ["b"]}), "data/rows.parquet")
    assert "no column" in refusal()
    assert "name its folder" in cli("train", "data/rows.parquet", code=2).message
    Path("data/rows.parquet").write_bytes(b"PAR1 cut short")
    assert "Cannot read" in refusal() and "rows.parquet" in refusal()


@pytest.mark.parametrize("logprobs", [None, [-1.0], "nan"])
def test_grpo_refuses_unusable_logprobs_and_says_what_would_work(cli, tiny_model, logprobs):
    rows = stale_rows(tiny_model())
    rows[5].logprobs = [float("nan"), *rows[5].logprobs[1:]] if logprobs == "nan" else logprobs
    write_rows("data/rows.parquet", rows)
    refusal = cli("train", "data", code=2).message
    assert all(
        words in refusal for words in ("log-probabilities", "--algo dpo", "assume_on_policy")
    )


def test_rows_beyond_the_context_are_counted_aloud(cli, tiny_model):
    rows = stale_rows(tiny_model())
    rows[0].completion *= 400
    rows[0].finish_reason = "stop"
    write_rows("data/rows.parquet", rows)
    assert "1 rollouts are longer" in cli("train", "data", "--algo", "sft").err


def test_folders_are_told_apart_by_what_their_files_hold(cli, tiny_model):
    rows = stale_rows(tiny_model(), groups=4)
    write_rows("a/train_sft-0.parquet", rows[:4])
    write_rows("a/test_sft-0.parquet", rows[4:8])
    write_rows("b/train_sft-0.parquet", rows[8:12])
    write_rows("b/test_sft-0.parquet", rows[12:])
    cli("train", "a", "b", "--out", "both")
    assert steps_of("both")[0]["rollouts"] == 8
    cli("train", "a", "--out", "one")
    assert "another list of runs" in cli("train", "b", "--out", "one", code=2).message
    Path("a").rename("moved")
    cli("train", "moved", "--out", "one")


def test_a_new_commit_does_not_disturb_a_resume(cli, hub, tiny_model, interrupted):
    rows = write_rows("data/rows.parquet", stale_rows(tiny_model()))
    options = settings(batch_size=4, checkpoint_every_s=0)
    command = ["train", "hf://datasets/me/data", *options, "--out"]
    cli(*command, "unbroken")
    interrupted(TrainState, "step", 2, *command, "broken")

    for row in rows:
        row.reward = 1 - row.reward
    write_rows("later/rows.parquet", rows)
    hub.push("d" * 40, "later")
    assert "after update 1" in cli(*command, "broken").err
    torch.testing.assert_close(weights_of("broken"), weights_of("unbroken"), atol=0, rtol=0)
    cli(*command, "new")
    assert steps_of("new") != steps_of("unbroken")


def test_a_handed_run_brings_neither_its_device_nor_links_nor_code(cli, sample, counter):
    sample(*settings(device="cuda:99"))
    cli("train", "data", "--out", "whole", *settings(weights="all"))
    sample("--policy", "whole", *settings(weights="all"), out="handed")

    Path("private").write_text("secret")
    (link := Path("handed/policies/0000/merges.txt")).symlink_to(Path("private").absolute())
    assert "is a link" in cli("train", "handed", "--out", "out", code=2).message
    link.unlink()

    config = json.loads((file := link.with_name("config.json")).read_text())
    own_code = {"AutoConfig": "evil.Config", "AutoModelForCausalLM": "evil.Model"}
    file.write_text(json.dumps(config | {"model_type": "evil", "auto_map": own_code}))
    link.with_name("evil.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    process = start("train", "handed", "--out", "out", stdin=subprocess.PIPE)
    errors = process.communicate("y\n" * 9, timeout=120)[1]
    assert process.returncode == 2 and "custom code" in errors and not Path("ran").exists()
