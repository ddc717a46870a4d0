"""Runs one episode: the model's replies and the environment's answers, in turn, to its end.

Replies that the transcript holds already are not sampled, and the environment answers them again
only where it has state to rebuild. A resume, `rescore` and a demonstration are all such replays.
"""

import asyncio
import copy
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from rollmill.pipeline.engines.base import Sample
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.episode import Episode
from rollmill.pipeline.envs.episode_calls import (
    CallTimeoutError,
    ModelWaits,
    UserCall,
    episode_thread,
)
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.tools.toolbox import Toolbox
from rollmill.pipeline.envs.user_code import describe_failure, has_own
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.rollouts.group import UNANSWERED
from rollmill.pipeline.rollouts.scorer import checked_verdict, first_cause, last_reply
from rollmill.pipeline.rollouts.transcript import (
    Ending,
    EpisodeJournal,
    Observation,
    Transcript,
    Turn,
)
from rollmill.pipeline.scoring.judges.client import (
    JudgeClient,
    JudgeRequest,
    NoAnswerError,
    gather_or_cancel,
)
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.pipeline.text import shortened, storable
from rollmill.schemas.records import Message, StopReason, ToolCall

log = logging.getLogger(__name__)

_T = TypeVar("_T")


class ReplayDivergedError(Exception):
    """The environment answers a stored reply otherwise than it did."""


class _EpisodeError(Exception):
    """The environment failed. The message is fit for a row's `error`."""


@dataclass
class Conversation:
    """An episode so far, as the next request needs it."""

    messages: list[Message]
    token_ids: list[int] = field(default_factory=list)
    """To the end of the last reply. Empty on a chat endpoint."""
    turns: int = 0
    sampled_tokens: int = 0
    tool_calls: int = 0
    seconds: float = 0.0
    """In tools and steps."""

    def add_reply(self, sample: Sample) -> None:
        self.messages.append(sample.message())
        self.token_ids += sample.prompt_token_ids or ()
        self.token_ids += sample.completion_token_ids or ()
        self.turns += 1
        self.sampled_tokens += sample.reply_tokens()
        self.tool_calls += len(sample.tool_calls)

    def add_observations(self, turn: Turn) -> None:
        self.messages += turn.answers()
        self.seconds += sum(own.seconds for own in turn.observations.values())


@dataclass(frozen=True)
class _UntimedJudgeClient:
    client: JudgeClient
    waits: ModelWaits

    @property
    def reads_probabilities(self) -> bool:
        return self.client.reads_probabilities

    async def ask(self, request: JudgeRequest, read: Callable[[Reply], _T]) -> _T:
        with self.waits.waiting():
            return await self.client.ask(request, read)


