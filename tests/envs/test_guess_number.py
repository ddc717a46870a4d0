import re

import pytest

from rollmill import Reply, TaskKey, Verdict
from rollmill.pipeline.envs.guess_number import Game, GuessNumber, GuessSettings

HIGHER, LOWER = "Try a higher number.", "Try a lower number."


def environment(**settings):
    return GuessNumber(GuessSettings(name="guess-number", **settings))


def tasks(env, split, count, seed=0):
    return [env.task(TaskKey(seed, split, index)) for index in range(count)]


def game(secret):
    return Game([11, 22, 33, 44, 55, 66, 77], secret, turns=3)


def test_the_answers_lead_to_the_secret():
    playing = game(55)
    assert playing.step(Reply("Is it 44?")) == HIGHER
    assert playing.step(Reply("<think>55, 66 or 77.</think>66")) == LOWER
    verdict = playing.step(Reply("55"))
    assert (verdict.score, verdict.correct, verdict.given_answer) == (1, True, "55")


@pytest.mark.parametrize("text", ["", "11 22 33 44", "44.5", "<think>44", "4" * 5000])
def test_a_reply_without_one_number_loses(text):
    verdict = game(44).step(Reply(text))
    assert (verdict.score, verdict.correct, verdict.format_error) == (0, False, "answer")


def test_a_reply_that_was_cut_off_loses():
    verdict = game(44).step(Reply("44", cut_off=True))
    assert (verdict.score, verdict.format_error) == (0, "cut_off")


def test_a_loss_is_rewarded_for_guesses_that_heed_the_answers():
    def loss(*guesses):
        playing = game(77)
        assert [playing.step(Reply(str(guess))) for guess in guesses] == [HIGHER] * 3
        return playing.score(Reply(str(guesses[-1])))

    losses = [loss(12, 23, 34), loss(44, 44, 22), loss(44, 22, 55), loss(44, 55, 66)]
    assert {verdict.score for verdict in losses} == {0}
    assert [verdict.reward for verdict in losses] == pytest.approx([0, 1 / 4, 3 / 8, 5 / 8])


@pytest.mark.parametrize(("second", "reward"), [("66", 1), ("55", 7 / 8), ("22", 5 / 8)])
def test_a_win_is_rewarded_less_for_a_guess_that_rules_out_fewer(second, reward):
    playing = game(77)
    *_, verdict = (playing.step(Reply(guess)) for guess in ("44", second, "77"))
    assert (verdict.score, verdict.reward) == (1, pytest.approx(reward))


def test_an_early_win_loses_nothing_for_its_unused_turns():
    assert [game(n).step(Reply(str(n))).reward for n in (44, 11)] == [1, 13 / 16]


@pytest.mark.parametrize("split", ["train", "eval"])
def test_a_prompt_comes_once_with_each_of_its_secrets(split):
    secrets = {}
    for task in tasks(environment(), split, 70):
        secrets.setdefault(task.prompt[0]["content"], []).append(task.answer)
    assert len(secrets) == 10
    assert all(re.findall(r"\d+", prompt) == found for prompt, found in secrets.items())


def test_no_seed_trains_on_a_held_out_list():
    env = environment(numbers=2)  # so few lists that they would meet by chance
    trained = {task.prompt_hash for task in tasks(env, "train", 1000, seed=1)}
    assert not trained & {task.prompt_hash for task in tasks(env, "eval", 200, seed=2)}


@pytest.mark.parametrize(("numbers", "turns"), [(7, 3), (31, 5)])
def test_the_demonstration_wins_within_the_recipes_turns(numbers, turns):
    env = environment(numbers=numbers, max_turns=turns)
    for task in tasks(env, "eval", numbers):
        replies, playing = env.demonstration(task, "It is "), env.episode(task)
        *answers, verdict = (playing.step(Reply(reply)) for reply in replies)
        assert len(replies) <= turns and all(reply.startswith("It is ") for reply in replies)
        assert set(answers) <= {HIGHER, LOWER}
        assert isinstance(verdict, Verdict) and verdict.correct
