"""A job that runs one cell of code after another, and keeps their variables.

Each cell is a line of JSON on the job's pipe. After it the process stops itself, which the
supervisor reports as a pause. Standard error holds nothing but the cell's exception.
"""

import ast
import contextlib
import json
import linecache
import os
import signal
import sys
import traceback
from types import ModuleType
from typing import Any

_ERROR_BYTES = 1500
_LINE_CHARS = 200


def run_job(job: dict[str, Any], pipes: list[int]) -> None:
    errors, pid = os.dup(2), os.getpid()
    os.dup2(1, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    output = sys.stderr = sys.stdout
    _seed_randomness()
    module = sys.modules["__main__"] = ModuleType("__main__")
    for number, line in enumerate(os.fdopen(pipes[0], "rb"), 1):
        failure = _run_cell(json.loads(line), f"<cell {number}>", vars(module))
        with contextlib.suppress(OSError, ValueError):  # The cell may have closed it.
            output.flush()
        if os.getpid() != pid:  # A fork of the cell's.
            os._exit(0)
        os.write(errors, failure.encode(errors="replace")[:_ERROR_BYTES])
        os.kill(pid, signal.SIGSTOP)


def _seed_randomness() -> None:
    """A replay must print the same. numpy, `secrets` and `uuid` all draw on `os.urandom`."""
    os.urandom = lambda size, /: source.randbytes(size)
    import random

    source = random.Random(1)
    random.seed(0)


def _run_cell(source: str, name: str, variables: dict[str, Any]) -> str:
    """Prints the value of its last expression. Gives its exception, if any."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    try:
        tree = ast.parse(source, name)
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        exec(compile(tree, name, "exec"), variables)
        if isinstance(last, ast.Expr):
            sys.displayhook(eval(compile(ast.Expression(last.value), name, "eval"), variables))
    except BaseException as error:
        return "" if isinstance(error, SystemExit) and not error.code else _described(error, name)
    return ""


def _described(error: BaseException, cell: str) -> str:
    """With the last line of the model's own that it passed, and no path of a library."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [(own.lineno, own.line) for own in frames if own.filename.startswith("<cell ")]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename == cell:
        lines, message = [(error.lineno, (error.text or "").strip())], error.msg
    where = f"\nIn line {lines[-1][0]}: {lines[-1][1]}"[:_LINE_CHARS] if lines else ""
    return f"{type(error).__name__}: {message[:1000]}".removesuffix(": ") + where
