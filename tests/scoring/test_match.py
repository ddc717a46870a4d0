"""What normalising may make equal, and what it may not."""

import pytest

from rollmill.pipeline.scoring.match import exact_match, normalized_match


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        ("**Paris.**", "paris"),
        ("\u201cNew  York\u201d.", "new york"),
        ("The Beatles!", "Beatles"),
        ("<think>Rome?</think> So: \\boxed{\\text{Paris}}", "Paris"),
        ("I say <answer> \u22125 </answer>", "-5"),
        ("cafe\u0301", "caf\u00e9"),
        ("18", "18.0"),
    ],
)
def test_the_same_answer_in_another_form_matches_only_when_normalised(reply, gold):
    assert normalized_match(reply, [gold]).correct and not exact_match(reply, [gold]).correct


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *(("-5", "5"), ("1.5", "15"), (".5", "5"), ("1,5", "15"), ("1 5", "15"), ("1/2", "12")),
        *(("3.10", "3.1"), ("5%", "5"), ("$5", "5"), ("5!", "5"), ("n!", "n"), ("10\u00b2", "102")),
        *(
            ("0.3...", "0.3"),
            ("(0, 1]", "[0, 1]"),
            ("C++", "C#"),
            ("A", "the"),
            ("A major", "major"),
        ),
        *(("a\u00f1o", "ano"), ("__init__", "init"), ("not Paris", "Paris"), ("f'", "f")),
        *(("Paris or Rome", "Paris"), ("<think>Paris", "Paris"), ("", ".")),
    ],
)
def test_different_answers_stay_different(one, other):
    assert not normalized_match(one, [other]).correct and not normalized_match(other, [one]).correct
