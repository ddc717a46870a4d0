"""The commands on stored runs as Prefect flows, each with its job's own parameters."""

import functools
from collections.abc import Callable
from typing import Any

from prefect import Flow

from rollmill.flows import prefect_ui
from rollmill.flows.jobs import curate as _curate
from rollmill.flows.jobs import export as _export
from rollmill.flows.jobs import importing as _importing
from rollmill.flows.jobs import publish as _publish
from rollmill.flows.jobs import report as _report
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.operated import operated_flow


def _as_flow(
    name: str, attribute: str, job: Callable[..., Outcome], *, makes_folder: bool = False
) -> Flow[..., Outcome]:
    @functools.wraps(job)
    def work(*arguments: Any, **flags: Any) -> Outcome:
        outcome = job(*arguments, **flags)
        prefect_ui.show(name, outcome.blocks, f"rollmill-{name}", outcome.out)
        return outcome.unless_short()

    work.__module__, work.__name__ = __name__, attribute  # a deployment imports it by these
    return operated_flow(name, makes_folder=makes_folder)(work)


curate = _as_flow("curate", "curate", _curate.job, makes_folder=True)
export = _as_flow("export", "export", _export.job)
import_file = _as_flow("import", "import_file", _importing.job, makes_folder=True)
publish = _as_flow("publish", "publish", _publish.job)
report = _as_flow("report", "report", _report.job)

FLOWS = (curate, export, import_file, publish, report)
