import asyncio
import socket
import time

import psutil
import pytest

from rollmill import EnvSettings, InputError
from rollmill.pipeline.envs.tools.toolbox import RecipeTools
from rollmill.pipeline.sandbox.launcher import SandboxError
from support.sandbox import needs_sandbox
from support.tools import called, episode

pytestmark = needs_sandbox
LOST = "All variables, imports and files are lost."


def load(**settings) -> RecipeTools:
    return RecipeTools(EnvSettings(name="x", tools=["python"], **{"packages": [], **settings}))


@pytest.fixture(scope="module")
def tools():
    limits = {"memory_mb": 300, "output_mb": 1}
    tools = load(packages=["numpy"], max_tool_processes=2, limits=limits)
    tools.check()
    yield tools
    tools.close()


def cells(tools: RecipeTools, *codes: str) -> list[str]:
    return asyncio.run(episode(tools, *(called("python", code=code) for code in codes)))


def sandboxes() -> list[psutil.Process]:
    return [own for own in psutil.Process().children() if own.name() == "bwrap"]


def test_it_prints_like_a_notebook_and_keeps_its_state(tools):
    session = {
        "x = 6": "(no output)",
        "import sys\nprint('a')\nprint('b', file=sys.stderr)\nx * 7": "a\nb\n42",
        "def f(n):\n    return 1 / n\nf": "<function f>",
        "print('so far')\nf(0)": (
            "Error: ZeroDivisionError: division by zero\nIn line 2: return 1 / n\n"
            "Output before that:\nso far"
        ),
        "import json; json.loads(x)": (
            "Error: TypeError: the JSON object must be str, bytes or bytearray, not int\n"
            "In line 1: import json; json.loads(x)"
        ),
        "1 +": "Error: SyntaxError: invalid syntax\nIn line 1: 1 +",
        "input()": "Error: EOFError: EOF when reading a line\nIn line 1: input()",
        "bytearray(1 << 30)": "Error: MemoryError\nIn line 1: bytearray(1 << 30)",
        "print('bye'); exit()": "bye",
        f"len('{'é' * 300_000}') + x": "300006",
    }
    assert cells(tools, *session) == list(session.values())
    assert cells(tools, "x")[0].startswith("Error: NameError")


def test_a_replay_prints_the_same(tools):
    code = (
        "import random, uuid, numpy as np\n"
        "print(random.random(), np.random.rand(), np.random.default_rng().random(), uuid.uuid4())\n"
        "set('abcdefgh'), object(), map(int, [])"
    )
    [first], [second] = cells(tools, code), cells(tools, code)
    assert first == second and first.startswith("0.")


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import os; os._exit(0)", "ended the interpreter"),
        ("while True: print('x' * 9999)", "went over the output limit"),
    ],
)
def test_after_a_crash_it_says_that_its_state_is_lost(tools, code, said):
    results = cells(tools, "x = 1", code, "'x' in dir()")
    assert results[1:] == [f"Error: the code {said}. {LOST}", "False"]


@pytest.mark.parametrize("unsafe", [False, True])
def test_each_call_has_its_own_time(unsafe):
    tools = load(tool_timeout_s=0.25, unsafe_no_sandbox=unsafe)
    work = "import time\nend = time.process_time() + 0.1\nwhile time.process_time() < end: pass"
    results = cells(tools, work, work, work, "time.sleep(600)", "'time' in dir()")
    tools.close()
    stopped = f"Error: the code was stopped after 0.25 s. {LOST}"
    assert results == [*["(no output)"] * 3, stopped, "False"]


def test_it_has_no_network_files_or_variables(tools, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMILL_TEST_VALUE", "private")
    (file := tmp_path / "private.txt").write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        variable = "import os; os.environ['ROLLMILL_TEST_VALUE']"
        results = cells(tools, connect, f"open('{file}').read()", variable)
    errors = [text.split(": ")[1] for text in results]
    assert errors == ["PermissionError", "FileNotFoundError", "KeyError"]


def test_interpreters_start_late_and_are_bounded(tools):
    before, most = len(sandboxes()), 0

    async def one(number):
        nonlocal most
        toolbox = await tools.toolbox([], has_state=False)
        assert toolbox.has_state(called("python"))
        await toolbox.call(called("python", code=f"x = {number}"))
        most = max(most, len(sandboxes()) - before)
        result = await toolbox.call(called("python", code="x"))
        await toolbox.close()
        return int(result.text)

    async def main():
        idle = [await tools.toolbox([], has_state=False) for _ in range(1000)]
        assert idle and len(sandboxes()) == before
        return await asyncio.gather(*map(one, range(5)))

    assert asyncio.run(main()) == list(range(5))
    assert (most, len(sandboxes())) == (2, before)


def test_nothing_runs_between_calls_or_after_a_cancellation(tools):
    spin = "import os\nif not os.fork():\n    while True: pass"
    others = set(psutil.Process().children(recursive=True))

    async def main():
        toolbox = await tools.toolbox([], has_state=True)
        await toolbox.call(called("python", code=spin))
        own = set(psutil.Process().children(recursive=True)) - others
        deadline = time.monotonic() + 30
        while sum(process.status() == psutil.STATUS_STOPPED for process in own) < 2:
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(toolbox.call(called("python", code="while True: pass")), 0.05)
        await toolbox.close()
        return own

    assert not any(process.is_running() for process in asyncio.run(main()))


def test_without_a_sandbox_it_is_refused_and_never_the_models_error(tools, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"python needs a sandbox.*--run-code-without-sandbox"):
        load().check()
    with pytest.raises(SandboxError, match="not installed"):
        cells(tools, "1")
