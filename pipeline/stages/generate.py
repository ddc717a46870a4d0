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
        self._size = workspace.env.size("train")
        self._one_pass = _makes_one_pass(workspace)
        self._exhausted = False
        self._solved: set[str] = set()
        if self._recipe.curriculum.retire_solved:
            rows = scan("rollouts", workspace.folder.parts("rollouts"))
            solved = rows.filter(pass_rate=1, source="sampled").select("task_hash").unique()
            self._solved = set(solved.collect().to_series())

    def wants_more(self, unfinished: int) -> bool:
        at, keep = self._at, self._recipe.keep
        if self._exhausted or at.groups + unfinished >= self._limit():
            return False
        if keep is None:
            return True
        # No more in flight than are likely to be needed, going by the share kept so far.
        return unfinished < math.ceil((keep - at.kept) * (at.groups + 1) / (at.kept + 1))

    def run(self, title: str) -> float:
        workspace, recipe = self._workspace, self._recipe
        engine = workspace.ready_engine()
        maker = GroupMaker(workspace, engine, recipe.sampling, self._round, workspace.env.task)
        if cause := unfit_for_grpo(recipe.sampling, engine.logprobs_mode):
            log.warning("GRPO will refuse these rows, as %s. They still suit SFT.", cause)
        total, unit = (recipe.keep, "kept") if recipe.keep else (self._limit(), "groups")
        with Progress(title, total, unit, done=self._done()) as progress:
            store = partial(self._store, progress)
            in_flight = recipe.policy.requests_in_flight
            workspace.loop.run(make_groups(maker.make, self._next_order, store, in_flight))
        return progress.elapsed_s

    def _done(self) -> int:
        return self._at.kept if self._recipe.keep else self._at.groups

    def _next_order(self, unfinished: int) -> Order | None:
        if not self.wants_more(unfinished):
            return None
        for index, failed_tries in self._at.free:
            if self._one_pass and index >= (self._size or 0):
                break
            if not self._solved or not self._is_retired(index):
                name = group_id(self._workspace.run_id, index, failed_tries)
                return Order(name, self._key(index))
            if self._size and all(map(self._is_retired, range(self._size))):
                log.warning("Every task is solved and retired.")
                break
        self._exhausted = True
        return None

    def _key(self, index: int) -> TaskKey:
        return TaskKey(self._recipe.seed, "train", index, self._ladder.level)

    def _is_retired(self, index: int) -> bool:
        return self._workspace.env.task(self._key(index)).content_hash in self._solved

    def _limit(self) -> int:
        if self._one_pass and self._size:
            return min(self._size, self._recipe.groups or self._size)
        return self._recipe.group_limit

    def _store(self, progress: Progress, group: Group) -> None:
        at, ladder, rows = self._at, self._ladder, group.rows
        mark_group(rows, self._recipe.filter)
        if self._recipe.curriculum.retire_solved and rows[0].pass_rate == 1:
            self._solved.add(rows[0].task_hash)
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


def _makes_one_pass(workspace: Workspace) -> bool:
    """`generate` goes through a file again only if the user's own flags ask for that much."""
    invocation = workspace.invocation
    asked = {"groups", "keep"} & invocation.fields.keys()
    return invocation.command == "generate" and not asked and bool(workspace.env.size("train"))


def tasks_left_by_failures(workspace: Workspace) -> int:
    """In one pass over a file, no other task takes the place of one whose request failed."""
    return round_position(workspace.folder, 0).to_retry if _makes_one_pass(workspace) else 0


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


def summarise_round(workspace: Workspace, round_number: int | None) -> Generated:
    """Of one round, or with None of all."""
    rows = scan("rollouts", workspace.folder.parts("rollouts", round_number))
    rows = rows.filter(pl.col("source") != "demonstration")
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
        short_by=0 if _makes_one_pass(workspace) else max(0, (workspace.recipe.keep or 0) - kept),
    )
