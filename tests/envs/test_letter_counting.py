import json
import random
from collections import Counter

import pytest
from english_words import get_english_words_set
from hypothesis import given
from hypothesis import strategies as st

from rollmill.pipeline.envs.letter_counting import LetterCounting, word_pool
from rollmill.pipeline.envs.splits import shuffled_position
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.scoring.verdict import Reply

# level: text length, chance of several letters, how many then
LEVELS = {
    1: ((3, 8), 0, ()),
    2: ((5, 12), 0.5, (2, 2)),
    3: ((8, 18), 0.6, (2, 3)),
    4: ((10, 25), 0.8, (3, 5)),
    5: ((15, 30), 0.9, (5, 8)),
    6: ((40, 80), 1, (8, 12)),
    7: ((80, 150), 1, (12, 20)),
    8: ((150, 250), 1, (18, 26)),
    9: ((250, 400), 1, (25, 26)),
    10: ((400, 500), 1, (26, 26)),
}
ONE, TWO = "1", '{"e": 4, "t": 2}'


def make_env(**settings):
    return LetterCounting(LetterCounting.Settings(name="letter-counting", **settings))


def tasks(level, count, *, seed=0, split="train", env=None):
    env = env or make_env()
    return [env.task(TaskKey(seed, split, index, level)) for index in range(count)]


def texts(*arguments, **options):
    return [task.metadata["text"] for task in tasks(*arguments, **options)]


def verdict(reply, gold, **settings):
    return make_env(**settings).score(Task([], gold), Reply(reply))


@pytest.mark.parametrize("level", LEVELS)
def test_each_level_has_its_lengths_and_letters(level):
    (shortest, longest), chance, several = LEVELS[level]
    sizes = Counter()
    for task in tasks(level, 400):
        text, letters = task.metadata["text"], task.metadata["letters"]
        assert shortest <= len(text) <= longest
        assert text.isascii() and text.isalpha() and text.islower()
        assert len(set(letters)) == len(letters)
        counts = {letter: Counter(text)[letter] for letter in letters}
        assert json.loads(task.answer) == (counts if len(letters) > 1 else counts[letters[0]])
        assert task.prompt[0]["content"].endswith(f"{', '.join(letters)}\nText: {text}")
        sizes[len(letters)] += 1
    assert 1 - sizes.pop(1, 0) / 400 == pytest.approx(chance, abs=0.07)
    assert set(sizes) == (set(range(several[0], several[1] + 1)) if several else set())


def test_a_letter_is_present_six_times_in_ten():
    present = [task.answer != "0" for task in tasks(1, 3000)]
    assert sum(present) / 3000 == pytest.approx(0.6, abs=0.03)


def test_tasks_depend_on_their_key_and_leave_the_global_random_state_alone():
    random.seed(1)
    state, first = random.getstate(), tasks(7, 20)
    assert random.getstate() == state
    random.seed(2)
    assert make_env().task(TaskKey(0, "train", 19, 7)) == first[19]


def test_a_task_is_the_same_in_every_release():
    assert tasks(3, 1)[0].metadata == {"text": "friendliness", "letters": ["n"]}


@pytest.mark.parametrize("level", [1, 7])
def test_nearby_seeds_give_other_tasks(level):
    assert len(set(texts(level, 200, seed=0)) & set(texts(level, 200, seed=1))) < 5


@pytest.mark.parametrize("length", [(3, 8), (15, 30)])
def test_a_twentieth_of_the_words_is_held_out(length):
    train, held_out = (set(word_pool(length, split, 0.05)) for split in ("train", "eval"))
    assert not train & held_out
    assert len(held_out) / len(train | held_out) == pytest.approx(0.05, abs=0.005)


def test_no_seed_moves_a_held_out_text_into_training():
    env = make_env(levels=[{"length": [2, 2], "text": "random"}])  # only 676 texts, so all recur
    train = {text for seed in range(3) for text in texts(1, 1000, seed=seed, env=env)}
    held_out = set(texts(1, 300, seed=7, split="eval", env=env))
    assert len(train) > 600 and len(held_out) > 15
    assert not train & held_out


def test_words_never_repeat_until_all_are_used_and_never_turn_into_random_strings():
    size = len(word_pool((15, 30), "eval", 0.05))
    drawn = texts(5, 2 * size, split="eval")
    assert len(set(drawn[:size])) == len(set(drawn[size:])) == size
    assert set(drawn) <= get_english_words_set(["web2"], lower=True)


