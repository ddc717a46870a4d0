"""The jobs of a sandbox: three ways to run the model's program, and one to run a test of it.

No expected result ever reaches a sandbox that holds the program.
"""

import json
import os
import resource
import sys
import threading
from types import ModuleType
from typing import Any

from . import plain_data, tester
from .server import ObjectServer

# Sites that ask for a function import these for the solver, so answers in their style do not.
_USUAL_IMPORTS = """
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from typing import *
from bisect import bisect_left, bisect_right, insort
from collections import Counter, OrderedDict, defaultdict, deque
from functools import cache, lru_cache, reduce
from heapq import heapify, heappop, heappush
from itertools import accumulate, combinations, permutations, product
from math import ceil, comb, floor, gcd, inf, sqrt
"""


def run_job(job: dict[str, Any], pipes: list[int]) -> None:
    match job["kind"]:
        case "script":
            _load("__main__", job["source"])
        case "call":
            _call_once(job["source"], job["function"], job["arguments"])
        case "serve":
            _serve_calls(job["source"], job["setup"], job["stub"], *pipes)
        case "test":
            tester.run_test(job["setup"], job["test"], job["names"], *pipes)


def _call_once(source: str, function: str, arguments: str) -> None:
    """Writes the function's result to standard output, as JSON."""
    with os.fdopen(os.dup(1), "w") as result:
        os.dup2(2, 1)
        names = _load("solution", _USUAL_IMPORTS, source)
        is_method = hasattr(names.get("Solution"), function)
        called = getattr(names["Solution"](), function) if is_method else names[function]
        result.write(plain_data.as_json(called(*json.loads(arguments))))


def _serve_calls(source: str, setup: str, stub: str, requests_fd: int, replies_fd: int) -> None:
    """Answers the tests' calls until they hang up."""
    names = _load("solution", setup, _completed(source, stub))
    ObjectServer(os.fdopen(requests_fd, "rb"), os.fdopen(replies_fd, "wb"), names).serve()


def _completed(source: str, stub: str) -> str:
    """A whole program as it is, and a function's body under the stub that it continues."""
    if not stub:
        return source
    import textwrap

    for whole in (source, textwrap.dedent(source)):
        try:
            compile(whole, "solution.py", "exec")
        except SyntaxError:  # Such as a `return` outside a function.
            continue
        if whole is source or whole.lstrip().startswith(("def ", "class ", "import ", "from ")):
            return whole
    first_line = next((line for line in source.splitlines() if line.strip()), "")
    body = source if first_line[:1].isspace() else textwrap.indent(source, "    ")
    return f"{stub}\n{body}"


def _make_room_for_stacks() -> None:
    """Contest programs reserve a huge stack and use little of it. Only what is used counts."""
    memory, start = resource.getrlimit(resource.RLIMIT_AS)[0], threading.Thread.start
    if memory == resource.RLIM_INFINITY:
        return

    def start_with_room(thread: threading.Thread) -> None:
        size = min(threading.stack_size(), memory)  # Asking for the size resets it.
        threading.stack_size(size)
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (min(soft + size, hard), hard))
        start(thread)

    threading.Thread.start = start_with_room  # type: ignore[method-assign, assignment]


def _load(name: str, *sources: str) -> dict[str, Any]:
    _make_room_for_stacks()
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = "solution.py"
    for source in sources:
        exec(compile(source, "solution.py", "exec"), vars(module))
    return vars(module)
