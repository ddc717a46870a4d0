import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.scoring.math.comparison import equivalent
from rollmill.pipeline.scoring.math.verifier import MathVerifier
from support.paths import shared_data

ROOT_OF_8 = (r"\boxed{\sqrt{8}}", [r"2\sqrt{2}"])
WRONG, ERROR = ("ok", 0, "not_evaluable"), ("verifier_error", None, None)
TOWER = (r"\boxed{9^{9^{9^{9}}}}", ["6"])


@pytest.fixture(scope="module")
def verifier():
    with closing(MathVerifier(timeout_s=60, workers=1)) as verifier:
        yield verifier


def rows(name):
    return [json.loads(line) for line in shared_data(name).read_text().splitlines()]


def outcome(verdict):
    return verdict.status, verdict.score, verdict.format_error


def children():
    return set(psutil.Process().children())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_until_busy(worker):
    idle = worker.cpu_times().user
    wait_until(lambda: worker.cpu_times().user > idle + 0.3)


@pytest.mark.parametrize("name", ["math-cases.jsonl", "gsm8k-graded.jsonl"])
def test_agrees_with_the_labels(verifier, name):
    for row in rows(name):
        assert verifier.check(row["completion"], [row["answer"]]).correct is row["expected"], row


def test_worked_solutions_pass_their_own_answer_only(verifier):
    problems = rows("math500.jsonl")
    for problem, other in zip(problems, problems[1:] + problems[:1], strict=True):
        assert verifier.check(problem["solution"], [problem["answer"]]).correct
        same = problem["answer"].removeprefix("x=") == other["answer"].removeprefix("x=")
        assert verifier.check(problem["solution"], [other["answer"]]).correct is same


def test_what_a_verdict_holds(verifier):
    right = verifier.check("The answer is 5.0", ["4", "So.\n#### 5"])
    assert (right.score, right.correct, right.given_answer) == (1, True, "5.0")
    wrong = verifier.check("A: " + "3" * 100_000, ["3"])
    assert (wrong.score, wrong.format_error, len(wrong.given_answer)) == (0, None, 200)
    for reply in ("The answer is 5", r"<think>\boxed{5}"):
        unboxed = verifier.check(reply, ["5"], require_box=True)
        assert (unboxed.score, unboxed.correct, unboxed.format_error) == (0, False, "no_answer")
    for missing in (" ", "NaN", "#N/A"):
        assert verifier.check(f"A: {missing}", [missing]).status == "verifier_error"


def test_limits_must_be_positive():
    with pytest.raises(InputError, match="above 0"):
        MathVerifier(workers=0)


def test_numbers_need_no_worker():
    before = children()
    with closing(MathVerifier()) as verifier:
        for answer in ("1,000.0", r"\frac{2000}{2}", r"\$1000", "x = 1000 metres"):
            assert verifier.check(rf"\boxed{{{answer}}}", ["1000"]).correct
            assert verifier.check(rf"\boxed{{{answer}}}", ["999"]).correct is False
        assert children() <= before


@pytest.mark.slow
def test_an_endless_answer_is_wrong_and_costs_no_other_row():
    before = children()
    with closing(MathVerifier(timeout_s=1, workers=1)) as verifier, ThreadPoolExecutor(4) as pool:
        endless = pool.submit(verifier.check, *TOWER)
        wait_until(lambda: children() - before)
        # These wait for longer than their limit, which does not count against them.
        others = [pool.submit(verifier.check, rf"\boxed{{\sqrt{n}}}", ["2"]) for n in (3, 4, 5)]
        assert outcome(endless.result()) == WRONG
        assert [other.result().score for other in others] == [0, 1, 0]
    assert children() <= before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
@pytest.mark.slow
def test_the_memory_limit_is_blamed_on_the_side_that_needs_it_and_another_gold_can_still_pass():
    with closing(MathVerifier(timeout_s=60, memory_mb=160, workers=1)) as verifier:
        huge = r"2^{2^{40}}"
        assert outcome(verifier.check(rf"\boxed{{{huge}}}", ["6"])) == WRONG
        verdict = verifier.check(r"\boxed{(1, 6)}", [f"(1, {huge})"])
        assert (verdict.status, verdict.score) == ("verifier_error", None)
        assert "gold answer cannot be evaluated: it needs over 160 MB" in verdict.error
        assert verifier.check(r"\boxed{6.0}", ["x" * 3000, "6"]).correct


