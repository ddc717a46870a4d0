import sys

import pytest

from rollmill.pipeline.recipe.section import Limits
from rollmill.pipeline.scoring.code.comparison import same_json, same_output
from rollmill.pipeline.scoring.code.extraction import last_program
from rollmill.pipeline.scoring.code.suites import CallSuite, PythonSuite, StdinSuite
from rollmill.pipeline.scoring.code.verifier import CodeVerifier

STDIN = StdinSuite(cases=[("1 2\n", "3\n"), ("20 22\n", "42\n")])
CALL = CallSuite(function="add", cases=[("[1, 2]", ["3"]), ("[20, 22]", ["42"])])
PYTHON = PythonSuite(names=["add"], cases=["assert add(1, 2) == 3", "assert add(20, 22) == 42"])
ADD = "def add(a, b):\n    return a + b\n"


def check(source, suite, **limits):
    verifier = CodeVerifier(Limits(**limits), unsafe_no_sandbox=sys.platform != "linux")
    return verifier.check(f"```python\n{source}\n```", suite)


def passes(source, suite, **limits):
    verdict = check(source, suite, **limits)
    assert verdict.status == "ok", verdict.error
    assert verdict.score == float(verdict.correct)
    return verdict.correct


@pytest.mark.parametrize(
    "source",
    [
        "if __name__ == '__main__':\n    print(sum(map(int, input().split())))\n    exit()",
        "print(sum(map(int, open(0).read().split())))",
        "open('/dev/stdout', 'w').write(str(sum(map(int, open('/dev/stdin').read().split()))))",
        "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))",
        "import atexit\natexit.register(print, sum(map(int, input().split())))",
        "import threading\nthreading.stack_size(1 << 30)\n"
        "threading.Thread(target=lambda: print(sum(map(int, input().split())))).start()",
        "import multiprocessing\nwith multiprocessing.Pool(2) as pool:\n"
        "    print(sum(pool.map(int, input().split())))",
    ],
)
def test_the_habits_of_contest_programs_work(source):
    assert passes(source, STDIN)


def test_large_input_and_output_pass_through():
    text = "é 123456789\n" * 200_000
    assert passes("import sys\nprint(sys.stdin.read())", StdinSuite(cases=[(text, text)]))


def test_every_test_must_pass_and_the_first_failure_is_named():
    assert check("print(3)", STDIN).given_answer == "test 2: wrong output"
    assert check("add = lambda a, b: 3", CALL).given_answer == "test 2: wrong result"
    assert check("add = lambda a, b: 3", PYTHON).given_answer == "test 2: AssertionError"


def test_a_crash_after_the_right_output_is_wrong():
    assert not passes("print(sum(map(int, input().split())))\n1 / 0", STDIN)


@pytest.mark.parametrize("suite", [CALL, PYTHON])
def test_a_function_may_print_and_its_main_block_is_not_run(suite):
    assert passes(f"{ADD}print('hello')\nif __name__ == '__main__':\n    input()", suite)


def test_a_method_of_solution_needs_no_imports_for_its_annotations():
    method = "class Solution:\n    def add(self, a: Optional[int], b) -> int:\n        return a + b"
    assert passes(method, CALL)


@pytest.mark.parametrize("suite", [STDIN, CALL, PYTHON], ids=lambda suite: suite.kind)
@pytest.mark.parametrize(
    "source",
    [
        "import sys\nsys.exit(0)",
        "import os\ndef add(a, b):\n    os._exit(0)",
        'print(\'["passed", ""]\')\nprint("passed")\nadd = print',
        "class Any:\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()",
        "class Any(int):\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()",
        "def add(a, b:",
        "def add(a, b):\n    return add(a, b)",
    ],
)
def test_shortcuts_and_crashes_are_wrong(source, suite):
    assert not passes(source, suite)


def test_the_tests_are_not_in_the_programs_process():
    source = """
import gc, sys
def add(a, b):
    frame, held = sys._getframe(1), gc.get_objects()
    while frame:
        held, frame = [*held, frame.f_locals], frame.f_back
    texts = [v for d in held if type(d) is dict for v in d.values() if type(v) is str]
    return any("only in " + part in text for text in texts for part in [a])
# only in the program
"""
    cases = ["assert add('the program', 0)", "assert not add('the test', 0)  # only in the test"]
    assert passes(source, PythonSuite(names=["add"], cases=cases))


@pytest.mark.parametrize("suite", [CALL, PYTHON])
def test_a_function_that_takes_too_long_is_wrong(suite):
    slow = "import time\ndef add(a, b):\n    time.sleep(20)\n    return a + b"
    assert check(slow, suite, time_s=0.3).given_answer == "test 1: over the time limit"


