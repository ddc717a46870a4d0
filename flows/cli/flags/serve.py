"""`rollmill serve`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    serve = command("serve", "serve the Prefect deployments, beside `prefect server start`", "")
    serve.add_argument(
        "--limit", type=int, default=1, metavar="N", help="flow runs at a time (default: 1)"
    )
