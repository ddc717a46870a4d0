"""Each limit, tried by a bounded program on files and servers that the test makes."""

import importlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import Limits
from rollmill.pipeline.sandbox import launcher
from rollmill.pipeline.sandbox.process import JobResult, Sandbox, wait_for_results
from rollmill.pipeline.scoring.code import verifier as verifier_module
from rollmill.pipeline.scoring.code.suites import StdinSuite
from rollmill.pipeline.scoring.code.verifier import CodeVerifier
from support.sandbox import needs_sandbox

pytestmark = needs_sandbox


def run(source, prints="done", *, verifier=None, unsafe=False, tests=1, **limits):
    verifier = verifier or CodeVerifier(Limits(**limits), unsafe_no_sandbox=unsafe)
    reply = f"```python\n{textwrap.dedent(source)}\n```"
    return verifier.check(reply, StdinSuite(cases=[("", prints)] * tests))


def fault(source, **options):
    verdict = run(source, **options)
    assert (verdict.status, verdict.score, verdict.correct) == ("ok", 0, False), verdict
    return verdict.given_answer


def sleeper():
    """A program that sleeps under a name of its own, and a way to find its processes."""
    name = uuid.uuid4().hex[:12]
    source = f"import ctypes, os, time\nctypes.CDLL(None).prctl(15, b'{name}', 0, 0, 0)\n"
    return source, lambda: [p for p in psutil.process_iter(["name"]) if p.info["name"] == name]


def wait_until(condition):
    for _ in range(1200):
        if found := condition():
            return found
        time.sleep(0.05)
    raise AssertionError("it never happened")


@pytest.mark.parametrize("sandboxed", [True, False])
def test_any_package_can_supply_the_jobs(tmp_path, monkeypatch, sandboxed):
    (package := tmp_path / f"shouting_{sandboxed}").mkdir()
    (package / "jobs.py").write_text("def run_job(job, pipes): print(input().upper() + job['end'])")
    monkeypatch.syspath_prepend(tmp_path)
    runner = importlib.import_module(f"{package.name}.jobs")
    with closing(Sandbox(launcher.Launcher(runner, Limits(), sandboxed=sandboxed))) as sandbox:
        for end in "!?":
            sandbox.submit({"end": end}, stdin="hello")
            assert wait_for_results([sandbox], 6) == [JobResult(0, stdout=f"HELLO{end}\n")]


def test_the_users_files_can_be_neither_read_nor_written(tmp_path):
    secret, made = tmp_path / "secret.txt", tmp_path / "made.txt"
    secret.write_text("done")
    reading = f"print(open({str(secret)!r}).read())"
    assert run(reading, unsafe=True).correct
    assert "FileNotFoundError" in fault(reading)
    writing = f"import os\nos.makedirs({str(tmp_path)!r})\nopen({str(made)!r}, 'w').write('x')"
    run(writing)
    assert not made.exists()


def test_the_project_and_installed_packages_are_hidden_unless_named():
    paths = [__file__, pytest.__file__, psutil.__file__]
    assert run(f"import os\nprint(any(map(os.path.exists, {paths})))", "False").correct
    summing = "import numpy\nprint(numpy.arange(4).sum())"
    assert "ModuleNotFoundError" in fault(summing)
    assert run(summing, "6", verifier=CodeVerifier(packages=["numpy"])).correct
    with pytest.raises(InputError, match="not an installed package"):
        CodeVerifier(packages=["no_such_package"]).problem()


@pytest.mark.parametrize("unsafe", [False, True])
def test_the_environment_is_not_passed_on(monkeypatch, unsafe):
    monkeypatch.setenv("MADE_UP_KEY", "made up")
    assert run("import os\nprint('MADE_UP_KEY' in os.environ)", "False", unsafe=unsafe).correct


def test_a_program_has_only_its_three_streams_open():
    source = "import os\nprint([fd for fd in range(128) if os.path.exists(f'/dev/fd/{fd}')])"
    assert run(source, "[0, 1, 2]").correct


