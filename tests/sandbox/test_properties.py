"""Property tests of the values that a program passes to its tests."""

import io

from hypothesis import given
from hypothesis import strategies as st

from rollmill.pipeline.scoring.code.harness.connection import Connection
from support.strategies import json_values, scalars


@given(json_values(leaves=scalars | st.binary() | st.frozensets(scalars) | st.fractions()))
def test_a_programs_value_crosses_to_its_tests(value):
    Connection(io.BytesIO(), pipe := io.BytesIO()).send((value, {1: value}))
    assert Connection(io.BytesIO(pipe.getvalue()), pipe).receive() == (value, {1: value})
