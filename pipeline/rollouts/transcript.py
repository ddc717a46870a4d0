"""What has happened in an episode: its turns, their notes in the journal, and its columns."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rollmill.pipeline.engines.base import Sample, SampledSegment
from rollmill.pipeline.scoring.verdict import Verdict
from rollmill.pipeline.text import json_column
from rollmill.schemas.records import (
    Message,
    Rollout,
    Segment,
    StopReason,
    ToolSchema,
    plain_messages,
)

_SUMMED = ("prompt_tokens", "completion_tokens", "latency_s", "cost_usd")


@dataclass(frozen=True)
class Observation:
    """One answer of the environment: a tool's result, or what `step` gave."""

    messages: list[Message]
    is_error: bool = False
    seconds: float = 0.0


@dataclass
class Turn:
    sample: Sample
    """Its `prompt_token_ids` are only those that follow the turn before."""
    observations: dict[int, Observation] = field(default_factory=dict)
    """By the place of their tool call, since calls end in any order. That of `step` is 0."""
    rejected: Sequence[Sample] = ()
    """The earlier attempts at it, which did not fit `env.schema`."""

    def answers(self) -> list[Message]:
        ordered = sorted(self.observations.items())
        return [message for _, observation in ordered for message in observation.messages]

    def add_result(self, message: Message) -> None:
        """A stored one: for the call with its id, or else for the first that has no result."""
        calls = enumerate(self.sample.tool_calls)
        waiting = {place: call["id"] for place, call in calls if place not in self.observations}
        named = (place for place, own in waiting.items() if own == message.get("tool_call_id"))
        place = next(itertools.chain(named, waiting), len(self.observations))
        if place in waiting:
            message = message | {"tool_call_id": waiting[place]}
        is_error = (message["content"] or "").startswith("Error:")
        self.observations[place] = Observation([message], is_error)


@dataclass(frozen=True)
class Ending:
    stop_reason: StopReason
    verdict: Verdict | None = None
    """None where the environment's scorer is to give it, or the last request failed."""


@dataclass
class Transcript:
    turns: list[Turn] = field(default_factory=list)
    tools: Sequence[ToolSchema] = ()
    ending: Ending | None = None
    segments: list[SampledSegment] = field(default_factory=list)
    """Of the reply that is under way."""

    @classmethod
    def of_messages(cls, messages: Sequence[Message]) -> Self:
        """From those that follow a prompt."""
        turns: list[Turn] = []
        for message in plain_messages(messages):
            text = message["content"] or ""
            if message["role"] == "assistant":
                calls = message.get("tool_calls", ())
                turns.append(Turn(Sample(completion=text, content=text, tool_calls=calls)))
            elif message["role"] == "tool":
                turns[-1].add_result(message)
            else:
                place = len(turns[-1].sample.tool_calls)
                turns[-1].observations.setdefault(place, Observation([])).messages.append(message)
        return cls(turns)

    @classmethod
    def of_rollout(cls, rollout: Rollout) -> Self:
        """For a replay, which needs no tokens."""
        assert rollout.messages is not None
        transcript = cls.of_messages(rollout.messages[len(rollout.prompt) :])
        lengths = _reply_lengths(rollout.segments or ())
        for sample in (turn.sample for turn in transcript.turns):
            sample.prefill = rollout.prefill * (sample.completion or "").startswith(rollout.prefill)
            sample.completion_tokens = next(lengths, None)
        transcript.turns[-1].sample.finish_reason = rollout.finish_reason
        return transcript

    def columns(self, prompt: list[Message]) -> dict[str, Any]:
        """All of a sampled episode's, but for the verdict's."""
        samples = [turn.sample for turn in self.turns] or [Sample()]  # it could not be opened
        columns = samples[-1].columns() | self.conversation_columns(prompt)
        if len(samples) > 1:
            for name in _SUMMED:
                counted = [value for own in samples if (value := getattr(own, name)) is not None]
                columns[name] = sum(counted) if counted else None
            for name in ("prompt_token_ids", "policy_id", "version_start", "logprobs_mode"):
                columns[name] = getattr(samples[0], name)
        if replies := [sample for sample in samples if sample.completion is not None]:
            columns |= _token_columns(replies)
        return columns

    def conversation_columns(self, prompt: list[Message]) -> dict[str, Any]:
        assert self.ending is not None
        messages, turns, calls, errors = list(prompt), 0, 0, 0
        for turn in self.turns:
            if turn.sample.completion is not None:
                messages.append(turn.sample.message())
                turns += 1
                calls += len(turn.sample.tool_calls)
            if turn.observations:
                messages += turn.answers()
                errors += sum(own.is_error for own in turn.observations.values())
        return {
            "messages": messages if turns else None,
            "tools": json_column(self.tools) if self.tools else None,
            "turns": turns,
            "stop_reason": self.ending.stop_reason,
            "tool_call_count": calls,
            "tool_error_count": errors,
        }


