"""`rollmill publish`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    command("publish", "publish a run")
