"""The `guess-number` environment: find a secret among some numbers, told "higher" or "lower"."""

import re
from dataclasses import replace

from pydantic import Field, PositiveInt

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.episode import Episode
from rollmill.pipeline.envs.splits import split_of
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.scoring.verdict import Reply, Verdict, after_thinking


class GuessSettings(EnvSettings):
    numbers: int = Field(default=7, ge=2, le=63)
    """How many numbers the prompt lists. `max_turns`, by default 3, is the number of guesses."""
    max_turns: PositiveInt = 3


class Game(Episode):
    def __init__(self, numbers: list[int], secret: int, turns: int) -> None:
        self.possible, self.secret, self.turns = numbers, secret, turns
        # How evenly each guess split the possible numbers. It shapes the reward, never the score.
        self.splits: list[float] = []

    def step(self, reply: Reply) -> str | Verdict:
        found = re.findall(r"\d{1,9}", after_thinking(reply.text) or "")
        if reply.cut_off or len(found) != 1:
            return self.loss("cut_off" if reply.cut_off else "answer")
        guess = int(found[0])
        self.splits.append(self.evenness(guess))
        if guess == self.secret:
            unused = self.turns - len(self.splits)
            reward = (1 + sum(self.splits) + unused) / (1 + self.turns)
            return Verdict(1.0, correct=True, reward=reward, given_answer=found[0])
        if guess < self.secret:
            self.possible = [number for number in self.possible if number > guess]
            return "Try a higher number."
        self.possible = [number for number in self.possible if number < guess]
        return "Try a lower number."

    def evenness(self, guess: int) -> float:
        """What it is sure to rule out, over the most that any guess is."""
        if guess not in self.possible:
            return 0.0
        place, count = self.possible.index(guess), len(self.possible)
        return min(place + 1, count - place) / ((count + 1) // 2)

    def score(self, reply: Reply) -> Verdict:
        """The turns have run out."""
        return self.loss()

    def loss(self, format_error: str | None = None) -> Verdict:
        reward = sum(self.splits) / (1 + self.turns)
        return Verdict(0.0, correct=False, reward=reward, format_error=format_error)


class GuessNumber(Environment):
    Settings = GuessSettings
    settings: GuessSettings

    def task(self, key: TaskKey) -> Task:
        # A list comes once with each of its secrets, so the prompt cannot give the secret away.
        list_index, place = divmod(key.index, self.settings.numbers)
        rng = replace(key, index=list_index).rng()
        while True:
            numbers = sorted(rng.sample(range(10, 100), self.settings.numbers))
            listed = ", ".join(map(str, numbers))
            if split_of(listed, eval_share=0.1) == key.split:
                break
        prompt = [{"role": "user", "content": f"Guess my number: {listed}."}]
        return Task(prompt, answer=str(numbers[place]), metadata={"numbers": numbers})

    def episode(self, task: Task) -> Game:
        return Game(task.metadata["numbers"], int(task.answer or ""), self.settings.max_turns)

    def demonstration(self, task: Task, prefill: str) -> list[str]:
        """Bisection."""
        game, replies = self.episode(task), []
        while True:
            replies.append(f"{prefill}{game.possible[len(game.possible) // 2]}.")
            if isinstance(game.step(Reply(replies[-1])), Verdict):
                return replies
