"""A run whose file or group size has grown pays only for the new samples."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from rollmill.pipeline.envs import task_file
from rollmill.pipeline.envs.rewards.functions import load_function
from rollmill.pipeline.recipe.section import RewardTerm
from rollmill.pipeline.store import manifest, replacing
from support.runs import groups_of, read, snapshot
from support.scripted_server import error


def write(*rows):
    """A number stands for a row that asks about it."""
    rows = [{"prompt": f"Is {own}?", "answer": 1} if isinstance(own, int) else own for own in rows]
    Path("tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


@pytest.fixture
def generate(cli, on_server, server):
    server.reply = lambda _, rng: f"<think>so</think><answer>{rng.randrange(2)}</answer>"

    def generate(*flags, size=2, out="run", **options):
        """Returns the command's result, and the samples that it bought for each number."""
        server.bodies.clear()
        flags = ["--tasks", "tasks.jsonl", "--group-size", size, "--out", out, *flags]
        result, bought = cli("generate", *on_server, *flags, **options), Counter()
        for body in server.bodies:
            number = re.search(r"Is (\d+)", body["messages"][-1]["content"])[1]
            bought[int(number)] += body.get("n", 1)
        return result, bought

    return generate


def assert_follows(cli, rows, size=2):
    tasks = {own["task_hash"]: own for own in read("run", "tasks") if own["row_number"]}
    stored = sorted((own["row_number"], json.loads(own["columns"])) for own in tasks.values())
    assert stored == list(enumerate(rows, 1))
    rollouts = [row for row in read("run") if not row["removed"] and row["status"] == "ok"]
    assert Counter(row["task_hash"] for row in rollouts) == dict.fromkeys(tasks, size)
    for row in rollouts:
        task = tasks[row["task_hash"]]
        assert (row["row_number"], row["prompt"]) == (task["row_number"], task["task_prompt"])
    cli("check", "run")


def test_rows_added_anywhere_are_all_that_is_sampled(cli, generate):
    same = [{"prompt": "Is 7?", "answer": 1, "note": note} for note in "abc"]
    write(1, 2, same[0], same[1])
    generate("--mirror", "mirror")
    files = snapshot("run/rollouts")
    rows = write(1, 2, same[0], same[1], 3)
    assert generate()[1] == {3: 2}
    assert files.items() <= snapshot("run/rollouts").items()

    before = {own["columns"]: own["task_hash"] for own in read("run", "tasks")}
    rows = write(same[2], 4, *reversed(rows))
    result, bought = generate()
    assert bought == {4: 2, 7: 2} and "7 done, 0 failed, 0 repeated, 0 left" in result.out
    assert (
        before.items() < {own["columns"]: own["task_hash"] for own in read("run", "tasks")}.items()
    )
    assert_follows(cli, rows)
    assert read("mirror") == read("run") and not generate()[1]


def test_an_edited_row_is_new_and_a_removed_one_is_marked_until_it_returns(cli, generate):
    first = write(1, 2, 3, 4, 5)
    generate(size=4)
    sampled = read("run")
    rows = write(first[0] | {"note": "unused"}, first[1] | {"answer": 0}, 4, 5)
    result, bought = generate(size=4)
    assert bought == {2: 4} and "2 sampled rows were edited or removed" in result.err
    assert "Sampled 4 groups (16 rollouts)" in result.out
    assert_follows(cli, rows, 4)
    gone = [row for row in read("run") if row["removed"]]
    assert len(gone) == 8 and not any(row["kept"] or row["row_number"] for row in gone)
    assert {row["drop_reason"] for row in gone} == {"not_in_file"}

    write(*first)
    assert not generate(size=4)[1]
    assert [row for row in read("run") if not row["removed"]] == sampled


@pytest.mark.parametrize(
    "code",
    [
        "short = lambda completion, most: len(completion) <= most",
        "short = lambda solution_str, extra_info: len(solution_str) <= extra_info['most']",
    ],
)
def test_a_column_that_a_reward_takes_is_part_of_the_row(cli, on_server, server, code):
    Path("mine.py").write_text(code)
    server.reply = lambda *_: "four"
    command = ["generate", "prompts", *on_server[1:], "--reward", "mine.py:short", "--out", "run"]
    for limits, note in (((9, 8, 7), "old"), ((1, 8, 7), "new")):
        cells = ({"most": most, "extra_info": {"most": most}, "note": note} for most in limits)
        rows = write(*({"prompt": "The same?", **own} for own in cells))
        cli(*command, "--tasks", "tasks.jsonl")
    verdicts = {row["row_number"]: row["correct"] for row in read("run")}
    assert server.answered == 4 and verdicts == {None: True, 1: False, 2: True, 3: True}
    assert_follows(cli, rows, 1)


def test_another_file_is_refused(generate):
    write(1, 2, 3)
    generate()
    before = snapshot("run")
    write(1, 8, 9)
    assert "lacks 2 of the 3 rows" in generate(code=2)[0].message
    assert snapshot("run") == before


def test_replies_in_the_journal_stay_with_their_row(cli, generate, server):
    server.most_choices, server.reply = 1, lambda prompt, _: f"<answer>{prompt}</answer>"
    write(1, 2, 3)
    generate("--budget-tokens", 1, code=3)
    paid = server.answered
    assert 0 < paid < 6 and not read("run")
    rows = write(9, 8, 3, 7, 2, 1)
    generate("--set", "budget.tokens=null", "--set", "max_format_error_rate=1")
    assert server.answered == 12
    assert all(row["prompt"][-1]["content"] in row["completion"] for row in read("run"))
    assert_follows(cli, rows)


