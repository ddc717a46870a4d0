import datetime
from pathlib import Path

import openpyxl
import pytest

from rollmill.pipeline.rollouts import format_failures, scheduler
from support.runs import read
from support.scripted_server import error

FAULTS = {
    "empty": {"message": {"content": None}, "finish_reason": "content_filter"},
    "long": {"message": {"content": "half"}, "finish_reason": "length"},
}


@pytest.fixture
def generate(cli, server):
    """Of a file of these words. The server echoes each, but for those in `server.faulty`."""
    server.faulty = set()
    server.reply = lambda prompt, _: FAULTS[prompt] if prompt in server.faulty else f"{prompt}!"

    async def intercept(request, body):
        word = body["messages"][-1]["content"]
        if word not in server.faulty or word in FAULTS:
            return None
        return error(503, "busy") if word == "busy" else error(400, "flagged by moderation")

    server.intercept = intercept

    def run(words, *flags, command="generate", code=0):
        Path("words.csv").write_text("\n".join(["n,word", *(f"1,{word}" for word in words)]))
        server.bodies.clear()
        return cli(
            *(command, "prompts", "--tasks", "words.csv", "--template", "{word}", "--out", "run"),
            *("--engine", "openai", "--model", "scripted", "--base-url", server.url),
            *("--set", "policy.retries=0", *flags),
            code=code,
        )

    return run


def sent(server):
    return sorted(body["messages"][-1]["content"] for body in server.bodies)


def test_a_repeated_command_makes_just_the_failed_rows_again(cli, generate, server):
    words = ["busy", "empty", "fine", "flagged", "long"]
    server.faulty = {*words} - {"fine"}
    first = generate(words, code=3)
    assert "2 done, 3 failed" in first.out and "1 of 5 tasks have a whole reply" in first.out
    assert "The requests for 3 tasks failed" in first.message
    assert not [word for word in ("GRPO", "pass rate", "kept") if word in first.out + first.err]
    assert not {"temperature", "top_p", "n"} & server.bodies[0].keys()

    server.faulty = set()
    assert "4 of 5 tasks have a whole reply" in generate(words).out
    assert sent(server) == ["busy", "empty", "flagged"]
    assert "max_tokens is 4096" in generate(words, "--set", "sampling.max_tokens=9", code=2).message
    assert "5 of 5 tasks" in generate(words, "--set", "sampling.max_tokens=9000").out
    assert sent(server) == ["long"]

    kept = [row for row in read("run") if row["kept"]]
    assert sorted(row["completion"] for row in kept) == [f"{word}!" for word in words]
    assert {(r["score_kind"], r["score"], r["reward"], r["correct"]) for r in kept} == {
        ("none", None, None, None)
    }
    cli("export", "run", "--format", "sft", "--out", "sft.jsonl")
    assert len(Path("sft.jsonl").read_text().splitlines()) == 5
    assert "long" not in cli("query", "run", "hardest_tasks").out
    assert "Use --algo sft" in cli("train", "run", "--algo", "grpo", code=2).message
    assert (
        "never scored"
        in cli("export", "run", "--format", "kto", "--out", "k.jsonl", code=2).message
    )


def test_a_sheets_dates_and_rounded_numbers_reach_templates_and_rubrics(cli, server):
    def save(**cells):
        book = openpyxl.Workbook()
        book.active.append(list(cells))
        for column, (value, code) in enumerate(cells.values(), 1):
            book.active.cell(2, column, value).number_format = code
        book.save("t.xlsx")

    day = datetime.date(2026, 3, 1)
    save(
        Day=(day, "dd/mm/yyyy"),
        Input=(datetime.datetime(2026, 3, 1, 9, 30), "m/d/yy h:mm"),
        Share=(0.125, "0%"),
        Price=(1.234, "0.00"),
        Target=(day, "mmm-yy"),
        Half=(day, "d-mmm"),
    )
    server.reply = lambda *_: r"\boxed{pass}"
    tasks = ["prompts", "--tasks", "t.xlsx", "--template"]
    cli(
        *("generate", *tasks, "{day} {input} {share} {price}", "--out", "run"),
        *("--engine", "openai", "--model", "scripted", "--base-url", server.url),
        *("--judge-url", server.url, "--judge-model", "scripted"),
        *("--set", "env.rewards=[{rubric: 'Due by {target}?'}]"),
    )
    asked, judged = server.bodies
    assert asked["messages"][-1]["content"] == "2026-03-01 2026-03-01T09:30:00 12.5% 1.234"
    assert "Due by 2026-03-01?" in str(judged["messages"])
    assert read("run")[0]["answer"] is None

    assert "cell F2" in cli("validate", *tasks, "{half}", code=2).message
    assert "cell E2" in cli("validate", *tasks, "{day}", "--reward", "math", code=2).message


