from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.schemas.records import Rollout
from rollmill.schemas.tables import batch_of, encoded, to_arrow

NAMES = ("run_id", "rollout_id", "group_id", "task_id", "task_hash", "prompt_hash", "env")
COUNTS = ("task_index", "sample_index", "group_size", "round")


def rollout(text, **columns):
    prompt = [{"role": "user", "content": text}]
    needed = dict.fromkeys(NAMES, "2026-01-01") | dict.fromkeys(COUNTS, 1)
    return Rollout(prompt=prompt, task_prompt=[], completion=text, **needed | columns)


@given(
    text=st.text(),
    reward=st.floats(allow_nan=False, allow_infinity=False),
    logprobs=st.none() | st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False)),
    task_index=st.integers(-(2**63), 2**63 - 1),
)
def test_every_value_is_stored_exactly(text, reward, logprobs, task_index):
    row = rollout(text, reward=reward, logprobs=logprobs, task_index=task_index)
    assert to_arrow("rollouts", [row]).to_pylist() == [asdict(row)]


def test_long_and_short_groups_keep_their_order_in_one_batch():
    groups = [[rollout(text)] * 2 for text in ("a", "b", "x" * 600_000, "c")]
    batch = batch_of("rollouts", [encoded(group) for group in groups])
    assert batch.to_pylist() == [asdict(row) for group in groups for row in group]


@pytest.mark.parametrize("length", [250_000, 600_000, 5_000_000])
def test_rows_of_any_size_are_stored(length):
    rows = [rollout("short"), *[rollout("x" * length)] * 5]
    assert to_arrow("rollouts", rows).to_pylist() == [asdict(row) for row in rows]
