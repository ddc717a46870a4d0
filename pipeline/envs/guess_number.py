"""The `guess-number` environment: find a number, told "Higher." or "Lower." after each guess."""

import re

from pydantic import Field, PositiveInt

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.episode import Episode
from rollmill.pipeline.envs.splits import shuffled_position, split_of
from rollmill.pipeline.envs.task import Split, Task, TaskKey
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.scoring.verdict import Reply, Verdict, after_thinking


class GuessSettings(EnvSettings):
    numbers: int = Field(default=7, ge=2, le=1000)
    """How many numbers the secret may be. `max_turns` is the number of guesses, by default 3."""
    max_turns: PositiveInt = 3


class Game(Episode):
    def __init__(self, secret: int, low: int, high: int, turns: int) -> None:
        self.secret, self.low, self.high, self.turns = secret, low, high, turns
        self.sensible = 0

    def step(self, reply: Reply) -> str | Verdict:
        found = re.findall(r"\d+", after_thinking(reply.text) or "")
        if len(found) != 1 or len(found[0]) > 9:
            return self.loss("answer")
        guess = int(found[0])
        self.sensible += self.low <= guess <= self.high
        if guess == self.secret:
            return Verdict(1.0, True, reward=2.0, given_answer=found[0])
        if guess < self.secret:
            self.low = max(self.low, guess + 1)
            return "Higher."
        self.high = min(self.high, guess - 1)
        return "Lower."

    def score(self, reply: Reply) -> Verdict:
        return self.loss("cut_off" if reply.cut_off else None)

    def loss(self, format_error: str | None) -> Verdict:
        """Its reward is the share of the turns whose guess could still have been right."""
        return Verdict(0.0, False, reward=self.sensible / self.turns, format_error=format_error)


class GuessNumber(Environment):
    Settings = GuessSettings
    settings: GuessSettings

    def __init__(self, settings: GuessSettings) -> None:
        super().__init__(settings)
        # A range is held out with all its secrets, so a prompt says nothing about which one it is.
        self._lows: dict[Split, list[int]] = {"train": [], "eval": []}
        for low in range(10, 93):
            self._lows[split_of(str(low), eval_share=0.25)].append(low)

    def size(self, split: Split) -> int:
        return len(self._lows[split]) * self.settings.numbers

    def task(self, key: TaskKey) -> Task:
        position = shuffled_position(key.index, self.size(key.split), key.seed, key.split)
        place, offset = divmod(position, self.settings.numbers)
        low = self._lows[key.split][place]
        high = low + self.settings.numbers - 1
        prompt = [{"role": "user", "content": f"Guess my number, from {low} to {high}."}]
        return Task(prompt, answer=str(low + offset), metadata={"low": low, "high": high})

    def episode(self, task: Task) -> Game:
        low, high = task.metadata["low"], task.metadata["high"]
        return Game(int(task.answer or ""), low, high, self.settings.max_turns)

    def demonstration(self, task: Task, prefill: str) -> list[str]:
        """Bisection."""
        game, replies = self.episode(task), []
        while True:
            replies.append(f"{prefill}{(game.low + game.high) // 2}.")
            if isinstance(game.step(Reply(replies[-1])), Verdict):
                return replies
