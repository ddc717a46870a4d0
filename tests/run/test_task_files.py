"""Which rows of a dataset folder the commands read."""

import json
from pathlib import Path

import pytest

from support.runs import read


@pytest.fixture
def on_sums(cli, on_server, server):
    server.reply = lambda *_: "\\boxed{1}"
    Path("sums").mkdir()
    for split in ("train", "test"):
        rows = [{"id": f"{split}-{n}", "question": f"{split} {n}?", "answer": 1} for n in range(2)]
        Path(f"sums/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(command, out, *more, recipe="math", **options):
        cli(command, recipe, *on_server[1:], "--tasks", "sums", "--out", out, *more, **options)
        table = "evals" if command == "evaluate" else "rollouts"
        return sorted({row["task_id"] for row in read(out, table)})

    return run


def test_generate_takes_the_training_rows_and_evaluate_the_test_rows(on_sums):
    assert on_sums("generate", "a", "--group-size", 2) == ["train-0", "train-1"]
    assert on_sums("evaluate", "b") == ["test-0", "test-1"]
    Path("sums/train.jsonl").unlink()
    assert on_sums("evaluate", "c", recipe="math-code") == ["test-0", "test-1"]


def test_overlap_is_sought_with_the_held_out_rows(on_sums, cli):
    on_sums("generate", "a", "--group-size", 2, "--set", "env.tasks.split=all")
    cli("curate", "a", "--overlap", "sums", "--out", "b")
    removed = {row["task_id"] for row in read("b") if row["drop_reason"] == "eval_overlap"}
    assert removed == {"test-0", "test-1"}
