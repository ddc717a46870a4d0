import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.envs.text_arena import TextArena, TextArenaSettings
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from support.runs import read

pytest.importorskip("textarena", reason="the textarena extra is not installed")


def arena(game, **settings):
    return TextArena(TextArenaSettings(name="textarena", game=game, **settings))


def first_game(env):
    return env.episode(env.task(TaskKey(0, "train", 0)))


def bisects(prompt, rng):
    low, high = 1, 20
    for hint in re.findall(r"The target number is (\w+)", prompt):
        guess = (low + high) // 2
        low, high = (guess + 1, high) if hint == "higher" else (low, guess - 1)
    return f"<think>[99]</think>{(low + high) // 2}"


def test_a_game_is_played_to_a_win_and_says_only_what_is_new(cli, server):
    server.reply = bisects
    policy = ["--engine", "openai", "--model", "scripted", "--base-url", server.url]
    game = ["--set", "env.game=GuessTheNumber-v0", "--groups", 4, "--group-size", 2]
    cli("generate", "textarena", *policy, *game, "--out", "run")
    rows = read("run")
    assert {(row["score"], row["correct"], row["stop_reason"]) for row in rows} == {
        (1, True, "done")
    }
    hints = {turn["content"] for row in rows for turn in row["messages"][2::2]}
    assert hints == {"The target number is higher.", "The target number is lower."}
    cli("rescore", "run", "--out", "again")
    assert [row["score"] for row in read("again")] == [1] * 8


def test_games_at_once_have_their_own_chance_and_leave_everyone_elses(capsys):
    env, before = arena("2048-v0"), random.getstate()
    tasks = [env.task(TaskKey(0, "train", index)) for index in range(4)]
    moves = [Reply(move) for move in ("[Up]", "[Left]", "[Down]", "[Right]") * 4]
    alone = [list(map(env.episode(task).step, moves)) for task in tasks]
    games = list(map(env.episode, tasks))
    with ThreadPoolExecutor(4) as pool:
        in_turn = [list(pool.map(lambda game, move=move: game.step(move), games)) for move in moves]
    assert [list(own) for own in zip(*in_turn, strict=True)] == alone
    assert alone[0] != alone[1] and random.getstate() == before
    first_game(arena("LogicPuzzle-v0")).step(Reply("?"))  # it prints
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("game", "secret"),
    [
        ("GuessTheNumber-v0", lambda game: game.game_number),
        ("LogicPuzzle-v0", lambda game: tuple(game.clues)),
    ],
)
def test_held_out_games_are_other_games_and_not_just_other_seeds(game, secret):
    env = arena(game)
    train, held_out = (
        {secret(env.episode(env.task(TaskKey(0, split, index)))._game) for index in range(count)}
        for split, count in (("train", 60), ("eval", 15))
    )
    assert len(train) > 10 and held_out and not train & held_out


def test_a_game_with_one_start_cannot_hold_any_out():
    with pytest.raises(InputError, match="too few different starts"):
        [arena("TowerOfHanoi-v0").task(TaskKey(0, split, 0)) for split in ("train", "eval")]
    assert "Hanoi" in first_game(arena("TowerOfHanoi-v0", eval_share=0)).opening


def test_invalid_moves_earn_nothing_and_a_limit_pays_as_a_forfeit_does():
    env = arena("Countdown-v0", eval_share=0)  # its untouched board has progress
    idle = first_game(env)
    assert "Invalid action format" in idle.step(Reply("?"))
    verdict = idle.step(Reply("?"))
    assert (verdict.score, verdict.format_error) == (0, "no_valid_move")
    forfeits, is_stopped = first_game(env), first_game(env)
    assert forfeits.step(Reply("[0 2 *]")) == is_stopped.step(Reply("[0 2 *]"))
    forfeits.step(Reply("?"))
    verdict = forfeits.step(Reply("?"))
    assert isinstance(verdict, Verdict) and 0 < verdict.score < 1 and verdict.correct is False
    assert is_stopped.score(Reply("[0 2 *]")).score == verdict.score


@pytest.mark.parametrize(
    ("game", "settings", "reason"),
    [
        ("Chess-v0", {}, "several players"),
        ("Wordle-v0", {}, "downloads a word list"),
        ("TwentyQuestions-v0", {}, "another model"),
        ("Bandit-v0", {}, "cannot be won"),
        ("Mastermind", {}, "Did you mean Mastermind-v0"),
        ("Mastermind-v0", {"config": {"colours": 3}}, "refused env.config.*colours"),
    ],
)
def test_what_cannot_be_played_is_refused_with_the_reason(game, settings, reason):
    with pytest.raises(InputError, match=reason):
        arena(game, **settings)
