from types import SimpleNamespace

import pytest

from rollmill.pipeline.curriculum.filter import mark_group
from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.recipe.schema import CurriculumSettings, FilterSettings

BAND = FilterSettings(min_pass_rate=0.2, max_pass_rate=0.8)


def marked(scores, settings=BAND, kind="binary"):
    rows = [
        SimpleNamespace(
            drop_reason=None,
            score=score,
            reward=place,
            score_kind=kind,
            status="crashed" if score is None else "ok",
        )
        for place, score in enumerate(scores)
    ]
    mark_group(rows, settings)
    assert all(row.kept == (row.drop_reason is None) for row in rows)
    return rows


@pytest.mark.parametrize(
    ("right", "reason"),
    [(0, "too_hard"), (1, "too_hard"), (2, None), (8, None), (9, "too_easy"), (10, "too_easy")],
)
def test_the_band_includes_its_ends(right, reason):
    assert {row.drop_reason for row in marked([1] * right + [0] * (10 - right))} == {reason}


def test_rewards_that_differ_only_by_shaping_teach_nothing():
    assert {row.drop_reason for row in marked([1, 1, 1], FilterSettings())} == {"no_signal"}


def test_errors_stay_out_of_the_pass_rate():
    rows = marked([1, 0, *[None] * 8])
    assert rows[0].pass_rate == 0.5
    assert [row.drop_reason for row in rows] == [None, None, *["error"] * 8]


def test_a_group_needs_two_usable_rows():
    assert [row.drop_reason for row in marked([1, None])] == ["error", "error"]
    assert marked([1])[0].drop_reason == "no_signal"


def test_no_threshold_applies_to_relative_scores():
    rows = marked([1, -1], kind="relative")
    assert rows[0].kept and rows[0].pass_rate is None


def levels_after(pass_rates, **settings):
    ladder, path = Ladder(CurriculumSettings(**{"start": 3, **settings}), 10), []
    for pass_rate in pass_rates:
        ladder.observe(ladder.level, pass_rate)
        path.append(ladder.level)
    return path


def test_a_move_needs_half_a_window_and_empties_it():
    assert levels_after([1.0] * 150) == [3] * 74 + [4] * 75 + [5]
    assert levels_after([0.0] * 75)[-2:] == [3, 2]


def test_a_move_needs_ten_groups_however_small_the_window():
    assert levels_after([1.0] * 10, window=12) == [3] * 9 + [4]


@pytest.mark.parametrize("pass_rate", [0.2, 0.8])
def test_the_thresholds_themselves_move_nothing(pass_rate):
    assert set(levels_after([pass_rate] * 300)) == {3}


def test_old_groups_leave_the_window():
    assert levels_after([0.5] * 100 + [1.0] * 7, window=10)[-2:] == [3, 4]


def test_the_ladder_stays_within_its_bounds():
    path = levels_after([1.0] * 50 + [0.0] * 80, window=10, lowest=2, highest=4)
    assert (max(path), min(path), path[-1]) == (4, 2, 2)
    assert set(levels_after([1.0] * 50, window=10, level=7)) == {7}


def test_errors_and_other_levels_do_not_count():
    ladder = Ladder(CurriculumSettings(start=3, window=10), 10)
    for _ in range(50):
        ladder.observe(2, 1.0)
        ladder.observe(3, None)
    assert ladder.level == 3
