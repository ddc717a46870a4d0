"""Ids and seeds are stored, so their hash may never change."""

import hashlib
import json

from hypothesis import given
from hypothesis import strategies as st

from rollmill.pipeline.hashing import stable_hash
from support.strategies import json_values


@given(json_values(leaves=st.text() | st.floats() | st.integers() | st.just("\ud800\x7f")))
def test_a_hash_is_that_of_compact_json_with_sorted_keys(value):
    text = json.dumps([value], sort_keys=True, separators=(",", ":"))
    assert stable_hash(value) == hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
