"""`rollmill report`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    report = command(
        "report",
        "write one offline HTML page: what looks wrong, charts, and sampled groups",
        "runs/first",
        "runs/first --out first.html --groups 500",
        "hf://datasets/OWNER/NAME",
    )
    report.add_argument(
        "run", metavar="RUN", help="a run folder, even one in progress, or a published dataset"
    )
    report.add_argument(
        "--out",
        metavar="FILE.html",
        help="only an earlier report is replaced (default: the run's name, with -report.html)",
    )
    report.add_argument(
        "--groups",
        type=int,
        default=200,
        metavar="N",
        help="the most groups in the browser; 0 for none (default: 200)",
    )
    report.add_argument(
        "--seed", type=int, default=0, metavar="N", help="chooses those groups (default: 0)"
    )
    shared.as_json(report)
