"""The ten levels, and how a text and its letters are drawn."""

import random
import re
from functools import cache
from string import ascii_lowercase
from typing import Literal, Self

from english_words import get_english_words_set
from pydantic import PositiveInt, model_validator

from rollmill.pipeline.envs.splits import shuffled_position, split_of
from rollmill.pipeline.envs.task import Split, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import RecipeSection, Share

_RANDOM_TEXT_TRIES = 100_000


class Level(RecipeSection):
    length: tuple[PositiveInt, PositiveInt]
    several_chance: Share = 0.0
    several: tuple[PositiveInt, PositiveInt] = (2, 2)
    text: Literal["word", "random"] = "word"

    @model_validator(mode="after")
    def _ranges_are_in_order(self) -> Self:
        if self.length[0] > self.length[1] or not self.several[0] <= self.several[1] <= 26:
            raise ValueError("a range is [least, most], and there are only 26 letters")
        return self


LEVELS = [
    Level(length=(3, 8)),
    Level(length=(5, 12), several_chance=0.5, several=(2, 2)),
    Level(length=(8, 18), several_chance=0.6, several=(2, 3)),
    Level(length=(10, 25), several_chance=0.8, several=(3, 5)),
    Level(length=(15, 30), several_chance=0.9, several=(5, 8)),
    Level(length=(40, 80), several_chance=1, several=(8, 12), text="random"),
    Level(length=(80, 150), several_chance=1, several=(12, 20), text="random"),
    Level(length=(150, 250), several_chance=1, several=(18, 26), text="random"),
    Level(length=(250, 400), several_chance=1, several=(25, 26), text="random"),
    Level(length=(400, 500), several_chance=1, several=(26, 26), text="random"),
]


@cache
def _dictionary() -> str:
    """One text, in a tenth of the memory of a list."""
    return "\n".join(get_english_words_set(["web2"], lower=True))


@cache
def word_pool(length: tuple[int, int], split: Split, eval_share: float) -> list[str]:
    fitting = re.findall(f"(?m)^[a-z]{{{length[0]},{length[1]}}}$", _dictionary())
    return sorted(word for word in fitting if split_of(word, eval_share) == split)


def draw_text(level: Level, key: TaskKey, rng: random.Random, eval_share: float) -> str:
    if level.text == "word":
        if pool := word_pool(level.length, key.split, eval_share):
            return pool[shuffled_position(key.index, len(pool), key.seed, key.split, key.level)]
    else:
        for _ in range(_RANDOM_TEXT_TRIES):
            text = "".join(rng.choices(ascii_lowercase, k=rng.randint(*level.length)))
            if split_of(text, eval_share) == key.split:
                return text
    raise InputError(
        f"Level {key.level} has no {key.split} text of {level.length[0]} to {level.length[1]} "
        "letters: widen its length, or change env.eval_share."
    )


def draw_letters(
    level: Level, text: str, rng: random.Random, present_chance: tuple[float, float]
) -> list[str]:
    count = rng.randint(*level.several) if rng.random() < level.several_chance else 1
    chance = rng.uniform(*present_chance)
    present = sorted(set(text))
    absent = [letter for letter in ascii_lowercase if letter not in present]
    letters = []
    for _ in range(count):
        pool = (present or absent) if rng.random() < chance else (absent or present)
        letters.append(pool.pop(rng.randrange(len(pool))))
    return letters
