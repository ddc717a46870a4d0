"""Turns a row's tests into a suite.

They are inputs and outputs (AReaL, APPS, TACO, verl), or Python code (HumanEval, MBPP), for which
the names that it takes from the program have to be worked out.
"""

import ast
import builtins
import json
import sys
import warnings
from decimal import Decimal
from typing import Any

from rollmill.pipeline.inputs.rows import BadRowError
from rollmill.pipeline.scoring.code.suites import CallSuite, PythonSuite, StdinSuite

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPUTING = (ast.Call, ast.operator, ast.Compare, ast.For, ast.While, ast.comprehension)


def input_output_suite(tests: dict[str, Any]) -> StdinSuite | CallSuite:
    inputs, outputs = tests.get("inputs"), tests.get("outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise BadRowError("its tests need `inputs` and `outputs`, as lists that are not empty")
    if len(inputs) != len(outputs):
        raise BadRowError(f"its tests have {len(inputs)} inputs and {len(outputs)} outputs")
    pairs = list(zip(inputs, outputs, strict=True))
    if not (function := tests.get("fn_name")):
        return StdinSuite(cases=[(_stream(given), _stream(wanted)) for given, wanted in pairs])
    if not (isinstance(function, str) and function.isidentifier()):
        raise BadRowError(f"`fn_name` is {function!r}, which cannot name a function")
    # Part of APPS wraps every result in a list, and nothing in a row says which part.
    wrapped = all(
        isinstance(given, list) and isinstance(wanted, list) and len(wanted) == 1
        for given, wanted in pairs
    )
    return CallSuite(function=function, cases=[_call(*pair, wrapped) for pair in pairs])


def humaneval_suite(prompt: str, test: str, entry_point: str) -> PythonSuite:
    """`prompt` may be the start of the program, or prose."""
    if _parsed(entry_point, "eval") is None:
        raise BadRowError(f"`entry_point` is {entry_point!r}, which cannot name a function")
    setup = next(filter(_defined_in, (prompt, f"{prompt.rstrip()}\n        pass")), "")
    if "check" in _defined_in(test):
        test += f"\ncheck(__proxy__({entry_point!r}))\n"
    tree = _test_tree(test)
    modules = _modules_among(_free_names(tree) - _bound_names(_parsed(setup)), tree)
    # Other names stay the prompt's, so that a program cannot replace a helper that judges it.
    names = {entry_point} if entry_point.isidentifier() else set()
    case = "".join(f"import {module}\n" for module in sorted(modules)) + test
    return PythonSuite(cases=[case], names=sorted(names), setup=setup, stub=prompt if setup else "")


def assert_suite(asserts: list[str], preamble: str, reference: str) -> PythonSuite:
    """MBPP's tests were written to run after `reference`, and lean on its imports."""
    for test in asserts:
        _test_tree(test)
    if (tree := _parsed("\n".join([preamble, *asserts]))) is None:
        raise BadRowError("the code that sets up its tests is not valid Python")
    free = _free_names(tree)
    statements = getattr(_parsed(reference), "body", [])
    imports = [
        node
        for node in statements
        if isinstance(node, ast.Import | ast.ImportFrom) and _bound_names(node) & free
    ]
    free -= {name for node in imports for name in _bound_names(node)}
    modules = _modules_among(free, tree)
    # The program may replace a built-in only if that is the task, as in `assert sum(1, 2) == 3`.
    names = free - modules - (set(dir(builtins)) - _defined_in(reference))
    if not names and not reference:
        calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
        names = set([call.id for call in calls if isinstance(call, ast.Name)][:1])
    if not names:
        raise BadRowError("its tests call no function of the program")
    lines = [*map(ast.unparse, imports), *(f"import {name}" for name in sorted(modules)), preamble]
    cases = ["\n".join([*lines, test]) for test in asserts]
    # The prompt does not show the records that the tests build, so a program need not define them.
    records = [node for node in statements if _is_record(node) and node.name in names]
    setup = "\n".join(map(ast.unparse, records)) if len(records) < len(names) else ""
    return PythonSuite(cases=cases, names=sorted(names), setup=setup)


def _stream(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise BadRowError("without `fn_name`, each input and output must be text")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")


def _call(given: Any, wanted: Any, wrapped: bool) -> tuple[str, list[str]]:
    if isinstance(given, list):
        results = [wanted, wanted[0]] if wrapped else [wanted]
        return json.dumps(given), [json.dumps(result) for result in results]
    text = given if isinstance(given, str) else json.dumps(given)
    lines = [line for line in text.split("\n") if line.strip()]
    if not all(map(_is_json, lines)):
        raise BadRowError("with `fn_name`, each line of an input must be one JSON value")
    result = wanted if isinstance(wanted, str) and _is_json(wanted) else json.dumps(wanted)
    return f"[{','.join(lines)}]", [result]


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=Decimal)
    except (ValueError, RecursionError):
        return False
    return True


def _is_record(node: ast.AST) -> bool:
    """A class that only holds values, such as a tree's node, and so gives nothing away."""
    if not isinstance(node, ast.ClassDef) or node.decorator_list:
        return False
    methods = {inner.name for inner in node.body if isinstance(inner, _DEFINITIONS)}
    computes = any(isinstance(inner, _COMPUTING) for inner in ast.walk(node))
    return methods <= {"__init__"} and not computes and _free_names(node) <= {"object"}


def _test_tree(test: str) -> ast.AST:
    if (tree := _parsed(test)) is None:
        raise BadRowError("one of its tests is not valid Python")
    # Tests that are only defined, as for unittest or pytest, would pass any program.
    run = [node for node in getattr(tree, "body", []) if not isinstance(node, _DEFINITIONS)]
    used = {n.id for node in run for n in ast.walk(node) if isinstance(n, ast.Name)}
    run += [node for node in ast.walk(tree) if isinstance(node, _DEFINITIONS) and node.name in used]
    if not any(_can_fail(inner) for node in run for inner in ast.walk(node)):
        raise BadRowError("one of its tests runs no `assert`, so any program would pass it")
    return tree


def _can_fail(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return "assert" in ast.unparse(node.func)
    return isinstance(node, ast.Assert | ast.Raise)


def _parsed(source: str, mode: str = "exec") -> ast.AST | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # About escapes such as "\d".
            tree: ast.AST = ast.parse(source, mode=mode)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return tree


def _defined_in(source: str) -> set[str]:
    statements = getattr(_parsed(source), "body", [])
    return {node.name for node in statements if isinstance(node, _DEFINITIONS)}


def _bound_names(tree: ast.AST | None) -> set[str]:
    names = set()
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
    return names


def _free_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - _bound_names(tree)


def _modules_among(names: set[str], tree: ast.AST) -> set[str]:
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    dotted = {owner.id for owner in owners if isinstance(owner, ast.Name)}
    return names & dotted & sys.stdlib_module_names
