"""Has the teacher score a group's sampled tokens, for distillation."""

import time
from collections.abc import Sequence

from rollmill.pipeline.engines.base import RequestError, Sample, SampleRequest
from rollmill.pipeline.engines.token_engine import TokenEngine
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.models.token_sequence import TokenSequence
from rollmill.pipeline.recipe.engine import SamplingSettings, TeacherSettings
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.schemas.records import Judgement, Rollout

TEACHER_ERROR = "teacher_error"
_LEAST_LOGPROB = -100.0  # in place of minus infinity, and of vLLM's -9999


async def add_teacher_logprobs(context: RolloutContext, rollouts: Sequence[Rollout]) -> None:
    """In one request, so that their prompt is computed once. A row that gets none is an error."""
    teacher, student = context.engines["teacher"], context.engines["policy"]
    assert isinstance(teacher, TokenEngine) and isinstance(student, TokenEngine)
    rows, sequences, limit = [], [], teacher.longest_given
    for row in rollouts:
        if not row.completion_token_ids or row.status == "request_failed":
            continue
        sequence = _as_teacher_reads(row, student, teacher)
        if limit is not None and len(sequence) > limit:
            _fail(row, f"the rollout has {len(sequence)} tokens, and the teacher reads {limit}")
        else:
            rows.append(row)
            sequences.append(sequence)
    if not rows:
        return
    known = teacher.format.vocabulary_size
    for row, sample in zip(rows, await _ask(context, teacher, rows, sequences), strict=True):
        if sample.logprobs is None:
            _fail(row, sample.error)
            continue
        values = iter(sample.logprobs)
        row.teacher_logprobs = []
        for token, is_sampled in zip(*_tokens_and_mask(row), strict=True):
            value = max(next(values), _LEAST_LOGPROB) if is_sampled else 0.0
            row.teacher_logprobs.append(value if token < known else _LEAST_LOGPROB)


def _as_teacher_reads(row: Rollout, student: TokenEngine, teacher: TokenEngine) -> TokenSequence:
    """The student's own tokens, chat template and all, but for two kinds.

    The end of a turn becomes the teacher's, or the student would be taught never to stop. So does
    an id in the padding of the student's embedding, which the teacher's may lack.
    """
    assert isinstance(teacher.settings, TeacherSettings) and row.prompt_token_ids
    end = teacher.format.usual_stop(teacher.settings.end_of_turn)
    own_end, known = student.format.usual_stop(), teacher.format.vocabulary_size
    tokens, mask = _tokens_and_mask(row)
    completion = [
        end if is_sampled and (token == own_end or token >= known) else token
        for token, is_sampled in zip(tokens, mask, strict=True)
    ]
    return TokenSequence(row.prompt_token_ids, completion, mask)


async def _ask(
    context: RolloutContext,
    teacher: TokenEngine,
    rows: list[Rollout],
    sequences: list[TokenSequence],
) -> list[Sample]:
    """The request is stored beside the judges', with what it cost."""
    first, started = rows[0], time.monotonic()
    sampling = SamplingSettings(group_size=1, max_tokens=1)
    request = SampleRequest([], sampling, 1, 0, given=sequences, group_id=first.group_id)
    try:
        samples = await context.budget.sample(teacher, request)
    except RequestError as error:
        samples = [Sample(status=error.status, error=str(error))] * len(rows)
    costs = [sample.cost_usd for sample in samples if sample.cost_usd is not None]
    record = Judgement(
        run_id=context.run_id,
        judgement_id=stable_hash("teacher", [row.rollout_id for row in rows]),
        group_id=first.group_id,
        round=first.round,
        role="teacher",
        kind="logprobs",
        rollout_ids=[row.rollout_id for row in rows],
        prompt=[],
        status=samples[0].status,
        error=samples[0].error,
        model=teacher.settings.model,
        temperature=1.0,
        prompt_tokens=samples[0].prompt_tokens,
        completion_tokens=samples[0].completion_tokens,
        cost_usd=sum(costs) if costs else None,
        latency_s=time.monotonic() - started,
    )
    context.journal.commit([record])
    return samples


def _tokens_and_mask(row: Rollout) -> tuple[list[int], list[bool]]:
    assert row.completion_token_ids and row.loss_mask
    return row.completion_token_ids, row.loss_mask


def _fail(row: Rollout, cause: str | None) -> None:
    row.status, row.error = TEACHER_ERROR, cause
