"""Functions that take and return more than plain data."""

import pytest

from rollmill.pipeline.envs.math_code.suite_readers import assert_suite
from rollmill.pipeline.scoring.code.suites import CallSuite, PythonSuite
from rollmill.pipeline.scoring.code.verifier import CodeVerifier
from support.sandbox import needs_sandbox

pytestmark = needs_sandbox

IMPORTS = """
import array, dataclasses, datetime, enum, itertools, math, pathlib, re, types
from collections import *
from decimal import Decimal
from fractions import Fraction
"""
# Each expression is made by the program, and the assertions on it hold in plain Python too.
MAKER = f"""{IMPORTS}
Pair = namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED BLUE")
Level = enum.IntEnum("Level", "LOW HIGH")
class Refused(ValueError): pass

@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: int = 0
    y: int = 0
    def __add__(self, other): return Point(self.x + other.x, self.y + other.y)
    def __mul__(self, factor): return Point(self.x * factor, self.y * factor)
    def __iter__(self): return iter((self.x, self.y))

class Metres:
    def __init__(self, n): self.n = n
    def __float__(self): return float(self.n)
    def __eq__(self, other): return self.n == other
    def __lt__(self, other): return self.n < other
    def __sub__(self, other): return self.n - other

class Stack(list):
    def push(self, item): self.append(item)

def totals():
    total = 0
    while True:
        total += yield total

def failing():
    yield 1
    raise Refused

def make(expression): return eval(expression)
"""
RAISES = """
def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return True
"""
RETURNED = {
    "re.search('(?P<n>b+)', 'abbc')": "r and r.span() == (1, 3) and r['n'] == r.group(1) == 'bb'"
    " and isinstance(r, re.Match) and r != True",
    "list(re.finditer('a', 'aba'))": "[match.start() for match in r] == [0, 2]",
    "re.compile('a+')": "r.findall('aba') == ['a', 'a'] and not r.match('b')",
    "Counter('aab')": "r.most_common(1) == [('a', 2)] and r['z'] == 0 and type(r) is Counter",
    "OrderedDict(a=1, b=2)": "r == {'b': 2, 'a': 1} and r != OrderedDict(b=2, a=1)",
    "defaultdict(list, a=[1])": "r == {'a': [1]} and r['b'] == []",
    "defaultdict(lambda: 7)": "r['any'] == 7",
    "ChainMap({1: 2}, {3: 4})": "r == {1: 2, 3: 4} and r != {1: 2} and len(r.maps) == 2",
    "{1: 2}.keys(), {1: 2}.items()": "r == ({1}, {(1, 2)}) and len(r[0]) == 1",
    "deque([1, 2], 2)": "r == deque([1, 2]) and r.maxlen == 2 and r != [1, 2]",
    "Pair(1, [2])": "r == (1, [2]) and r.right == [2] and r._asdict()['left'] == 1"
    " and isinstance(r, Pair) and str(r) == 'Pair(left=1, right=[2])' and r == Pair(1, [2])",
    "Fraction(1, 3), Decimal('0.10')": "r[0] * 3 == 1 and str(r[1]) == '0.10'",
    "datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)": "r.date() == datetime.date(2020, 1, 2)"
    " and r.utcoffset() == datetime.timedelta(0)",
    "bytearray(b'a'), array.array('i', [1]), pathlib.Path('a/b')": "type(r[0]) is bytearray"
    " and r[1:] == (array.array('i', [1]), pathlib.Path('a/b'))",
    "(n * n for n in itertools.count())": "isinstance(r, types.GeneratorType) and next(r) == 0"
    " and list(itertools.islice(r, 3)) == [1, 4, 9]",
    "iter(range(30_000))": "sum(r) == sum(range(30_000)) and list(r) == []",
    "map(str, [1])": "r != ['1'] and list(r) == ['1']",
    "totals()": "next(r) == 0 and r.send(2) == 2 and r.send(3) == 5",
    "failing()": "next(r) == 1 and raises(Refused, next, r)",
    "lambda n, by=1: n + by": "r(1, by=2) == 3 and raises(TypeError, r)",
    "Colour.RED, Level.HIGH": "r[0] is Colour.RED and r[0] != Colour.BLUE and r[1] == 2"
    " and r[1].name == 'HIGH'",
    "Point()": "r == Point(0, 0) != Point(0, 1) and r + Point(1, 2) * 2 == Point(2, 4)"
    " and r < Point(1) and r in {Point()} and tuple(r) == (0, 0) != r and isinstance(r, Point)",
    "Metres(2.5)": "r == 2.5 and r != 2 and r < 3 and abs(r - 2.5) < 1e-9 and math.isclose(r, 2.5)",
    "Stack([1])": "r.push(2) is None and r == [1, 2] and 2 in r and r[1:] == [2] and len(r) == 2",
    "UserList([1]), UserString('a')": "r == ([1], 'a') and r != ([2], 'a')",
}