def test_a_server_on_this_machine_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket\nsocket.create_connection({server.getsockname()})\nprint('done')"
        fault(source)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert run(source, unsafe=True).correct


@pytest.mark.parametrize("unsafe", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        "import time\nwhile time.process_time() < 20: pass\nprint('done')",
        "import time\ntime.sleep(20)\nprint('done')",
    ],
)
def test_computing_or_sleeping_too_long_is_wrong(source, unsafe):
    assert fault(source, time_s=0.3, unsafe=unsafe) == "test 1: over the time limit"


def test_each_test_has_its_own_time():
    assert run("import time\ntime.sleep(0.2)\nprint('done')", tests=4, time_s=0.6).correct


def test_time_in_which_the_sandbox_gets_no_cpu_is_not_counted():
    source, find = sleeper()
    ending = "import signal\nsignal.signal(signal.SIGCONT, lambda *_: exit(print('done')))\n"
    source = f"{ending}{source}while time.process_time() < 20: pass"
    with ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(run, source, time_s=2)
        [program] = wait_until(find)
        held = [program.parent(), program]
        for process in held:
            process.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        for process in reversed(held):
            process.send_signal(signal.SIGCONT)
        assert verdict.result().correct


def test_memory_is_limited_for_one_process_and_for_all_together():
    one = "block = bytearray(200 << 20)\nprint('done')"
    assert run(one, memory_mb=400).correct
    assert "MemoryError" in fault(one, memory_mb=100)
    several = """
        import os, time
        for _ in range(3):
            if os.fork() == 0:
                block = b"x" * (45 << 20)
                time.sleep(5)
                os._exit(0)
        os.wait()
        print("done")
    """
    assert fault(several, memory_mb=100) == "test 1: over the memory limit"


def test_a_threads_stack_counts_only_as_far_as_it_is_used():
    source = """
        import threading, time
        threading.stack_size(1 << 31)
        threads = [threading.Thread(target=time.sleep, args=[0.02]) for _ in range(3)]
        for thread in threads:
            thread.start()
        block = b"x" * (SIZE << 20)
        print("done")
    """
    assert run(source.replace("SIZE", "10"), memory_mb=100).correct
    assert "MemoryError" in fault(source.replace("SIZE", "150"), memory_mb=100)


def test_a_program_that_lifts_its_own_memory_limit_is_stopped():
    source = """
        import resource, time
        resource.setrlimit(resource.RLIMIT_AS, [resource.getrlimit(resource.RLIMIT_AS)[1]] * 2)
        block = b"x" * (150 << 20)
        time.sleep(5)
    """
    assert fault(source, memory_mb=100) == "test 1: over the memory limit"


def test_a_program_cannot_stop_its_clock():
    unwaited_children = """
        import os, signal, time
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for _ in range(40):
            reading, writing = os.pipe()
            if os.fork() == 0:
                while time.process_time() < 0.1: pass
                os._exit(0)
            os.close(writing)
            os.read(reading, 1)
        print("done")
    """
    assert fault(unwaited_children, time_s=0.4) == "test 1: over the time limit"
    assert "PermissionError" in fault("import os\nos.nice(19)\nprint('done')")


def test_memory_that_no_limit_would_count_is_refused():
    source = """
        import ctypes  # conda's Python has no os.memfd_create
        if ctypes.CDLL(None, use_errno=True).memfd_create(b"x", 1) < 0:
            raise OSError(ctypes.get_errno(), "refused")
        print("done")
    """
    assert "PermissionError" in fault(source)
    assert "PermissionError" in fault("import os\nos.write(0, b'x')\nprint('done')")


def test_processes_are_limited_for_any_user():
    source = """
        import os, time
        started = 0
        for _ in range(8):
            try:
                if os.fork() == 0:
                    time.sleep(10)
                    os._exit(0)
                started += 1
            except BlockingIOError:
                pass
        print(started)
    """
    assert run(source, "8", processes=16).correct
    assert run(source, "3", processes=4).correct