def _reply_lengths(segments: Sequence[Segment]) -> Iterator[int | None]:
    for origin, parts in itertools.groupby(segments, lambda own: own["origin"]):
        if origin == "sampled":
            lengths = [own["length"] for own in parts]
            yield None if None in lengths else sum(filter(None, lengths))


def _token_columns(replies: list[Sample]) -> dict[str, Any]:
    token_ids: list[int] = []
    logprobs: list[float] = []
    mask: list[bool] = []
    segments: list[Segment] = []
    for reply in replies:
        if segments:
            given = reply.prompt_token_ids
            length = None if given is None else len(given)
            segments.append(
                Segment(length=length, origin="environment", version=None, policy_id=None)
            )
            token_ids += given or ()
            logprobs += [0.0] * (length or 0)
            mask += [False] * (length or 0)
        segments += reply.segments or [
            Segment(
                length=reply.completion_tokens,
                origin="sampled",
                version=reply.version_start,
                policy_id=reply.policy_id,
            )
        ]
        token_ids += reply.completion_token_ids or ()
        logprobs += reply.logprobs or ()
        mask += [True] * (len(token_ids) - len(mask))
    if not token_ids:
        return {"segments": segments}
    return {
        "segments": segments,
        "completion_token_ids": token_ids,
        "logprobs": logprobs,
        "loss_mask": mask,
    }


@dataclass
class EpisodeJournal:
    """Keeps each piece of an episode under a key of its own, so that none is written twice.

    ROLLOUT_ID          the first reply, with the task's level and the tools
    ROLLOUT_ID/2        the third reply
    ROLLOUT_ID/2/0      its first observation
    ROLLOUT_ID/end      the ending
    ROLLOUT_ID/at/256   of the reply under way, the segment that follows its first 256 tokens
    """

    rollout_id: str
    level: int | None
    hold: Callable[[str, object], None]

    def add_turn(self, transcript: Transcript) -> None:
        number = len(transcript.turns) - 1
        turn = transcript.turns[number]
        note: dict[str, Any] = {"sample": vars(turn.sample)}
        if turn.rejected:
            note["rejected"] = [vars(sample) for sample in turn.rejected]
        if number == 0:
            note |= {"level": self.level, "tools": transcript.tools}
        self.hold(_turn_key(self.rollout_id, number), note)
        self._drop_segments(transcript, 0)

    def add_segment(self, transcript: Transcript, segment: SampledSegment) -> None:
        self._drop_segments(transcript, segment.start)
        transcript.segments.append(segment)
        note = {"segment": segment._asdict(), "level": self.level}
        self.hold(_segment_key(self.rollout_id, segment.start), note)

    def _drop_segments(self, transcript: Transcript, start: int) -> None:
        while transcript.segments and transcript.segments[-1].start >= start:
            self.hold(_segment_key(self.rollout_id, transcript.segments.pop().start), None)

    def add_observation(self, turn: int, place: int, observation: Observation) -> None:
        self.hold(f"{self.rollout_id}/{turn}/{place}", vars(observation))

    def add_ending(self, ending: Ending) -> None:
        note = vars(ending) | {"verdict": ending.verdict and vars(ending.verdict)}
        self.hold(f"{self.rollout_id}/end", note)

    def drop(self, transcript: Transcript) -> None:
        """Last first, so that what a kill leaves is the episode's beginning."""
        for key in reversed(list(self.keys(transcript))):
            self.hold(key, None)

    def keys(self, transcript: Transcript) -> Iterator[str]:
        for number, turn in enumerate(transcript.turns):
            yield _turn_key(self.rollout_id, number)
            for place in turn.observations:
                yield f"{self.rollout_id}/{number}/{place}"
        yield from (_segment_key(self.rollout_id, own.start) for own in transcript.segments)
        yield f"{self.rollout_id}/end"


def read_journal(rollout_id: str, note_of: Callable[[str], Any]) -> tuple[int | None, Transcript]:
    """The level that an episode was asked at, and as much of it as was journalled."""
    level, transcript = None, Transcript()
    for number in itertools.count():
        if not (note := note_of(_turn_key(rollout_id, number))):
            break
        if number == 0:
            level, transcript.tools = note["level"], note.get("tools", ())
        rejected = [Sample(**own) for own in note.get("rejected", ())]
        transcript.turns.append(turn := Turn(Sample(**note["sample"]), rejected=rejected))
        for place in range(len(turn.sample.tool_calls) or 1):
            if observed := note_of(f"{rollout_id}/{number}/{place}"):
                turn.observations[place] = Observation(**observed)
    start = 0
    while note := note_of(_segment_key(rollout_id, start)):
        transcript.segments.append(segment := SampledSegment(**note["segment"]))
        level, start = note["level"], segment.end
    if transcript.turns and (note := note_of(f"{rollout_id}/end")):
        verdict = note["verdict"] and Verdict(**note["verdict"])
        transcript.ending = Ending(note["stop_reason"], verdict)
    return level, transcript


def _segment_key(rollout_id: str, start: int) -> str:
    return f"{rollout_id}/at/{start}"


def _turn_key(rollout_id: str, number: int) -> str:
    return f"{rollout_id}/{number}" if number else rollout_id
