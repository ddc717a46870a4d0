from collections import defaultdict

import pytest

from rollmill import Reply, Task, TaskKey, Verdict
from rollmill.pipeline.envs.guess_number import GuessNumber, GuessSettings


def environment(**settings):
    return GuessNumber(GuessSettings(name="guess-number", **settings))


def all_tasks(env, split, seed=0):
    return [env.task(TaskKey(seed, split, index)) for index in range(env.size(split))]


def game(secret):
    return environment().episode(Task("", secret, metadata={"low": 40, "high": 46}))


def test_the_answers_lead_to_the_secret():
    playing = game(44)
    assert playing.step(Reply("Is it 43?")) == "Higher."
    assert playing.step(Reply("<think>44, 45 or 46.</think>45")) == "Lower."
    verdict = playing.step(Reply("44"))
    assert (verdict.score, verdict.correct, verdict.given_answer) == (1, True, "44")


@pytest.mark.parametrize("text", ["", "40 41 42 43 44", "44.5", "<think>44", "4" * 5000])
def test_a_reply_without_one_number_loses(text):
    verdict = game(44).step(Reply(text))
    assert (verdict.score, verdict.correct, verdict.format_error) == (0, False, "answer")


def test_a_reply_that_was_cut_off_loses():
    verdict = game(44).score(Reply("44", cut_off=True))
    assert (verdict.score, verdict.format_error) == (0, "cut_off")


def test_a_loss_is_rewarded_for_guesses_that_heed_the_answers():
    def loss(*guesses):
        playing = game(46)
        assert [playing.step(Reply(str(guess))) for guess in guesses] == ["Higher."] * 3
        return playing.score(Reply(str(guesses[-1])))

    losses = [loss(7, 8, 9), loss(43, 43, 41), loss(43, 41, 44), loss(43, 44, 45)]
    assert {verdict.score for verdict in losses} == {0}
    rewards = [verdict.reward for verdict in [*losses, game(46).step(Reply("46"))]]
    assert rewards == sorted(set(rewards))


@pytest.mark.parametrize("split", ["train", "eval"])
def test_a_prompt_has_each_of_its_secrets_once(split):
    secrets = defaultdict(list)
    for task in all_tasks(environment(), split):
        secrets[task.prompt[0]["content"]].append(int(task.answer))
    assert len(secrets) > 10
    for prompt, found in secrets.items():
        low = min(found)
        assert sorted(found) == list(range(low, low + 7))
        assert prompt == f"Guess my number, from {low} to {low + 6}."


def test_no_seed_trains_on_a_held_out_range():
    trained = {task.prompt_hash for task in all_tasks(environment(), "train", seed=1)}
    assert not trained & {task.prompt_hash for task in all_tasks(environment(), "eval", seed=2)}


@pytest.mark.parametrize(("numbers", "turns"), [(7, 3), (127, 7)])
def test_the_demonstration_wins_within_the_recipes_turns(numbers, turns):
    env = environment(numbers=numbers, max_turns=turns)
    for task in all_tasks(env, "eval"):
        replies, playing = env.demonstration(task, "It is "), env.episode(task)
        *answers, verdict = (playing.step(Reply(reply)) for reply in replies)
        assert len(replies) <= turns and all(reply.startswith("It is ") for reply in replies)
        assert all(isinstance(answer, str) for answer in answers)
        assert isinstance(verdict, Verdict) and verdict.correct
