"""`rollmill validate`."""

from typing import Any

from rollmill.flows.display import Table, as_text
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.options import invocation_of
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.run.validate import validate
from rollmill.pipeline.store.run_settings import resolve


def job(**options: Any) -> Outcome:
    checks = validate(resolve(invocation_of("validate", options), None)[1])
    rows = [[check.name, check.outcome, check.detail] for check in checks]
    table = Table(["check", "outcome", "detail"], rows)
    if failed := [check.name for check in checks if check.outcome == "failed"]:
        message = f"The environment failed these checks: {'; '.join(failed)}."
        raise InputError(message, summary=as_text([table]))
    return Outcome([table], {check.name: check.outcome for check in checks})
