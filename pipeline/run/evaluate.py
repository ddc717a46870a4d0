"""The evaluate stage: a policy on held-out tasks. It never moves the ladder."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import polars as pl

from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.evaluation.figures import Accuracy
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.evaluation.results import (
    OPPONENT,
    Evaluated,
    eval_id,
    evaluation_rows,
    stored_evaluation,
)
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.rollouts.format_failures import FormatFailures
from rollmill.pipeline.rollouts.group import EvalRequest, Group, GroupRequest, group_id
from rollmill.pipeline.rollouts.scorer import last_reply
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.store.views import connect
from rollmill.schemas.records import Metric, plain_messages

log = logging.getLogger(__name__)

_STORED = """
SELECT task_index, count(DISTINCT group_seq), max(group_seq),
       list(sample_index) FILTER (
           status NOT IN ('request_failed', 'judge_error', 'simulated_user_error', 'sandbox_error')
       )
FROM evals WHERE eval_id = ? GROUP BY task_index
"""


def evaluate(
    context: RunContext, held_out: EvaluationSet, round_number: int, policy: Policy | None = None
) -> Evaluated:
    """This policy, or else the newest."""
    policy = policy or context.policies.newest()
    opponent = context.policies.opponent(held_out.score_kind)
    sampled = False
    if opponent is not None:
        sampled = EvaluationSampler(context, held_out, round_number, OPPONENT).sample(opponent)
    ours = EvaluationSampler(context, held_out, round_number, policy.version, opponent)
    sampled |= ours.sample(policy)

    result = stored_evaluation(context.folder, held_out, policy.version)
    if result is None:
        failure = evaluation_rows(context.folder, held_out, policy.version).select("error").tail(1)
        raise RollmillError(
            f"No evaluation task got a verdict. The last error: {failure.collect().item()}"
        )
    metrics = scan_table("metrics", context.folder.parts("metrics"))
    recorded = metrics.filter(stage="evaluate", version=policy.version).head(1).collect()
    if sampled or recorded.is_empty():  # a kill may have come right after the last answer
        context.record(_metrics(context, result, round_number))
    return result


@dataclass(frozen=True)
class _MissingAnswers:
    """Those to one task that were never asked for, or that failed for a transient cause."""

    task_index: int
    sample_indices: list[int]
    earlier_tries: int


@dataclass(frozen=True)
class EvaluationSampler:
    """Samples the answers that an evaluation still lacks, for a policy or for its opponent."""

    context: RunContext
    held_out: EvaluationSet
    round: int
    side: int | str
    """A policy's version, or OPPONENT."""
    opponent: Policy | None = None

    def sample(self, policy: Policy) -> bool:
        """Returns whether any answer was still missing."""
        context, total = self.context, len(self.held_out.tasks)
        missing, next_seq = self._missing()
        if not missing:
            return False

        context.start_engines(policy)
        is_opponent = self.side == OPPONENT
        title = "Sampling the opponent" if is_opponent else f"Evaluating policy {self.side}"
        done = before = total - len(missing)
        failures = FormatFailures(context.env, context.recipe.max_format_error_rate)
        # A model that a `run` is yet to teach, or an opponent, may well fail the format.
        may_warn = context.invocation.command == "evaluate" and not is_opponent

        def store(group: Group) -> None:
            nonlocal done, next_seq, may_warn
            for rollout in group.rollouts:
                rollout.group_seq = next_seq
            context.store_group(group)
            next_seq, done = next_seq + 1, done + 1
            progress.update(done, f"{(done - before) / progress.elapsed_s:.1f} tasks/s")
            context.env.check_rows(group.rollouts)
            failures.observe(group.rollouts)
            if may_warn and failures.are_too_many:
                log.warning("So far, %s", failures.describe())
                may_warn = False

        progress = Progress(title, total, "tasks", done=done)
        with progress, context.activity.doing("evaluation"):
            context.run_groups(self._requests(missing, self._opponent_replies()), store)
        return True

    def _missing(self) -> tuple[list[_MissingAnswers], int]:
        """With the next `group_seq`."""
        with connect(self.context.folder) as database:
            rows = database.execute(_STORED, [eval_id(self.held_out, self.side)]).fetchall()
        stored = {index: (tries, settled or []) for index, tries, _, settled in rows}
        missing = []
        for index in range(len(self.held_out.tasks)):
            tries, settled = stored.get(index, (0, []))
            if numbers := sorted(set(range(self.held_out.samples)).difference(settled)):
                missing.append(_MissingAnswers(index, numbers, tries))
        return missing, max((last_seq + 1 for _, _, last_seq, _ in rows), default=0)

    def _opponent_replies(self) -> Mapping[int, dict[int, tuple[str, Reply]]] | None:
        """By task and `sample_index`, where the score is relative to them."""
        if self.opponent is None or self.held_out.score_kind != "relative":
            return None
        rows = evaluation_rows(self.context.folder, self.held_out, OPPONENT).filter(status="ok")
        columns = ("rollout_id", "messages", pl.col("finish_reason") == "length")
        table = rows.select("task_index", "sample_index", *columns).collect()
        replies: dict[int, dict[int, tuple[str, Reply]]] = defaultdict(dict)
        for index, number, rollout_id, messages, cut_off in table.iter_rows():
            replies[index][number] = rollout_id, last_reply(plain_messages(messages), cut_off)
        return replies

    def _requests(
        self,
        missing: list[_MissingAnswers],
        opponent_replies: Mapping[int, dict[int, tuple[str, Reply]]] | None,
    ) -> Iterator[GroupRequest]:
        context, held_out, name = self.context, self.held_out, eval_id(self.held_out, self.side)
        is_opponent = self.side == OPPONENT
        for answers in missing:
            index, count = answers.task_index, len(answers.sample_indices)
            stream = OPPONENT if is_opponent else "sampling"
            if count < held_out.samples:
                stream += f"-{answers.earlier_tries}"  # the first seeds would repeat stored answers
            yield GroupRequest(
                group_id=group_id(f"{context.run_id}-{name}", index, answers.earlier_tries),
                round=self.round,
                key=TaskKey(context.recipe.seed, "eval", index, held_out.tasks[index].level),
                task=held_out.tasks[index],
                sampling=held_out.sampling.model_copy(update={"group_size": count}),
                seed_stream=stream,
                evaluation=EvalRequest(
                    eval_id=name,
                    eval_set=held_out.name,
                    sample_indices=answers.sample_indices,
                    opponent_policy_id=self.opponent.policy_id if self.opponent else None,
                    opponent_replies=None if opponent_replies is None else opponent_replies[index],
                    is_judged_later=is_opponent and held_out.score_kind == "relative",
                ),
            )


