"""The deployments that `rollmill serve` offers."""

from functools import cache
from typing import Any

from prefect import Flow
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType

from rollmill.flows import dataset_flows, prefect_flows
from rollmill.pipeline.recipe.files import built_in_recipes


def deployments() -> list[RunnerDeployment]:
    """For each recipe, `default` is its laptop size and `gpu` its full size on vLLM."""
    offered = [
        _deployment(prefect_flows.chain, "chain", "default", {}),
        _deployment(prefect_flows.train, "train", "default", {}),
        _deployment(prefect_flows.run, "run-quickstart", "default", {"recipe": "quickstart"}),
        *(_deployment(flow, flow.name, "default", {}) for flow in dataset_flows.FLOWS),
    ]
    for recipe in built_in_recipes().keys() - {"quickstart"}:
        for flow in (prefect_flows.generate, prefect_flows.run, prefect_flows.evaluate):
            for name, small in (("default", True), ("gpu", False)):
                parameters = {"recipe": recipe, "small": small}
                offered.append(_deployment(flow, f"{flow.name}-{recipe}", name, parameters))
    return sorted(offered, key=lambda deployment: deployment.full_name)


def _deployment(
    flow: Flow[..., Any], flow_name: str, name: str, parameters: dict[str, Any]
) -> RunnerDeployment:
    named = {"flow_name": flow_name, "name": name, "parameters": parameters}
    return _prototype(flow).model_copy(update=named, deep=True)


@cache
def _prototype(flow: Flow[..., Any]) -> RunnerDeployment:
    """Prefect takes long over a flow's parameter schema, and most flows have many deployments."""
    return RunnerDeployment.from_flow(
        flow, name="default", tags=["rollmill"], entrypoint_type=EntrypointType.MODULE_PATH
    )
