"""Ties a flow run to its folder."""

import re
import socket
from pathlib import Path

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import (
    FlowRunFilter,
    FlowRunFilterState,
    FlowRunFilterStateType,
)
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.context import FlowRunContext
from prefect.states import Crashed

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.paths import expanded

_LABEL = "rollmill.folder"
_WORKERS_OWN = re.compile(r"tmp\w{8}prefect")  # as the process worker names it
_RUNNING = FlowRunFilter(
    state=FlowRunFilterState(type=FlowRunFilterStateType(any_=[StateType.RUNNING]))
)


def folder_of(flow_run: FlowRun, name: str) -> str:
    """Made only of what a retry keeps, so that every attempt finds the same one."""
    assert flow_run.created is not None
    return str(Path("runs", f"{name}-{flow_run.created:%Y%m%d-%H%M%S}-{flow_run.id.hex[-8:]}"))


def refuse_vanishing(place: str | Path) -> None:
    path = expanded(place).resolve()
    if any(map(_WORKERS_OWN.fullmatch, path.parts)):
        raise InputError(
            f"{path} is in the worker's temporary folder, which is deleted when the flow run ends. "
            "Set the job variable working_dir, or give an absolute path."
        )


def take_over(folder: Path) -> None:
    """For the holder of the folder's lock: any other flow run that is Running in it has died."""
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    client, own = context.client, context.flow_run
    assert isinstance(client, SyncPrefectClient)
    place = f"{socket.gethostname()}:{folder.resolve()}"
    client.update_flow_run_labels(own.id, {_LABEL: place})
    for other in client.read_flow_runs(flow_run_filter=_RUNNING):
        if other.id != own.id and other.labels.get(_LABEL) == place:
            message = f"Its process was killed. The flow run {own.name} resumed its folder."
            client.set_flow_run_state(other.id, Crashed(message=message))
