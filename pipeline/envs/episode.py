"""The interface of an episode: the environment's side of one conversation."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from rollmill.pipeline.scoring.judges.client import JudgeClient
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import Message

StepResult = str | list[Message] | Verdict | None


class Episode:
    """Its answers must depend only on its task and the model's replies, so that it can be replayed.

    Each method may be `async`. A plain one runs in a thread, and may block.
    """

    tools: Sequence[Callable[..., Any]] = ()
    """Typed, documented functions or bound methods. One that returns a Verdict ends the episode."""
    has_state = True
    """If not, finished steps and tool calls are never run again: it reads only `reply.messages`."""
    judge_client: JudgeClient
    """Asks the models in the environment's `roles`. It is set before the first step."""

    def step(self, reply: Reply) -> StepResult | Awaitable[StepResult]:
        """Gets each reply that calls no tool, and gives the next user message or messages.

        A Verdict ends the episode. So does None, and the environment's `score` then gives it.
        """
        return None

    def score(self, reply: Reply) -> Verdict | Awaitable[Verdict | None] | None:
        """The verdict of an episode that a limit ended, after this reply.

        None leaves it to the environment's `score`. If there is none, the episode scores 0.
        """
        return None

    def close(self) -> Awaitable[None] | None:
        """Clean-up, however the episode ended."""
        return None