def test_disk_is_limited_and_only_scratch_folders_are_writable():
    source = """
        for number in range(6):
            with open(f"FOLDER/{number}", "wb") as file:
                file.write(bytes(500_000))
        print("done")
    """
    for folder in (".", "/dev/shm"):
        assert run(source.replace("FOLDER", folder), disk_mb=4).correct
        assert "No space left" in fault(source.replace("FOLDER", folder), disk_mb=1)
    for folder in ("", "/dev"):
        assert "Read-only" in fault(source.replace("FOLDER", folder))


def test_each_test_starts_in_an_empty_folder():
    assert run("import os\nprint(os.listdir())\nopen('left', 'w')", "[]", tests=2).correct


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_is_limited(stream):
    source = f"import sys\nsys.{stream}.write(' ' * 3_000_000)\nprint('done')"
    assert run(source, output_mb=4).correct
    assert fault(source, output_mb=1) == "test 1: over the output limit"


@pytest.mark.parametrize("ending", ["print('done')", "time.sleep(20)"])
def test_no_process_outlives_the_verdict(ending):
    source, find = sleeper()
    source += f"if os.fork() == 0:\n    os.setsid()\n    time.sleep(20)\n    os._exit(0)\n{ending}"
    assert run(source, time_s=0.5).correct == ("done" in ending)
    assert not find()


def test_no_process_outlives_rollmill():
    source, find = sleeper()
    reply = f"```\n{source}time.sleep(90)\n```"
    script = (
        "from rollmill.pipeline.scoring.code.verifier import *\n"
        f"CodeVerifier(Limits(time_s=90)).check({reply!r}, StdinSuite(cases=[('', '')]))"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as host:
        try:
            wait_until(find)
        finally:
            host.kill()
    wait_until(lambda: not find())


def test_closing_ends_a_running_program_with_an_error():
    (source, find), verifier = sleeper(), CodeVerifier(Limits(time_s=60))
    with ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(run, source + "time.sleep(30)", verifier=verifier)
        wait_until(find)
        verifier.close()
        assert (verdict.result().status, verdict.result().score) == ("sandbox_error", None)
    assert not find()


def test_programs_wait_for_a_free_cpu_off_the_clock(monkeypatch):
    monkeypatch.setattr(verifier_module, "_SLOTS", threading.BoundedSemaphore(1))
    (source, find), most = sleeper(), 0
    source += "time.sleep(0.3)\nprint('done')"
    with ThreadPoolExecutor(4) as pool:
        verdicts = [pool.submit(run, source, time_s=0.8) for _ in range(4)]
        while not all(verdict.done() for verdict in verdicts):
            most = max(most, sum(process.is_running() for process in find()))
            time.sleep(0.05)
    assert most == 1 and all(verdict.result().correct for verdict in verdicts)


def test_a_missing_or_failing_sandbox_is_an_error_and_not_a_wrong_answer(tmp_path, monkeypatch):
    assert CodeVerifier().problem() is None
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "not installed" in CodeVerifier().problem()
    assert run("print('done')", unsafe=True).correct
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no namespaces' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    open_before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    verdict = run("print('done')")
    assert (verdict.status, verdict.score, verdict.correct) == ("sandbox_error", None, None)
    assert verdict.error == "bwrap: no namespaces"
    assert len(os.listdir("/proc/self/fd")) <= open_before  # noqa: PTH208


def test_a_bubblewrap_that_cannot_limit_folders_gets_none_to_write_in(monkeypatch):
    monkeypatch.setattr(launcher, "_can_limit_folders", lambda _: False)
    assert run("print('done')").correct
    assert "Read-only" in fault("open('file', 'w')")


def test_processes_are_counted_where_the_kernel_exempts_the_user(monkeypatch):
    monkeypatch.setattr(launcher, "_can_become_nobody", lambda: False)
    source = """
        import threading, time
        for _ in range(6):
            threading.Thread(target=time.sleep, args=[1]).start()
        print("done")
    """
    expected = "over the process limit" if os.getuid() == 0 else "can't start new thread"
    assert expected in fault(source, processes=3)