def test_a_grown_group_is_as_if_sampled_whole(cli, generate, server):
    def columns(run):
        names = ("task_index", "sample_index", "completion", "group_size", "pass_rate", "kept")
        return sorted(tuple(row[name] for name in names) for row in read(run))

    server.most_choices = 1  # a reply then depends on its own seed alone
    rows = write(*range(6))
    generate("--mirror", "mirror")
    before = {row["rollout_id"]: row["completion"] for row in read("run")}
    assert not all(row["kept"] for row in read("run"))
    generate(size=5)
    assert server.answered == 6 * 5
    generate(size=5, out="whole")
    assert columns("run") == columns("whole") == columns("mirror")
    assert before.items() < {row["rollout_id"]: row["completion"] for row in read("run")}.items()
    assert_follows(cli, rows, 5)
    cli("check", Path("mirror").absolute().as_uri())


def test_generated_tasks_grow_too_and_a_failed_request_is_made_again(cli, on_server, server):
    async def fail_one(request, body):
        return error(500, "No.") if body["seed"] == server.bodies[0]["seed"] else None

    command = ["generate", *on_server, "--groups", 3, "--out", "run", "--set=policy.retries=0"]
    cli(*command, "--group-size", 2)
    server.bodies.clear()
    server.intercept = fail_one
    assert "to grow 1 groups failed" in cli(*command, "--group-size", 3, code=3).message
    server.intercept = None
    cli(*command)
    assert [len(group) for group in groups_of(read("run"))] == [3] * 3 and server.answered == 9


@pytest.mark.parametrize(
    ("change", "renames"), [*(("size", n) for n in range(5)), ("file", 2), ("file", 4)]
)
def test_a_crash_at_any_step_of_replacing_a_file_loses_and_doubles_nothing(
    cli, generate, server, monkeypatch, change, renames
):
    rows = write(1, 2)
    generate()
    size, rows = (3, rows) if change == "size" else (2, write(3, 1, 2))
    steps, rename, draft = iter(range(renames)), Path.replace, replacing._write_draft

    def crash(path, target):
        if next(steps, None) is None:
            raise OSError("killed")
        return rename(path, target)

    def begin(*arguments):
        patch.setattr(Path, "replace", crash)
        return draft(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(replacing, "_write_draft", begin)
        patch.setattr(manifest, "_REPLACING_TAKES_S", 0)
        generate(size=size, code=1)
    ids = [row["rollout_id"] for row in read("run")]
    assert len(ids) == len(set(ids))
    generate(size=size)
    assert server.answered == len(rows) * size
    assert_follows(cli, rows, size)


class TestLargeFile:
    @pytest.fixture(autouse=True)
    def small_opening(self, monkeypatch):
        monkeypatch.setattr(task_file, "OPENING_ROWS", 4)
        monkeypatch.setattr(task_file, "_ROWS_AT_ONCE", 5)

    def test_sampling_begins_before_a_late_bad_row_and_goes_on_when_it_is_mended(
        self, cli, generate, server
    ):
        write(*range(20), {"answer": 1})
        result, early = generate(code=2)
        assert "line 21" in result.message and early
        rows = write(*range(21))
        assert generate()[1] + early == dict.fromkeys(range(21), 2)
        assert_follows(cli, rows)

    def test_a_column_that_the_opening_lacks_is_sought_before_anything_is_sent(self, generate):
        write(*range(20))
        result, bought = generate("--set", "env.tasks.ignore_columns=[secret]", code=2)
        assert "no column" in result.message and not bought

    def test_a_limit_draws_the_same_sample_from_the_whole_file(self, cli, generate):
        rows = write(*range(60))
        bought = generate("--groups", 12)[1]
        assert bought == generate("--groups", 12, out="again")[1] and max(bought) > 40
        assert generate("--set", "groups=null")[1] + bought == dict.fromkeys(range(60), 2)
        assert_follows(cli, rows)


@pytest.mark.parametrize(
    ("function", "reads_it"),
    [
        ("lambda metadata: metadata['most']", True),
        ("lambda completions, **kwargs: [kwargs['most'] for _ in completions]", True),
        ("lambda completions, **kwargs: ['kwargs']", False),
        ("lambda solution_str, extra_info: solution_str == extra_info", True),
        ("lambda solution_str, extra_info: 1", False),
    ],
)
def test_the_cells_that_a_function_reads_are_known(tmp_path, function, reads_it):
    (tmp_path / "mine.py").write_text(f"f = {function}")
    term = load_function(RewardTerm(function=f"{tmp_path}/mine.py:f"), None, is_single_turn=True)
    old, new = ({"most": own, "extra_info": {"most": own}} for own in (1, 9))
    assert (term.cells_read(old, old) != term.cells_read(new, new)) == reads_it


def test_an_estimate_does_not_buy_a_larger_group_size(cli, generate, server):
    write(1, 2, 3)
    generate()
    before = snapshot("run")
    result = cli("estimate", "letter-counting", "--group-size", 8, "--out", "run", code=2)
    assert "another --out" in result.message
    assert server.answered == 6 and snapshot("run") == before


def test_a_run_ends_when_all_its_rows_are_retired_though_they_have_moved(generate, server):
    server.reply = lambda *_: "<think>so</think><answer>1</answer>"
    write(1, 1)
    generate()
    write(2, 1, 1)
    result, bought = generate("--keep", 1, "--set", "curriculum.retire_solved=true", code=3)
    assert "Every task is solved" in result.err and bought.keys() == {2}
