from types import SimpleNamespace

import pytest

from rollmill.pipeline.curriculum.filter import mark_group
from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.envs.infinite_math.environment import InfiniteMath
from rollmill.pipeline.envs.registry import settings_class
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.files import read_recipe, with_fields
from rollmill.pipeline.recipe.validation import validate_recipe
from rollmill.pipeline.scoring.math.verifier import MathVerifier
from rollmill.pipeline.scoring.verdict import Reply, Verdict

RIGHT = r"<think>Six.</think>\boxed{6}"
SIX = Task([], "6")


def recipe(fields=None, *, small=False):
    tree = with_fields(read_recipe("infinite-math", small=small), fields or {})
    return validate_recipe(tree, "infinite-math", settings_class)


@pytest.fixture(scope="module")
def env():
    made = InfiniteMath(recipe({"env.timeout_s": 60}).env)
    yield made
    made.close()


def boxed(env, gold, box):
    return env.score(Task([], gold), Reply(rf"<think>So.</think>\boxed{{{box}}}"))


@pytest.mark.parametrize(
    ("gold", "box"),
    [
        (r"\frac{1}{2}", r"\frac{1}{2}"),
        (r"\frac{1}{2}", "1/2"),
        (r"\frac{1}{2}", "0.5"),
        (r"-\frac{1}{2}", r"\dfrac{-1}{2}"),
        (r"\frac{7}{2}", r"3\frac{1}{2}"),
        ("5.0", "5"),
        ("5", "5.0"),
        ("-5", "x = -5"),
        ("156", r"12 \times 13 = 156"),
        ("12.5", r"\frac{25}{2}"),
        ("1234.5", r"\$1,234.50"),
        ("45", r"45^\circ"),
        ("45", r"45 \text{ cm}^2"),
        ("1011", "1011_2"),
        ("1011", "(1011)_2"),
        ("-3, 3", r"x = \pm 3"),
        (r"36\pi", r"36 \cdot \pi \approx 113.1"),
        ("2400", r"2 \times 1,200 = 2,400"),
        ("6", r"\gcd(12, 18) = 6"),
        (r"\frac{32}{3}\pi", r"\frac{32\pi}{3}"),
        (r"\frac{1}{3}\pi", r"\frac{\pi}{3}"),
        ("-3, 5", "5, -3"),
        ("-3, 5", r"x = 5 \text{ or } x = -3"),
        ("-3, 5", r"\lambda_1 = 5,\ \lambda_2 = -3"),
        (r"(\frac{1}{2}, -3)", r"\left( \frac{1}{2},\ -3 \right)"),
        ("(2, -3)", "(x, y) = (2, -3)"),
        ("(1, 2, -3)", r"\langle 1, 2, -3 \rangle"),
        ("3x^{2} - x + 1", "f'(x) = 1 - x + 3x^2"),
        ("-4", "-4 + 0i"),
        ("4i", "0 + 4i"),
        (r"\frac{1}{5} - \frac{2}{5}i", r"\frac{1}{5} - \frac{2i}{5}"),
        (r"\frac{1}{5} - \frac{2}{5}i", "0.2 - 0.4i"),
        (r"\{1, 4, 9\}", r"\{9,1,4\}"),
        ("XLII", r"\text{XLII}"),
        ("XLII", r"\mathrm{XLII}"),
        (
            r"\begin{pmatrix} 1 & -2 \\ -3 & 4 \end{pmatrix}",
            r"\begin{bmatrix}1&-2\\-3&4\end{bmatrix}",
        ),
    ],
)
def test_usual_ways_to_write_the_answer_pass(env, gold, box):
    assert boxed(env, gold, box).correct


@pytest.mark.parametrize(
    ("gold", "box"),
    [("2", r"2\pi"), (r"2\pi", "2"), ("12, 3", "1, 23"), ("(1, 2)", "(2, 1)"), ("CD", "DC")],
)
def test_near_misses_fail(env, gold, box):
    assert boxed(env, gold, box).correct is False


@pytest.mark.parametrize(
    ("gold", "box"),
    [
        ("156", r"12 \times 13"),
        ("156", "12(13)"),
        ("25", "12 + 13"),
        ("144", "12^2"),
        ("12", r"\sqrt{144}"),
        ("12", "144/12"),
        ("120", "5!"),
        ("156", r"12 \times 13 \approx 150"),
        ("(3, 5)", "x = 1 + 2, y = 5"),
        ("6", "9^{9^{9^9}}"),
        ("10", r"\binom{5}{2}"),
        (r"\frac{3}{8}", r"\frac{6}{16}"),
        (r"\frac{5}{6}", r"\frac12+\frac13"),
        ("x^{2} + 3x + 2", "(x + 1)(x + 2)"),
        ("5x + 1", "2x + 3x + 1"),
        ("2i", "(1 + i)^2"),
    ],
)
def test_an_answer_must_be_worked_out(env, gold, box):
    verdict = boxed(env, gold, box)
    assert (verdict.score, verdict.format_error) == (0.0, "not_worked_out")