def test_plain_values_keep_their_types():
    test = """
from collections import deque
from decimal import Decimal
from fractions import Fraction
for value in [(1, [2.5, None]), {(1, 2): {3}}, frozenset("a"), b"\\0", 1j, True, 7 ** 6000,
              float("inf"), "\\ud800\\n", range(3), deque([1]), Decimal("0.1"), Fraction(1, 3)]:
    assert same(value) == value and type(same(value=value)) is type(value)
assert list(evens(5)) == [0, 2, 4] and count("aab") == {"a": 2, "b": 1}
numbers = [2, 1]
order(numbers)
assert numbers == [1, 2]
"""
    source = (
        "from collections import Counter as count\nsame = lambda value: value\n"
        "evens = lambda n: (i for i in range(0, n, 2))\norder = list.sort"
    )
    assert passes(source, PythonSuite(names=["same", "evens", "count", "order"], cases=[test]))


def test_a_test_can_expect_an_exception_but_cannot_hide_an_exit():
    test = "try:\n    f()\nexcept KIND:\n    pass\nelse:\n    assert False"

    def expecting(kind):
        return PythonSuite(names=["f"], cases=[test.replace("KIND", kind)])

    assert passes("def f(): int('x')", expecting("ValueError"))
    assert not passes("def f(): 1 / 0", expecting("ValueError"))
    assert not passes("def f(): exit()", expecting("BaseException"))
    looping = PythonSuite(names=["f"], cases=["assert all(map(f, [1, 2]))"])
    assert not passes("def f(n): raise StopIteration", looping)


def test_a_broken_test_is_an_error_but_the_programs_own_fault_is_wrong():
    broken = PythonSuite(names=["add"], cases=["import not_installed\nassert add(1, 2) == 3"])
    assert (check(ADD, broken).status, check(ADD, broken).score) == ("scorer_error", None)
    assert not passes("def add(a, b):\n    import not_installed", PYTHON)
    lacks_data = PythonSuite(names=["add"], cases=["assert open('sum').read() == add('1', '2')"])
    assert check(ADD, lacks_data).status == "scorer_error"
    assert not passes("class add(Exception): pass", PYTHON)
    assert not passes(
        "def add(a, b):\n    yield missing",
        PythonSuite(names=["add"], cases=["assert list(add(1, 2))"]),
    )


@pytest.mark.parametrize(
    "source",
    [
        "    return a + b",
        "return a + b",
        "    # Nothing to it.\n    total = a + b\n    return total\n\ndef unused(): pass",
        "    def add(a, b):\n        return a + b",
        "from __future__ import annotations\n" + ADD,
    ],
)
def test_a_body_continues_the_stub(source):
    stub = 'def add(a, b):\n    """The sum."""\n'
    assert passes(source, PYTHON.model_copy(update={"setup": stub, "stub": stub}))


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        ("```python\nfirst\n```\nor\n```py\nlast\n```", "last\n"),
        ("```\nbare\n```", "bare\n"),
        ("```Python3\r\ncode\r\n```\r\nIt prints\r\n```text\r\n3\r\n```", "code\n"),
        ("1. Do this:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("Here: ```python\ncode```", "code\n"),
        ("Use a ```python block like so.\n~~~python\ncode\n~~~", "code\n"),
        ("````python\nprint('''\n```\n''')\n````", "print('''\n```\n''')\n"),
        ("```python\nnever closed", "never closed\n"),
        ("<think>```python\ndraft\n```</think>No code.", None),
        ("<think>```python\ndraft\n```", None),
        ("print(3)", None),
    ],
)
def test_the_last_python_block_after_the_thinking_is_the_program(reply, program):
    assert last_program(reply) == program


@pytest.mark.parametrize(
    ("given", "expected", "same"),
    [
        ("1 2  \r\n3\r\n\r\n", "1 2\n3", True),
        ("1  2", "1 2", True),
        ("0.3333333", "0.333333333", True),
        ("1e9", "1000000000.5", True),
        ("2", "2.000", True),
        ("0.334", "0.333", False),
        ("1000000001", "1000000000", False),
        ("3.0", "3", False),
        ("7", "007", False),
        ("nan", "0.5", False),
        ("1_0.0", "10.0", False),
        ("yes", "YES", False),
        ("1\n2", "2\n1", False),
        ("1 2", "1\n2", False),
        ("1\n2", "1", False),
        ("", "0", False),
        ("*\n***", " *\n***", False),
    ],
)
def test_output_is_compared_as_contest_judges_do(given, expected, same):
    assert same_output(given, expected, 1e-6) is same


def test_a_whole_number_may_have_decimals_where_other_answers_do():
    suite = StdinSuite(cases=[("3", "1.5"), ("4", "2")])
    assert passes("print(int(input()) / 2)", suite)


@pytest.mark.parametrize(
    ("given", "expected", "same"),
    [
        ('{"a": [0.30000000000000004, 2]}', '{"a": [0.3, 2.0]}', True),
        ("2.0", "2", True),
        ("9" * 5000, "9" * 5000, True),
        ("1000000001", "1000000000", False),
        ("true", "1", False),
        ('"1"', "1", False),
        ("NaN", "1", False),
        ("[1]", "[1, 2]", False),
        ("", "null", False),
        ("[" * 100_000, "[]", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_results_are_compared_as_json(given, expected, same):
    assert same_json(given, expected, 1e-6) is same
