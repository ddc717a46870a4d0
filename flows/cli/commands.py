"""What the command line does with a command's parsed flags."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from rollmill.flows.display import as_text
from rollmill.flows.jobs.dispatch import perform
from rollmill.pipeline.errors import InputError, RollmillError

log = logging.getLogger(__name__)

Options = dict[str, Any]

_DEFAULT_PREFECT_URL = "http://127.0.0.1:4200/api"


def execute(command: str, options: Options) -> None:
    if command == "query":
        _query(options)
    elif command == "serve":
        _serve(options)
    else:
        as_json = options.pop("json", False)
        try:
            outcome = perform(command, options)
        except RollmillError as error:
            if as_json and (figures := getattr(error, "figures", None)):
                error.summary = json.dumps(figures, indent=2)
            raise
        print(json.dumps(outcome.figures, indent=2) if as_json else as_text(outcome.blocks))


def _query(options: Options) -> None:
    from rollmill.flows.cli.query_output import print_answer, print_names
    from rollmill.pipeline.paths import is_url
    from rollmill.pipeline.store.query import is_sql, run_query
    from rollmill.pipeline.store.sources import open_sources

    *runs, last = options["words"]
    names_a_run = is_url(last) or (is_sql(last) and _has_description(last))
    if not runs or names_a_run:
        open_sources([*runs, last])
        print_names()
    else:
        print_answer(run_query(open_sources(runs), last), options["format"])


def _has_description(path: str) -> bool:
    return os.path.isfile(Path(path, "run.json"))  # noqa: PTH113  (Path's raises on a long text)


def _serve(options: Options) -> None:
    from rollmill.flows.prefect_server import switch_off_telemetry, wait_for_server

    if options["limit"] < 1:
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
        serve(
            *offered, limit=options["limit"], print_starting_message=False, pause_on_shutdown=False
        )
