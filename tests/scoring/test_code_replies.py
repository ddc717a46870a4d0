"""Which block of a reply is run, and where letter case matters."""

import pytest

from rollmill.pipeline.envs.math_code.suite_readers import humaneval_suite
from rollmill.pipeline.scoring.code.comparison import same_output, words_in_any_case
from rollmill.pipeline.scoring.code.extraction import last_program
from rollmill.pipeline.scoring.code.suites import CallSuite, PythonSuite, StdinSuite

CHECK = "def check(f):\n    assert f(1, 2) == 3"
STUB = 'def add(a, b):\n    """The sum."""\n'
SCRIPT = "def main():\n    print(sum(map(int, input().split())))\nmain()\n"
FUNCTION = "def add(a, b):\n    total = a + b\n    return total\n"
METHOD = "class Solution:\n    def add(self, a, b):\n        return a + b\n"
SOLUTIONS = [
    (StdinSuite(cases=[("3 4", "7")]), SCRIPT),
    (StdinSuite(cases=[("3 4", "7")]), "print(sum(map(int, open(0).read().split())))\n"),
    (CallSuite(function="add", cases=[("[3, 4]", ["7"])]), METHOD),
    (PythonSuite(names=["add"], cases=["assert add(3, 4) == 7"]), FUNCTION),
    (PythonSuite(names=["add"], cases=["assert add(3, 4) == 7"]), "add = lambda a, b: a + b\n"),
    (humaneval_suite(STUB, CHECK, "add"), FUNCTION),
    (humaneval_suite(STUB, CHECK, "add"), "    return a + b\n"),
    (humaneval_suite("Add them.", CHECK, "Solution().add"), METHOD),
]
EXAMPLES = [
    "```\n7\n```",
    "```python\n[7, 'YES']\n```",
    "```\ninput\n3 4\noutput\n7\n```",
    "```\n$ echo 3 4 | python add.py\n7\n```",
    "```python\n>>> print(add(int(input()), 4))\n7\n```",
    "```python\nfrom solution import add\nprint(add(3, 4))  # 7\n```",
    "```python\ndef test_add():\n    assert add(3, 4) == 7\n    return True\n```",
    "```python\nold = sys.stdin\nsys.stdin = io.StringIO('3 4')\nprint(main())\n```",
    "```python\nnumbers = input().split()\n```",
]


def fenced(*sources):
    return "".join(f"```python\n{source}```\nAnd then:\n" for source in sources)


@pytest.mark.parametrize(("suite", "solution"), SOLUTIONS)
def test_examples_are_passed_over_but_a_later_attempt_counts_even_if_broken(suite, solution):
    for example in [*EXAMPLES, "\n".join(EXAMPLES)]:
        assert last_program(f"{example}\n{fenced(solution)}{example}", suite) == solution, example
    broken = f"{solution}((\n"
    assert last_program(fenced(solution, broken) + EXAMPLES[0], suite) == broken


def test_a_body_may_follow_the_stub_but_a_quoted_line_is_no_body():
    suite = humaneval_suite(STUB, CHECK, "add")
    assert last_program(fenced(STUB, "return a + b\n"), suite) == "return a + b\n"
    assert last_program(fenced(FUNCTION, "return total\n"), suite) == FUNCTION


def same(statement, given, expected):
    return same_output(given, expected, 0, any_case=words_in_any_case(statement))


@pytest.mark.parametrize(
    "statement",
    [
        "You can print each letter in any case (upper or lower).",
        "You may output every letter\nin arbitrary case.",
        "You may print each character in either uppercase or lowercase.",
        "You can print each character either upper- or lower-case.",
        "You can choose the case (lower or upper) for each letter.",
        "Letters may be printed in any register.",
        "The answer can be in any case.",
        'Print "<span class="tt">YES</span>" or "<span class="tt">NO</span>" in any case.',
        "Output `YES` or `NO` (case-insensitive).",
        "The judge is **case-insensitive**.",
        "The case of the output does not matter.",
        "The strings yEs and Yes will be accepted too.",
    ],
)
def test_case_is_free_where_the_statement_says_so(statement):
    assert same(statement, "Yes\nno", "YES\nNO")
    assert not same(statement, "No", "YES")


@pytest.mark.parametrize(
    "statement",
    [
        "Print YES or NO.",
        "In any case, you can print YES or NO.",
        "You can print any answer in any case where there are several.",
        "You cannot print the letters in any case.",
        "You are not allowed to print in any case you like.",
        "The input may have letters in any case. Print YES or NO.",
        "Names are case-insensitive. Print YES if two match.",
        "Print YES if the words are equal (case-insensitive).",
        "Print the word in uppercase or lowercase, whichever changes fewer letters.",
        "You may print them in any order. Words have uppercase and lowercase letters.",
        "The output is case-sensitive.",
    ],
)
def test_case_matters_elsewhere(statement):
    assert not same(statement, "Yes", "YES")


def test_permission_for_yes_and_no_does_not_cover_other_words():
    general = "You can output the answer in any case."
    assert same(general, "alice", "Alice")
    assert same(f"{general} For example, yEs is fine.", "yes\naB", "YES\naB")
    assert not same(f"{general} For example, yEs is fine.", "yes\nab", "YES\naB")


@pytest.mark.parametrize("unit", [" ", "\n", ": ", "def ", "stdin = ", "print yes "])
def test_a_long_loop_does_not_hide_the_program_or_the_permission(unit):
    loop = unit * (100_000 // len(unit))
    for suite, solution in SOLUTIONS[::3]:
        assert last_program(fenced(solution, f"{loop}7\n"), suite) == solution
    assert same(f"{loop}. You may print it in any case.", "a", "A")
