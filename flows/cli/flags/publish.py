"""`rollmill publish`."""

from rollmill.flows.cli.flags import shared


def add(command: shared.NewCommand) -> None:
    publish = command(
        "publish",
        "put a run, or a policy, on the Hugging Face Hub",
        "runs/first me/letters --dry-run preview",
        "runs/first me/letters --public --license apache-2.0",
        "runs/trained me/letter-counter --policy",
    )
    publish.add_argument("run", metavar="RUN", help="a run folder, or a policy's folder")
    publish.add_argument("name", metavar="OWNER/NAME", help="the repository; made if it is new")
    publish.add_argument(
        "--dry-run", metavar="DIR", help="write the same files to this folder, and upload nothing"
    )
    publish.add_argument(
        "--public", action="store_true", help="let anyone read it (default: private)"
    )
    publish.add_argument(
        "--policy", action="store_true", help="publish the run's newest policy, not its data"
    )
    publish.add_argument(
        "--license", metavar="ID", help="your licence for it, by the Hub's id, such as mit"
    )
    publish.add_argument(
        "--include-removed", action="store_true", help="also the rows that curation removed"
    )
    publish.add_argument(
        "--no-evals", action="store_true", help="leave out held-out tasks and their answers"
    )
    publish.add_argument(
        "--shard-mb", type=float, default=256, metavar="N", help="a shard's size (default: 256)"
    )
    shared.as_json(publish)
