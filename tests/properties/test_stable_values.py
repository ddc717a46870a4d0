"""Ids, seeds and the order of tasks are stored, so they may never change."""

import hashlib
import json

from hypothesis import given
from hypothesis import strategies as st

from rollmill.pipeline.envs.splits import shuffled_position
from rollmill.pipeline.hashing import stable_hash
from support.strategies import json_values


@given(json_values(leaves=st.text() | st.floats() | st.integers() | st.just("\ud800\x7f")))
def test_a_hash_is_that_of_compact_json_with_sorted_keys(value):
    text = json.dumps([value], sort_keys=True, separators=(",", ":"))
    assert stable_hash(value) == hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def test_the_order_of_tasks_is_the_released_one():
    places = [(index, size) for size in (7, 70_001) for index in (0, 1, 6, 7, 10**6)]
    found = [shuffled_position(index, size, 3, "train", 1) for index, size in places]
    assert found == [5, 3, 1, 6, 6, 57372, 52488, 61512, 23763, 58140]
