"""The loop of `rollmill run`: generate, train and evaluate, round after round."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import polars as pl

from rollmill.pipeline.curriculum.screening import screener_for
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.evaluation.results import Evaluated, paired_gain, stored_evaluation
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.models.requirements import require_torch
from rollmill.pipeline.run import evaluate, generate, health, preflight, train
from rollmill.pipeline.run.best_policy import record_best
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.coverage import Coverage, coverage_of, target_of
from rollmill.pipeline.run.round_sampler import RoundSampler
from rollmill.pipeline.run.round_summary import Generated, summarise_round
from rollmill.pipeline.run.train import Trained, TrainingRequest
from rollmill.pipeline.run.warm_start import demonstrate
from rollmill.pipeline.store.policies import (
    BestPolicy,
    best_policy,
    has_weights,
    remove_old_weights,
    saved_policies,
)
from rollmill.pipeline.store.sources import rollout_files, scan_table
from rollmill.pipeline.training.job import SchedulePosition, refuse_unfit_start

log = logging.getLogger(__name__)


_T = TypeVar("_T")


def run_rounds(context: RunContext, hooks: RoundHooks | None = None) -> RunResult:
    """Runs the rounds that the folder has not finished."""
    hooks, rounds = hooks or RoundHooks(), Rounds(context)
    if rounds.evaluates_at_start():
        hooks.run_stage("evaluate-start", rounds.evaluate, 0)
    if version := rounds.best_on_other_tasks():
        hooks.run_stage("evaluate-best", rounds.evaluate_earlier, version)

    for number in rounds.unfinished():
        result, name = RoundResult(number), f"round-{number}"
        if rounds.is_warm_start(number):
            result.demonstrated = hooks.run_stage(f"{name}-demonstrate", rounds.demonstrate, number)
        else:
            result.generated = hooks.run_stage(f"{name}-generate", rounds.generate, number)
            rounds.record_shortfall(number, result.generated)
        if rounds.trains:
            result.trained = hooks.run_stage(f"{name}-train", rounds.train, number)
        if rounds.evaluates_after(number):
            if version := rounds.lost_peak(number):
                hooks.run_stage(f"{name}-evaluate-peak", rounds.evaluate_earlier, version)
            result.evaluated = hooks.run_stage(f"{name}-evaluate", rounds.evaluate, number)
        hooks.on_round_end(result)
        rounds.finish(number)

    return RunResult(
        milestones=rounds.milestones() if rounds.evaluates else [],
        reverse_kl=rounds.reverse_kl(),
        best=best_policy(context.folder),
        generated=None if rounds.trains else summarise_round(context, None),
        coverage=coverage_of(context, target_of(context)),
        short_rounds=rounds.short_rounds(),
    )


class RoundHooks:
    """Subclassed to follow the loop, as the Prefect flow does."""

    def run_stage(self, name: str, stage: Callable[[int], _T], number: int) -> _T:
        return stage(number)

    def on_round_end(self, result: RoundResult) -> None:
        pass


@dataclass
class RoundResult:
    """A stage that the round did not have, or a training with nothing to learn from, is None."""

    number: int
    demonstrated: int | None = None
    generated: Generated | None = None
    trained: Trained | None = None
    evaluated: Evaluated | None = None


@dataclass(frozen=True)
class RunResult:
    milestones: list[Milestone]
    reverse_kl: dict[int, float]
    """By round, where there is a teacher."""
    best: BestPolicy | None
    generated: Generated | None
    """All rounds together, if the run does not train."""
    coverage: Coverage
    short_rounds: list[int]
    """Those that kept fewer groups than asked for."""


@dataclass(frozen=True)
class Milestone:
    """An evaluated policy, and its gain over the one evaluated before."""

    stage: str
    result: Evaluated
    gain: tuple[float, float | None] | None


class Rounds:
    """The stages of a round. With `max_staleness` above 0, later rounds are sampled meanwhile."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._recipe = context, context.recipe
        self.trains = self._recipe.train.enabled
        self.evaluates = self.trains and context.env.score_kind != "none"
        self._first_sampled = int(self.trains and self._recipe.warm_start.demonstrations > 0)
        self.count = self._first_sampled + self._recipe.rounds
        self._ahead, self._takes_turns = 1, False
        self._monitor = health.TrainingMonitor(context, self._first_sampled, self.count)
        # It refuses now, rather than after an evaluation is paid for.
        screener_for(self._recipe, context.env.score_kind)
        if not self.trains:
            return
        require_torch("Training")
        if not self._recipe.policy.traits.gives_tokens:
            engine = self._recipe.policy.engine
            raise InputError(
                f"`rollmill run` loads each new policy into its engine, which the {engine} engine "
                "cannot do. Use vllm or embedded; or --no-train, then `rollmill train`."
            )
        refuse_unfit_start(context.policies.newest(), self._recipe.train)
        self._refuse_unfit_sampling("processed")
        if self.evaluates:
            self._held_out = EvaluationSet(self._recipe, context.env)
        if self.unfinished():
            preflight.check_rounds(context)
        if self.evaluates and best_policy(context.folder) is None:  # as after a repair
            record_best(context, self._held_out, range(self.unfinished().start))
        self._ahead, self._takes_turns = self._recipe.max_staleness, context.engines.takes_turns

    def unfinished(self) -> range:
        metrics = scan_table("metrics", self._context.folder.parts("metrics"))
        last = (
            metrics.filter(stage="round", name="finished")
            .select(pl.col("round").max())
            .collect()
            .item()
        )
        return range(0 if last is None else last + 1, self.count)

    def is_warm_start(self, number: int) -> bool:
        return number < self._first_sampled

    def evaluates_at_start(self) -> bool:
        return self.evaluates and self._context.policies.newest().version == 0

    def evaluates_after(self, number: int) -> bool:
        sampled_rounds = number + 1 - self._first_sampled
        is_due = number == self.count - 1 or sampled_rounds % self._recipe.evaluation.every == 0
        return self.evaluates and is_due

    def best_on_other_tasks(self) -> int | None:
        """If a resume has changed the held-out tasks, the version that was best on the old."""
        best = best_policy(self._context.folder) if self.evaluates and self.unfinished() else None
        return best.version if best and best.eval_set != self._held_out.name else None

    def lost_peak(self, number: int) -> int | None:
        """The version before a fall in the score. It may be the best, and is due no evaluation."""
        version = self._monitor.lost_peak(number)
        return version if version and has_weights(self._context.folder.policy(version)) else None

    def demonstrate(self, number: int) -> int:
        return demonstrate(self._context, number)

    def generate(self, number: int) -> Generated:
        context = self._context
        if train.trained_in(context, number):  # its data is closed, whatever --groups is now
            return summarise_round(context, number)
        self._open_from(number)
        generated = generate.close_round(context, self._sampler, number)
        if self.trains:
            self._monitor.after_sampling(number)
        return generated

    def record_shortfall(self, number: int, generated: Generated) -> None:
        context = self._context
        if generated.short_by:
            context.record(context.metrics("round", number, {"short_by": generated.short_by}))

    def short_rounds(self) -> list[int]:
        """Those of earlier starts too, or a retry would turn a short run into a complete one."""
        metrics = scan_table("metrics", self._context.folder.parts("metrics"))
        recorded = metrics.filter(stage="round", name="short_by").collect()["round"].unique().sort()
        return [number for number in recorded if summarise_round(self._context, number).short_by]

    def reverse_kl(self) -> dict[int, float]:
        metrics = scan_table("metrics", self._context.folder.parts("metrics"))
        recorded = metrics.filter(stage="generate", name="reverse_kl").sort("round", "created_at")
        return dict(recorded.select("round", "value").collect().iter_rows())

    def wait_for_sampling(self, number: int) -> None:
        """Of a round that `generate` has opened, which may be a later one than its own."""
        self._sampler.wait_for(number)

    def sample_ahead(self, number: int) -> range:
        """Waits for this round and all that may be sampled before it is trained, and gives them."""
        self._open_from(number)
        numbers = range(number, number + 1) if self._takes_turns else self._open_rounds(number)
        for own in numbers:
            self.wait_for_sampling(own)
        return numbers

    def train(self, number: int) -> Trained | None:
        context = self._context
        trained = train.train(context, self._training_request(number))
        if trained is None:
            log.warning("Round %d has nothing to learn from, so the policy stays.", number)
        self._remove_old_weights()
        if self._ahead and not self._takes_turns and number + 1 < self.count:
            self._open_from(number + 1)  # now, so that it need not wait for an evaluation
        self._monitor.after_training(number)
        return trained

    def evaluate_earlier(self, version: int) -> Evaluated:
        folder = self._context.folder
        [record] = [own for own in saved_policies(folder) if own["version"] == version]
        policy = Policy(version, record["policy_id"], folder.policy(version))
        return self.evaluate(record["round"], policy)

    def evaluate(self, number: int, policy: Policy | None = None) -> Evaluated:
        if (
            self._ahead
            and "_sampler" in vars(self)
            and (policy or self._context.policies.opponent(self._held_out.score_kind))
        ):
            if self._takes_turns and self._sampler.is_sampling:
                self._context.start_engines()  # groups that were carried over cannot end asleep
            self._sampler.pause()  # the engine may have to sample another than the newest
        result = evaluate.evaluate(self._context, self._held_out, number, policy)
        log.info("Policy %d scores %.1f%%", result.version, 100 * result.overall.accuracy)
        record_best(self._context, self._held_out, {*range(self.unfinished().start), number})
        self._remove_old_weights()
        if result.version and policy is None:
            self._monitor.after_evaluation(number, self._held_out)
        return result

    def finish(self, number: int) -> None:
        context = self._context
        version = context.policies.newest().version
        context.writer.commit(context.metrics("round", number, {"finished": 1}, version=version))
        context.writer.seal()

    def milestones(self) -> list[Milestone]:
        context, held_out = self._context, self._held_out
        found: list[Milestone] = []
        rounds: list[int] = []
        for record in [{"version": 0}, *saved_policies(context.folder)]:
            rounds += [record["round"]] if record["version"] else []
            if result := stored_evaluation(context.folder, held_out, record["version"]):
                gain = None
                if found:
                    before = found[-1].result.version
                    gain = paired_gain(context.folder, held_out, before, result.version)
                found.append(Milestone(self._label(rounds, record.get("algo")), result, gain))
                rounds = []
        return found

    @cached_property
    def _sampler(self) -> RoundSampler:
        return RoundSampler(
            self._context,
            target_of(self._context),
            lambda number: f"Round {number}, sampling",
            takes_turns=self._takes_turns,
        )

    def _open_from(self, next_trained: int) -> None:
        """Each round before one adds at most 1 to the version that will train on it."""

        def start_engines() -> None:
            self._context.start_engines()
            self._refuse_unfit_sampling(self._context.engines.by_role["policy"].logprobs_mode)

        oldest = self._oldest_version()
        numbers = self._open_rounds(next_trained)
        self._sampler.open(
            {n: oldest + i * self.trains for i, n in enumerate(numbers)}, start_engines
        )

    def _open_rounds(self, next_trained: int) -> range:
        return range(next_trained, min(self.count, next_trained + self._ahead + 1))

    def _remove_old_weights(self) -> None:
        if keep := self._recipe.train.keep_policies:
            # The sampler may still have segments in flight with the policies before.
            is_idle = self._takes_turns and not (
                "_sampler" in vars(self) and self._sampler.is_sampling
            )
            remove_old_weights(self._context.folder, max(keep, 1 if is_idle else self._ahead + 1))

    def _oldest_version(self) -> int:
        return self._context.policies.newest().version - self._recipe.max_staleness

    def _training_request(self, number: int) -> TrainingRequest:
        context, settings = self._context, self._recipe.train
        files = rollout_files(context.folder, number)
        if self.is_warm_start(number):
            own = self._recipe.warm_start.model_dump(exclude={"demonstrations"})
            warm = settings.model_copy(update={**own, "algo": "sft"})
            return TrainingRequest(number, files, warm, "Warm start")
        position = SchedulePosition()
        if settings.schedule_over == "run":
            records = saved_policies(context.folder)
            updates = sum(len(r["steps"]) for r in records if not self.is_warm_start(r["round"]))
            position = SchedulePosition(updates, number - self._first_sampled, self._recipe.rounds)
        if not train.trained_in(context, number):
            self._record_too_stale(number)
        title = f"Round {number}, {settings.algo}"
        return TrainingRequest(number, files, settings, title, self._oldest_version(), position)

    def _record_too_stale(self, number: int) -> None:
        """Only a resume leaves such tokens in kept groups. A sealed file is never rewritten."""
        context, oldest = self._context, self._oldest_version()
        rows = scan_table("rollouts", context.folder.parts("rollouts", number)).filter("kept")
        ages = rows.group_by("group_id").agg(
            pl.col("version_start").min(), pl.col("version_end").max()
        )
        stale = ages.filter(pl.col("version_start") < oldest).collect()
        if stale.is_empty():
            return
        whole = sorted(stale.filter(pl.col("version_end") < oldest)["group_id"])
        marks: list[Mapping[str, float | str]] = [{"oldest_version": oldest}]
        marks += ({"too_stale": name} for name in whole)
        context.writer.commit(
            itertools.chain.from_iterable(context.metrics("round", number, own) for own in marks)
        )
        text = (
            f"{len(stale):,} kept groups of round {number} have tokens that are staler than "
            f"max_staleness now allows, and {len(whole):,} of them have no others. Those tokens "
            "stay stored, and are not trained on."
        )
        health.warn(context, number, "too_stale", text)

    def _label(self, rounds: list[int], algo: object) -> str:
        if not rounds:
            return "start"
        if self.is_warm_start(rounds[-1]):
            return "warm start (SFT)"
        span = f"round {rounds[0]}" if len(rounds) == 1 else f"rounds {rounds[0]}-{rounds[-1]}"
        return f"{span} ({str(algo).upper()})"

    def _refuse_unfit_sampling(self, logprobs_mode: str | None) -> None:
        """Before a round is paid for, rather than when the trainer meets its rows."""
        settings = self._recipe.train
        cause = generate.unfit_for_grpo(self._recipe.sampling, logprobs_mode)
        if cause and self.trains and settings.is_policy_gradient and not settings.assume_on_policy:
            raise InputError(
                f"{settings.algo_name} could not learn from this run's rows, as {cause}. Change "
                "that, or accept the bias with --set train.assume_on_policy=true."
            )
