"""`rollmill check`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    check = command(
        "check",
        "verify a run's files, groups, ids and policies, and repair it",
        "runs/first",
        "runs/first --repair",
        "s3://BUCKET/first --json",
    )
    check.add_argument(
        "run", metavar="RUN", help="a run folder, even one in progress, a mirror or a dataset"
    )
    check.add_argument(
        "--repair",
        action="store_true",
        help="fetch damaged files from the run's mirror, or else set them aside in RUN/damaged",
    )
    check.add_argument("--mirror", metavar="URL", help="repair from here (default: the run's own)")
    check.add_argument(
        "--without-mirror", action="store_true", help="repair though the mirror is out of reach"
    )
    shared.as_json(check)
