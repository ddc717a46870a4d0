"""`rollmill export`."""

from rollmill.flows.cli.flags import shared
from rollmill.pipeline.datasets.export.options import FORMATS, THINKING


def add(command: shared.NewCommand) -> None:
    export = command(
        "export",
        "write runs as a file for TRL, verl or Atropos",
        "runs/first --format sft --out sft.parquet",
        "runs/first runs/second --format dpo --thinking strip --validation 0.05 --out dpo.jsonl",
    )
    flag = export.add_argument
    flag("runs", nargs="+", metavar="RUN", help="a run folder, or hf://datasets/OWNER/NAME")
    flag("--format", required=True, choices=FORMATS)
    flag("--out", required=True, metavar="FILE", help="NAME.parquet or NAME.jsonl")
    flag(
        "--validation",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="put this share of the prompts in NAME.validation.parquet or .jsonl",
    )
    flag("--thinking", choices=THINKING, default="keep", help="of the replies (default: keep)")
    flag(
        "--all-groups",
        action="store_true",
        help="grpo, verl, atropos: also the groups that the filter dropped",
    )
    flag(
        "--min-margin",
        type=float,
        default=0.0,
        metavar="X",
        help="dpo: the least difference between a pair's scores",
    )
    flag(
        "--pairs-per-task",
        type=int,
        default=1,
        metavar="N",
        help="dpo: the most pairs with one prompt (default: 1)",
    )
    flag("--data-source", metavar="NAME", help="verl: selects its reward function (default: env)")
    flag("--overwrite", action="store_true", help="replace files that exist")
    shared.as_json(export)
