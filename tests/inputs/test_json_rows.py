import gzip
import json
import random

import pytest

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs import json_rows

ROWS = [{"id": "007", "prompt": "Café\u2028?", "answer": 2**80}, {"prompt": "b", "answer": [1.5]}]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
SHAPES = {
    "lines": LINES,
    "utf-16 lines": f"\r\n{LINES}\r\n\r\n".encode("utf-16"),
    "joined with marks": "\ufeff" + LINES.replace("\n", "\n\ufeff"),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "object": json.dumps({"id": "v1", "tags": ["a"], "by": [{"n": 1}], "data": ROWS}, indent=1),
}


@pytest.mark.parametrize("name", ["tasks.json", "tasks.JSONL"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_content_decides_the_shape(shape, name, write, fields):
    assert fields(write(name, SHAPES[shape])) == ROWS


def test_gzip(write, fields):
    assert fields(write("tasks.jsonl.gz", gzip.compress(LINES.encode()))) == ROWS


@pytest.mark.parametrize("window", [1, 7, 64])
def test_values_and_lines_survive_any_window(window, write, read, monkeypatch):
    monkeypatch.setattr(json_rows, "_WINDOW", window)
    rng = random.Random(window)
    rows = [
        {"prompt": '😀"\\]' * rng.randrange(30), "answer": [rng.random() * 1e-9, None, False]}
        for _ in range(100)
    ]
    text = '{"count": 1234567.5e3, "rows": [\n' + ",\n\n".join(map(json.dumps, rows)) + "]}"
    assert [(row.fields, row.where) for row in read(write("t.json", text))] == [
        (row, f"t.json, line {2 + 2 * index}") for index, row in enumerate(rows)
    ]


def test_one_conversation_is_one_row(write, fields):
    row = {"messages": [{"id": 1, "content": "a"}, {"id": 2, "content": "b"}]}
    assert fields(write("tasks.json", json.dumps(row))) == [row]


def test_strings_are_prompts(write, fields):
    path = write("tasks.json", '{"items": ["a", "b"]}')
    assert fields(path) == [{"prompt": "a"}, {"prompt": "b"}]


def test_several_arrays_need_a_split(write, fields):
    path = write("tasks.json", json.dumps({"train": ROWS[:1], "test": ROWS[1:]}))
    with pytest.raises(InputError, match=r"train, test.*`split`"):
        fields(path)
    with pytest.raises(InputError, match="It has: train, test"):
        fields(path, split="dev")
    assert fields(path, split="test") == ROWS[1:]


def test_what_python_writes_becomes_strict_json(write, fields):
    path = write("tasks.jsonl", '{" prompt ": "a\\ud83d", "answer": NaN, "limit": Infinity}')
    assert fields(path) == [{"prompt": "a\ufffd", "answer": None, "limit": "inf"}]


def test_broken_lines_are_skipped_by_name(write, fields):
    skipped = []
    path = write("tasks.jsonl", f'{{"prompt": "cut\n{LINES}\n[1]\n' + "[" * 100_000)
    assert fields(path, skipped=skipped) == ROWS
    assert [message.split(":")[0] for message in skipped] == [
        f"tasks.jsonl, line {n}" for n in (1, 4, 5)
    ]


@pytest.mark.parametrize(
    "text", ['[{"a": 1},\n\n{"a": }]', '[{"a": 1},\n\n{"a": 2}', '[{"a": 1},\n{"a": 2}]\n[]']
)
def test_a_broken_document_stops_even_when_skipping(text, write, read):
    with pytest.raises(InputError, match=r"tasks\.json, line 3: not valid JSON"):
        read(write("tasks.json", text), skipped=[])
