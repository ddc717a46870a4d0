"""Makes a flow of a function, with what all ours share: a folder, retries, a log, and no keys."""

import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext

from rollmill.flows import prefect_ui
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.prefect_folders import folder_of, refuse_vanishing
from rollmill.flows.prefect_keys import HIDDEN, failures_without_keys, parameters_without_keys
from rollmill.pipeline.errors import InputError, StoppedShortError

log = logging.getLogger(__name__)

_P = ParamSpec("_P")


class _KeylessFlow(Flow[_P, Outcome]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What Prefect stores of a call. The function still gets the values themselves."""
        stored: dict[str, Any] = parameters_without_keys(super().serialize_parameters(parameters))
        return stored


def operated_flow(
    name: str, *, makes_folder: bool = True
) -> Callable[[Callable[_P, Outcome]], Flow[_P, Outcome]]:
    def decorate(work: Callable[_P, Outcome]) -> Flow[_P, Outcome]:
        @functools.wraps(work)
        def attempt(*arguments: _P.args, **flags: _P.kwargs) -> Outcome:
            context = FlowRunContext.get()
            assert context is not None and context.flow_run is not None
            client, flow_run = context.client, context.flow_run
            assert isinstance(client, SyncPrefectClient)
            given = inspect.signature(work).bind(*arguments, **flags)
            if makes_folder and not given.arguments.get("out"):
                stem = Path(given.arguments.get("recipe") or name).stem
                given.arguments["out"] = folder_of(flow_run, stem)
            try:
                with prefect_ui.logs_forwarded(), failures_without_keys():
                    _erase_keys(client, flow_run, given.arguments)
                    _refuse_vanishing_output(given.arguments)
                    return work(*given.args, **given.kwargs)
            except (InputError, StoppedShortError):
                _forgo_retries(client, flow_run)
                raise

        return _KeylessFlow(attempt, name=name, persist_result=False)

    return decorate


def _erase_keys(client: SyncPrefectClient, flow_run: FlowRun, given: dict[str, Any]) -> None:
    """A deployment's parameters are stored before any code of ours runs."""
    if lost := [name for name, value in given.items() if HIDDEN in str(value)]:
        raise InputError(
            f"A key was erased from the parameter '{lost[0]}', so this flow run cannot be "
            "repeated. Start another, with the key in the environment."
        )
    if (erased := parameters_without_keys(flow_run.parameters)) != flow_run.parameters:
        client.update_flow_run(flow_run.id, parameters=erased)
        log.warning(
            "A parameter seems to hold a key. It is now erased from this flow run, but Prefect "
            "had stored it: replace the key, and keep the new one in the environment."
        )


def _refuse_vanishing_output(given: dict[str, Any]) -> None:
    if "out" in given or given.get("dry_run"):
        refuse_vanishing(given.get("out") or given.get("dry_run") or ".")


def _forgo_retries(client: SyncPrefectClient, flow_run: FlowRun) -> None:
    """Prefect's flows have no retry condition. None, unlike 0, is filled in at the next start."""
    if flow_run.empirical_policy.retries:
        policy = flow_run.empirical_policy.model_copy(update={"retries": None})
        client.update_flow_run(flow_run.id, empirical_policy=policy)
