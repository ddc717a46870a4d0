"""`rollmill query`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    query = command(
        "query",
        "ask a run a named question, or any SQL",
        "runs/first",
        "runs/first pass_rate",
        "runs/first 'SELECT level, avg(reward) FROM rollouts GROUP BY ALL' --format csv",
    )
    query.add_argument("run", metavar="RUN", help="a run folder")
    query.add_argument(
        "query",
        nargs="?",
        metavar="NAME|SQL",
        help="SQL over rollouts, tasks, evals, judgements and metrics; left out: list the names",
    )
    query.add_argument("--format", choices=["table", "csv", "json"], default="table")
