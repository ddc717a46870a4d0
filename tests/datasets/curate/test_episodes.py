"""Each step on whole conversations."""

from pathlib import Path

import pytest

from support.synthetic_runs import answer, as_episode, called, groups, said, use_tools, write_run

PAGE = " ".join(f"word{number}" for number in range(300))
OTHER_PAGE = PAGE.replace("word", "term")
PROGRAM = "\n".join(f"x{number} = {number}" for number in range(30))
QUESTION = "How many apples does Tom have after he gives three of his eleven apples to Mary?"
END = said("42")


def search(query, result="Nothing.", **others):
    return called("search", {"query": query}, result, **others)


@pytest.fixture
def gone(curated):
    """The numbers of the episodes that these flags remove. Each is a group, of one task."""

    def curate(episodes, *flags):
        rows = [
            answer(0, 0, True, f"g{number}", group_size=1, round=1)
            for number in range(len(episodes))
        ]
        for row, own in zip(rows, episodes, strict=True):
            if isinstance(own, str):
                row.completion = own
            else:
                as_episode(row, *own if isinstance(own, tuple) else [own])
        write_run("run", rows)
        return [number for number, row in enumerate(curated(*flags)) if row["removed"]]

    return curate


@pytest.mark.parametrize("flag", ["--exact-duplicates", "--copied-groups"])
def test_duplicates_agree_in_all_but_the_ids_of_their_calls(gone, flag):
    first = [*search("a"), END]
    others = [[*search("b"), END], [*search("a", "More."), END], (first, "done", None), "42"]
    assert gone([first, *others, [*search("a", id="other"), END], "42"], flag) == [5, 6]


def test_near_duplicates_are_alike_in_what_was_said_and_in_what_was_seen(gone):
    episodes = [
        [*search(PROGRAM, PAGE), END],
        [*search("something else", PAGE), END],
        [*search(PROGRAM, OTHER_PAGE), END],
        [*search(f"{PROGRAM} too", f"{PAGE} too"), END],
    ]
    assert gone([*episodes, PAGE, f"{PAGE} too"], "--near-duplicates") == [3, 5]


def test_a_loop_may_span_turns_and_progress_is_none(gone):
    def each(turn):
        return [*(own for number in range(5) for own in turn(number)), END]

    looping = [
        each(lambda n: search("same", content=f"Try {n}.")),
        each(lambda n: search(PROGRAM, f"{n} tries are left.")),
        [*search("a", content="again and " * 50), *search(PAGE), END],
        "again and " * 50,
    ]
    sound = [
        each(lambda n: search("north", f"Room {n}.")),
        each(lambda n: search(f"{PROGRAM}\nprint({n})", "The test fails.")),
        each(lambda n: search(n, "0, " * 200)),
        "42",
    ]
    assert gone([*looping, *sound], "--looping") == [0, 1, 2, 3]


def test_length_is_that_of_all_the_replies_and_of_no_result(gone):
    spread = [*search("x" * 30), *search("y", content="z" * 30), END]
    assert gone([spread, [*search("x", PAGE), END], "x" * 81], "--max-reply-chars", 80) == [0, 2]


def test_a_limit_cuts_an_episode_off_only_in_its_calls(gone):
    lost = [END, {"role": "user", "content": "No."}] * 2
    episodes = [(search("a"), "timeout"), (search("a"), "done"), (lost, "max_turns", None)]
    assert gone(episodes, "--cut-off") == [0]


def test_a_test_question_is_found_in_any_turn(gone):
    Path("exam.txt").write_text(QUESTION)
    episodes = [
        [*search("apples"), END],
        [*search(QUESTION.replace(" ", "\n")), END],
        [*search("apples", QUESTION), END],
        [END, {"role": "user", "content": QUESTION}, END],
    ]
    assert gone(episodes, "--overlap", "exam.txt") == [1, 2, 3]


def test_the_tasks_of_a_game_are_not_one_for_sharing_their_prompt(curated):
    def play(row):
        use_tools(row).prompt_hash = "Guess my number."

    write_run("run", groups(3, right=lambda task: 2 * task, change=play))
    rows = curated("--min-pass-rate", 0.1, "--max-per-task", 1)
    assert [row["task_index"] for row in rows if not row["removed"]] == [1, 2]
