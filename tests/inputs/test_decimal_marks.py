import openpyxl
import pytest

from rollmill.pipeline.envs.math_code.environments import Math
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.scoring.verdict import Reply


@pytest.fixture(scope="module")
def math():
    env = Math(Math.Settings(name="math"))
    yield env
    env.close()


@pytest.fixture
def task(math, write):
    def task(answer, delimiter=";", **options):
        path = write("t.csv", f'question{delimiter}answer\nWie viel?{delimiter}"{answer}"\n')
        return math.read_tasks(Source(path=str(path), **options))[0]

    return task


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[("2,5", "2.5"), ("1.500", "1500"), ("1,500", "1.500"), ("-0,125", "-0.125")],
        *[("1.234,5 kg", "1234.5 kg"), ("1\u00a0234,5", "1234.5"), ("12,5 %", "12.5 %")],
        *[("(1,5; 2)", "(1.5, 2)"), ("Die Hälfte von 5.\n#### 2,5", "2.5")],
    ],
)
def test_a_semicolon_file_must_say_its_decimal_mark(typed, meant, task):
    with pytest.raises(InputError, match=r"t\.csv, line 2: .* set `decimal`"):
        task(typed, skip_bad_rows=True)
    assert task(typed, decimal=",").answer == meant
    assert task(typed, decimal=".").answer == typed.rpartition("#### ")[2]


@pytest.mark.parametrize("typed", ["7", "2.5", "0.125", "(1,5)", "1,2,3", "1, 2", "1,234.5"])
def test_an_answer_that_leaves_no_doubt_stays(typed, task):
    assert task(typed).answer == task(typed, decimal=",").answer == typed


def test_a_comma_file_is_doubted_only_for_a_decimal_comma(task):
    assert [task(typed, ",").answer for typed in ("1.500", "1,500")] == ["1.500", "1,500"]
    with pytest.raises(InputError, match="set `decimal`"):
        task("2,5", ",")


def test_a_sheets_text_is_doubted_and_its_numbers_are_not(math, tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "target"], ["a", 1.234], ["b", 0.12345], ["c", "2,5"]):
        book.active.append(row)
    book.active["B3"].number_format = "0.000%"
    book.save(path := str(tmp_path / "t.xlsx"))
    with pytest.raises(InputError, match=r"row 4: .* set `decimal`"):
        math.read_tasks(Source(path=path))
    tasks = math.read_tasks(Source(path=path, decimal=","))
    assert [task.answer for task in tasks] == ["1.234", "12.345%", "2.5"]


@pytest.mark.parametrize("typed", ["(7)", "($2.50)", "7-", "2-Jan"])
def test_a_spreadsheets_form_of_another_number_is_a_bad_row(typed, task):
    with pytest.raises(InputError, match=r"line 2: the answer .*skip_bad_rows"):
        task(typed)


def test_a_number_is_not_text(math, write):
    path = write(
        "t.jsonl", '{"question": "a", "answer": 1.234}\n{"question": "b", "answer": "2,5"}'
    )
    for decimal, golds in ((None, ["1.234", "2,5"]), (",", ["1.234", "2.5"])):
        tasks = math.read_tasks(Source(path=str(path), decimal=decimal))
        assert [task.answer for task in tasks] == golds


def test_a_reply_may_use_either_mark(math, task):
    half = task("2,5", decimal=",")
    assert "solution" not in half.payload
    verdicts = [math.score(half, Reply(f"\\boxed{{{own}}}")) for own in ("2.5", "2,5", "5,2")]
    assert [verdict.correct for verdict in verdicts] == [True, True, False]