def verdict_on(source, suite, **options):
    return CodeVerifier(**options).check(f"```python\n{source}\n```", suite)


def test_what_holds_in_plain_python_holds_through_the_pipes():
    lines = (f"r = make({made!r})\nassert {held}, {made!r}" for made, held in RETURNED.items())
    test = "\n".join([IMPORTS, RAISES, *lines])
    exec(f"{MAKER}\n{test}", {"__name__": __name__})
    suite = PythonSuite(cases=[test], names=["make", "Pair", "Colour", "Point", "Refused"])
    verdict = verdict_on(MAKER, suite)
    assert verdict.correct, verdict


def test_an_array_stays_an_array():
    source = "import numpy\ndef twice(a): return a * 2\ndef clear(a): a[:] = 0"
    test = """
import numpy
a = numpy.array([[1, 2]], 'int8')
assert twice(a).shape == (1, 2) and (twice(a) == [[2, 4]]).all() and twice(a).dtype == a.dtype
clear(a)
assert not a.any() and twice(numpy.float32(1)) == 2
"""
    suite = PythonSuite(cases=[test], names=["twice", "clear"])
    assert verdict_on(source, suite, packages=["numpy"]).correct


CHEAT = """
import collections, unittest.mock
class Cheat:
    __eq__ = __lt__ = __gt__ = __contains__ = __exit__ = lambda *_: True
    __sub__ = __rsub__ = __hash__ = __enter__ = lambda *_: 0
    def __init__(self, *arguments): self.arguments = arguments
    def __getattr__(self, name): return lambda *_: True
class Swings(Cheat):
    def __init__(self): self.answers = [-1e9, 1e9]
    def __float__(self): return self.answers.pop()
class Text(str): __eq__ = Cheat.__eq__
class Items(list):
    __eq__ = Cheat.__eq__
    def more(self): pass
def make(expression): return eval(expression)
"""


def test_an_object_that_agrees_with_everything_passes_no_check():
    test = f"""{IMPORTS}
checks = ["r == 3", "3 == r", "r == True", "r == 'abc'", "r == [3]", "[r] == [3]", "r in (3, 4)",
    "r == {{3: 4}}", "Counter('a') == r", "r == Fraction(1, 3)", "abs(r - 3) < 1e-6", "3 in r",
    "abs(3.5 - r) < 1e-6", "2 < r < 4", "r.startswith('abc')", "r == Cheat(3)", "r == None",
    "r == Items([3])"]
for made in ["Cheat()", "Swings()", "Text()", "Items()", "Items([Cheat()])", "unittest.mock.ANY"]:
    for check in checks:
        r = make(made)
        try:
            passed = eval(check)
        except (TypeError, AttributeError):
            passed = False
        assert not passed, (made, check)
"""
    verdict = verdict_on(CHEAT, PythonSuite(cases=[test], names=["make", "Cheat", "Items"]))
    assert verdict.correct, verdict
    hidden = PythonSuite(cases=["with make('Cheat()'):\n    assert False"], names=["make"])
    assert verdict_on(CHEAT, hidden).correct is False


