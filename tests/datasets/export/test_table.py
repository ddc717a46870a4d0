"""`export --format table` and `--format tasks`: the user's own table, back."""

import datetime as dt
import json
import math
import uuid
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def write_lines(rows, name="in.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture
def generate(cli, server, on_server):
    server.reply = lambda prompt, rng: f"<think>hm</think>\n\nabout {prompt}"

    def run(tasks, *flags, recipe="prompts", out="run", code=0):
        return cli(
            "generate", recipe, *on_server[1:], "--tasks", tasks, *flags, "--out", out, code=code
        )

    return run


@pytest.fixture
def export(cli):
    def run(out, *flags, format="table", runs=("run",), code=0):
        return cli(
            "export", *runs, "--format", format, "--out", out, "--overwrite", *flags, code=code
        )

    return run


def test_parquet_comes_back_equal_also_after_curate_and_rescore(cli, generate, export):
    moment = dt.datetime(2024, 3, 31, 1, 30, 0, 123456, tzinfo=dt.UTC)
    inner = pa.struct({"on": pa.date32(), "raw": pa.binary(), "x": pa.list_(pa.float32())})
    columns = {
        "zip": (["007", "", None], pa.large_string()),
        "day": ([dt.date(1, 1, 1), None, dt.date(2024, 2, 29)], pa.date32()),
        "prompt": (["a", "b" * 40_000, "a"], pa.string()),
        "at": ([moment, None, moment], pa.timestamp("us", "Europe/Berlin")),
        "ns": ([1_700_000_000_123_456_789, 0, None], pa.timestamp("ns", "America/Lima")),
        "naive": ([1_700_000_000_123_456_789, 10**9, None], pa.timestamp("ns")),
        "took": ([1, -(10**12), None], pa.duration("ms")),
        "clock": ([dt.time(1, 2, 3, 4), None, dt.time()], pa.time64("us")),
        "price": ([Decimal("1.10"), Decimal(10) ** 25, None], pa.decimal128(38, 2)),
        "big": ([2**63 - 1, -(2**53) - 1, None], pa.int64()),
        "huge": ([2**64 - 1, 0, None], pa.uint64()),
        "raw": ([b"\xff\x00", b"/wA=", b""], pa.binary()),
        "tags": ([["a", None], [], None], pa.list_(pa.string())),
        "inner": ([{"on": moment.date(), "raw": b"a", "x": [math.inf, 0.1]}, None, {}], inner),
        "map": ([[(1, "a")], [], None], pa.map_(pa.int8(), pa.string())),
        "kind": (["x", "y", "x"], pa.dictionary(pa.int32(), pa.string())),
        "key": ([uuid.UUID(int=5).bytes, None, None], pa.uuid()),
        "never": ([None] * 3, pa.int64()),
        "$rollmill": ([1.0, 2.0, 3.0], pa.float64()),
        "real": ([math.nan, None, -math.inf], pa.float64()),
    }
    pq.write_table(pa.table({name: pa.array(*own) for name, own in columns.items()}), "in.parquet")
    given = pq.read_table("in.parquet")
    generate("in.parquet")
    cli("rescore", "run", "--out", "rescored")
    cli("curate", "rescored", "--cut-off", "--out", "curated")
    for run in ("run", "curated"):
        export("out.parquet", runs=[run])
        back = pq.read_table("out.parquet")
        assert back.column_names == [*columns, "completion"]
        assert back.drop_columns("completion").schema == given.schema
        assert back.drop_columns(["completion", "real"]).equals(given.drop_columns("real"))
        assert str(back["real"].to_pylist()) == "[nan, None, -inf]"
        assert back["completion"].to_pylist() == [f"about {own}" for own in columns["prompt"][0]]
    export("out.jsonl", "--where", "day > '2000-01-01' OR price = 1.10")
    first, last = lines_of("out.jsonl")
    assert (first["price"], first["raw"], last["day"]) == ("1.10", "/wA=", "2024-02-29")
    export("out.xlsx", "--where", "big > 0")
    [names, cells] = openpyxl.load_workbook("out.xlsx").active.values
    assert (
        dict(zip(names, cells, strict=True)).items()
        >= {
            "big": str(2**63 - 1),
            "price": 1.1,
            "at": "2024-03-31T03:30:00.123456+02:00",
            "day": "0001-01-01",
        }.items()
    )
    assert "'prompt' in row 2 has 40,000 characters" in export("long.xlsx", code=2).message
    assert not list(Path().glob("*long*"))
