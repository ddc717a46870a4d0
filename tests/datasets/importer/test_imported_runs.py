"""What the other commands make of an imported run."""

import json
from pathlib import Path

import pytest

from support.published import places_of
from support.runs import read


def imported(cli, lines, out="run"):
    Path("lines.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    cli("import", "lines.jsonl", "--out", out)
    return out


@pytest.fixture
def dump(cli):
    """24 tasks, of which the even ones were solved 2 times in 16, and the odd ones 2 in 4."""

    def line(number):
        turns = [("user", f"Count {number}."), ("assistant", f"<answer>{number}</answer>")]
        rollout = {
            "conversation": [{"role": role, "content": text} for role, text in turns],
            "score": 1.0,
            "group_average_score": 0.5 if number % 2 else 0.125,
        }
        return {"item_id": number, "rollouts": [rollout] * 2}

    return imported(cli, map(line, range(24)))


def test_a_dump_keeps_its_pass_rates_when_it_loses_rows(cli, dump):
    cli("curate", dump, "--exact-duplicates", "--out", "clean")
    assert [row["pass_rate"] for row in read("clean") if not row["removed"]] == [0.125, 0.5] * 12


def test_the_report_gives_a_dumps_own_pass_rate_and_blames_no_filter(cli, dump):
    assert cli("report", dump, "--out", "a.html", "--json").json()["findings"] == []
    assert "The pass rate is 31.2%" in Path("a.html").read_text()


def test_a_removed_rows_text_does_not_stay_in_its_groups_payload(cli):
    tokens = [[1, 2], [1, 3], [1, 4]]
    group = {
        "tokens": tokens,
        "masks": [[-100, last] for _, last in tokens],
        "scores": [0, 1, 2],
        "messages": ["first text", "private text", "third text"],
        "notes": ["two", "lines " * 2000],
    }
    runs = [imported(cli, [group], out) for out in ("run", "copy")]
    cli("curate", *runs, "--where", "reward <> 1", "--copied-groups", "--out", "clean")
    cli("publish", "clean", "me/data", "--dry-run", "out")
    assert places_of(["private text"], "out") == []
    [task] = read("out", "tasks")
    expected = {"unused_messages": ["first text", None, "third text"], "notes": group["notes"]}
    assert json.loads(task["payload"]) == expected


def test_an_export_of_a_curated_run_beside_its_parent_warns(cli, dump):
    cli("curate", dump, "--exact-duplicates", "--out", "clean")
    assert "brings back" in cli("export", dump, "clean", "--format", "sft", "--out", "a.jsonl").err
    assert "brings back" not in cli("export", "clean", "--format", "sft", "--out", "b.jsonl").err


def test_a_dumps_hardest_tasks_go_by_its_own_pass_rates(cli, dump):
    rows = cli("query", dump, "hardest_tasks", "--format", "json").json()
    assert [row["pass_rate"] for row in rows] == [0.125] * 12 + [0.5] * 8


def test_an_evaluation_set_is_found_beside_the_recipe_that_names_it(cli, dump):
    Path("sets").mkdir()
    Path("sets/exam.jsonl").write_text('{"prompt": "Count 3."}\n')
    Path("sets/base.yaml").write_text("curate: {overlap: [exam.jsonl]}")
    Path("mine.yaml").write_text("extends: sets/base.yaml")
    assert cli("curate", dump, "--recipe", "mine.yaml", "--json").json()["removed"] == 2
