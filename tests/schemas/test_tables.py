import math
from dataclasses import asdict

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.schemas import FORMAT_VERSION
from rollmill.schemas.records import Rollout
from rollmill.schemas.tables import SCHEMAS, batch_of, to_arrow, to_structs
from support.paths import FIXTURES

NEW_FORMAT = """
The columns of `{table}` are not those of format {version}: {changed}.
All files of a table have the same columns, so this is a new format. It also needs:
  1. FORMAT_VERSION raised in schemas/__init__.py.
  2. Its value in older rows, in pipeline/store/formats.py, which readers and the migration use.
  3. A small run of the new format, with all five tables, in tests/fixtures/format-N/run.
     tests/store/test_format_2.py says how the last was made. Leave the older ones as they are.
  4. The column in docs/run-folder.md, and a line in CHANGELOG.md.
  5. If it holds text, its name in pipeline/datasets/publish/columns.py.
"""
NAMES = ("run_id", "rollout_id", "group_id", "task_id", "task_hash", "prompt_hash", "env")
COUNTS = ("task_index", "sample_index", "group_size", "round")


def rollout(text, **columns):
    prompt = [{"role": "user", "content": text}]
    needed = dict.fromkeys(NAMES, "2026-01-01") | dict.fromkeys(COUNTS, 1)
    return Rollout(prompt=prompt, task_prompt=[], completion=text, **needed | columns)


@pytest.mark.parametrize("table", SCHEMAS)
def test_the_columns_are_those_of_this_format_version(table):
    files = sorted((FIXTURES / f"format-{FORMAT_VERSION}/run/{table}").rglob("*.parquet"))
    assert files, f"tests/fixtures/format-{FORMAT_VERSION}/run needs a file of `{table}`."
    stored, ours = pq.read_schema(files[0]), SCHEMAS[table]
    changed = [field.name for field in (*ours, *stored) if (field in ours) != (field in stored)]
    if not ours.equals(stored):
        changed = ", ".join(dict.fromkeys(changed)) or "their order"
        message = NEW_FORMAT.format(table=table, version=FORMAT_VERSION, changed=changed)
        pytest.fail(message, pytrace=False)


@given(
    text=st.text(),
    reward=st.floats(allow_nan=False, allow_infinity=False),
    logprobs=st.none() | st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False)),
    task_index=st.integers(-(2**63), 2**63 - 1),
)
def test_every_value_is_stored_exactly(text, reward, logprobs, task_index):
    row = rollout(text, reward=reward, logprobs=logprobs, task_index=task_index)
    assert to_arrow("rollouts", [row]).to_pylist() == [asdict(row)]


@pytest.mark.parametrize("reward", [math.nan, math.inf, -math.inf])
def test_a_number_that_is_not_finite_is_null(reward):
    rows = [rollout("a", reward=reward), rollout("b", reward=0.5, logprobs=[-1.0, reward])]
    stored = to_arrow("rollouts", rows).to_pydict()
    assert stored["reward"] == [None, 0.5] and stored["logprobs"] == [None, [-1.0, None]]


def test_long_and_short_groups_keep_their_order_in_one_batch():
    groups = [[rollout(text)] * 2 for text in ("a", "b", "x" * 5_000_000, "c")]
    batch = batch_of([to_structs("rollouts", group) for group in groups])
    assert batch.to_pylist() == [asdict(row) for group in groups for row in group]
