import pytest

from rollmill.pipeline.envs.math_code.environments import Math
from rollmill.pipeline.envs.task import Reply
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.source import Source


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
