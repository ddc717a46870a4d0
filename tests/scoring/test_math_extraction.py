import pytest

from rollmill.pipeline.scoring.math.extraction import final_answer, gold_answer, last_box
from rollmill.pipeline.scoring.verdict import after_thinking


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("plain", "plain"),
        ("<think>a</think>b", "b"),
        ("<THINK>a</Think>b", "b"),
        ("opened by the template</think>b", "b"),
        ("<think>a</think>b<think>c</think>d", "d"),
        ("<think>a</think>", ""),
        ("<think>a", None),
        ("<think>a</think>b<think>c", None),
    ],
)
def test_after_thinking(text, expected):
    assert after_thinking(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\boxed{\frac{1}{\sqrt{2}}}.", r"\frac{1}{\sqrt{2}}"),
        (r"\boxed{1} then \boxed {2} and {3}", "2"),
        (r"\boxed{\left\{ 1 \right.}", r"\left\{ 1 \right."),
        (r"\boxed{1 \\}", r"1 \\"),
        (r"\boxed{2+\boxed{3}}", r"2+\boxed{3}"),
        (r"\boxed{1 oops, \fbox{2}", "2"),
        (r"$\boxed 5$", "5"),
        (r"\boxed{4}, in \boxed format", "4"),
        (r"\boxed{}", ""),
        (r"\boxed{1} or rather \boxed{2", None),
        ("no box {1}", None),
    ],
)
def test_last_box(text, expected):
    assert last_box(text) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("13 * 2 = 26\nA: 26", "26"),
        ("So.\n#### 1,026", "1,026"),
        ("#### 26\n#### 2. Checking\nFine.", "26"),
        ("The answer is 2.5. That took 3 steps.", "2.5"),
        ("The answer is 5, no wait, the answer is 6 because 2 * 3 = 6.", "6"),
        ("**Final Answer:** $\\frac{1}{2}$", "$\\frac{1}{2}$"),
        ("The answer is **42**.", "42"),
        ("The answer is 42!", "42"),
        ("### Final answer\n\n\\[\nx + 1\n\\]", "\\[\nx + 1\n\\]"),
        ("Final Answer: The final answer is $6$. I hope it is correct.", "$6$"),
        ("The answer is 6. Let me check that the answer is correct: 2 * 3 = 6.", "6"),
        ("<answer>7</answer>", "7"),
        ("<answer>\n7\n</answer>", "7"),
        ("<think>9?</think> 26", "26"),
        ("\\boxed{5}. The answer is 6.", "5"),
        ("The answer is 4 or 5.", "4 or 5"),
        ("The answer is 4. Or maybe 5.", "4. Or maybe 5"),
        ("She has 26 eggs and sells", None),
        ("It is either 4, 5 or 6", None),
        ("A: 5\nB: 6", None),
        ("The answer is", None),
        ("The answer is 5, so \\boxed{5", None),
        ("\\boxed{ }", None),
        ("<think>The answer is 6. \\boxed{6}", None),
        ("<think>\\boxed{6}</think>I give up.", None),
        ("", None),
    ],
)
def test_final_answer(reply, expected):
    assert final_answer(reply) == expected


@pytest.mark.parametrize(
    ("solution", "expected"),
    [
        ("9 * 2 = <<9*2=18>>18\n#### 18\n", "18"),
        (r"Hence $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        (" (1, 2) ", "(1, 2)"),
    ],
)
def test_gold_answer(solution, expected):
    assert gold_answer(solution) == expected


@pytest.mark.parametrize("piece", ["{", "\\boxed{", "\\boxed ", "<think>", " ", "\n", "#", "*"])
def test_a_megabyte_of_one_thing_has_no_answer(piece):
    """A quadratic search would never end."""
    assert final_answer("\\boxed x" + piece * (2**20 // len(piece)) + "x") is None