def _metrics(context: RunContext, result: Evaluated, round_number: int) -> list[Metric]:
    overall = {
        "win_rate" if result.kind == "relative" else "accuracy": result.overall.accuracy,
        "constant_baseline": result.overall.constant_baseline,
        "tasks": result.overall.tasks,
        **result.statistics,
        **_estimates(result.overall, result.samples),
    }
    by_level: dict[int | None, Mapping[str, float | None]] = {None: overall}
    for level, part in result.by_level.items():
        by_level[level] = _estimates(part, result.samples)
    return [
        replace(metric, level=level)
        for level, values in by_level.items()
        for metric in context.metrics("evaluate", round_number, values, version=result.version)
    ]


def _estimates(part: Accuracy, samples: int) -> dict[str, float]:
    def with_interval(name: str, value: float, interval: tuple[float, float]) -> dict[str, float]:
        return {name: value, f"{name}_low": interval[0], f"{name}_high": interval[1]}

    values: dict[str, float] = {}
    if samples > 1:
        for k, passed in part.pass_at_k.items():
            values |= with_interval(f"pass_at_{k}", passed.estimate, passed.interval)
    if paired := part.comparison:
        values |= with_interval("difference", paired.difference, paired.interval)
        values |= {"opponent_accuracy": paired.opponent_accuracy, "p_value": paired.p_value}
    return values
