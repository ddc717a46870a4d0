"""`rollmill import`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    command("import", "import a run")
