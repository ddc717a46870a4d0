"""`rollmill merge`."""

from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.typed import shown
from rollmill.pipeline.models.requirements import require_torch
from rollmill.pipeline.run.opening import folder_for
from rollmill.pipeline.store.run_settings import Invocation


def job(policy: str, out: str | None, model: str | None, dtype: str) -> Outcome:
    require_torch("Merging")
    from rollmill.pipeline.training.merge import merge

    folder = folder_for(out, Invocation("merge")).path
    merged = merge(policy, folder, model=model, dtype=dtype)
    return Outcome(
        [f"Wrote {shown(merged)} as a plain {dtype} model to {shown(folder)}"], out=folder
    )
