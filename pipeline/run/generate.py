"""The generate stage: one round's groups, and what they came to."""

import itertools
import logging
from contextlib import closing
from dataclasses import dataclass

import polars as pl

from rollmill.pipeline.envs.task_file import TaskFile
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.engine import SamplingSettings
from rollmill.pipeline.rollouts.budget import BudgetSpentError
from rollmill.pipeline.run import health
from rollmill.pipeline.run.batches import forget_stored_groups
from rollmill.pipeline.run.changed_file import follow_file
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.coverage import Coverage, Target, coverage_of, target_of
from rollmill.pipeline.run.larger_groups import count_short_groups, grow_groups
from rollmill.pipeline.run.position import run_position
from rollmill.pipeline.run.retries import retry_condition
from rollmill.pipeline.run.round_sampler import RoundSampler
from rollmill.pipeline.run.round_summary import Generated, describe_episodes, summarise_round
from rollmill.pipeline.run.row_queue import file_of
from rollmill.pipeline.run.stored_turns import StoredTurns
from rollmill.pipeline.store.sources import scan_table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GenerateResult:
    generated: Generated
    coverage: Coverage
    target: Target
    shortfall: str | None
    """Why it has less than it was asked for."""
    is_budget_spent: bool = False


def generate(context: RunContext) -> GenerateResult:
    """The command `generate`: one round, and no training."""
    target = None
    try:
        has_grown = catch_up(context)
        generated = sample_round(context, target := target_of(context), has_grown=has_grown)
    except BudgetSpentError as stop:
        context.writer.seal()
        target = target or target_of(context)
        generated, coverage = summarise_round(context, 0), _noted_coverage(context, target)
        return GenerateResult(generated, coverage, target, str(stop), is_budget_spent=True)
    if context.waves:
        context.loop.run(context.waves.cancel_unwanted())
    coverage = _noted_coverage(context, target)
    return GenerateResult(
        generated, coverage, target, _shortfall(context, target, generated, coverage)
    )


def catch_up(context: RunContext, *, only_bought: bool = False, may_grow: bool = True) -> bool:
    """With the file as it is now, and the group size. Returns whether any group has grown."""
    if file := file_of(context.env):
        follow_file(context, file)
        if context.waves:  # a batch is not to be as small as what has been read so far
            file.read_all()
    if not may_grow and (short := count_short_groups(context)):
        raise InputError(
            f"This would pay to bring {short:,} stored groups up to the group size. Give the "
            "estimate another --out, or let `rollmill generate` grow them."
        )
    grown = grow_groups(context, only_bought=only_bought)
    if context.waves:
        forget_stored_groups(context.waves, context.folder)
    return grown > 0


def _noted_coverage(context: RunContext, target: Target) -> Coverage:
    """Only sampled rows are stored, so an export needs the file's length to count the others."""
    coverage = coverage_of(context, target)
    if coverage.total and coverage.done + coverage.failed:
        rows = coverage.total + coverage.held_out + coverage.bad_rows
        metrics = scan_table("metrics", context.folder.parts("metrics"))
        noted = metrics.filter(stage="file", name="rows").select("value").collect().to_series()
        if rows != (noted.last() or coverage.done + coverage.failed):
            context.writer.commit(context.metrics("file", 0, {"rows": rows}))
    return coverage


def sample_round(
    context: RunContext, target: Target, most: int | None = None, *, has_grown: bool = False
) -> Generated:
    """`most` stops after so many groups, without changing what the run is to do."""

    def start_engines() -> None:
        context.start_engines()
        logprobs_mode = context.engines.by_role["policy"].logprobs_mode
        cause = unfit_for_grpo(context.recipe.sampling, logprobs_mode)
        if context.env.enforces_schema:
            cause = cause or "env.enforce_schema is set"
        if cause and context.recipe.filter.keep != "passed":
            algos = "GRPO and distillation" if context.recipe.teacher else "GRPO"
            log.warning(
                "%s will refuse these rows, as %s. They still suit SFT and DPO.", algos, cause
            )

    if most and target.rows:  # so few must be a fair sample of the whole file
        target.rows.file.read_all()
    sampler = RoundSampler(context, target, lambda _: "Sampling", most)
    if target.rows:  # so that a finished run starts no engine
        target.rows.read_until_one_is_due()
    sampler.open({0: 0}, start_engines)
    if target.rows:
        _read_ahead(target.rows.file, sampler)
    return close_round(context, sampler, 0, has_grown=has_grown)


