"""`rollmill report`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    command("report", "report a run")
