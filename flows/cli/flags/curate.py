"""`rollmill curate`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    command("curate", "curate a run")
