"""`rollmill run`: the flow, with a Prefect server for as long as it takes."""

import logging
from typing import Any

from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.jobs.stages import saying_how_to_resume
from rollmill.flows.options import invocation_of
from rollmill.flows.prefect_server import any_server
from rollmill.pipeline.run.opening import folder_for
from rollmill.pipeline.store.lock import refuse_foreign
from rollmill.pipeline.store.run_settings import resolve


def job(**options: Any) -> Outcome:
    invocation = invocation_of("run", options)
    folder = folder_for(options["out"], invocation)
    # Checked here too, so that a typing error does not wait for Prefect to start.
    refuse_foreign(folder)
    resolve(invocation, folder.description() if folder.is_run() else None)
    with saying_how_to_resume(folder), any_server():
        from prefect.exceptions import TerminationSignal

        from rollmill.flows import prefect_flows

        _silence_prefect()
        try:
            outcome: Outcome = prefect_flows.run(**{**options, "out": str(folder.path)})
        except TerminationSignal:
            raise KeyboardInterrupt from None
    return outcome


def _silence_prefect() -> None:
    """Its console would repeat each of our messages with a traceback. Its UI still gets them."""
    from prefect.logging.handlers import PrefectConsoleHandler

    for name in [None, *logging.root.manager.loggerDict]:
        for handler in logging.getLogger(name).handlers:
            if isinstance(handler, PrefectConsoleHandler):
                handler.addFilter(lambda record: not record.name.startswith("prefect"))
