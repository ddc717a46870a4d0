import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.pipeline.scoring.multiple_choice import check, options_in_prompt

CITIES = {"A": "Rome", "B": "Paris", "C": "Oslo", "D": "New York"}


def verdict(reply, options=CITIES, right="B", **settings):
    return check(reply, options, [right], lambda option, answer: False, **settings)


@pytest.mark.parametrize(
    "reply",
    [
        *("B", "b", "B.", "(B)", "B)", "[B]", "**B**", "*B*", "`B`", "Option B", "Paris", "paris."),
        *("B) Paris", "B. Paris", "B: Paris", "**B) Paris**", "**B.** Paris", "B (Paris)"),
        *("The answer is (B)", "The answer is: **B**.", "Answer: B", "**Answer:** B", "ANSWER: b"),
        *("\\boxed{B}", "$\\boxed{\\text{B}}$", "\\boxed{\\textbf{(B)}\\ \\text{Paris}}"),
        *("\\boxed{\\text{Paris}}", "<answer>B</answer>", "#### B", '{"answer": "B"}', "答案：B"),
        "The correct option is B, Paris.",
        "The correct answer is:\n\n**B. Paris**\n\nRome is in Italy.",
        "## Final Answer\nB",
        "The answer is Paris because it is the seat of government.",
        "The answer is B, not A or C.",
        "The answer is B, and A and C are wrong.",
        "The answer is B. A is in Italy, and C in Norway.",
        "Answer: B\nA) is in Italy.",
        "I think the answer is A. No, wait: the answer is B.",
        *("I would choose B.", "I think (B).", "I believe it's B."),
        "\\boxed{} Paris",
        "Rome is in Italy, so option B is correct.",
        "B\n\nIt lies on the Seine.",
        "B) Paris. It lies on the Seine.",
        "A) Rome is in Italy.\nB) Paris is in France.\nC) Oslo is in Norway.\n\nB",
        "It is not **A**. The city on the Seine is **B**.",
        "The capital of France is Paris.",
        "The capital of France is **Paris**.\nIt lies on the Seine.",
        "<think>The answer is A, or \\boxed{C}.</think>B",
        "First \\boxed{A}, but that is in Italy, so \\boxed{B}",
    ],
)
def test_an_option_is_picked_as_people_write_it(reply):
    assert (verdict(reply).correct, verdict(reply).given_answer) == (True, "B")
    assert not any(verdict(reply, right=letter).correct for letter in "ACD")


@pytest.mark.parametrize(
    "reply",
    [
        *("B or C", "A, B", "B/C", "A B C D", "ABCD", "B and C", "Paris or Rome", "Paris, Rome"),
        *("\\boxed{B, C}", "\\boxed{A} or \\boxed{B}", "$\\boxed{A}$, $\\boxed{B}$", "B) Rome"),
        *("**B** or **C**", "**B** or C", "(A) (B)", "A) Rome B) Paris", "\\boxed{\\text{A or B}}"),
        "The answer is B or C.",
        "The answer is either (B) or (C).",
        "The answer is B (or maybe C).",
        "The answer is B. Or C.",
        "The answer is B, but it could be C.",
        "The answer is B) Paris or C) Oslo.",
        "Answer: B\nor C",
        "A or B is correct.",
        "A is correct. B is correct. C is correct. D is correct.",
        "A) Rome\nB) Paris\nC) Oslo\nD) New York",
        "Answer:\nA\nB\nC\nD",
        "A) Rome is in Italy.\nB) Paris is in France.",
        "The answer is not B.",
        *("B is wrong.", "I think B is wrong.", "I think B or C."),
        "It is not Paris.",
        "A city on a river.",
        "The answer is a city.",
        "Parisian",
        "The correct option is B. Rome, as it is old.",
        "Paris or Lyon",
        "\\boxed{E}",
        "<think>B",
        "The answer is B, so \\boxed{",
        "",
    ],
)
def test_a_hedge_a_denial_or_no_pick_is_wrong_whatever_the_gold(reply):
    assert [verdict(reply, right=letter).score for letter in CITIES] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("texts", "reply", "picked"),
    [
        (["one", "two", "Both A and B"], "C) Both A and B", "C"),
        (["one", "two", "A and B"], "The answer is A and B.", "C"),
        (["Vitamin B", "Vitamin C", "Iron"], "B. Vitamin C", "B"),
        (["I only", "II only", "I and II"], "\\boxed{I and II}", "C"),
        (["B", "A", "AB"], "A", "A"),
        (["AA", "Aa", "aa"], "Answer: aa", "C"),
        (["2", "25", "2.5"], "The answer is 2.5, as shown.", "C"),
        (["-2", "2", "4"], "Answer: -2", "A"),
        (["A dog", "A cat"], "A cat", "B"),
        (["So what", "Then"], "Answer: Then", "B"),
    ],
)
def test_an_options_own_text_is_not_read_as_letters(texts, reply, picked):
    assert verdict(reply, dict(zip("ABC", texts, strict=False))).given_answer == picked


def test_what_was_given_is_recorded():
    assert verdict("B or A").given_answer == "A or B"
    assert verdict("\\boxed{Lyon}").given_answer == "Lyon"
    assert verdict("Hard to say.").format_error == "no_answer"
    assert verdict("The answer is B", require_box=True).format_error == "no_answer"


@pytest.mark.parametrize(
    "prompt",
    [
        "Which?\nA. x\nB. y\n\nUse a box.",
        "Which?\nOptions:\n(A) x\n(B) y",
        "Which? (A) x (B) y\n\nUse a box.",
        "Which? \\textbf{(A)} x \\textbf{(B)} y",
        "A. An example\nB. Another\nC. A third\n\nWhich of f(a) and f(b)? A) x B) y",
    ],
)
def test_options_are_found_in_a_prompt(prompt):
    assert options_in_prompt(prompt) == {"A": "x", "B": "y"}


PIECES = [*"ABab()*.,\n ${}\\", "\\boxed{", "Answer:", " or ", "Paris", " is correct", "\ud800"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_reply_is_right_for_two_options(reply):
    assert sum(verdict(reply, right=letter).score for letter in CITIES) <= 1
