"""Runs a command of several stages as a flow, from the command line or from Python."""

from pathlib import Path

from rollmill.flows.display import CommandOutput
from rollmill.flows.options import Command
from rollmill.flows.orchestration.server import any_server


def run_as_flow(options: Command, out: Path) -> CommandOutput:
    with any_server():
        from prefect.exceptions import TerminationSignal

        from rollmill.flows.orchestration.flow import make_flow

        flow = make_flow(type(options), f"rollmill.flows.prefect_flows.{options.command}")
        try:
            return flow(**vars(options) | {"out": str(out)})
        except TerminationSignal:
            raise KeyboardInterrupt from None
