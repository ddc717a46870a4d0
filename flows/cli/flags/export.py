"""`rollmill export`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    command("export", "export a run")
