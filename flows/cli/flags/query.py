"""`rollmill query`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    query = command(
        "query",
        "ask runs a named question, or any SQL",
        "runs/first",
        "runs/first pass_rate",
        "runs/first runs/second hf://datasets/OWNER/NAME learning_curve",
        "runs/first 'SELECT level, avg(reward) FROM rollouts GROUP BY ALL' --format csv",
    )
    query.usage = "rollmill query RUN [RUN ...] [NAME|SQL] [--format {table,csv,json}]"
    query.add_argument(
        "words",
        nargs="+",
        metavar="RUN ... NAME|SQL",
        help="run folders or hf://datasets/OWNER/NAME; then a query's name, or SQL over rollouts, "
        "tasks, evals, judgements, metrics and runs. Without one, the names are listed",
    )
    query.add_argument("--format", choices=["table", "csv", "json"], default="table")