@pytest.mark.parametrize(
    ("reply", "score", "reward"),
    [
        (Reply(RIGHT), 1, 1.4),
        (Reply("<think> \n</think>\\boxed{6}"), 1, 1.2),
        (Reply(r"\boxed{6}"), 1, 1.2),
        (Reply(r"<think>\boxed{9}</think>\boxed{5}, no: \boxed{6}"), 1, 1.4),
        (Reply(r"<think>\boxed{6}</think>\boxed{6}, no: \boxed{5}"), 0, -0.1),
        (Reply(r"<think>\boxed{6}</think>The answer is 6."), 0, -0.3),
        (Reply(r"<think>So.</think>\boxed{ }"), 0, -0.3),
        (Reply(r"<think>Perhaps \boxed{6}, but"), 0, -0.5),
        (Reply(""), 0, -0.5),
        (Reply(RIGHT, share_of_limit=0.6), 1, 1.4),
        (Reply(RIGHT, share_of_limit=0.8), 1, 0.9),
        (Reply(RIGHT, share_of_limit=1.3), 1, 0.4),
        (Reply(RIGHT.replace("6", "5"), share_of_limit=0.9), 0, -0.1),
        (Reply(RIGHT, cut_off=True, share_of_limit=1), 0, -0.1),
    ],
)
def test_the_reward_is_shaped_and_the_score_is_not(env, reply, score, reward):
    verdict = env.score(SIX, reply)
    assert (verdict.score, verdict.correct) == (score, bool(score))
    assert verdict.reward == pytest.approx(reward) == sum(verdict.reward_parts.values())
    assert (verdict.format_error == "cut_off") is reply.cut_off


def test_every_number_of_the_reward_is_a_field():
    numbers = {"right": 9, "wrong": -2, "thinking": 3, "box": 5, "length_penalty": 4}
    env = InfiniteMath(recipe({"env.reward": {**numbers, "length_penalty_from": 0.5}}).env)
    parts = env.score(SIX, Reply(RIGHT, share_of_limit=0.75)).reward_parts
    assert parts == {"answer": 9, "thinking": 3, "box": 5, "length": -2}
    assert env.score(SIX, Reply("")).reward == -2


def test_a_reward_that_prefers_wrong_answers_is_refused():
    with pytest.raises(InputError, match=r"env\.reward: right minus length_penalty"):
        recipe({"env.reward.length_penalty": 2})


def test_a_verifier_error_stays_an_error(env, monkeypatch):
    failure = Verdict.failed("verifier_error", "The worker died.")
    monkeypatch.setattr(MathVerifier, "check", lambda *_, **__: failure)
    verdict = env.score(SIX, Reply(RIGHT))
    assert (verdict.status, verdict.score, verdict.reward) == ("verifier_error", None, None)


@pytest.mark.parametrize(
    "prefill",
    ["", "<think>", "<think>\n", "<think></think>", "So: ", recipe(small=True).sampling.prefill],
)
def test_demonstrations_pass_and_start_with_the_prefill(env, prefill):
    for index in range(70):
        task = env.task(TaskKey(0, "train", index, index % 7 + 1))
        worked = env.demonstration(task, prefill)
        assert worked.startswith(prefill)
        assert env.score(task, Reply(worked)).correct


def test_the_prompt_asks_for_all_that_is_rewarded(env):
    [message] = env.task(TaskKey(0, "train", 0, 1)).prompt
    assert all(wanted in message["content"] for wanted in ("<think>", r"\boxed{}", "worked-out"))


def test_the_prefill_is_left_open(env, tiny_model):
    from rollmill.pipeline.models.chat_format import ChatFormat
    from rollmill.pipeline.models.identity import resolve_model
    from support.tiny_models import make_tokenizer

    full = recipe()
    chat = ChatFormat(resolve_model(str(tiny_model()), None), full.policy)
    prompt = chat.prompt(env.task(TaskKey(0, "train", 0, 1)).prompt, full.sampling.prefill)
    assert make_tokenizer().decode(prompt.token_ids).endswith("<|start|>assistant\n<think>")


def pass_rate_and_reason(verdicts):
    rows = [
        SimpleNamespace(**vars(verdict), score_kind="binary", drop_reason=None)
        for verdict in verdicts
    ]
    mark_group(rows, recipe().filter)
    return rows[0].pass_rate, rows[0].drop_reason


def test_a_group_is_kept_only_if_its_verdicts_differ(env):
    short, long, wrong, empty = (
        env.score(SIX, reply)
        for reply in (Reply(RIGHT), Reply(RIGHT, False, 0.9), Reply(r"\boxed{5}"), Reply(""))
    )
    assert pass_rate_and_reason([short, long] * 4) == (1, "no_signal")
    assert pass_rate_and_reason([wrong, empty] * 4) == (0, "no_signal")
    assert pass_rate_and_reason([short] * 7 + [wrong]) == (7 / 8, None)


def levels_after(pass_rates):
    ladder, path = Ladder(recipe().curriculum, InfiniteMath.levels), []
    for pass_rate in pass_rates:
        ladder.observe(ladder.level, pass_rate)
        path.append(ladder.level)
    return path


def test_each_promotion_takes_ten_groups_that_average_the_threshold():
    assert levels_after([1.0] * 20) == [1] * 9 + [2] * 10 + [3]
    assert levels_after([0.75] * 6 + [0.875] * 4)[-1] == 2
    assert levels_after([0.75] * 7 + [0.875] * 3)[-1] == 1


def test_the_ladder_never_goes_down_and_ends_at_seven():
    assert levels_after([1.0] * 10 + [0.0] * 50)[-1] == 2
    assert levels_after([1.0] * 100)[-1] == 7


def test_failed_requests_neither_help_nor_hinder_a_promotion():
    failed, _ = pass_rate_and_reason([Verdict.failed("request_failed", "503")] * 8)
    assert levels_after([1.0] * 9 + [failed] * 30 + [1.0]) == [1] * 39 + [2]
