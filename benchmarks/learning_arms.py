"""The learning benchmark's arms. Each is one run folder, which resumes, and one JSON result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from rollmill.pipeline.recipe.resolving import Invocation
from rollmill.pipeline.stages.rounds import Rounds
from rollmill.pipeline.stages.train import trained_in
from rollmill.pipeline.stages.workspace import Workspace, open_workspace
from rollmill.pipeline.store.durable import write_json
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.frames import scan
from rollmill.pipeline.store.policies import saved_policies

RECIPE = Path(__file__).with_name("learning.yaml")
GRPO, CONTROL, DECOUPLED, COUPLED = "grpo", "more-sft", "stale-decoupled", "stale-coupled"
STALENESS = 4

Result = dict[str, Any]


@dataclass(frozen=True)
class Arms:
    out: Path
    fields: dict[str, Any]
    """Changes to the recipe, for every arm."""

    def grpo_and_control(self, seed: int) -> list[Result]:
        """The control is a warm start that is longer by the time that GRPO took.

        It starts afresh, so that one schedule spans all its worked answers.
        """
        grpo = self._run(GRPO, seed, {})
        longer = 1 + grpo["grpo_s"] / grpo["sft_s"]
        fields = {"warm_start.demonstrations": round(grpo["demonstrations"] * longer)}
        return [grpo, self._run(CONTROL, seed, fields)]

    def stale(self, arm: str, seed: int) -> list[Result]:
        overlap = {"max_staleness": STALENESS, "take_turns": False}
        return [self._run(arm, seed, overlap | {"train.decoupled": arm == DECOUPLED})]

    def _run(self, arm: str, seed: int, fields: dict[str, Any]) -> Result:
        name = f"{arm}-{seed}"
        invocation = Invocation("run", str(RECIPE), fields=self.fields | fields | {"seed": seed})
        with open_workspace(invocation, RunFolder(self.out / name)) as workspace:
            plan = Rounds(workspace)
            if plan.evaluates_at_start():
                plan.evaluate(0)
            count = 1 if arm == CONTROL else plan.count
            for number in range(plan.unfinished().start, count):
                _round(workspace, plan, number)
                print(f"{name}: {number + 1} of {count} rounds", flush=True)
            result = {"arm": arm, "seed": seed, **_measure(workspace, plan)}
        write_json(self.out / f"{name}.json", result)
        return result


def _round(workspace: Workspace, plan: Rounds, number: int) -> None:
    if plan.is_warm_start(number):
        plan.demonstrate(number)
    else:
        plan.generate(number)
        # The sampler gets its full lead, or a fast trainer would never see old rows.
        ahead = min(number + workspace.recipe.max_staleness, plan.count - 1)
        if ahead > number and not trained_in(workspace, number):
            plan.wait_for_sampling(ahead)
    plan.train(number)
    if plan.evaluates_after(number):
        plan.evaluate(number)
    plan.finish(number)


def _measure(workspace: Workspace, plan: Rounds) -> Result:
    folder = workspace.folder
    round_of = {record["version"]: record["round"] for record in saved_policies(folder)}
    evals = scan("evals", folder.parts("evals")).filter(status="ok")
    curve = []
    for milestone in plan.milestones():
        result = milestone.result
        scores = evals.filter(policy_id=result.policy_id).select("task_index", "score").collect()
        curve.append(
            {
                "round": round_of.get(result.version),
                "accuracy": result.overall.accuracy,
                "constant_baseline": result.overall.constant_baseline,
                "scores": {str(task): score for task, score in scores.iter_rows()},
            }
        )

    times = scan("metrics", folder.parts("metrics")).filter(
        pl.col("stage").is_in(["generate", "train"]), name="seconds"
    )
    seconds = times.select(
        sft_s=pl.col("value").filter(pl.col("round") == 0).sum(),
        grpo_s=pl.col("value").filter(pl.col("round") > 0).sum(),
    )
    trainer_version = {number: version - 1 for version, number in round_of.items()}
    learnt = scan("rollouts", folder.parts("rollouts")).filter(
        "kept", pl.col("round").is_in(list(trainer_version))
    )
    age = pl.col("round").replace_strict(trainer_version) - pl.col("version_start")
    staleness = learnt.select(mean_staleness=age.mean(), most_staleness=age.max())
    return {
        "demonstrations": workspace.recipe.warm_start.demonstrations,
        **seconds.collect().row(0, named=True),
        **staleness.collect().row(0, named=True),
        "curve": curve,
    }
