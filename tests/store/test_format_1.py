"""A run that the first release made. Never make it again: every later release must open it.

It is `rollmill run recipe.yaml`, killed in its second round as four answers awaited the judge.
"""

import json
import shutil
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.rounds import Rounds
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import upgraded_rows
from rollmill.pipeline.store.journal import read_frames
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.schemas.tables import SCHEMAS
from support.paths import FIXTURES
from support.rounds import play
from support.runs import read, snapshot

FIXTURE = FIXTURES / "format-1"
ROWS = {"tasks": 3, "evals": 2, "judgements": 6, "rollouts": 4, "metrics": 35}


@pytest.fixture(autouse=True)
def copied(cli):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)


def test_it_is_checked_queried_and_exported_whole(cli):
    figures = cli("check", "run", "--json").json()
    assert figures["policies"] == 1 and figures["rows"] == ROWS
    for table, rows in ROWS.items():
        [found] = cli(
            "query", "run", f"SELECT count(*) AS n FROM {table}", "--format", "json"
        ).json()
        assert found["n"] >= rows if table == "metrics" else found["n"] == rows
    cli("export", "run", "--format", "dpo", "--out", "pairs.jsonl")
    pairs = [json.loads(line) for line in Path("pairs.jsonl").read_text().splitlines()]
    best = {row["completion"] for row in read("run") if row["score"] > 0}
    assert len(pairs) == 2 and {pair["chosen"][0]["content"] for pair in pairs} == best


@pytest.mark.parametrize(
    "command",
    [
        ("curate", "run", "--out", "made"),
        ("publish", "run", "me/data", "--dry-run", "made"),
        ("rescore", "run", "--out", "made"),
    ],
    ids=lambda command: command[0],
)
def test_every_rollout_reaches_what_is_made_from_it(cli, new_server, command):
    assert "Nothing was deleted" not in cli("check", "run", "--repair").out
    cli(*command, *["--judge-url", new_server("judge").url] * (command[0] == "rescore"))
    query = "SELECT completion, score FROM sampled ORDER BY ALL"
    made, own = (cli("query", name, query, "--format", "json").json() for name in ("made", "run"))
    assert made == own and len(made) == ROWS["rollouts"]


def test_it_is_reported_and_trained_on(cli):
    cli("report", "run", "--out", "report.html")
    assert read("run")[0]["group_id"] in Path("report.html").read_text()
    cli("train", "run", "--algo", "dpo", "--model", "model", "--out", "trained")
    assert cli("check", "trained", "--json").json()["policies"] == 1


def test_it_resumes_with_its_held_answers_and_its_policy(cli, new_server):
    frames = (
        frame for path in Path("run/journal").glob("*.journal") for frame in read_frames(path)
    )
    held = {key: note["sample"] for frame in frames for key, note in frame.held.items() if note}
    judge = new_server("judge")
    judge.reply = lambda prompt, rng: r"\boxed{A}"
    invocation = Invocation("run", "recipe.yaml", fields={"judge.base_url": [judge.url]})
    with open_run(invocation, RunFolder(Path("run").absolute())) as context:
        play(Rounds(context))

    second = {row["rollout_id"]: row for row in read("run") if row["round"] == 1}
    assert len(held) == 4 and second.keys() == held.keys()
    for key, sample in held.items():  # the latency shows that it was not sampled again
        assert all(second[key][name] == sample[name] for name in ("completion", "latency_s"))
    assert cli("check", "run", "--json").json()["rows"]["rollouts"] == 8

    # A plain glob has every column, and old rows get the values that the runner gives new ones.
    rows = duckdb.sql("FROM 'run/rollouts/*/*.parquet'").to_arrow_table()
    assert rows.column_names == SCHEMAS["rollouts"].names and len(rows) == 8
    old_names = pq.read_schema(next(FIXTURE.glob("run/rollouts/*/*.parquet"))).names
    derived = upgraded_rows("rollouts", rows.select(old_names))
    assert derived.drop("row_number").to_pylist() == rows.drop("row_number").to_pylist()


@pytest.mark.parametrize("fields", [{"env.tools": ["tools.py:add"]}, {"env.max_turns": 3}])
def test_an_episodes_settings_make_another_run_and_nothing_is_migrated(fields):
    shutil.copy(FIXTURES / "format-2/tools.py", ".")
    before = snapshot("run")
    invocation = Invocation("run", "recipe.yaml", fields=fields)
    folder = RunFolder(Path("run").absolute())
    with pytest.raises(InputError, match="holds another run"), open_run(invocation, folder):
        pass
    Path("run/.lock").unlink()
    assert snapshot("run") == before
