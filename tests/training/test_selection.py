import polars as pl
import pytest

from rollmill.pipeline.training.selection import CONDITIONS
from rollmill.schemas.tables import to_arrow
from support.synthetic_runs import as_episode, called, said
from support.training import row

CALL = called("add", {"a": 1}, "1")


@pytest.mark.parametrize(
    ("turns", "stop_reason", "reasons"),
    [
        ([*CALL, said("1")], "done", []),
        (CALL[:1], "done", []),  # its tool gave the verdict, and the reply has no text
        ([*called("add", {}, "Error: a is missing"), said("1")], "done", []),
        ([*CALL, said("1"), {"role": "user", "content": "Sure?"}], "max_turns", []),
        ([said("1"), {"role": "user", "content": "Sure?"}, *CALL], "max_turns", ["ended_on_call"]),
        ([*called("", '{"name": "add"}', "Error:"), *CALL, said("1")], "done", ["malformed_call"]),
        ([*CALL, *called("add", '{"a": ', "Error:"), said("1")], "done", ["malformed_call"]),
        ([*called("add", "[1]", "Error:"), said("1")], "done", ["malformed_call"]),
        ([said(" ")], "done", ["empty"]),
    ],
)
def test_the_episodes_that_sft_imitates(turns, stop_reason, reasons):
    rows = [as_episode(row(0, 0, "", 1), turns, stop_reason), row(0, 1, "plain", 1)]
    met = pl.DataFrame(to_arrow("rollouts", rows)).select(**CONDITIONS["sft"])
    assert [name for name in met.columns if not met[name][0]] == reasons and all(met.row(1))