def test_a_table_without_a_prompt_asks_for_a_template_and_not_to_skip_rows(cli):
    Path("t.csv").write_text("n,word\n1,a\n")
    said = cli("validate", "prompts", "--tasks", "t.csv", code=2).message
    assert "'n', 'word'" in said and "--template" in said and "skip_bad_rows" not in said


def test_a_reply_that_the_provider_cuts_off_is_bought_once_for_each_raise(generate, server):
    server.faulty = {"long"}
    for flags, bought in [([], 2), (["--set", "sampling.max_tokens=9000"], 1), ([], 0)]:
        generate(["long", "fine"], *flags)
        assert len(server.bodies) == bought


def test_rows_that_fail_again_do_not_stop_the_run(generate, server):
    words = [f"{'no' if n % 4 == 0 else 'yes'}{n}" for n in range(140)]
    empty = FAULTS["empty"]
    server.reply = lambda prompt, _: empty if prompt.startswith("no") else "fine"
    generate(words, code=3)
    assert "The requests for 35 tasks failed" in generate(words, code=3).message
    assert len(server.bodies) == 35


def test_keep_counts_tasks_that_passed_and_takes_each_row_once(cli, generate, server):
    Path("check.py").write_text("def short(completion):\n    return len(completion) < 4\n")
    words = ["a", "b", "longer", "longest"]
    ran = generate(words, "--set", "env.rewards=[check.py:short]", "--keep", 3, code=3)
    assert "Only 2 of the 3 tasks asked for passed" in ran.message and sent(server) == words
    reasons = {row["completion"]: row["drop_reason"] for row in read("run")}
    assert reasons == {"a!": None, "b!": None, "longer!": "not_passed", "longest!": "not_passed"}


def test_rewards_that_are_added_later_get_whole_columns(cli, generate):
    generate(["a", "b" * 600])
    Path("check.py").write_text("long = lambda Word: len(Word) > 1\nother = lambda wrod: 1\n")
    assert "'wrod'" in cli("rescore", "run", "--reward", "check.py:other", code=2).message
    scored = cli("rescore", "run", "--set", "env.rewards=[check.py:long]", "--out", "scored")
    assert "1 of 2 tasks passed" in scored.out
    assert [row["completion"][0] for row in read("scored") if row["kept"]] == ["b"]


def test_the_report_of_an_unscored_run_has_no_advice_on_training(cli, generate, server):
    server.reply = lambda *_: "positive"
    assert "collapsed" not in generate([f"w{n}" for n in range(64)]).err
    assert "Nothing looks wrong" in cli("report", "run", "--groups", 0).out
    assert "GRPO" not in Path("run-report.html").read_text().partition("<script")[0]


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("generate", ["--template", "{wrod}"], "names the column 'wrod'"),
        ("generate", ["--system", "{wrod}"], "env.system names the column 'wrod'"),
        ("evaluate", [], "Nothing scores these replies"),
    ],
)
def test_refusals_come_before_any_request(generate, server, command, flags, message):
    assert message in generate(["a"], *flags, command=command, code=2).message
    assert not server.bodies and not Path("run/run.json").exists()


def test_an_environment_that_reads_no_file_says_so(cli):
    assert "reads no file" in cli("score", "guess-number", "--tasks", "a.csv", code=2).message


@pytest.mark.parametrize("fault", ["invalid", "busy"])
def test_rows_that_always_fail_keep_no_new_row_from_being_sampled(
    generate, server, monkeypatch, fault
):
    Path("any.json").write_text('{"type": "object"}')
    flags = ["--schema", "any.json", "--set=env.schema_retries=0", "--set=policy.concurrency=1"]
    server.faulty = {"busy"}
    server.reply = lambda prompt, _: "no" if prompt.last == "invalid" else "{}"
    generate(["fine", *[fault] * 10], *flags, code=3)
    monkeypatch.setattr(scheduler, "_MOST_FAILURES_IN_A_ROW", 3)
    monkeypatch.setattr(format_failures, "_LEAST_GROUPS", 3)
    monkeypatch.setattr(format_failures, "_LEAST_REPLIES", 3)
    assert "2 done, 10 failed" in generate(["fine", *[fault] * 10, "new"], *flags, code=3).out
