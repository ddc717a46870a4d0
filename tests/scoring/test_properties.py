"""Property tests of what verifiers and judges read out of a reply."""

import json
from contextlib import suppress
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from rollmill.pipeline.scoring.code.comparison import same_json, same_output
from rollmill.pipeline.scoring.code.extraction import last_program
from rollmill.pipeline.scoring.judges import pairwise, rubric
from rollmill.pipeline.scoring.judges.client import UnreadableError
from rollmill.pipeline.scoring.judges.prompts import delimited
from rollmill.pipeline.scoring.judges.verdict_parser import VerdictParser, find_boxes
from rollmill.pipeline.scoring.math.answer_form import is_worked_out
from rollmill.pipeline.scoring.math.comparison import equivalent
from rollmill.pipeline.scoring.math.extraction import final_answer, gold_answer, last_box
from rollmill.pipeline.scoring.math.notation import split_outside, tidy
from rollmill.pipeline.scoring.math.numerals import plain_number
from rollmill.pipeline.scoring.verdict import Reply
from support.strategies import json_values, soup

prose = soup("so", "we", " ", "\n", "7", ".", ",", "é")
balanced = st.recursive(
    soup("x", "1", "+", "\\{", "\\}", "\\pi ", most=3),
    lambda inner: st.builds("{}{{{}}}".format, inner, inner),
    max_leaves=5,
)
latex = soup(
    *"{}()[]<>=,.^_/%$&|:-+ 012xem²√½٣",
    *("\\frac", "\\sqrt", "\\text{", "\\pm", "\\cup", "\\ne", "\\in", "\\approx", "\\overline"),
    *("\\begin{pmatrix}", "\\end{pmatrix}", "\\\\", "\\{", "\\}", " or ", " cm", "...", "0x", "pm"),
)
boxes = soup("\\boxed{", "boxed{", "}", "A", "B", "1", "9", "/", "-", " or ", "wit: ", "\n", '"')
CRITERIA = [rubric.Criterion(name=name, question="?") for name in ("wit", "dry wit", "form")]


def same_text(gold, answer):
    return gold == answer


@given(prose, balanced, balanced, prose)
def test_the_last_box_comes_back_unless_it_is_cut_off(before, first, last, after):
    text = f"{before}\\boxed{{{first}}}{before}\\boxed{{{last}"
    assert last_box(f"{text}}}{after}") == last.strip()
    assert final_answer(f"<think>{text}</think>{text}}}{after}") == (last.strip() or None)
    assert final_answer(text + after) is None


@given(prose, st.integers(), st.sampled_from(["The answer is {}.", "#### {}", "Answer: **{}**"]))
def test_a_stated_answer_comes_back(before, number, statement):
    assert final_answer(f"{before}\n{statement.format(number)}") == str(number)
    assert gold_answer(f"{before}\n#### {number}") == str(number)


@given(st.integers(0, 10**9), st.integers(1, 999))
def test_each_notation_of_a_number_has_its_value(top, bottom):
    for text in (
        f"{top}/{bottom}",
        f"$\\dfrac{{{top}}}{{{bottom}}}$",
        f"\\frac{{{top:,}}}{{{bottom}}}",
    ):
        assert plain_number(tidy(text)) == Fraction(top, bottom)
    assert plain_number(tidy(f"{top}.\\overline{{{bottom:03}}}")) == top + Fraction(bottom, 999)
    assert is_worked_out(f"\\frac{{{top}}}{{{bottom}}}", "\\frac{1}{2}") == (
        Fraction(top, bottom).denominator == bottom
    )


@given(st.lists(balanced.map("({},1]".format), min_size=1, max_size=4))
def test_a_list_splits_only_outside_its_brackets(items):
    items = [item.replace("\\{", "").replace("\\}", "") for item in items]
    assert split_outside(", ".join(items), ",") == items


@settings(max_examples=600)
@given(latex, latex)
def test_any_notation_is_compared_and_equals_itself(gold, answer):
    assert equivalent(gold, answer, same_text) in (True, False)
    assert is_worked_out(answer, gold) in (True, False)
    assert equivalent(answer, answer, same_text) == bool(tidy(answer))


code = st.lists(soup("x = 1", "    ", "'`'", "#", most=3), max_size=3).map("\n".join)
fences = st.tuples(
    prose, st.sampled_from(["```", "````", "~~~"]), st.sampled_from(["", "python", "sh"]), code
)


@given(st.lists(fences, max_size=3))
def test_the_program_is_the_one_that_commonmark_finds(blocks):
    text = "".join(
        f"A{say}\n\n{mark}{label}\n{body}\n{mark}\n" for say, mark, label, body in blocks
    )
    found = [token for token in MarkdownIt().parse(text) if token.type == "fence"]
    programs = [t.content.rstrip() + "\n" for t in found if t.info != "sh" and t.content.strip()]
    assert last_program(text) == (programs[-1] if programs else None)


@given(json_values(), st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=4))
def test_output_equals_itself_in_another_layout_and_nothing_longer(value, numbers):
    assert same_json(json.dumps(value, indent=1), json.dumps(value), 0)
    assert not same_json(json.dumps([value]), json.dumps(value), 1e-6)
    given, expected = (" ".join(f"{n:.{places}f}" for n in numbers) for places in (9, 7))
    assert same_output(f"{given} \r\n", expected, 1e-6)
    assert not same_output(f"{given} 0", expected, 1e-6)


@given(boxes, prose, st.sampled_from("AB"), st.sampled_from(["{}", "\\text{{{}}}", "**{}**"]))
def test_a_judges_verdict_comes_back(thought, reasons, letter, style):
    reply = Reply(f"<think>{thought}</think>{reasons}\\boxed{{{style.format(letter)}}}")
    assert VerdictParser(pairwise._LETTER, [reasons]).verdict(reply) == letter


@given(st.permutations(CRITERIA), st.lists(st.integers(-1, 4), min_size=3, max_size=3), prose)
def test_a_rubrics_marks_come_back_if_they_are_on_its_scale(order, marks, reasons):
    given = {criterion.name: mark for criterion, mark in zip(order, marks, strict=True)}
    text = "\n".join(f"{reasons}\n**{name}**: \\boxed{{{mark}}}" for name, mark in given.items())
    found = None
    with suppress(UnreadableError):
        found = rubric._read_all(CRITERIA, VerdictParser(rubric.MARK, []), Reply(text))
    assert found == (given if all(0 <= mark <= 3 for mark in marks) else None)


@settings(max_examples=300)
@given(boxes, boxes, st.booleans())
def test_any_judges_reply_is_on_the_scale_or_unreadable(judged, text, cut_off):
    with suppress(UnreadableError):
        assert VerdictParser(pairwise._LETTER, [judged]).verdict(Reply(text, cut_off)) in ("A", "B")
    with suppress(UnreadableError):
        marks = rubric._read_all(CRITERIA[:1], VerdictParser(rubric.MARK, [judged]), Reply(text))
        assert 0 <= marks["wit"] <= 3


@settings(max_examples=300)
@given(boxes)
def test_delimited_text_holds_no_verdict(text):
    for form in (pairwise._LETTER, rubric.MARK):
        assert not list(find_boxes(delimited({"answer": text}, form), form))
