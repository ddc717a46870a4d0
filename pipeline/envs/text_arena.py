"""The `textarena` environment: that library's games for one player."""

import dataclasses
import difflib
import importlib
import json
import random
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue, PositiveInt

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.episode import Episode
from rollmill.pipeline.envs.splits import split_of
from rollmill.pipeline.envs.task import Split, Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.scoring.judges.prompts import visible_answer
from rollmill.pipeline.scoring.verdict import Reply, Verdict

_TRIES = 1000
_MOST_INVALID_MOVES = 10
# By what a game's source says, since some download their word lists as they are imported.
_REFUSED = {
    r"\bbabyai\b": "it needs packages that TextArena does not install",
    r"(?s)\A(?!.*SinglePlayerState)": "it is for several players",
    r"class BanditEnv": "it cannot be won, and pays more for a worse choice",
    r"OpenRouter": "it asks another model, over the network",
    r"nltk|EnglishDictionary": "it downloads a word list",
}
_FULL_MARKS = {"Klondike": 52, "Set": 20}  # the others pay 1 for a win

_generator: ContextVar[random.Random] = ContextVar("generator")


class TextArenaSettings(EnvSettings):
    max_turns: PositiveInt = 100
    game: str
    """TextArena's id of the game, such as `Mastermind-v0`."""
    config: dict[str, JsonValue] = {}
    """The game's own settings."""
    eval_share: float = Field(default=0.2, ge=0, lt=1)
    """The share of the starting positions that is held out."""


class TextArena(Environment):
    Settings = TextArenaSettings
    settings: TextArenaSettings
    score_kind = "graded"

    def __init__(self, settings: TextArenaSettings) -> None:
        super().__init__(settings)
        self._name = _load(settings.game)
        try:
            _ArenaGame(settings, self._name, 0)
        except (ValueError, TypeError, AssertionError) as error:
            raise InputError(f"{settings.game} refused env.config: {error}") from error

    def task(self, key: TaskKey) -> Task:
        if self.size(key.split) == 0:
            raise InputError("No game is left for evaluation, as env.eval_share is 0.")
        rng = key.rng()
        for _ in range(_TRIES):
            game = _ArenaGame(self.settings, self._name, seed := rng.randrange(2**31))
            # Many seeds give one game, so the split is by what is played.
            start = game.start_hash()
            if split_of(start, self.settings.eval_share) == key.split:
                prompt = [{"role": "user", "content": game.opening}]
                return Task(prompt, id=start, payload={"seed": seed})
        raise InputError(
            f"{self.settings.game} has too few different starts to hold some out, as `run` and "
            "`evaluate` must. For `generate`, set env.eval_share to 0."
        )

    def split_key(self, task: Task) -> str:
        return str(task.id)

    def size(self, split: Split) -> int | None:
        return 0 if split == "eval" and not self.settings.eval_share else None

    def episode(self, task: Task) -> Episode:
        return _ArenaGame(self.settings, self._name, (task.payload or {})["seed"])

    def format_advice(self, format_error: str) -> str:
        if format_error == "no_valid_move":
            return "The model does not follow the game's rules: try a larger one, or another game."
        return super().format_advice(format_error)


