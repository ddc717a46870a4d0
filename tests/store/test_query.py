import csv
import io
import json
import shutil
from collections import Counter
from pathlib import Path

import duckdb
import pytest

from rollmill.pipeline.store.query import named_queries
from rollmill.pipeline.store.views import connect
from rollmill.schemas.tables import SCHEMAS
from support.runs import finish, groups_of, read, start, stop_once_busy, wait_until
from support.scripted_server import counts_with


@pytest.fixture
def ask(cli, on_server, server):
    server.reply = lambda prompt, rng: counts_with(0.9)(prompt, rng) if rng.random() < 0.8 else "?"
    cli("generate", *on_server, "--groups", 30, "--out", "run")
    return lambda query: cli("query", "run", query, "--format", "json").json()


def test_named_queries_give_the_figures_of_the_rows(ask):
    rows = read("run")
    groups = groups_of(rows)
    kept = sum(group[0]["kept"] for group in groups)

    def share(test):
        return pytest.approx(sum(map(test, rows)) / len(rows), abs=1e-4)

    [rates] = ask("pass_rate")
    assert (rates["level"], rates["groups"]) == (3, 30)
    assert rates["pass_rate"] == share(lambda row: row["correct"])
    outcomes = Counter(group[0]["drop_reason"] or "kept" for group in groups)
    assert {row["outcome"]: row["groups"] for row in ask("drop_reasons")} == outcomes
    [faults] = ask("format_errors")
    assert faults["think_format"] == share(lambda row: row["completion"] == "?")
    assert faults["wrong_answer"] + faults["answer_format"] == share(
        lambda r: "999" in r["completion"]
    )
    assert ask("lengths")[0]["mean"] == 10
    assert ask("tokens-per-kept-group")[0]["tokens_per_kept_group"] == round(30 * 190 / kept, 1)
    hardest = sorted(round(group[0]["pass_rate"], 4) for group in groups)[:20]
    assert [row["pass_rate"] for row in ask("hardest_tasks")] == hardest
    letters = [json.loads(group[0]["metadata"])["letters"] for group in groups]
    assert ask("letters")[0]["distinct_letters"] == len(set().union(*letters))


def test_every_query_runs_in_plain_duckdb(cli, ask, on_server):
    figures = cli("evaluate", *on_server, "--set", "evaluation.tasks=40", "--out", "e", "--json")
    plain = duckdb.connect()
    plain.execute("""
        CREATE VIEW rollouts AS FROM 'run/rollouts/*/*.parquet';
        CREATE VIEW metrics AS FROM 'run/metrics/*.parquet';
        CREATE VIEW evals AS FROM 'e/evals/*.parquet';
    """)
    plain.register("judgements", SCHEMAS["judgements"].empty_table())
    listed = cli("query", "run").out
    with_evals = ("learning_curve", "pass_at_k", "turns", "stop_reasons", "tokens")  # those of `e`
    for name, sql in named_queries().items():
        assert name in listed
        if name not in with_evals:
            assert len(plain.execute(sql).fetchall()) == len(ask(name))
    for name in ("turns", "stop_reasons"):
        assert [row[0] for row in plain.execute(named_queries()[name]).fetchall()] == [
            "train",
            "eval",
        ]
    outcomes = [row[0] for row in plain.execute(named_queries()["tokens"]).fetchall()]
    assert outcomes == ["kept", "dropped", "evaluation"]
    [curve] = plain.execute(named_queries()["learning_curve"]).fetchall()
    expected = figures.json()
    assert curve[3:6] == pytest.approx((expected["accuracy"], *expected["interval"]), abs=1e-4)
    assert curve[7] == expected["constant_baseline"]


def test_any_sql_in_a_folder_of_any_name(cli, ask):
    shutil.move("run", name := "it's [a] run*=1")
    sql = "SELECT count(*) n, max(created_at) t, (SELECT count(*) FROM evals) n FROM rollouts"
    [row] = cli("query", name, sql, "--format", "json").json()
    assert (row["n"], row["n_1"], row["t"][:2]) == (480, 0, "20")


def test_faults_are_named(cli, ask):
    assert "Did you mean pass_rate" in cli("query", "run", "pass_rates", code=2).message
    assert '"rewrd" not found' in cli("query", "run", "SELECT rewrd FROM rollouts", code=2).message


def test_a_models_text_stays_text(cli, on_server, server):
    server.reply = lambda *_: '=HYPERLINK("x")\x1b[2J\nmore'
    cli("generate", *on_server, "--groups", 1, "--out", "run")
    sql = "SELECT DISTINCT completion, -1 AS number FROM rollouts"
    assert '=HYPERLINK("x")\\x1b[2J\\nmore' in cli("query", "run", sql).out
    _, row = csv.reader(io.StringIO(cli("query", "run", sql, "--format", "csv").out))
    assert row == ['\'=HYPERLINK("x")\x1b[2J\nmore', "-1"]


def test_sql_sees_several_runs_as_one_and_a_named_query_answers_for_each(cli, ask, on_server):
    cli("generate", *on_server, "--groups", 3, "--level", 1, "--out", "runs/other")
    sql = "SELECT run, count(*) n FROM rollouts JOIN runs USING (run_id) GROUP BY run ORDER BY n"
    counts = cli("query", "run", "runs/other", "--format", "json", sql).json()
    assert counts == [{"run": "runs/other", "n": 48}, {"run": "run", "n": 480}]
    for name in named_queries():
        both = cli("query", "run", "runs/other", name, "--format", "json").json()
        assert [row for row in both if row.pop("run") == "run"] == ask(name)
    assert "hardest_tasks" in cli("query", "run", "runs/other").out
    assert "named twice" in cli("query", "run", "./run", "errors", code=2).message


def test_a_dataset_on_the_hub_answers_as_its_folder_does(cli, ask, hub):
    shutil.copytree("run", "data")
    sql = "SELECT count(*) n, avg(score) s FROM rollouts JOIN tasks USING (task_hash)"
    for query in ("pass_rate", sql):
        process = start("query", "hf://datasets/me/data", query, "--format", "json", env=hub.env)
        assert json.loads(finish(process)) == ask(query)


@pytest.mark.parametrize("table", SCHEMAS)
def test_a_table_without_rows_has_the_types_of_one_with_them(table):
    plain = duckdb.connect()
    plain.register(table, SCHEMAS[table].empty_table())
    assert connect().sql(f"FROM {table}").types == plain.sql(f"FROM {table}").types


def test_a_stop_ends_an_endless_query(ask):
    endless = "SELECT sum(hash(range)) FROM range(1000000000000000)"
    process = start("query", "run", f"COPY (SELECT 1) TO 'begun.csv'; {endless}")
    ending = stop_once_busy(process, lambda: wait_until(Path("begun.csv").exists))
    assert ending == (1, "rollmill: Stopped.")
