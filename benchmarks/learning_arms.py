"""The learning benchmark's arms. Each is one run folder, which resumes, and one JSON result."""

import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from rollmill.pipeline.durable import publish, write_json
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.evaluation.results import Evaluated
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.evaluate import evaluate
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.rounds import Rounds
from rollmill.pipeline.run.train import trained_in
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.policies import saved_policies
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.store.sources import scan_table

RECIPE = Path(__file__).with_name("learning.yaml")
GRPO, CONTROL, DECOUPLED, COUPLED = "grpo", "more-sft", "stale-decoupled", "stale-coupled"
STALENESS = 4
_OTHER_SEEDS = 1000

Result = dict[str, Any]


@dataclass(frozen=True)
class Arms:
    out: Path
    fields: dict[str, Any]
    """Changes to the recipe, for every arm."""

    def warm_start(self, seed: int) -> None:
        """Every arm of a seed goes on from this one."""
        with self._opened(f"warm-{seed}", {"seed": seed}) as context:
            plan = Rounds(context)
            if 0 in plan.unfinished():
                _round(context, plan, 0)

    def grpo_and_control(self, seed: int) -> list[Result]:
        self.warm_start(seed)
        grpo = self._grpo(GRPO, seed, {})
        count = round(grpo["demonstrations"] * grpo["grpo_s"] / grpo["sft_s"])
        return [grpo, self._more_sft(seed, count)]

    def stale(self, arm: str, seed: int) -> list[Result]:
        fields = {"max_staleness": STALENESS, "take_turns": False, "evaluation.every": 10**6}
        return [self._grpo(arm, seed, fields | {"train.decoupled": arm == DECOUPLED})]

    def _grpo(self, arm: str, seed: int, fields: dict[str, Any]) -> Result:
        if not (folder := self.out / f"{arm}-{seed}").exists():
            draft = folder.with_suffix(".draft")
            publish(shutil.copytree(self.out / f"warm-{seed}", draft, dirs_exist_ok=True), folder)
        with self._opened(folder.name, fields) as context:
            plan = Rounds(context)
            for number in plan.unfinished():
                _round(context, plan, number)
                print(f"{folder.name}: round {number} of {plan.count - 1}", flush=True)
            curve = [_point(context, milestone.result) for milestone in plan.milestones()]
            return self._saved(arm, seed, curve=curve, **_measure(context))

    def _more_sft(self, seed: int, count: int) -> Result:
        """Under another seed, so that its worked answers are new ones."""
        fields = {"seed": seed + _OTHER_SEEDS, "warm_start.demonstrations": count}
        fields["policy.adapter"] = str(self.out / f"warm-{seed}")
        with self._opened(name := f"{CONTROL}-{seed}", fields) as context:
            plan = Rounds(context)
            plan.demonstrate(0)
            trained = plan.train(0)
        fields = {"seed": seed, "policy.adapter": str(self.out / name)}
        with self._opened(f"{name}-evaluation", fields, "evaluate") as context:
            result = evaluate(context, EvaluationSet(context.recipe, context.env), 0)
            curve = [_point(context, result)]
        return self._saved(CONTROL, seed, curve=curve, demonstrations=count, sft_s=trained.seconds)

    def _opened(
        self, name: str, fields: dict[str, Any], command: str = "run"
    ) -> AbstractContextManager[RunContext]:
        invocation = Invocation(command, str(RECIPE), fields=self.fields | fields)
        return open_run(invocation, RunFolder(self.out / name))

    def _saved(self, arm: str, seed: int, **figures: Any) -> Result:
        result = {"arm": arm, "seed": seed, **figures}
        write_json(self.out / f"{arm}-{seed}.json", result)
        return result


def _round(context: RunContext, plan: Rounds, number: int) -> None:
    if plan.is_warm_start(number):
        plan.demonstrate(number)
    else:
        plan.generate(number)
        # The sampler gets its full lead, or a fast trainer would never see old rows.
        ahead = min(number + context.recipe.max_staleness, plan.count - 1)
        if ahead > number and not trained_in(context, number):
            plan.wait_for_sampling(ahead)
    plan.train(number)
    if plan.evaluates_after(number):
        plan.evaluate(number)
    plan.finish(number)


def _point(context: RunContext, result: Evaluated) -> Result:
    folder = context.folder
    round_of = {record["version"]: record["round"] for record in saved_policies(folder)}
    evals = scan_table("evals", folder.parts("evals")).filter(
        status="ok", policy_id=result.policy_id
    )
    scores = evals.select("task_index", "score").collect()
    return {
        "round": round_of.get(result.version),
        "accuracy": result.overall.accuracy,
        "constant_baseline": result.overall.constant_baseline,
        "scores": {str(task): score for task, score in scores.iter_rows()},
    }


def _measure(context: RunContext) -> Result:
    folder = context.folder
    times = scan_table("metrics", folder.parts("metrics")).filter(
        pl.col("stage").is_in(["generate", "train"]), name="seconds"
    )
    seconds = times.select(
        sft_s=pl.col("value").filter(pl.col("round") == 0).sum(),
        grpo_s=pl.col("value").filter(pl.col("round") > 0).sum(),
    )
    trainer_version = {record["round"]: record["version"] - 1 for record in saved_policies(folder)}
    learnt = scan_table("rollouts", folder.parts("rollouts")).filter(
        "kept", pl.col("round").is_in(list(trainer_version))
    )
    age = pl.col("round").replace_strict(trainer_version) - pl.col("version_start")
    staleness = learnt.select(mean_staleness=age.mean(), most_staleness=age.max())
    return {
        "demonstrations": context.recipe.warm_start.demonstrations,
        **seconds.collect().row(0, named=True),
        **staleness.collect().row(0, named=True),
    }
