"""Loads a list of terms, and makes one verdict of their values."""

import difflib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rollmill.pipeline.envs.rewards.built_in import BUILT_IN, Rubric
from rollmill.pipeline.envs.rewards.functions import load_function
from rollmill.pipeline.envs.rewards.term import Replies, Term, reaches
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_calls import UserCalls
from rollmill.pipeline.envs.user_code import is_user_code
from rollmill.pipeline.errors import InputError, StoppedEarlyError
from rollmill.pipeline.recipe.section import RewardTerm
from rollmill.pipeline.scoring.judges.client import JudgeClient
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import EvalRollout, Rollout

log = logging.getLogger(__name__)

_Values = dict[Term, Verdict]
_ROWS_BEFORE_A_WARNING = 32
_RESCORE = (
    " The replies are stored, and `rollmill rescore` with that setting gives them their right "
    "verdicts."
)


def load_terms(
    listed: Sequence[RewardTerm], calls: UserCalls, *, is_single_turn: bool
) -> list[Term]:
    terms = []
    for settings in listed:
        if settings.function is None:
            term: Term = Rubric(settings)
        elif settings.function in BUILT_IN:
            if settings.full_mark or settings.kwargs or settings.conversational is not None:
                raise InputError(
                    f"{settings.function} takes no `full_mark`, `kwargs` or `conversational`."
                )
            term = BUILT_IN[settings.function](settings)
        elif is_user_code(settings.function):
            term = load_function(settings, calls, is_single_turn=is_single_turn)
        else:
            nearest = difflib.get_close_matches(settings.function, BUILT_IN, n=1, cutoff=0.5)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise InputError(
                f"{settings.function} is no function; write it as FILE.py:NAME, or name a built-in "
                f"reward: {', '.join(BUILT_IN)}.{hint}"
            )
        if settings.fallback is not None:
            term.fallback = Rubric(
                RewardTerm(rubric=settings.fallback, name=f"{term.name}.fallback")
            )
        terms.append(term)
    return terms


def refuse_shared_names(terms: Sequence[Term]) -> None:
    for name, count in Counter(term.name for term in terms).items():
        if count > 1:
            raise InputError(
                f"Two rewards have the same name, {name}, so their parts would be mixed: give one "
                "a `name`."
            )


def name_apart(rewards: Sequence[Term], shaping: Sequence[Term]) -> None:
    """A function may be in both lists, and each has its own part of the reward."""
    for term in shaping:
        if any(term.name == own.name for own in rewards):
            term.name = f"shaping.{term.name}"
    refuse_shared_names([*rewards, *shaping])


class Rewards:
    """The terms that decide the score, alone or beside an environment's verifier."""

    def __init__(self, terms: list[Term], pass_score: float | None) -> None:
        if any(term.weight <= 0 for term in terms):
            raise InputError("A weight in env.rewards must be above 0; a penalty is env.shaping.")
        if pass_score is not None and not terms:
            raise InputError(
                "env.pass_score is for the score that env.rewards gives, and it is empty."
            )
        self.terms, self._pass_score = terms, pass_score
        self._high_values = {term: set[float]() for term in terms if term.full_mark is None}
        self._best = dict.fromkeys(terms, 0.0)
        self._rows, self._any_correct = 0, False

    def with_fallbacks(self) -> Iterator[Term]:
        for term in self.terms:
            yield from filter(None, (term, term.fallback))

    def close(self) -> None:
        for term in self.terms:
            term.close()

    async def score(
        self,
        task: Task,
        replies: Sequence[Reply],
        judge_client: JudgeClient | None,
        verified: Sequence[Verdict] | None = None,
    ) -> list[Verdict]:
        """`verified` has the verifier's verdicts, which count as a term of weight 1."""
        own: Sequence[Verdict | None] = verified or [None] * len(replies)
        values = await _values(self.terms, task, _still_open(replies, own), judge_client)
        return [
            self._verdict(values[place], verdict) if place in values else verdict or Verdict(None)
            for place, verdict in enumerate(own)
        ]

    def _verdict(self, values: _Values, verified: Verdict | None) -> Verdict:
        if failure := _failure(values):
            return failure
        reward, parts = _total(values, verified)
        marks = [(1.0, verified.score or 0.0, bool(verified.correct))] if verified else []
        for term in self.terms:
            value, judged = values[term], term.fallback and values.get(term.fallback)
            if judged and judged.score is not None and (judged.score or value.score is None):
                value = Verdict(judged.score * (term.full_mark or 1), judged.score == 1)
            if value.score is not None:
                mark = min(1.0, max(0.0, value.score / (term.full_mark or 1)))
                marks.append((term.weight, mark, term.passes(value)))
        if not marks:
            names = ", ".join(term.name for term in self.terms)
            return Verdict.failed("scorer_error", f"no reward applies: {names} returned None")
        score = sum(weight * mark for weight, mark, _ in marks) / sum(own[0] for own in marks)
        if self._pass_score is None:
            correct = all(passes for *_, passes in marks)
        else:
            correct = reaches(score, self._pass_score)
        every = [*filter(None, [verified]), *values.values()]
        given_answer = next((own.given_answer for own in every if own.given_answer), None)
        format_error = next((own.format_error for own in every if own.format_error), None)
        return Verdict(score, correct, reward, parts, given_answer, format_error)

    def check_rows(self, rows: Sequence[Rollout]) -> None:
        """Any value from 1 up is a full mark, which holds as long as a function has only one."""
        for row in rows:
            parts = json.loads(row.reward_parts or "{}")
            for term in self.terms:
                value = round(parts.get(term.name, 0) / term.weight, 6)
                self._best[term] = max(self._best[term], value)
                if value >= 1 and term in self._high_values:
                    self._high_values[term].add(value)
            self._rows += row.score is not None
            self._any_correct |= bool(row.correct)
        for term, seen in self._high_values.items():
            if len(seen) > 1:
                then = "" if isinstance(rows[0], EvalRollout) else _RESCORE
                raise StoppedEarlyError(
                    f"The reward function {term.name} gave both {min(seen):g} and "
                    f"{max(seen):g}, so it is not clear what a right answer gets. Set its "
                    f"`full_mark` in env.rewards.{then}"
                )
        if self._rows >= _ROWS_BEFORE_A_WARNING and not self._any_correct:
            self._any_correct = True  # once is enough
            self._warn_of_low_terms()

    def _warn_of_low_terms(self) -> None:
        for term, best in self._best.items():
            if self._pass_score is None and 0 < best < term.least_passing:
                log.warning(
                    "None of %d replies is correct: the reward %s gave at most %g, and passes at "
                    "%g. Set env.pass_score or its `full_mark`, or move it to env.shaping.",
                    *(self._rows, term.name, best, term.least_passing),
                )