def test_a_level_without_words_is_an_error():
    with pytest.raises(InputError, match="no train text of 90 to 99"):
        tasks(1, 1, env=make_env(levels=[{"length": [90, 99]}]))


@given(st.integers(1, 300), st.integers(0, 5))
def test_the_shuffle_visits_every_position_once(size, seed):
    assert sorted(shuffled_position(i, size, seed) for i in range(size)) == list(range(size))


@pytest.mark.parametrize("level", [1, 6])
def test_the_prompt_asks_for_thinking_exactly_when_the_scorer_wants_it(level):
    for thinking, wanted in (("required", True), ("optional", False)):
        env = make_env(thinking=thinking)
        [task] = tasks(level, 1, env=env)
        assert ("<think>" in task.prompt[0]["content"]) is wanted
        assert env.score(task, Reply(f"<answer>{task.answer}</answer>")).correct is not wanted


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        ("<think>a</think><answer>1</answer>", ONE),
        ("\n<THINK>a</Think>\n\n<Answer> 1\n</ANSWER>\n", ONE),
        ("<think>I must write <answer>7</answer></think><answer>1</answer>", ONE),
        ('<think></think><answer>{"t":2,\n"e":4}</answer>', TWO),
    ],
)
def test_right_replies(reply, gold):
    result = verdict(reply, gold)
    assert (result.score, result.correct, result.format_error) == (1.0, True, None)


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("", "think"),
        ("<answer>1</answer>", "think"),
        ("<think>a<answer>1</answer>", "think"),
        ("<think>a</think><think>b</think><answer>1</answer>", "think"),
        ("<answer>1</answer><think>a</think>", "think"),
        ("Sure! <think>a</think><answer>1</answer>", "think"),
        ("<think><answer>1</answer></think>", "answer"),
        ("<think>a</think>1", "answer"),
        ("<think>a</think><answer>1", "answer"),
        ("<think>a</think><answer>1</answer><answer>1</answer>", "answer"),
        ("<think>a</think><answer>1</answer> or 2", "answer"),
        ("<think>a</think><answer>2</answer>", None),
    ],
)
def test_format_errors_are_told_from_wrong_counts(reply, fault):
    result = verdict(reply, ONE)
    assert (result.score, result.correct, result.format_error) == (0.0, False, fault)


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        *[(text, ONE) for text in ("true", "1.0", "one", "١", "+1", '"1"', "[1]", '{"e": 1}', "")],
        ("1" * 5000, ONE),
        ('{"e": true, "t": false}', '{"e": 1, "t": 0}'),
        ('{"e": 4.0, "t": 2}', TWO),
        ('{"e": "4", "t": "2"}', TWO),
        ('{"e": 4}', TWO),
        ('{"e": 4, "t": 2, "a": 0}', TWO),
        ('{"e": 3, "e": 4, "t": 2}', TWO),
        ('{"e":' * 1900, TWO),
        ("6", TWO),
    ],
    ids=lambda text: text[:24],
)
def test_only_whole_numbers_for_exactly_the_letters_asked_are_an_answer(answer, gold):
    result = verdict(f"<think>a</think><answer>{answer}</answer>", gold)
    assert (result.score, result.format_error) == (0.0, "answer")


def test_a_cut_off_reply_gets_nothing():
    reply = Reply("<think>a</think><answer>1</answer>", cut_off=True)
    result = make_env().score(Task([], ONE), reply)
    assert (result.score, result.format_error) == (0.0, "cut_off")


@given(st.lists(st.sampled_from(["<think>", "</think>", "<answer>", "</answer>", "1", "{", " "])))
def test_a_reply_passes_only_if_it_ends_with_the_answer(pieces):
    reply = "".join(pieces)
    if verdict(reply, ONE, thinking="optional").correct:
        assert reply.replace(" ", "").endswith("<answer>1</answer>")


@pytest.mark.parametrize(
    ("thinking", "prefill"),
    [
        ("required", ""),
        ("required", "<think>"),
        ("optional", "<answer>"),
        ("optional", "<think>\n"),
    ],
)
def test_demonstrations_pass_and_start_with_the_prefill(thinking, prefill):
    env = make_env(thinking=thinking)
    for level in LEVELS:
        for task in tasks(level, 5, env=env):
            worked = env.demonstration(task, prefill)
            assert worked.startswith(prefill)
            assert env.score(task, Reply(worked)).correct