class _ArenaGame(Episode):
    def __init__(self, settings: TextArenaSettings, name: str, seed: int) -> None:
        import textarena

        self._name, self._seed, self._random = name, seed, random.Random(seed)
        self._has_moved = self._is_invalid = False
        with self._own_chance():
            self._game: Any = textarena.make(settings.game, **settings.config)
            self._game.reset(num_players=1, seed=seed)
        self._state = self._game.state
        self._state.set_invalid_move = self._on_invalid_move
        self.opening = self._news()

    def start_hash(self) -> str:
        """Of the starting position, with what the player cannot see."""
        if self._name == "Minesweeper":  # its mines are laid after the first move
            return stable_hash(self._seed)
        if self._name == "LogicPuzzle":  # one puzzle has many layouts
            return stable_hash(self._game.clues)
        hidden = json.dumps(self._state.game_state, default=lambda _: None)
        return stable_hash(self.opening, hidden)

    def step(self, reply: Reply) -> str | Verdict:
        if reply.cut_off:
            return self.score(reply)
        is_over = self._move(visible_answer(reply))
        self._has_moved |= not self._is_invalid
        return self._verdict() if is_over else self._news() or "Your move."

    def score(self, reply: Reply) -> Verdict:
        """A limit counts as a forfeit, or it would pay to forfeit just before one."""
        if reply.cut_off and not self._has_moved:
            return Verdict(0.0, False, format_error="cut_off")
        if not any(self._move("") for _ in range(_MOST_INVALID_MOVES)):
            return Verdict(0.0, False)
        return dataclasses.replace(self._verdict(), given_answer=None)

    def _move(self, action: str) -> bool:
        """Whether the game is over."""
        self._is_invalid = False
        with self._own_chance():
            return bool(self._game.step(action)[0])

    def _on_invalid_move(self, reason: Any, reward: Any = -1.0) -> None:
        if isinstance(reward, str):  # several games give the two in the wrong order
            reason, reward = reward, reason
        self._is_invalid = True
        type(self._state).set_invalid_move(self._state, reason, reward)

    def _verdict(self) -> Verdict:
        """The game's own measure of progress, which an untouched board may have too."""
        reason = str(self._state.game_info[0]["reason"])[:200]
        if not self._has_moved:
            return Verdict(0.0, False, given_answer=reason, format_error="no_valid_move")
        score = min(1.0, max(0.0, self._state.rewards[0] / _FULL_MARKS.get(self._name, 1)))
        return Verdict(score, score == 1 and not self._is_invalid, given_answer=reason)

    def _news(self) -> str:
        """From the state, since the library's wrappers repeat the whole history."""
        return "\n\n".join(
            text.strip()
            for _, text, kind in self._state.get_current_player_observation()
            # Some games note the player's own move with the player's number for its text.
            if isinstance(text, str) and kind.name != "PLAYER_ACTION"
        )

    @contextmanager
    def _own_chance(self) -> Iterator[None]:
        token = _generator.set(self._random)
        try:
            yield
        finally:
            _generator.reset(token)


class _GamesRandom:
    """Stands in for `random` in the games' modules: the generator of the game that is moving."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_generator.get(random), name, None) or getattr(random, name)


def _games_print(*values: object, **options: Any) -> None:
    """Standard output is for a command's results."""
    if _generator.get(None) is None:
        print(*values, **options)


def _load(game: str) -> str:
    """Imports the game, if it can be played here, and gives the name of its package."""
    try:
        with warnings.catch_warnings():  # it would switch off the warning about unverified TLS
            import textarena
            from textarena.envs.registration import ENV_REGISTRY
    except ImportError:
        raise InputError(
            "This environment needs an extra. In rollmill's checkout: pip install '.[textarena]'"
        ) from None
    if game not in ENV_REGISTRY:
        nearest = difflib.get_close_matches(game, ENV_REGISTRY, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InputError(f"TextArena has no game '{game}'.{hint}")
    module = str(ENV_REGISTRY[game].entry_point).partition(":")[0]
    package = module.rpartition(".")[0]
    try:
        file = Path(textarena.__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py")
        for sign, reason in _REFUSED.items():
            if re.search(sign, file.read_text("utf-8")):
                raise InputError(f"{game} cannot be used: {reason}.")
        importlib.import_module(module)
    except (OSError, SyntaxError, ImportError) as error:
        raise InputError(f"{game} cannot be used: TextArena fails to load it: {error}") from error
    # The games seed and draw from the global generator, which all threads share.
    for own_name, own in sys.modules.copy().items():
        if own_name == "textarena.core" or own_name.startswith(f"{package}."):
            vars(own)["print"] = _games_print
            if vars(own).get("random") is random:
                vars(own)["random"] = _GamesRandom()
    return package.rpartition(".")[2]
