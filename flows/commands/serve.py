"""`rollmill serve`."""

import logging
import os

from rollmill.flows.display import CommandOutput
from rollmill.flows.options import Command, option
from rollmill.pipeline.errors import InputError

log = logging.getLogger(__name__)

_DEFAULT_PREFECT_URL = "http://127.0.0.1:4200/api"


class ServeCommand(Command):
    """Serve the Prefect deployments, beside `prefect server start`."""

    command = "serve"

    limit: int = option("flow runs at a time", "N", default=1)

    def execute(self) -> CommandOutput:
        from rollmill.flows.orchestration.server import switch_off_telemetry, wait_for_server

        if self.limit < 1:
            raise InputError("--limit must be 1 or more.")
        switch_off_telemetry()
        from prefect import serve
        from prefect.settings import PREFECT_API_URL, temporary_settings

        from rollmill.flows.deployments import deployments

        url = os.environ["PREFECT_API_URL"] = PREFECT_API_URL.value() or _DEFAULT_PREFECT_URL
        with temporary_settings({PREFECT_API_URL: url}):
            wait_for_server(url)
            offered = deployments()
            log.info("Serving these deployments to %s, until Ctrl-C:", url)
            for deployment in offered:
                log.info("  prefect deployment run %s", deployment.full_name)
            # They have no schedules to pause, and trying would hang if the server stopped first.
            serve(*offered, limit=self.limit, print_starting_message=False, pause_on_shutdown=False)
        return CommandOutput([])