@dataclass
class EpisodeRunner:
    env: Environment
    task: Task
    prompt: list[Message]
    transcript: Transcript
    max_tokens: int
    """Of one reply."""
    judge_client: JudgeClient
    sample: Callable[[Conversation, Transcript], Awaitable[Sample]] | None = None
    """Without it, the transcript's replies are all that there are, and no limit is applied."""
    journal: EpisodeJournal | None = None
    resample: Callable[[Conversation, Transcript], Awaitable[None]] | None = None
    """Replaces the transcript's last turn, as long as `env.schema` rejects it."""
    stored_stop_reason: str | None = None
    """Without `sample`: how the episode had ended, if it has been run before."""

    _episode: Episode | None = field(default=None, init=False)
    _toolbox: Toolbox | None = field(default=None, init=False)
    _has_state: bool = field(default=True, init=False)
    _last_call_s: float = field(default=0.0, init=False)

    async def run(self) -> Ending:
        """Completes the transcript, or raises ReplayDivergedError."""
        if self.transcript.ending is None and self.env.has_episodes:
            with episode_thread() as waits:
                self.judge_client = _UntimedJudgeClient(self.judge_client, waits)
                self.transcript.ending = await self._open_and_play()
        elif self.transcript.ending is None:
            self.transcript.ending = await self._open_and_play()
        return self.transcript.ending

    async def _open_and_play(self) -> Ending:
        try:
            await self._uninterrupted(self._open())
            ending = await self._play()
            if self.journal and ending.stop_reason != "error":
                self.journal.add_ending(ending)
            return ending
        except _EpisodeError as error:
            return Ending("error", Verdict.failed("env_error", str(error)))
        except NoAnswerError as error:
            return Ending("error", Verdict.failed(error.status, str(error)))
        finally:
            await self._uninterrupted(self._close())

    async def _play(self) -> Ending:
        conversation = Conversation(list(self.prompt))
        while True:
            if (turn := await self._next_turn(conversation)) is None:
                return await self._without_next_turn(self._reply(conversation))
            if turn.sample.completion is None:
                return Ending("error")
            conversation.add_reply(turn.sample)
            if not turn.sample.tool_calls:
                ending = await self._step(turn, self._reply(conversation), conversation.turns - 1)
            elif self._has_too_many_calls(conversation):
                return await self._end_at_limit("max_tool_calls", self._reply(conversation))
            else:
                ending = await self._call_tools(turn, conversation.turns - 1)
            if ending is not None:
                if conversation.turns < len(self.transcript.turns):
                    raise ReplayDivergedError(f"it now ends in turn {conversation.turns}")
                return ending
            conversation.add_observations(turn)
            if limit := self._limit_reached(conversation, turn.sample):
                return await self._end_at_limit(limit, self._reply(conversation))

    async def _next_turn(self, conversation: Conversation) -> Turn | None:
        """None where no further reply is stored, or fits."""
        turns = self.transcript.turns
        if conversation.turns == len(turns):
            if self.sample is None:
                return None
            sample = await self.sample(conversation, self.transcript)
            if turns and sample.status == "prompt_too_long":
                return None
            turns.append(Turn(sample))
            if self.journal and sample.status not in UNANSWERED:
                self.journal.add_turn(self.transcript)
        if self.resample and conversation.turns == len(turns) - 1:
            await self.resample(conversation, self.transcript)
        return turns[conversation.turns]

    async def _without_next_turn(self, reply: Reply) -> Ending:
        match self.stored_stop_reason:
            case None:
                return await self._end_at_limit("max_tokens" if self.sample else "max_turns", reply)
            case "max_turns" | "max_tokens" | "max_tool_calls" | "timeout" as limit:
                return await self._end_at_limit(limit, reply)
            case "done":
                raise ReplayDivergedError("it now goes on after its last reply")
            case "error" if len(self.transcript.turns) == self.env.settings.max_turns:
                return await self._end_at_limit("max_turns", reply)
        raise _EpisodeError("an error ended the episode before the model had finished")

    def _reply(self, conversation: Conversation) -> Reply:
        """The latest. It copies the conversation, so it is made only for code that takes it."""
        sample = self.transcript.turns[conversation.turns - 1].sample
        is_cut_off = sample.finish_reason == "length"
        share_of_limit = (sample.completion_tokens or 0) / self.max_tokens
        messages = [*self.task.prompt, *conversation.messages[len(self.prompt) :]]  # not primed
        return last_reply(messages, is_cut_off, share_of_limit, sample.prefill)

    # Limits

    def _has_too_many_calls(self, conversation: Conversation) -> bool:
        if self.sample is None:
            is_last = conversation.turns == len(self.transcript.turns)
            return is_last and self.stored_stop_reason == "max_tool_calls"
        most = self.env.settings.max_tool_calls
        return most is not None and conversation.tool_calls > most

    def _limit_reached(self, conversation: Conversation, last: Sample) -> StopReason | None:
        settings = self.env.settings
        if last.finish_reason == "length":  # it never ended its turn, so nothing can follow it
            return "max_tokens"
        if self.sample is None:
            return None
        if conversation.turns >= settings.max_turns:
            return "max_turns"
        if (most := settings.max_sampled_tokens) and conversation.sampled_tokens >= most:
            return "max_tokens"
        if (most := settings.episode_timeout_s) and conversation.seconds >= most:
            return "timeout"
        return None

    async def _end_at_limit(self, limit: StopReason, reply: Reply) -> Ending:
        assert self._episode is not None
        if (verdict := await self._call(self._episode.score, reply)) is not None:
            return Ending(limit, checked_verdict(verdict))
        return Ending(limit, None if self.env.has_scorer else Verdict(0.0, False))

    # The environment's answers

    async def _step(self, turn: Turn, reply: Reply, number: int) -> Ending | None:
        assert self._episode is not None
        if turn.observations and not self._has_state:
            return None
        result = await self._call(self._episode.step, reply)
        if result is not None and not isinstance(result, Verdict):
            observation = Observation(_messages_of(result), seconds=self._last_call_s)
            self._observe(turn, number, 0, observation)
            return None
        if turn.observations:
            raise ReplayDivergedError(f"it now ends in turn {number + 1}")
        if result is None and not self.env.has_scorer:
            raise _EpisodeError(
                "step returned None, and the environment has no `score`. For a reply that calls "
                "no tool, step must return a message or a Verdict"
            )
        verdict = None if result is None else checked_verdict(result)
        return Ending("max_tokens" if reply.cut_off else "done", verdict)

    async def _call_tools(self, turn: Turn, number: int) -> Ending | None:
        assert self._toolbox is not None
        calls = list(enumerate(turn.sample.tool_calls))
        with_state = {place for place, call in calls if self._toolbox.has_state(call)}
        due = [own for own in calls if own[0] in with_state or own[0] not in turn.observations]
        if len(due) > 1 and not with_state:
            endings = await gather_or_cancel(self._call_tool(turn, number, *own) for own in due)
            return next(filter(None, endings), None)
        for place, call in due:
            if ending := await self._call_tool(turn, number, place, call):
                return ending
        return None

    async def _call_tool(
        self, turn: Turn, number: int, place: int, call: ToolCall
    ) -> Ending | None:
        assert self._toolbox is not None
        result = await _guarded(self._toolbox.call(call))
        if result.verdict is not None:
            if place in turn.observations:
                raise ReplayDivergedError(f"it now ends in turn {number + 1}")
            return Ending("done", checked_verdict(result.verdict))
        message = {"role": "tool", "content": result.text, "tool_call_id": call["id"]}
        self._observe(turn, number, place, Observation([message], result.is_error, result.seconds))
        return None

    def _observe(self, turn: Turn, number: int, place: int, observation: Observation) -> None:
        if (stored := turn.observations.get(place)) is None:
            turn.observations[place] = observation
            if self.journal:
                self.journal.add_observation(number, place, observation)
        elif stored.messages != observation.messages:
            now, before = (_text_of(own) for own in (observation, stored))
            raise ReplayDivergedError(f"turn {number + 1} now gets {now!r}, and not {before!r}")

    # The episode's own code

    async def _open(self) -> None:
        def episode() -> Episode:
            return self.env.episode(copy.deepcopy(self.task))  # its group shares the task

        opened = await self._call(episode) if self.env.has_episodes else Episode()
        if isinstance(opened, type):
            raise InputError(f"episode gave a class. Return an object: {opened.__name__}(...)")
        if not isinstance(opened, Episode):
            raise _EpisodeError(f"episode gave {opened!r:.40}, not a rollmill.Episode")
        if isinstance(getattr(opened, "judge_client", None), _UntimedJudgeClient):
            raise InputError(
                f"episode gave the same {type(opened).__name__} twice, so rollouts would share its "
                "state. Make a new one in each call."
            )
        self._episode = opened
        await _guarded(self._equip(opened))

    async def _equip(self, episode: Episode) -> None:
        object.__setattr__(episode, "judge_client", self.judge_client)  # it may be frozen
        self._has_state = has_state = episode.has_state
        self._toolbox = await self.env.recipe_tools.toolbox(episode.tools, has_state=has_state)
        self.transcript.tools = self._toolbox.schemas

    async def _close(self) -> None:
        try:
            if self._episode is not None:
                await self._call(self._episode.close)
        except _EpisodeError as error:  # the verdict stands
            log.warning("An episode's clean-up failed: %s", error)
        finally:
            if self._toolbox is not None:
                await self._toolbox.close()

    async def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if not self.env.has_episodes:  # the default episode does nothing that could block
            return function(*arguments)
        # The built-in episodes' sandboxes keep their own limits, and may have to wait.
        timeout_s = self.env.settings.score_timeout_s if has_own(self.env, "episode") else None
        call = UserCall(partial(function, *arguments), timeout_s)
        try:
            return await _guarded(call.run())
        except CallTimeoutError:
            name = getattr(function, "__name__", "the episode")
            message = f"{name} timed out after {timeout_s:g} s (env.score_timeout_s)"
            raise _EpisodeError(message) from None
        finally:
            self._last_call_s = call.seconds

    async def _uninterrupted(self, work: Coroutine[Any, Any, None]) -> None:
        """A cancellation waits for it, so that whatever is opened is closed."""
        if self.env.is_single_turn:
            return await work
        task = asyncio.create_task(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            while not task.done():
                with suppress(asyncio.CancelledError):  # a second one
                    await asyncio.wait([task])
            raise


async def _guarded(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except Exception as error:
        cause = first_cause(error)
        if isinstance(cause, RollmillError | NoAnswerError | CallTimeoutError):
            raise cause from None
        raise _EpisodeError(describe_failure(cause)) from None


def _messages_of(result: object) -> list[Message]:
    if isinstance(result, str):
        result = {"role": "user", "content": result}
    messages: Any = result if isinstance(result, list | tuple) and result else [result]
    for own in messages:
        if not (
            isinstance(own, dict)
            and own.keys() == {"role", "content"}
            and own["role"] in ("user", "system")
            and isinstance(own["content"], str)
        ):
            given = own if isinstance(own, dict) else result
            raise _EpisodeError(
                f"step gave {given!r:.60}. It must give text, a Verdict, or messages with just the "
                "`role` user or system and a text `content`"
            )
    return [{"role": own["role"], "content": storable(own["content"])} for own in messages]


def _text_of(observation: Observation) -> str:
    return shortened(" ".join(message["content"] or "" for message in observation.messages), 80)