def test_a_megabyte_of_braces_is_wrong(verifier):
    verdict = verifier.check(r"\boxed{" + "{" * 2**19 + "6" + "}" * 2**19 + "}", ["6"])
    assert outcome(verdict) == WRONG


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo true; read line; kill -SEGV $$", WRONG),
        ("""echo true; read line; echo '["TypeError", true]'""", WRONG),
        ("""echo true; read line; echo '["ImportError", false]'""", ERROR),
        ("kill -SEGV $$", ERROR),
        ("""echo '["it needs more memory", true]'""", ERROR),
        ("echo true; read line; echo true; read line; kill -SEGV $$", ("ok", 1, None)),
    ],
)
def test_only_a_failure_of_a_fresh_worker_on_the_answer_is_the_answers(
    monkeypatch, tmp_path, script, expected
):
    (worker := tmp_path / "worker").write_text(f"#!/bin/sh\nulimit -c 0\n{script}\n")
    worker.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(worker))
    with closing(MathVerifier(workers=1)) as verifier:
        for answer in (r"\boxed{\sqrt4}", r"\boxed{\sqrt[3]8}"):
            assert outcome(verifier.check(answer, ["2"])) == expected


def test_time_without_a_cpu_is_not_held_against_an_answer():
    before = children()
    with closing(MathVerifier(timeout_s=0.7, workers=1)) as verifier, ThreadPoolExecutor(1) as pool:
        assert verifier.check(*ROOT_OF_8).correct
        (worker,) = children() - before
        worker.suspend()
        pending = pool.submit(verifier.check, r"\boxed{\sqrt{12}}", [r"2\sqrt{3}"])
        assert not wait([pending], timeout=0.8).done
        worker.resume()
        assert pending.result().correct


def test_a_kill_from_outside_is_an_error_and_results_are_cached():
    before = children()
    with closing(MathVerifier(timeout_s=60, workers=1)) as verifier, ThreadPoolExecutor(1) as pool:
        assert verifier.check(*ROOT_OF_8).correct
        (worker,) = children() - before
        assert os.getsid(worker.pid) != os.getsid(0)
        worker.send_signal(signal.SIGINT)
        pending = pool.submit(verifier.check, *TOWER)
        wait_until_busy(worker)
        worker.kill()
        assert (pending.result().status, pending.result().score) == ("verifier_error", None)
        assert verifier.check(*ROOT_OF_8).correct
        assert children() <= before
    assert "closed" in verifier.check(*TOWER).error


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere an orphan runs to its time limit")
def test_a_busy_worker_dies_with_a_parent_that_never_loaded_sympy():
    script = f"""
import sys, threading
from rollmill.pipeline.scoring.math.verifier import MathVerifier
verifier = MathVerifier(timeout_s=300)
starter = threading.Thread(target=verifier.check, args={ROOT_OF_8!r})
starter.start()
starter.join()
print("sympy" in sys.modules, flush=True)
verifier.check(*{TOWER!r})
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"False\n"
            (worker,) = psutil.Process(parent.pid).children()
            wait_until_busy(worker)
        finally:
            parent.kill()
    with suppress(psutil.NoSuchProcess):
        try:
            wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        finally:
            worker.kill()


def test_an_answer_is_never_run_as_code(verifier, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r},'w')"
    for answer in (code, rf"\text{{{code}}}", rf"\gcd({code},2)", rf"\variable{{{code}}}+1"):
        assert not verifier.check(rf"\boxed{{{answer}}}", ["x+1"]).correct
    assert not list(tmp_path.iterdir())


def test_sympy_itself_refuses_text_in_a_worker(tmp_path):
    script = """
import sympy
from rollmill.pipeline.scoring.math.parsing import forbid_evaluating_text
forbid_evaluating_text()
print(sympy.sympify("12") + 1)
sympy.sympify("open('ran', 'w').close()")
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert ran.stdout == b"13\n"
    assert b"never evaluated" in ran.stderr
    assert not list(tmp_path.iterdir())


PIECES = r"""
    ( ) [ ] { } \{ \} , ; = < > \le \pm \cup \in \approx \frac \sqrt \text{ ^ _ : % . - / 0 1 25 x m
    cm or \begin{pmatrix} \end{pmatrix} \\ & \overline ² ½ ٣ \ne
"""


@settings(max_examples=300)
@given(*[st.lists(st.sampled_from([*PIECES.split(), " "]), max_size=12).map("".join)] * 2)
def test_malformed_answers_raise_nothing(gold, answer):
    assert equivalent(gold, answer, lambda *_: False) in (True, False)
