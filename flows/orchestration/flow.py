"""Makes a Prefect flow of a command: its parameters, its folder, its retries and its log."""

import inspect
import logging
import re
import socket
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import (
    FlowRunFilter,
    FlowRunFilterState,
    FlowRunFilterStateType,
)
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.context import FlowRunContext
from prefect.states import Crashed

from rollmill.flows.chain_steps import StepHooks
from rollmill.flows.commands.shared import OutOptions, RunFolderCommand
from rollmill.flows.display import CommandOutput
from rollmill.flows.options import Command, docstring_of, options_of, plain
from rollmill.flows.orchestration import ui
from rollmill.flows.orchestration.keys import HIDDEN, failures_without_keys, parameters_without_keys
from rollmill.pipeline.errors import InputError, StoppedShortError
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.run.opening import folder_for, open_run
from rollmill.pipeline.store.status import record_shortfall

log = logging.getLogger(__name__)

_FOLDER_LABEL = "rollmill.folder"
_WORKER_TEMP_DIR = re.compile(r"tmp\w{8}prefect")  # as the process worker names it
_RUNNING = FlowRunFilter(
    state=FlowRunFilterState(type=FlowRunFilterStateType(any_=[StateType.RUNNING]))
)


def make_flow(model: type[Command], entrypoint: str, **defaults: Any) -> Flow[..., CommandOutput]:
    """`entrypoint` is the dotted name by which a deployment imports the flow."""
    signature = _signature(model, defaults)

    def attempt(*arguments: Any, **keywords: Any) -> CommandOutput:
        return _attempt(model, defaults | signature.bind(*arguments, **keywords).arguments)

    attempt.__module__, _, attempt.__name__ = entrypoint.rpartition(".")
    attempt.__doc__ = docstring_of(model)
    vars(attempt)["__signature__"] = signature
    about = inspect.getdoc(model)
    _allow_a_parameter_named_schema()
    return _CommandFlow(attempt, name=model.command, description=about, persist_result=False)


def _allow_a_parameter_named_schema() -> None:
    """Prefect makes a pydantic model of the parameters, and those have a method of that name."""
    warnings.filterwarnings("ignore", 'Field name "schema" in .* parent "ValidatedFunction')


class _CommandFlow(Flow[..., CommandOutput]):
    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        _allow_a_parameter_named_schema()
        return super().validate_parameters(plain(parameters))

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What Prefect stores of a call. The function still gets the values themselves."""
        stored: dict[str, Any] = parameters_without_keys(super().serialize_parameters(parameters))
        return stored


@runtime_checkable
class _WithSteps(Protocol):
    def run_steps(self, hooks: StepHooks) -> CommandOutput: ...


class _StepsAsTasks(StepHooks):
    """Shows each step of a chain as a task, and its summary as an artifact."""

    def __init__(self, client: SyncPrefectClient, flow_run: FlowRun) -> None:
        self._client, self._flow_run = client, flow_run

    def on_locked(self, folder: Path) -> None:
        _crash_earlier_flow_runs(self._client, self._flow_run, folder)

    def run_step(self, name: str, step: Callable[[], CommandOutput]) -> CommandOutput:
        output = ui.run_task(name, step)
        ui.show(name, output.blocks, f"rollmill-step-{name.lower().replace('_', '-')}", output.out)
        return output


def _signature(model: type[Command], defaults: dict[str, Any]) -> inspect.Signature:
    """After a recipe, `out` may be given by position too."""
    parameters = []
    for option in options_of(model):
        parameter = option.parameter()
        if option.name == "out" and "recipe" in defaults:
            parameter = parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD)
        parameters.append(parameter.replace(default=defaults.get(option.name, parameter.default)))
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def _attempt(model: type[Command], given: dict[str, Any]) -> CommandOutput:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    client, flow_run = context.client, context.flow_run
    assert isinstance(client, SyncPrefectClient)
    if issubclass(model, OutOptions) and not given.get("out"):
        given["out"] = _default_folder(flow_run, Path(given.get("recipe") or model.command).stem)
    try:
        with ui.logs_forwarded(), failures_without_keys():
            _erase_keys(client, flow_run, given)
            options = model.parse(**given)
            _refuse_worker_temp_dir(vars(options))
            if isinstance(options, RunFolderCommand):
                return _work_in_folder(client, flow_run, options).unless_short()
            if isinstance(options, _WithSteps):
                output = options.run_steps(_StepsAsTasks(client, flow_run))
            else:
                output = options.execute()
            ui.show(model.command, output.blocks, f"rollmill-{model.command}", output.out)
            return output.unless_short()
    except (InputError, StoppedShortError):
        _forgo_retries(client, flow_run)
        raise


def _work_in_folder(
    client: SyncPrefectClient, flow_run: FlowRun, options: RunFolderCommand
) -> CommandOutput:
    invocation = options.invocation()
    folder = folder_for(options.out, invocation)
    with open_run(options.prepared(invocation, folder), folder) as context:
        _crash_earlier_flow_runs(client, flow_run, folder.path)
        if options.command == "run":  # it makes a task of each stage itself
            name, output = "summary", options.work(context)
        else:
            name = options.command
            output = ui.run_task(name, lambda: options.work(context))
        record_shortfall(folder, output.shortfall)
        ui.show_for_run(context, name, output.blocks)
    return replace(output, out=folder.path)


def _default_folder(flow_run: FlowRun, name: str) -> str:
    """Made only of what a retry keeps, so that every attempt finds the same one."""
    assert flow_run.created is not None
    return str(Path("runs", f"{name}-{flow_run.created:%Y%m%d-%H%M%S}-{flow_run.id.hex[-8:]}"))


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


def _refuse_worker_temp_dir(values: dict[str, Any]) -> None:
    if "out" not in values and not values.get("dry_run"):
        return
    path = expanded(values.get("out") or values.get("dry_run") or ".").resolve()
    if any(map(_WORKER_TEMP_DIR.fullmatch, path.parts)):
        raise InputError(
            f"{path} is in the worker's temporary folder, which is deleted when the flow run ends. "
            "Set the job variable working_dir, or give an absolute path."
        )


def _crash_earlier_flow_runs(client: SyncPrefectClient, flow_run: FlowRun, folder: Path) -> None:
    """For the holder of the folder's lock: any other flow run that is Running in it has died."""
    place = f"{socket.gethostname()}:{folder.resolve()}"
    client.update_flow_run_labels(flow_run.id, {_FOLDER_LABEL: place})
    for other in client.read_flow_runs(flow_run_filter=_RUNNING):
        if other.id != flow_run.id and other.labels.get(_FOLDER_LABEL) == place:
            message = f"Its process was killed. The flow run {flow_run.name} resumed its folder."
            client.set_flow_run_state(other.id, Crashed(message=message))


def _forgo_retries(client: SyncPrefectClient, flow_run: FlowRun) -> None:
    """Prefect's flows have no retry condition. None, unlike 0, is filled in at the next start."""
    if flow_run.empirical_policy.retries:
        policy = flow_run.empirical_policy.model_copy(update={"retries": None})
        client.update_flow_run(flow_run.id, empirical_policy=policy)
