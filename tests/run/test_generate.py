import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import pyarrow.parquet as pq

from rollmill.pipeline.envs.letter_counting import LetterCounting
from rollmill.schemas.tables import SCHEMAS
from support.runs import SHORT, groups_of, read, start
from support.scripted_server import counts_with


def test_every_answer_is_stored_and_marked(cli, on_server, server):
    server.reply = counts_with(0.75)
    result = cli("generate", *on_server, "--groups", 30)
    [run] = Path("runs").iterdir()
    assert f"The data is in {run}" in result.out and "Sampling: 30/30 groups" in result.err
    groups = groups_of(read(run))
    assert sorted(group[0]["task_index"] for group in groups) == list(range(30))
    for group in groups:
        assert [row["sample_index"] for row in group] == list(range(16))
        easy = sum(row["correct"] for row in group) / 16 > 0.8
        assert {(r["kept"], r["drop_reason"]) for r in group} == {
            (False, "too_easy") if easy else (True, None)
        }
    assert 0 < sum(group[0]["kept"] for group in groups) < 30
    assert {t["task_hash"] for t in read(run, "tasks")} == {g[0]["task_hash"] for g in groups}
    for table, schema in SCHEMAS.items():
        assert all(pq.read_schema(f).equals(schema) for f in (run / table).rglob("*.parquet"))


def test_keep_goes_on_until_enough_are_kept(cli, on_server, server):
    server.reply = counts_with(0.85)
    cli("generate", *on_server, "--keep", 10, "--out", "run")
    groups = groups_of(read("run"))
    assert 10 <= sum(group[0]["kept"] for group in groups) < 20 < len(groups)


def test_short_of_keep_exits_with_3_and_can_go_on(cli, on_server):
    result = cli("generate", *on_server, "--keep", 9, "--groups", 4, "--out", "run", code=3)
    assert "of the 9 groups" in result.message and "Sampled 4 groups" in result.out
    cli("generate", "letter-counting", "--groups", 50, "--out", "run")
    assert 9 <= sum(group[0]["kept"] for group in groups_of(read("run"))) < 15


def test_a_crashed_scorer_is_an_error_and_not_a_wrong_answer(cli, on_server, monkeypatch):
    score = LetterCounting.score
    monkeypatch.setattr(
        LetterCounting, "score", lambda *a: 1 / 0 if "999" in a[2].text else score(*a)
    )
    cli("generate", *on_server, "--groups", 3, "--out", "run")
    rows = read("run")
    assert {(r["status"], r["reward"]) for r in rows} == {("ok", 1), ("scorer_error", None)}
    assert {row["pass_rate"] for row in rows} == {1}
    assert all(row["completion"] for row in rows)


def test_the_ladder_climbs_falls_and_can_be_pinned(cli, on_server, server):
    def right_up_to_level_5(prompt, rng):
        return counts_with(len(prompt.rpartition(" ")[2]) < 40)(prompt, rng)

    server.reply = right_up_to_level_5
    quick = ["--set", "curriculum.window=10", "--set", "policy.concurrency=1"]
    cli("generate", *on_server, *quick, "--groups", 65, "--out", "run")
    path = cli("query", "run", "ladder", "--format", "json").json()
    assert [(stay["level"], stay["moved_to"]) for stay in path] == [
        *[(3, 4), (4, 5), (5, 6), (6, 5), (5, 6), (6, 5)],
        (5, None),
    ]
    cli("generate", *on_server, *quick, "--groups", 30, "--level", 2, "--out", "pinned")
    assert {row["level"] for row in read("pinned")} == {2}


def test_duckdb_polars_and_datasets_read_the_folder_without_rollmill(cli, counter, tmp_path):
    for groups in (2, 5):
        cli("generate", *SHORT, "--model", counter, "--groups", groups, "--out", "run")
    script = """
import json, sys
sys.modules["rollmill"] = None
import datasets, duckdb, polars
files = "run/rollouts/*/*.parquet"
print(json.dumps([
    duckdb.sql(f"SELECT count(*), typeof(max(round)) FROM '{files}'").fetchall()[0],
    polars.read_parquet(files).height,
    datasets.load_dataset("parquet", data_files=files, split="train")[39]["prompt"][0]["role"],
]))
"""
    env = {**os.environ, "HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=env)
    assert json.loads(output) == [[40, "INTEGER"], 40, "user"]


def test_an_api_needs_no_torch_transformers_or_prefect(on_server, tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "peft", "transformers", "prefect"]))
from rollmill.flows.cli.main import main
assert main(["generate", *sys.argv[1:], "--groups", "2", "--out", "run"]) == 0
assert main(["query", "run", "pass_rate"]) == 0
assert main(["generate", "quickstart"]) == 2
"""
    result = subprocess.run(
        [sys.executable, "-c", script, *on_server], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "needs torch and peft" in result.stderr


def test_a_terminal_gets_a_bar(on_server, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    process = start("generate", *on_server, "--groups", 3, cwd=tmp_path, stderr=theirs)
    process.communicate(timeout=120)
    os.close(theirs)
    shown = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        while b"took" not in shown:
            shown += terminal.read(4096)
    assert b"\rSampling " in shown and b"rollouts/s" in shown and b"kept, level 3" in shown