async def shaped(
    terms: Sequence[Term],
    task: Task,
    replies: Sequence[Reply],
    verdicts: Sequence[Verdict],
    judge_client: JudgeClient | None,
) -> list[Verdict]:
    """With the terms' values added to each reward."""
    result = list(verdicts)
    scored = _still_open(replies, verdicts)
    for place, values in (await _values(terms, task, scored, judge_client)).items():
        if failure := _failure(values):
            result[place] = failure
        else:
            reward, parts = _total(values, verdicts[place])
            result[place] = replace(verdicts[place], reward=reward, reward_parts=parts)
    return result


def _still_open(replies: Sequence[Reply], verdicts: Sequence[Verdict | None]) -> Replies:
    pairs = enumerate(zip(replies, verdicts, strict=True))
    return {place: reply for place, (reply, own) in pairs if own is None or own.score is not None}


async def _values(
    terms: Sequence[Term], task: Task, replies: Replies, judge_client: JudgeClient | None
) -> dict[int, _Values]:
    """Judges come last, so that none is paid for a reply on which a function has failed."""
    values: dict[int, _Values] = {place: {} for place in replies}

    async def add(term: Term, wanted: Replies) -> None:
        if wanted := {at: own for at, own in wanted.items() if not _failure(values[at])}:
            for place, value in (await term.values(task, wanted, judge_client)).items():
                values[place][term] = value

    for term in sorted(terms, key=lambda own: own.asks_judge):
        await add(term, replies)
    for term in terms:
        if term.fallback:
            failed = (
                at for at, own in values.items() if term in own and not term.passes(own[term])
            )
            await add(term.fallback, {place: replies[place] for place in failed})
    return values


def _failure(values: _Values) -> Verdict | None:
    return next((value for value in values.values() if value.status != "ok"), None)


def _total(values: _Values, earlier: Verdict | None) -> tuple[float, dict[str, float]]:
    """The reward and its parts. A fallback's part makes its term's up to the full mark."""
    reward, parts = 0.0, {}
    if earlier is not None:
        reward = (earlier.score or 0.0) if earlier.reward is None else earlier.reward
        parts = dict(earlier.reward_parts or {"verdict": reward})
    fallbacks = {term.fallback: term for term in values}
    for term, value in values.items():
        if value.score is None:
            continue
        if failed := fallbacks.get(term):
            missing = (failed.full_mark or 1) - (values[failed].score or 0.0)
            parts[term.name] = failed.weight * missing * value.score
        else:
            parts[term.name] = term.weight * (value.score if value.reward is None else value.reward)
        reward += parts[term.name]
        parts |= {f"{term.name}.{name}": own for name, own in (value.reward_parts or {}).items()}
    return reward, parts