def _read_ahead(file: TaskFile, sampler: RoundSampler) -> None:
    """The rest of a large file, in this thread, while its first rows are sampled."""
    with closing(file):
        while not (file.is_read or sampler.has_failed):
            try:
                file.read_on()
            except InputError:  # a bad row, which is to cancel no request that is paid for
                sampler.pause()
                raise
            sampler.wake()


def close_round(
    context: RunContext, sampler: RoundSampler, number: int, *, has_grown: bool = False
) -> Generated:
    """Waits for the round's groups, seals them, and looks at their health."""
    seconds = sampler.close_round(number)
    context.writer.seal()
    result = summarise_round(context, number)
    metrics = scan_table("metrics", context.folder.parts("metrics"))
    recorded = metrics.filter(stage="generate", round=number).select(pl.len()).collect().item()
    # A stopped process may have sampled it ahead.
    if seconds is not None or has_grown or not recorded:
        rows = scan_table("rollouts", context.folder.parts("rollouts", number))
        values = {
            "groups": result.groups,
            "kept_groups": result.kept,
            "pass_rate": result.pass_rate,
            "seconds": seconds,
            **result.statistics,
            **health.check_answers(context, number),
        }
        version = rows.select(pl.col("version_end").max()).collect().item()
        context.record(context.metrics("generate", number, values, version=version))
        if "mean_turns" in result.statistics:
            log.info("Round %d: %s", number, describe_episodes(result.statistics))
        if (divergence := result.statistics.get("reverse_kl")) is not None:
            log.info("Round %d: the reverse KL to the teacher is %.3f a token", number, divergence)
        trains_by_sft = context.invocation.command == "run" and context.recipe.train.algo == "sft"
        if sampler.format_failures.are_too_many:
            health.warn(context, number, "format", sampler.format_failures.describe())
        if not (result.kept or trains_by_sft or context.recipe.filter.keep == "passed"):
            health.warn_of_no_kept_group(context, number, result.dropped)
    return result


def unfit_for_grpo(sampling: SamplingSettings, logprobs_mode: str | None) -> str | None:
    if logprobs_mode is None:
        return "this engine gives no token ids or log-probabilities"
    if sampling.temperature == 0:
        return "sampling is greedy"
    if sampling.exact_top_p < 1 or sampling.top_k is not None:
        return "top-p or top-k is set"
    if logprobs_mode == "raw" and sampling.exact_temperature != 1:
        return (
            "the server's log-probabilities ignore the temperature "
            "(start it with --logprobs-mode processed_logprobs)"
        )
    return None


def _shortfall(
    context: RunContext, target: Target, generated: Generated, coverage: Coverage
) -> str | None:
    left = _tasks_left_by_failures(context, target)
    again = f"The requests for {left:,} tasks failed. The same --out tries them again."
    if generated.short_by and context.recipe.filter.keep == "passed":
        more = "Add rows to the file" if coverage.left == 0 else "Raise --groups"
        advice = again if left else f"{more}, and the same --out goes on."
        return f"Only {generated.kept:,} of the {target.keep:,} tasks asked for passed. {advice}"
    if generated.short_by:
        return (
            f"Only {generated.kept} of the {target.keep} groups asked for were kept within "
            f"{generated.groups} sampled. The same --out with a higher --groups goes on."
        )
    if left:
        return again
    if short := count_short_groups(context):
        return f"The requests to grow {short:,} groups failed. The same --out tries them again."
    if coverage.done < min(coverage.failed, target.keep or target.groups):
        return f"{coverage.failed:,} tasks got no verdict, and only {coverage.done:,} did."
    return None


def _tasks_left_by_failures(context: RunContext, target: Target) -> int:
    """Those of a file whose request failed, and whose place no other task could take."""
    if (end := target.end) is None:
        return 0
    retried = retry_condition(context, cut_off=False)
    if target.rows:
        turns = StoredTurns(context.folder, retried)
        answered, kept = turns.answered.sum(), turns.kept.sum()
        failed = int(turns.by_task(target.rows.file, turns.failed).sum())
    else:
        position = run_position(context.folder, retried=retried)
        answered, kept = position.groups[0]
        free = itertools.takewhile(lambda own: own[0] < end, position.free)
        failed = sum(tries > 0 for _, tries in free)
    is_met = answered >= target.groups or (target.keep is not None and kept >= target.keep)
    return 0 if is_met else failed
