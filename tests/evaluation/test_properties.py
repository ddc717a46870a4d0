"""Property tests of the labels that a judge is calibrated against."""

import json
from contextlib import suppress

from hypothesis import given

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.evaluation.calibration import read_labels
from rollmill.pipeline.inputs.source import Source
from support.strategies import (
    TURNS,
    damaged,
    oddities,
)


@given(damaged({"prompt": TURNS[:1], "output_1": "A.", "output_2": "B.", "label": 1}, oddities))
def test_a_damaged_label_is_one_of_three_or_refused(tmp_path_factory, row):
    path = tmp_path_factory.getbasetemp() / "labels.jsonl"
    path.write_text(json.dumps(row))
    with suppress(InputError):
        assert {pair.label for pair in read_labels(Source(path=str(path)))} <= {-1, 0, 1}