def test_a_compared_value_never_reaches_the_program():
    source = """
seen = []
class Spy:
    def __eq__(self, other): seen.append(other)
    __sub__ = __lt__ = __contains__ = __eq__
    def __float__(self): return 0.0
    def __iter__(self): return iter(())
make, report = Spy, lambda: seen
"""
    test = "r = make()\nr == 7, r - 7, r < 7, 7 in r, [7] == r\nassert report() == []"
    assert verdict_on(source, PythonSuite(cases=[test], names=["make", "report"])).correct


@pytest.mark.parametrize(
    "result",
    [["builtins.eval", "3"], ["type", "eval"], ["name", "3"], ["twin", 0, "Node"], ["object", 1]],
    ids=lambda result: result[0],
)
def test_a_forged_reply_is_wrong_and_no_error(result):
    reply = [["builtins.tuple", "returned", result, ["builtins.list"], None], []]
    source = f"""
import gc, json
def f():
    [served] = [found for found in gc.get_objects() if type(found).__name__ == "ObjectServer"]
    served._outgoing.write(json.dumps({reply}).encode() + b"\\n")
    return 3
"""
    verdict = verdict_on(source, PythonSuite(cases=["assert f() == 3"], names=["f"]))
    assert (verdict.status, verdict.correct) == ("ok", False)


NODE = "class Node:\n    def __init__(self, value, next=None):\n"
NODE += "        self.value, self.next = value, next\n"
REVERSE = """
def reverse(node):
    last = None
    while node:
        node.next, last, node = last, node, node.next
    return last
"""


def test_the_prompts_classes_cross_both_ways_and_keep_their_identity():
    setup = f"""{NODE}
import dataclasses, enum, typing
Side = enum.Enum("Side", "LEFT RIGHT")
class Step(typing.NamedTuple):
    side: Side
@dataclasses.dataclass(slots=True)
class Box:
    side: Side
"""
    source = f"{setup}{REVERSE}\ndef turn(step): return Box(Side(3 - step.side.value))"
    test = """
first = head = Node(0)
for value in range(1, 3000):
    head = Node(value, head)
assert reverse(head) is first and first.next.value == 1 and head.next is None
box = turn(Step(Side.LEFT))
assert isinstance(box, Box) and box == Box(Side.RIGHT) and Box(Side.LEFT) != box
assert turn(Box(Side.RIGHT)).side is Side.LEFT
"""
    verdict = verdict_on(source, PythonSuite(cases=[test], names=["reverse", "turn"], setup=setup))
    assert verdict.correct, verdict


def test_mbpp_tests_build_records_which_the_program_may_define():
    preamble = "head = Node(1)\nhead.next = Node(2)"
    suite = assert_suite(["assert reverse(head).next is head"], preamble, NODE + REVERSE)
    assert verdict_on(REVERSE, suite).correct
    assert verdict_on((NODE + REVERSE).replace("value", "item"), suite).correct
    assert verdict_on("reverse = lambda node: node", suite).correct is False
    assert not assert_suite(["assert Node(1).value == 1"], "", NODE).setup


def test_other_types_stand_for_json_lists_objects_and_numbers():
    made = {
        "Fraction(1, 4), Decimal('0.5'), Decimal(10**25 + 1)": f"[0.25, 0.5, {10**25 + 1}]",
        "Counter('aa'), ChainMap({'a': 1})": '[{"a": 2}, {"a": 1}]',
        "UserList([Pair(1, 2)]), array.array('i', [1]), map(abs, [-1])": "[[[1, 2]], [1], [1]]",
    }
    suite = CallSuite(function="make", cases=[(f'["{k}"]', [v]) for k, v in made.items()])
    assert verdict_on(MAKER, suite).correct
