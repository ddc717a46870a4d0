import random
import re

import pytest

from rollmill.pipeline.envs.infinite_math.environment import InfiniteMath
from rollmill.pipeline.envs.infinite_math.levels import LEVELS, draw_problem
from rollmill.pipeline.envs.splits import split_of
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.scoring.verdict import Reply

KINDS = [kind for kinds in LEVELS.values() for kind in kinds]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


@pytest.fixture(scope="module")
def env():
    made = InfiniteMath(InfiniteMath.Settings(name="infinite-math", timeout_s=60))
    yield made
    made.close()


def problems(kind, count):
    return [kind(random.Random(seed)) for seed in range(count)]


def passes(env, problem, box):
    verdict = env.score(Task([], problem.answer), Reply(rf"<think>So.</think>\boxed{{{box}}}"))
    assert verdict.status == "ok", (problem, box, verdict)
    return verdict.correct


def changed(answer):
    """Each number in turn made larger, and the signs or the order of letters changed."""
    for number in re.finditer(r"\d+", answer):
        yield f"{answer[: number.start()]}{int(number[0]) + 1}{answer[number.end() :]}"
    if "-" in answer:
        yield answer.replace("-", "+", 1)
    if not re.search(r"\d", answer):
        yield f"2{answer}"
    if answer.isalpha() and answer != answer[::-1]:
        yield answer[::-1]


def test_every_level_has_eleven_kinds_or_more_of_its_own():
    assert list(LEVELS) == list(range(1, InfiniteMath.levels + 1)) == [1, 2, 3, 4, 5, 6, 7]
    assert min(map(len, LEVELS.values())) >= 11
    assert len({kind.__name__ for kind in KINDS}) == len(KINDS)


@every_kind
def test_the_gold_answer_passes(env, kind):
    for problem in problems(kind, 100):
        assert passes(env, problem, problem.answer), problem
    for problem in problems(kind, 10):  # spelled otherwise, so that equal text is not enough
        respelled = problem.answer.replace(r"\frac", r"\dfrac").replace(", ", ",")
        assert passes(env, problem, rf"\displaystyle {respelled}"), problem


@every_kind
def test_a_changed_gold_answer_fails(env, kind):
    for problem in problems(kind, 8):
        for wrong in changed(problem.answer):
            assert not passes(env, problem, wrong), (problem, wrong)


@every_kind
def test_a_formula_copied_from_the_problem_is_no_answer(env, kind):
    for problem in problems(kind, 5):
        for formula in re.findall(r"\$([^$=]*\d[^$=]*)\$", problem.text):
            assert formula == problem.answer or not passes(env, problem, formula), problem


@every_kind
def test_a_seed_gives_one_problem_and_a_text_has_one_answer(kind):
    state, drawn = random.getstate(), problems(kind, 600)
    assert random.getstate() == state
    assert problems(kind, 50) == drawn[:50]
    assert len(set(drawn)) == len({problem.text for problem in drawn}) >= 150
    sides = [split_of(text, 0.05) for text in {problem.text for problem in drawn}]
    assert 3 <= sides.count("eval") < sides.count("train")


@pytest.mark.parametrize("level", LEVELS)
def test_both_splits_have_every_kind_and_no_seed_mixes_them(env, level):
    train, held_out = (
        [env.task(TaskKey(index % 5, split, index, level)) for index in range(count)]
        for split, count in (("train", 2000), ("eval", 200))
    )
    for tasks in (train, held_out):
        assert {task.metadata["kind"] for task in tasks} == {k.__name__ for k in LEVELS[level]}
        assert {task.level for task in tasks} == {level}
    assert not {task.prompt_hash for task in train} & {task.prompt_hash for task in held_out}
    assert env.task(TaskKey(2, "eval", 7, level)) == held_out[7]
    assert env.task(TaskKey(3, "eval", 7, level)) != held_out[7]


def test_a_share_that_holds_out_nothing_is_an_error():
    with pytest.raises(InputError, match=r"No square problem.*env\.eval_share"):
        draw_problem(LEVELS[1][8], random.Random(0), "eval", 1e-9)
