"""The generate stage: samples, scores, filters and stores one round's groups."""

import logging
import math
from dataclasses import dataclass
from functools import partial

import polars as pl

from rollmill.pipeline.curriculum.filter import mark_group
from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.recipe.engine import SamplingSettings
from rollmill.pipeline.stages.groups import UNANSWERED, Group, GroupMaker, Order
from rollmill.pipeline.stages.position import group_id, round_position
from rollmill.pipeline.stages.scheduling import make_groups
from rollmill.pipeline.stages.statistics import reply_statistics
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.pipeline.store.frames import scan
from rollmill.schemas.records import Rollout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generated:
    """All that the round holds, also from before a resume."""

    groups: int
    kept: int
    rollouts: int
    failed_rollouts: int
    pass_rate: float | None
    dropped: dict[str, int]
    level: int | None
    statistics: dict[str, float]
    short_by: int
    """Kept groups that are missing to `keep`."""


def generate(workspace: Workspace, round_number: int, title: str) -> Generated:
    sampler = _RoundSampler(workspace, round_number)
    elapsed_s = sampler.run(title) if sampler.wants_more(0) else None
    workspace.writer.seal()
    result = summarise_round(workspace, round_number)
    if elapsed_s is not None:
        values = {
            "groups": result.groups,
            "kept_groups": result.kept,
            "pass_rate": result.pass_rate,
            "seconds": elapsed_s,
            **result.statistics,
        }
        version = workspace.policy().version
        workspace.writer.commit(
            workspace.metrics("generate", round_number, values, version=version)
        )
    return result


class _RoundSampler:
    def __init__(self, workspace: Workspace, round_number: int) -> None:
        self._workspace, self._recipe, self._round = workspace, workspace.recipe, round_number
        self._ladder = Ladder(self._recipe.curriculum, workspace.env.levels)
        self._at = round_position(workspace.folder, round_number, self._ladder)
        self._rollouts = 0

    def wants_more(self, unfinished: int) -> bool:
        at, keep = self._at, self._recipe.keep
        if at.groups + unfinished >= self._recipe.group_limit:
            return False
        if keep is None:
            return True
        # No more in flight than are likely to be needed, going by the share kept so far.
        return unfinished < math.ceil((keep - at.kept) * (at.groups + 1) / (at.kept + 1))

    def run(self, title: str) -> float:
        workspace, recipe = self._workspace, self._recipe
        new_row = partial(Rollout, round=self._round)
        maker = GroupMaker(workspace, recipe.sampling, workspace.env.task, new_row)
        _warn_if_unfit_for_grpo(workspace, recipe.sampling)
        total, unit = (recipe.keep, "kept") if recipe.keep else (recipe.group_limit, "groups")
        with Progress(title, total, unit, done=self._done()) as progress:
            store = partial(self._store, progress)
            in_flight = recipe.policy.requests_in_flight
            workspace.loop.run(make_groups(maker, self._next_order, store, in_flight))
        return progress.elapsed_s

    def _done(self) -> int:
        return self._at.kept if self._recipe.keep else self._at.groups

    def _next_order(self, unfinished: int) -> Order | None:
        if not self.wants_more(unfinished):
            return None
        index, failed_tries = next(self._at.free)
        key = TaskKey(self._recipe.seed, "train", index, self._ladder.level)
        return Order(group_id(self._workspace.run_id, index, failed_tries), key)

    def _store(self, progress: Progress, group: Group) -> None:
        at, ladder, rows = self._at, self._ladder, group.rows
        mark_group(rows, self._recipe.filter)
        ladder.observe(rows[0].level, rows[0].pass_rate)
        for row in rows:
            row.group_seq, row.ladder_level = at.next_seq, ladder.level
        self._workspace.store_group(group.task, rows, group.held)
        at.next_seq += 1
        at.groups += group.answered
        at.kept += any(row.kept for row in rows)
        self._rollouts += len(rows) * group.answered

        details = f"{self._rollouts / progress.elapsed_s:.1f} rollouts/s"
        details += f", {at.kept / max(1, at.groups):.0%} kept"
        progress.update(self._done(), details + (f", level {ladder.level}" if ladder.level else ""))


def _warn_if_unfit_for_grpo(workspace: Workspace, sampling: SamplingSettings) -> None:
    mode = workspace.ready_engine().logprobs_mode
    if cause := unfit_for_grpo(sampling, mode):
        log.warning("GRPO will refuse these rows, as %s. They still suit SFT.", cause)


def unfit_for_grpo(sampling: SamplingSettings, logprobs_mode: str | None) -> str | None:
    if logprobs_mode is None:
        return "this engine gives no token ids or log-probabilities"
    if sampling.temperature == 0:
        return "sampling is greedy"
    if sampling.top_p < 1 or sampling.top_k is not None:
        return "top-p or top-k is set"
    if logprobs_mode == "raw" and sampling.temperature != 1:
        return (
            "the server's log-probabilities ignore the temperature "
            "(start it with --logprobs-mode processed_logprobs)"
        )
    return None


def summarise_round(workspace: Workspace, round_number: int) -> Generated:
    rows = scan("rollouts", workspace.folder.parts("rollouts", round_number))
    status = pl.col("status")
    groups = (
        rows.group_by("group_seq")
        .agg(
            rollouts=pl.len(),
            failed=(status != "ok").sum(),
            answered=(~status.is_in(UNANSWERED)).any(),
            kept=pl.col("kept").any(),
            reason=pl.when(status == "ok").then("drop_reason").max(),
            pass_rate=pl.col("pass_rate").first(),
            ladder_level=pl.col("ladder_level").first(),
        )
        .sort("group_seq")
        .collect(engine="streaming")
    )
    answered = groups.filter("answered")
    reasons = answered.filter(~pl.col("kept"))["reason"].fill_null("error")
    kept = int(answered["kept"].sum())
    return Generated(
        groups=len(answered),
        kept=kept,
        rollouts=int(groups["rollouts"].sum()),
        failed_rollouts=int(groups["failed"].sum()),
        pass_rate=answered.select(pl.col("pass_rate").mean()).item(),
        dropped=dict(reasons.value_counts(sort=True).iter_rows()),
        level=groups["ladder_level"][-1] if len(groups) else None,
        statistics=reply_statistics(rows, workspace.env),
        short_by=max(0, (workspace.recipe.keep or 0) - kept),
    )
