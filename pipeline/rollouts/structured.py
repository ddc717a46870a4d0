"""What becomes of a reply under `env.schema`: its fields, another attempt, or a verdict."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial

from rollmill.pipeline.engines.base import Sample
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.structured.extraction import InvalidOutputError
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_calls import UserCodeError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.rollouts.group import INVALID, Group
from rollmill.pipeline.rollouts.transcript import Transcript, Turn
from rollmill.pipeline.scoring.verdict import Verdict
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Judgement, Rollout

_AT_ONCE_CHARS = 20_000  # validating more would hold up the event loop


async def read_fields(env: Environment, task: Task, reply: Sample | Rollout) -> None:
    """Sets its `fields`, or else its `status` and `error`."""
    schema, text = env.output_schema, reply.completion
    if schema is None or text is None:
        return

    def parse() -> tuple[str | None, str, str | None]:
        try:
            return schema.fields_of(text), "ok", None
        except InvalidOutputError as error:
            return None, INVALID, storable(str(error))

    found: tuple[str | None, str, str | None]
    if reply.finish_reason == "length":
        found = None, INVALID, "the reply was cut off at sampling.max_tokens"
    elif schema.model:  # its validators are the user's code
        try:
            found = await env.user_calls.run(parse, task)
        except UserCodeError as error:
            found = None, "scorer_error", str(error)
    else:
        found = parse() if len(text) < _AT_ONCE_CHARS else await asyncio.to_thread(parse)
    reply.fields, reply.status, reply.error = found


def wants_another_attempt(env: Environment, turn: Turn, temperature: float | None) -> bool:
    if turn.sample.status != INVALID or not env.enforces_schema:
        return False
    # Providers are not quite deterministic at temperature 0, so that is tried before it is assumed.
    repeats = temperature == 0 and any(
        earlier.completion == turn.sample.completion for earlier in turn.rejected
    )
    return len(turn.rejected) < env.settings.schema_retries and not repeats


async def verdicts_without_fields(
    env: Environment, group: Group, rollouts: Sequence[Rollout]
) -> dict[str, Verdict]:
    """By `rollout_id`, for the replies that do not fit the schema. No scorer is shown those."""
    if group.request.supplied:  # perhaps under another schema than this
        for rollout in rollouts:
            rollout.fields = None
        if env.output_schema:
            await asyncio.gather(*map(partial(read_fields, env, group.task), rollouts))
    if env.output_schema is None:
        return {}
    # An evaluation that left them out would overstate the pass rate.
    is_failure = env.score_kind == "none" or (env.enforces_schema and not group.request.evaluation)
    lacking = (own for own in rollouts if own.completion is not None and own.fields is None)
    return {own.rollout_id: _verdict(own, env, is_failure=is_failure) for own in lacking}


def _verdict(rollout: Rollout, env: Environment, *, is_failure: bool) -> Verdict:
    if rollout.status not in (INVALID, "ok"):
        return Verdict.failed(rollout.status, rollout.error or "")
    fault = "cut_off" if rollout.finish_reason == "length" else INVALID
    # Still `ok` if a limit ended its episode on a tool call.
    if is_failure and rollout.status == INVALID:
        return Verdict(None, format_error=fault, status=INVALID, error=rollout.error)
    if env.score_kind == "none":
        return Verdict.failed(INVALID, "the episode ended on a tool call")
    lowest = -1.0 if env.score_kind == "relative" else 0.0
    return Verdict(lowest, False, format_error=fault, error=rollout.error)


def rejected_attempts(rollout: Rollout, transcript: Transcript) -> Iterator[Judgement]:
    """The replies that were paid for and sampled again. Only an episode's last turn has any."""
    for attempt, sample in enumerate(transcript.turns[-1].rejected if transcript.turns else ()):
        yield Judgement(
            run_id=rollout.run_id,
            judgement_id=stable_hash(rollout.rollout_id, INVALID, attempt),
            group_id=rollout.group_id,
            round=rollout.round,
            role="policy",
            kind="schema",
            rollout_ids=[rollout.rollout_id],
            attempt=attempt,
            prompt=rollout.prompt,
            reply=sample.completion,
            cut_off=sample.finish_reason == "length",
            status=sample.status,
            error=sample.error,
            model=rollout.model or "",
            temperature=rollout.temperature,
            prompt_tokens=sample.prompt_tokens,
            completion_tokens=sample.completion_tokens,
            latency_s=sample.latency_s,
            cost_usd=sample.cost_usd,
        )
