import math

import polars as pl
import pytest

from rollmill.pipeline.training.selection import best_pairs, candidate_pairs, for_pairing
from rollmill.schemas.tables import to_arrow
from support.runs import read
from support.synthetic_runs import as_episode, called, said
from support.training import row, settings, steps_of, write_rows


def pairs(rows, margin=0, per_task=9):
    candidates = candidate_pairs(for_pairing(pl.DataFrame(to_arrow("rollouts", rows))), margin)
    return list(best_pairs(candidates, per_task).select("chosen", "rejected").iter_rows())


def group(number, scores, **columns):
    return [row(number, i, f"reply {i}", score, **columns) for i, score in enumerate(scores)]


def test_the_best_meets_the_worst_and_no_row_is_in_two_pairs():
    rows = group(0, [0.4, 0.9, 0.1, 0.7, 0.5])
    assert pairs(rows) == [("0-1", "0-2"), ("0-3", "0-0")]
    assert pairs(rows, margin=0.3) == pairs(rows)  # 0.7 - 0.4 is a hair under 0.3 in floats
    assert pairs(rows, margin=0.31) == pairs(rows, per_task=1) == [("0-1", "0-2")]


def test_the_limit_holds_over_all_groups_of_a_prompt():
    rows = (
        group(0, [0.6, 0.4], prompt="same") + group(1, [0, 1], prompt="same") + group(2, [1, 0.5])
    )
    assert pairs(rows, per_task=1) == [("1-1", "1-0"), ("2-0", "2-1")]


def test_a_bonus_orders_equal_scores_and_makes_no_pair():
    rows = group(0, [1, 1, 1, 0])
    rows[1].reward = 1.2
    assert pairs(rows) == [("0-1", "0-3")]


def test_one_text_is_not_preferred_to_itself():
    assert pairs([row(0, 0, "same", 1), row(0, 1, "same", 0)]) == []


def test_only_usable_kept_rows_are_paired_across_files(cli, tiny_model):
    spoilt = group(2, [1, 0], removed=True) + group(3, [1, 0], kept=False)
    spoilt += [row(5, 0, "right", 1), row(5, 1, "", 0)]
    write_rows("data/a.parquet", group(0, [1, 0], prompt="same") + spoilt)
    write_rows(
        "data/b.parquet", group(1, [1, 0], prompt="same") + group(4, [1, 0], variant="primed")
    )
    assert "give --model" in cli("train", "data", code=2).message
    dpo = ["train", "data", "--algo", "dpo", "--model", tiny_model()]
    cli(*dpo, "--out", "trained")
    [step] = steps_of("trained")
    assert step["rollouts"] == 4 and step["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert "min_margin" in cli(*dpo, *settings(min_margin=2), code=2).message


@pytest.mark.parametrize("architecture", ["qwen", "windowed"])
def test_dpo_learns_from_an_endpoints_text(cli, on_server, tiny_model, architecture):
    cli("generate", *on_server, "--level", 1, "--groups", 8, "--out", "text")
    options = settings(epochs=8, learning_rate=0.003, pairs_per_task=2, micro_batch_tokens=1)
    cli(
        "train",
        "text",
        "--algo",
        "dpo",
        "--model",
        tiny_model(architecture),
        "--out",
        "t",
        *options,
    )
    steps, kept = steps_of("t"), {row["group_id"] for row in read("text") if row["kept"]}
    assert steps[0]["rollouts"] == 4 * len(kept)
    assert steps[-1]["pair_accuracy"] == 1 and steps[-1]["loss"] < 0.8 * steps[0]["loss"]


def test_the_reference_is_the_base_and_not_the_starting_policy(cli, tiny_model):
    write_rows("data/a.parquet", group(0, [1, 0]))
    dpo = ["train", "data", "--algo", "dpo", *settings(learning_rate=0.01)]
    cli(*dpo, "--model", tiny_model(), "--out", "first")
    cli(*dpo, "--policy", "first", "--out", "second")
    assert steps_of("first")[0]["pair_margin"] == pytest.approx(0, abs=1e-6)
    assert steps_of("second")[0]["pair_margin"] > 0.05


def played(group, index, guesses, score, **columns):
    """Whatever its guesses, it ends on the same words. Each call has an id of its own."""
    turns = [m for n in guesses for m in called("add", {"a": n}, "?", id=f"call_{group}{index}")]
    return as_episode(row(group, index, "", score, **columns), [*turns, said("Done.")])


def test_episodes_are_compared_by_all_that_the_model_wrote():
    assert pairs([played(0, 0, [1, 2], 1), played(0, 1, [1, 3], 0)]) == [("0-0", "0-1")]
    assert pairs([played(0, 0, [1, 2], 1), played(0, 1, [1, 2], 0)]) == []


def test_the_tasks_of_a_game_share_a_prompt_and_not_the_limit():
    rows = [played(g, i, [i], 1 - i, prompt="Guess.") for g in range(3) for i in range(2)]
    for own in rows:
        own.task_hash = f"secret {own.task_index % 2}"
    assert pairs(rows, per_task=1) == [("0-0", "0-1"), ("1-0", "1-1")]
