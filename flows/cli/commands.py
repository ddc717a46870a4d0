"""What each command does with its parsed flags."""

from __future__ import annotations

import json
import logging
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollmill.flows.display import Table, as_text
from rollmill.pipeline.errors import InputError

if TYPE_CHECKING:
    from rollmill.pipeline.store.folder import RunFolder

log = logging.getLogger(__name__)

Options = dict[str, Any]

_ONE_STAGE = ("generate", "train", "evaluate", "score", "rescore", "calibrate")
_JOB_MODULES = {name: name for name in ("curate", "export", "publish", "report")}
_JOB_MODULES["import"] = "importing"
_DEFAULT_PREFECT_URL = "http://127.0.0.1:4200/api"


def _one_stage(command: str, options: Options) -> None:
    from rollmill.flows.jobs.stages import JOBS
    from rollmill.flows.options import invocation_of
    from rollmill.pipeline.stages.workspace import folder_for, open_workspace

    invocation = invocation_of(command, options)
    folder = folder_for(options["out"], invocation)
    with _saying_how_to_resume(folder), open_workspace(invocation, folder) as workspace:
        outcome = JOBS[command](workspace)
    outcome.unless_short()
    print(json.dumps(outcome.figures, indent=2) if options.get("json") else as_text(outcome.blocks))


def _job(module: str, options: Options) -> None:
    as_json = options.pop("json", False)
    outcome = import_module(f"rollmill.flows.jobs.{module}").job(**options).unless_short()
    print(json.dumps(outcome.figures, indent=2) if as_json else as_text(outcome.blocks))


def _run(options: Options) -> None:
    from rollmill.flows.options import invocation_of
    from rollmill.flows.prefect_server import any_server
    from rollmill.pipeline.recipe.resolving import resolve
    from rollmill.pipeline.stages.workspace import folder_for
    from rollmill.pipeline.store.lock import refuse_foreign

    invocation = invocation_of("run", options)
    folder = folder_for(options["out"], invocation)
    # Checked here too, so that a typing error does not wait for Prefect to start.
    refuse_foreign(folder)
    resolve(invocation, folder.description() if folder.is_run() else None)
    with _saying_how_to_resume(folder), any_server():
        from prefect.exceptions import TerminationSignal

        from rollmill.flows import prefect_flows

        _silence_prefect()
        try:
            outcome = prefect_flows.run(**{**options, "out": str(folder.path)})
        except TerminationSignal:
            raise KeyboardInterrupt from None
    print(as_text(outcome.blocks))


def _merge(options: Options) -> None:
    from rollmill.flows.typed import shown
    from rollmill.pipeline.models.requirements import require_torch
    from rollmill.pipeline.recipe.resolving import Invocation
    from rollmill.pipeline.stages.workspace import folder_for

    require_torch("Merging")
    from rollmill.pipeline.training.merge import merge

    out = folder_for(options["out"], Invocation("merge")).path
    policy = merge(options["policy"], out, model=options["model"], dtype=options["dtype"])
    print(as_text([f"Wrote {shown(policy)} as a plain {options['dtype']} model to {shown(out)}"]))


def _validate(options: Options) -> None:
    from rollmill.flows.options import invocation_of
    from rollmill.pipeline.recipe.resolving import resolve
    from rollmill.pipeline.stages.validate import validate

    checks = validate(resolve(invocation_of("validate", options), None)[1])
    rows = [[check.name, check.outcome, check.detail] for check in checks]
    print(as_text([Table(["check", "outcome", "detail"], rows)]), flush=True)
    if failed := [check.name for check in checks if check.outcome == "failed"]:
        raise InputError(f"The environment failed these checks: {'; '.join(failed)}.")


def _query(options: Options) -> None:
    from rollmill.flows.cli.query_output import print_answer, print_names
    from rollmill.pipeline.store.folder import RunFolder
    from rollmill.pipeline.store.query import run_query

    folder = RunFolder.existing(options["run"])
    if options["query"] is None:
        print_names()
    else:
        print_answer(run_query(folder, options["query"]), options["format"])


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


@contextmanager
def _saying_how_to_resume(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        hint = f"To resume, repeat the command with --out {shlex.quote(str(folder.path))}"
        raise KeyboardInterrupt(hint if folder.is_run() else "") from None


def _silence_prefect() -> None:
    """Its console would repeat each of our messages with a traceback. Its UI still gets them."""
    from prefect.logging.handlers import PrefectConsoleHandler

    for name in [None, *logging.root.manager.loggerDict]:
        for handler in logging.getLogger(name).handlers:
            if isinstance(handler, PrefectConsoleHandler):
                handler.addFilter(lambda record: not record.name.startswith("prefect"))


COMMANDS: dict[str, Callable[[Options], None]] = {
    "run": _run,
    "merge": _merge,
    "validate": _validate,
    "query": _query,
    "serve": _serve,
    **{name: partial(_one_stage, name) for name in _ONE_STAGE},
    **{name: partial(_job, module) for name, module in _JOB_MODULES.items()},
}
