"""Chooses a run's best policy by held-out score, and names it in run.json."""

from collections.abc import Collection
from dataclasses import asdict

from rollmill.pipeline.durable import write_json
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.evaluation.results import scores_by_version
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.store.policies import BEST_KEY, BestPolicy, has_weights, saved_policies

# A policy that got a verdict on few tasks, perhaps the easy ones, must not win by that.
_LEAST_SHARE_OF_TASKS = 0.9


def record_best(context: RunContext, held_out: EvaluationSet, rounds: Collection[int]) -> None:
    """Among the policies of these rounds, whose evaluations are complete. A tie goes to the newer.

    Scores on other tasks do not count. Where there is none on these, the record stays.
    """
    folder, scores = context.folder, scores_by_version(context.folder, held_out)
    ids = {
        record["version"]: record["policy_id"]
        for record in saved_policies(folder)
        if record["round"] in rounds and record["version"] in scores
    }
    usable = [version for version in ids if has_weights(folder.policy(version))]
    if not usable:
        return
    enough = _LEAST_SHARE_OF_TASKS * max(scores[version].tasks for version in usable)
    _, version = max((scores[v].score, v) for v in usable if scores[v].tasks >= enough)
    best = BestPolicy(
        version=version,
        policy_id=ids[version],
        score=scores[version].score,
        tasks=scores[version].tasks,
        eval_set=held_out.name,
        evaluated=len(ids),
        start_score=scores[0].score if 0 in scores else None,
    )
    context.description[BEST_KEY] = asdict(best)
    # This key alone: new settings are stored only once the engines have started with them.
    write_json(folder.description_file, folder.description() | {BEST_KEY: asdict(best)})
